// Attention for training, forward and backward, with no more than a tile of scores at a time.
//
// An item takes one head of a block of a sequence's tokens. Those are the lanes, so a softmax needs no sum across a
// vector. The tokens that they meet pass in runs.
#include "training.h"

enum { BLOCK = TILE_COLUMNS, RUN = 48 };

typedef struct {
    View q, k, v, out, log_totals, dy, dq, dk, dv;
    float *alongs;  // [tokens, heads]: out . dy
    float scale;
    int32_t window;
} TrainAttentionOp;

typedef struct {
    int head, first, count, lanes;  // `lanes` is the count in whole vectors
    int start, end;                 // of its sequence
} Block;

static int count_blocks(const StepData *step) {
    int blocks = 0;
    for (int sequence = 0; sequence < step->sequences; sequence++) blocks += ceil_div(step->counts[sequence], BLOCK);
    return blocks;
}

static int query_items(const void *op, const StepData *step) { return count_blocks(step) * ((const TrainAttentionOp *)op)->q.groups; }
static int key_items(const void *op, const StepData *step) { return count_blocks(step) * ((const TrainAttentionOp *)op)->k.groups; }

static Block block_of(const StepData *step, int item, int heads) {
    int sequence = 0, index = item / heads;
    for (; index >= ceil_div(step->counts[sequence], BLOCK); sequence++) index -= ceil_div(step->counts[sequence], BLOCK);
    const int start = step->first_rows[sequence], count = smaller(BLOCK, step->counts[sequence] - index * BLOCK);
    return (Block){item % heads, start + index * BLOCK, count, ceil_div(count, LANES) * LANES, start, start + step->counts[sequence]};
}

// Into [size][BLOCK].
static void load_block(const View *view, const Block *block, float (*to)[BLOCK]) {
    if (block->count < BLOCK) memset(to, 0, view->size * sizeof *to);
    for (int lane = 0; lane < block->count; lane++) {
        const float *from = cell(view, block->first + lane, block->head);
        for (int at = 0; at < view->size; at++) to[at][lane] = from[at];
    }
}

static void store_block(const View *view, const Block *block, float (*from)[BLOCK]) {
    for (int lane = 0; lane < block->count; lane++) {
        float *to = cell(view, block->first + lane, block->head);
        for (int at = 0; at < view->size; at++) to[at] = from[at][lane] + (view->adds ? to[at] : 0);
    }
}

// out[count][BLOCK] = the run's rows @ block
static void meet(const View *view, int head, int first, int count, const Block *block, float (*own)[BLOCK], float (*out)[BLOCK]) {
    multiply_floats(count, block->lanes, view->size, (Strided){cell(view, first, head), view->stride, 1}, own[0], BLOCK, out[0], BLOCK, false);
}

// sums[size][BLOCK] += the run's rows.T @ weights[count][BLOCK]
static void add_weighted(const View *view, int head, int first, int count, const Block *block, float (*weights)[BLOCK], float (*sums)[BLOCK]) {
    multiply_floats(view->size, block->lanes, count, (Strided){cell(view, first, head), 1, view->stride}, weights[0], BLOCK, sums[0], BLOCK, true);
}

INLINE vint sees(const TrainAttentionOp *op, vint distances) { return (distances >= 0) & (distances < (op->window ? op->window : INT32_MAX)); }

INLINE int first_key(const TrainAttentionOp *op, const Block *block) {
    return op->window && block->first - op->window >= block->start ? block->first - op->window + 1 : block->start;
}

static void run_attention(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const TrainAttentionOp *op = untyped;
    const Block block = block_of(step, item, op->q.groups);
    const int size = op->q.size, kv_head = block.head / (op->q.groups / op->k.groups), end = block.first + block.count;
    _Alignas(64) float queries[size][BLOCK], sums[size][BLOCK], scores[RUN][BLOCK];
    vfloat peaks[TILE_VECTORS], totals[TILE_VECTORS] = {0};
    for (int part = 0; part < TILE_VECTORS; part++) peaks[part] = splat(-1e30f);
    load_block(&op->q, &block, queries);
    memset(sums, 0, sizeof sums);
    for (int first = first_key(op, &block); first < end; first += RUN) {
        const int count = smaller(RUN, end - first);
        meet(&op->k, kv_head, first, count, &block, queries, scores);
        for (int part = 0, at = 0; at < block.lanes; part++, at += LANES) {
            vfloat peak = peaks[part], total = {0};
            for (int key = 0; key < count; key++) {
                const vint is_seen = sees(op, lane_numbers() + (block.first + at - first - key));
                const vfloat score = choose(is_seen, load_floats(scores[key] + at) * op->scale, splat(-INFINITY));
                store_floats(scores[key] + at, score), peak = larger(peak, score);
            }
            for (int key = 0; key < count; key++) {
                const vfloat weight = exponential(load_floats(scores[key] + at) - peak);
                store_floats(scores[key] + at, weight), total += weight;
            }
            const vfloat shrink = exponential(peaks[part] - peak);
            for (int row = 0; row < size; row++) store_floats(sums[row] + at, load_floats(sums[row] + at) * shrink);
            peaks[part] = peak, totals[part] = totals[part] * shrink + total;
        }
        add_weighted(&op->v, kv_head, first, count, &block, scores, sums);
    }
    for (int at = 0; at < block.lanes; at += LANES) {
        const vfloat inverse = 1.0f / totals[at / LANES];
        for (int row = 0; row < size; row++) store_floats(sums[row] + at, load_floats(sums[row] + at) * inverse);
    }
    store_block(&op->out, &block, sums);
    for (int lane = 0; lane < block.count; lane++)
        cell(&op->log_totals, block.first + lane, 0)[block.head] = peaks[lane / LANES][lane % LANES] + logf(totals[lane / LANES][lane % LANES]);
}

