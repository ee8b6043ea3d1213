// A mixture of experts: route rows to jobs, multiply each expert's jobs together, and add the results up by rank.
#include "kernels.h"

static int one_item(const void *op, const StepData *step) {
    (void)op, (void)step;
    return 1;
}

// Gives `used` different places whatever the merits are, the best first.
static void choose_best(const float *merits, int count, int used, int32_t *chosen) {
    for (int next = 0; next < count; next++) {
        int rank = smaller(next, used);
        for (; rank > 0 && merits[next] > merits[chosen[rank - 1]]; rank--)
            if (rank < used) chosen[rank] = chosen[rank - 1];
        if (rank < used) chosen[rank] = next;
    }
}

static void keep_best_groups(const RouteOp *op, float *merits) {
    const int size = op->experts / op->groups;
    float totals[MAX_EXPERT_GROUPS];
    int32_t best[MAX_EXPERT_GROUPS];
    for (int group = 0; group < op->groups; group++) {
        const float *own = merits + group * size;
        choose_best(own, size, 2, best);
        totals[group] = own[best[0]] + (op->bias ? own[best[1]] : 0);
    }
    choose_best(totals, op->groups, op->groups, best);
    for (int rank = op->used_groups; rank < op->groups; rank++)
        for (int at = 0; at < size; at++) merits[best[rank] * size + at] = -INFINITY;
}

// A NaN among the scores spoils the shares, and so is reported.
static void route_row(const RouteOp *op, const float *scores, int token, float *routes) {
    enum { SOFTMAX, SIGMOID };
    float merits[MAX_EXPERTS], peak = -INFINITY, poison = 0, whole = 0, total = 0;
    for (int expert = 0; expert < op->experts; expert++) {
        if (scores[expert] > peak) peak = scores[expert];
        if (isnan(scores[expert])) poison = NAN;
    }
    const bool needs_whole = op->score == SOFTMAX && (op->bias || !op->normalizes);  // otherwise it cancels
    for (int expert = 0; needs_whole && expert < op->experts; expert++) whole += expf(scores[expert] - peak);
#define SHARE(x) \
    (op->score == SOFTMAX ? expf((x) - peak) / (needs_whole ? whole : 1) : op->score == SIGMOID ? 1 / (1 + expf(-(x))) : sqrtf(softplus(x)))
    for (int expert = 0; expert < op->experts; expert++)
        merits[expert] = op->bias ? SHARE(scores[expert]) + op->bias[expert] : scores[expert];
    for (int expert = 0; op->table && expert < op->experts; expert++) {
        merits[expert] = 0;
        for (int rank = 0; rank < op->used; rank++) merits[expert] += op->table[(size_t)token * op->used + rank] == expert;
    }
    if (op->groups > 1) keep_best_groups(op, merits);
    int32_t chosen[MAX_USED_EXPERTS];
    choose_best(merits, op->experts, op->used, chosen);
    for (int rank = 0; rank < op->used; rank++) {
        const int expert = chosen[rank];
        routes[2 * rank] = expert, total += routes[2 * rank + 1] = SHARE(scores[expert]) * (op->table ? merits[expert] : 1);
    }
    total = (op->normalizes ? total + 1e-20f : 1) + poison;
    for (int rank = 0; rank < op->used; rank++) routes[2 * rank + 1] = routes[2 * rank + 1] / total * op->scale;
    if (op->gates_shared) routes[2 * op->used] = sigmoid(splat(scores[op->experts]))[0];
}

static void run_route(const void *untyped, const StepData *step, int item, int items) {
    const RouteOp *op = untyped;
    FOR_SHARE(row, step->rows)
        route_row(op, op->scores + (size_t)row * (op->experts + op->gates_shared), step->tokens[row],
                  op->routes + (size_t)row * (2 * op->used + op->gates_shared));
}

EXPORT const Kernel kernel_route = {row_items, run_route};

static size_t routes_start(const ExpertsOp *op, int row) { return (size_t)row * (2 * op->routing->used + (op->shared != NULL)); }

