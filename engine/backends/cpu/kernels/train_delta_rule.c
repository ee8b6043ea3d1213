// The gated delta rule for training. An item is one head of one sequence.
//
// The backward pass stores no matrix M. Its gradient G does not depend on M, so two sweeps from the end give dv and a
// part of dk. A third, from the start, builds M again from the stored errors, and gives dq and the rest of dk.
// The gradient of a token's log decay is <G, M> there, which changes from one token to the next by dot products.
// A sweep takes a vector of M's columns or rows at a time, as those do not affect each other.
#include "training.h"

typedef struct {
    View q, k, v, b, a, out, errors, dy, dq, dk, dv, db, da;
    const float *decay, *bias;
} DeltaRuleOp;

static int head_items(const void *op, const StepData *step) { return step->sequences * ((const DeltaRuleOp *)op)->v.groups; }

INLINE float scalar_sigmoid(float x) { return 1 / (1 + expf(-x)); }
INLINE float rate_of(const DeltaRuleOp *op, int row, int head) { return scalar_sigmoid(cell(&op->b, row, 0)[head]); }
INLINE float kept_of(const DeltaRuleOp *op, int row, int head) {
    return expf(op->decay[head] * softplus(cell(&op->a, row, 0)[head] + op->bias[head]));
}

// strip = kept * strip + outer(along, across); gives probe @ strip.
INLINE vfloat update(vfloat *strip, int size, float kept, const float *along, vfloat across, const float *probe) {
    enum { SUMS = 4 };
    vfloat sums[SUMS] = {0};
    for (int at = 0; at < size; at += SUMS)
        UNROLL for (int part = 0; part < SUMS; part++) {
            strip[at + part] = fused(splat(along[at + part]), across, strip[at + part] * kept);
            sums[part] = fused(splat(probe[at + part]), strip[at + part], sums[part]);
        }
    return sums[0] + sums[1] + sums[2] + sums[3];
}

#define AT_HEAD(view) cell(&op->view, row, head)
#define GET(view) get(&op->view, row, head, at)
#define FOR_STRIPS for (int at = 0; memset(strip, 0, sizeof strip), at < size; at += LANES)

static void run_delta_rule(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const DeltaRuleOp *op = untyped;
    const int size = op->v.size, head = item % op->v.groups, first = step->first_rows[item / op->v.groups];
    vfloat strip[size];
    FOR_STRIPS
        for (int row = first; row < first + step->counts[item / op->v.groups]; row++) {
            const vfloat error = GET(v) - update(strip, size, kept_of(op, row, head), AT_HEAD(k), splat(0), AT_HEAD(k));
            put(&op->errors, row, head, at, error);
            put(&op->out, row, head, at, update(strip, size, 1, AT_HEAD(k), rate_of(op, row, head) * error, AT_HEAD(q)));
        }
}

EXPORT const Kernel kernel_train_delta_rule = {head_items, run_delta_rule};

static void run_delta_rule_backward(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const DeltaRuleOp *op = untyped;
    const int size = op->v.size, head = item % op->v.groups, first = step->first_rows[item / op->v.groups];
    const int last = first + step->counts[item / op->v.groups] - 1;
    vfloat strip[size];
    FOR_STRIPS  // G's columns
        for (int row = last; row >= first; row--) {
            const float kept = row < last ? kept_of(op, row + 1, head) : 0;
            const vfloat dv = rate_of(op, row, head) * update(strip, size, kept, AT_HEAD(q), GET(dy), AT_HEAD(k));
            put(&op->dv, row, head, at, dv);
            update(strip, size, 1, AT_HEAD(k), -dv, AT_HEAD(k));
        }
    FOR_STRIPS  // G's rows
        for (int row = last; row >= first; row--) {
            const float kept = row < last ? kept_of(op, row + 1, head) : 0;
            put(&op->dk, row, head, at, rate_of(op, row, head) * update(strip, size, kept, AT_HEAD(dy), GET(q), AT_HEAD(errors)));
            update(strip, size, 1, AT_HEAD(dv), -GET(k), AT_HEAD(dv));
        }
    for (int row = first; row <= last; row++) cell(&op->da, row, 0)[head] = 0;  // for now, the change of <G, M>
    FOR_STRIPS  // M's rows
        for (int row = first; row <= last; row++) {
            const vfloat dk = GET(dk), more = -update(strip, size, kept_of(op, row, head), AT_HEAD(dv), splat(0), AT_HEAD(dv));
            const vfloat dq = update(strip, size, 1, AT_HEAD(errors), rate_of(op, row, head) * GET(k), AT_HEAD(dy));
            put(&op->dq, row, head, at, dq), put(&op->dk, row, head, at, dk + more);
            cell(&op->da, row, 0)[head] += sum_lanes(GET(k) * (dk - more) - GET(q) * dq);
        }
    double d_log_kept = 0;
    for (int row = first; row <= last; row++) {
        float *da = cell(&op->da, row, 0) + head;
        const float change = *da;
        *da = d_log_kept * op->decay[head] * scalar_sigmoid(cell(&op->a, row, 0)[head] + op->bias[head]);
        d_log_kept += change;
        cell(&op->db, row, 0)[head] = (1 - rate_of(op, row, head)) * dot(AT_HEAD(dv), AT_HEAD(errors), size);
    }
}

EXPORT const Kernel kernel_delta_rule_backward = {head_items, run_delta_rule_backward};