EXPORT const Kernel kernel_train_attention = {query_items, run_attention};

// Turns a score into its share, and the gradient of that share into the gradient of q . k.
INLINE void differentiate(const TrainAttentionOp *op, vint distances, vfloat log_total, vfloat along, float *score, float *gradient) {
    const vfloat share = choose(sees(op, distances), exponential(load_floats(score) * op->scale - log_total), splat(0));
    store_floats(score, share), store_floats(gradient, share * (load_floats(gradient) - along) * op->scale);
}

static void run_query_gradients(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const TrainAttentionOp *op = untyped;
    const Block block = block_of(step, item, op->q.groups);
    const int size = op->q.size, kv_head = block.head / (op->q.groups / op->k.groups), end = block.first + block.count;
    _Alignas(64) float queries[size][BLOCK], dy[size][BLOCK], sums[size][BLOCK], scores[RUN][BLOCK], gradients[RUN][BLOCK];
    float log_totals[BLOCK] = {0}, alongs[BLOCK] = {0};
    for (int lane = 0, row = block.first; lane < block.count; lane++, row++) {
        log_totals[lane] = cell(&op->log_totals, row, 0)[block.head];
        alongs[lane] = dot(cell(&op->out, row, block.head), cell(&op->dy, row, block.head), size);
        op->alongs[(size_t)row * op->q.groups + block.head] = alongs[lane];
    }
    load_block(&op->q, &block, queries), load_block(&op->dy, &block, dy);
    memset(sums, 0, sizeof sums);
    for (int first = first_key(op, &block); first < end; first += RUN) {
        const int count = smaller(RUN, end - first);
        meet(&op->k, kv_head, first, count, &block, queries, scores), meet(&op->v, kv_head, first, count, &block, dy, gradients);
        for (int key = 0; key < count; key++)
            for (int at = 0; at < block.lanes; at += LANES)
                differentiate(op, lane_numbers() + (block.first + at - first - key), load_floats(log_totals + at),
                              load_floats(alongs + at), scores[key] + at, gradients[key] + at);
        add_weighted(&op->k, kv_head, first, count, &block, gradients, sums);
    }
    store_block(&op->dq, &block, sums);
}

EXPORT const Kernel kernel_query_gradients = {query_items, run_query_gradients};

// It comes after the queries' kernel, which fills in `alongs`.
static void run_key_gradients(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const TrainAttentionOp *op = untyped;
    const Block block = block_of(step, item, op->k.groups);
    const int size = op->q.size, group = op->q.groups / op->k.groups, last = block.first + block.count - 1;
    const int end = op->window && op->window < block.end - last ? last + op->window : block.end;
    _Alignas(64) float keys[size][BLOCK], values[size][BLOCK], dk[size][BLOCK], dv[size][BLOCK];
    _Alignas(64) float scores[RUN][BLOCK], gradients[RUN][BLOCK];
    load_block(&op->k, &block, keys), load_block(&op->v, &block, values);
    memset(dk, 0, sizeof dk), memset(dv, 0, sizeof dv);
    for (int head = block.head * group; head < (block.head + 1) * group; head++)
        for (int first = block.first; first < end; first += RUN) {
            const int count = smaller(RUN, end - first);
            meet(&op->q, head, first, count, &block, keys, scores), meet(&op->dy, head, first, count, &block, values, gradients);
            for (int query = 0, row = first; query < count; query++, row++)
                for (int at = 0; at < block.lanes; at += LANES)
                    differentiate(op, (row - block.first - at) - lane_numbers(), splat(cell(&op->log_totals, row, 0)[head]),
                                  splat(op->alongs[(size_t)row * op->q.groups + head]), scores[query] + at, gradients[query] + at);
            add_weighted(&op->q, head, first, count, &block, gradients, dk), add_weighted(&op->dy, head, first, count, &block, scores, dv);
        }
    store_block(&op->dk, &block, dk), store_block(&op->dv, &block, dv);
}

EXPORT const Kernel kernel_key_gradients = {key_items, run_key_gradients};