static void run_sort_jobs(const void *untyped, const StepData *step, int item, int items) {
    (void)item, (void)items;
    const ExpertsOp *op = untyped;
    Routing *routing = op->routing;
    const int used = routing->used, jobs = step->rows * used;
    int32_t *first_jobs = routing->first_jobs, *chosen = routing->jobs;  // a counting sort turns experts into jobs
    for (int job = 0; job < jobs; job++) {
        const size_t at = routes_start(op, job / used) + job % used * 2;
        chosen[job] = (int32_t)op->routes[at];
        routing->in_layer[chosen[job]] = (int32_t)op->layer_routes[at];
    }
    memset(first_jobs, 0, (routing->experts + 1) * sizeof(int32_t));
    for (int job = 0; job < jobs; job++) first_jobs[chosen[job]]++;
    routing->active_count = 0;
    for (int expert = 0, end = 0; expert <= routing->experts; expert++) {
        if (first_jobs[expert]) routing->active[routing->active_count++] = expert;
        first_jobs[expert] = end += first_jobs[expert];
    }
    for (int job = jobs - 1; job >= 0; job--) routing->jobs[job] = --first_jobs[chosen[job]];
}

EXPORT const Kernel kernel_sort_jobs = {one_item, run_sort_jobs};

static void run_deal(const void *untyped, const StepData *step, int item, int items) {
    const DealOp *op = untyped;
    const size_t size = op->row_bytes;
    FOR_SHARE(index, step->rows * op->routing->used)
        memcpy(op->out + op->routing->jobs[index] * size, op->x + index / op->routing->used * size, size);
}

EXPORT const Kernel kernel_deal = {row_items, run_deal};

// Items are counted before the routing is known, so each is a share of whatever panels turn out to be needed.
static int expert_items(const void *op, const StepData *step) {
    (void)op;
    return step->threads == 1 ? 1 : step->threads * (step->rows == 1 ? 4 : 16);
}

static void advance(Matrix *matrix, const Stride *stride, int slot, int expert) {
    matrix->panels += slot * stride->panel_bytes;
    if (matrix->bias) matrix->bias += expert * stride->biases;
    if (stride->scales) matrix->scale = stride->scales[expert];
}

static void run_expert_matmul(const void *untyped, const StepData *step, int item, int items) {
    (void)step;
    const ExpertMatmulOp *op = untyped;
    const Routing *routing = op->routing;
    const int panels = count_panels(&op->first), total = panels * routing->active_count;
    for (int at = share_start(total, item, items), end = share_start(total, item + 1, items); at < end;) {
        const int expert = routing->active[at / panels], first = routing->first_jobs[expert];
        const int count = smaller(end - at, panels - at % panels);
        MatmulOp matmul = op->first;
        for (int index = 0; index < matmul.count; index++)
            advance(matmul.matrices + index, op->strides + index, expert, routing->in_layer[expert]);
        multiply_panels(&matmul, at % panels, at % panels + count, first, routing->first_jobs[expert + 1] - first);
        at += count;
    }
}

EXPORT const Kernel kernel_expert_matmul = {expert_items, run_expert_matmul};

// Heads are like experts that every row goes to, each with columns of its own.
static void run_head_matmul(const void *untyped, const StepData *step, int item, int items) {
    const HeadMatmulOp *op = untyped;
    const int panels = count_panels(&op->first), total = panels * op->heads;
    for (int at = share_start(total, item, items), end = share_start(total, item + 1, items); at < end;) {
        const int head = at / panels, count = smaller(end - at, panels - at % panels);
        MatmulOp matmul = op->first;
        advance(matmul.matrices, &op->stride, head, head);
        matmul.x += head * matmul.matrices->columns, matmul.out += head * (matmul.out_width / op->heads);
        if (matmul.quantized) matmul.quantized += head * matmul.matrices->columns / BLOCK_VALUES;
        multiply_panels(&matmul, at % panels, at % panels + count, 0, step->rows);
        at += count;
    }
}

EXPORT const Kernel kernel_head_matmul = {expert_items, run_head_matmul};

static void run_mix(const void *untyped, const StepData *step, int item, int items) {
    const ExpertsOp *op = untyped;
    const Routing *routing = op->routing;
    const size_t width = op->width;
    FOR_SHARE(row, step->rows) {
        const float *routes = op->routes + routes_start(op, row);
        const vfloat gate = splat(op->shared ? routes[2 * routing->used] : 0);
        for (size_t at = 0; at < width; at += LANES) {
            vfloat sum = op->shared ? gate * load_floats(op->shared + row * width + at) : splat(0);
            for (int rank = 0; rank < routing->used; rank++) {
                vfloat result = load_floats(op->results + routing->jobs[row * routing->used + rank] * width + at);
                sum = fused(result, splat(routes[2 * rank + 1]), sum);
            }
            store_floats(op->out + row * width + at, op->accumulate ? load_floats(op->out + row * width + at) + sum : sum);
        }
    }
}

EXPORT const Kernel kernel_mix = {row_items, run_mix};
