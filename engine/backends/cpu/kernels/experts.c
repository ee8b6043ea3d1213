// A mixture of experts: route rows to jobs, multiply each expert's jobs together, and add the results up by rank.
#include "kernels.h"

static int one_item(const void *op, const StepData *step) {
    (void)op, (void)step;
    return 1;
}

// Gives `used` different experts whatever the scores are. A NaN among them spoils the shares, and so is reported.
static void choose_experts(const float *scores, int experts, int used, int32_t *chosen, float *shares) {
    float total = 0;
    for (int expert = 0; expert < experts; expert++) {
        int rank = smaller(expert, used);
        for (; rank > 0 && scores[expert] > scores[chosen[rank - 1]]; rank--)
            if (rank < used) chosen[rank] = chosen[rank - 1];
        if (rank < used) chosen[rank] = expert;
        if (isnan(scores[expert])) total = NAN;
    }
    for (int rank = 0; rank < used; rank++) total += shares[rank] = expf(scores[chosen[rank]] - scores[chosen[0]]);
    for (int rank = 0; rank < used; rank++) shares[rank] /= total;
}

static void run_route(const void *untyped, const StepData *step, int item, int items) {
    const RouteOp *op = untyped;
    FOR_SHARE(row, step->rows) {
        const float *scores = op->scores + (size_t)row * (op->experts + op->gates_shared);
        float *routes = op->routes + (size_t)row * (2 * op->used + op->gates_shared), shares[MAX_USED_EXPERTS];
        int32_t chosen[MAX_USED_EXPERTS];
        choose_experts(scores, op->experts, op->used, chosen, shares);
        for (int rank = 0; rank < op->used; rank++) routes[2 * rank] = chosen[rank], routes[2 * rank + 1] = shares[rank];
        if (op->gates_shared) routes[2 * op->used] = sigmoid(splat(scores[op->experts]))[0];
    }
}

EXPORT const Kernel kernel_route = {row_items, run_route};

static const float *routes_of(const ExpertsOp *op, int row) {
    return op->routes + (size_t)row * (2 * op->routing->used + (op->shared != NULL));
}

static void run_sort_jobs(const void *untyped, const StepData *step, int item, int items) {
    (void)item, (void)items;
    const ExpertsOp *op = untyped;
    Routing *routing = op->routing;
    const int used = routing->used, jobs = step->rows * used;
    int32_t *first_jobs = routing->first_jobs, *chosen = routing->jobs;  // a counting sort turns experts into jobs
    for (int job = 0; job < jobs; job++) chosen[job] = (int32_t)routes_of(op, job / used)[job % used * 2];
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

static void run_expert_matmul(const void *untyped, const StepData *step, int item, int items) {
    (void)step;
    const ExpertMatmulOp *op = untyped;
    const Routing *routing = op->routing;
    const int panels = count_panels(&op->first), total = panels * routing->active_count;
    for (int at = share_start(total, item, items), end = share_start(total, item + 1, items); at < end;) {
        const int expert = routing->active[at / panels], first = routing->first_jobs[expert];
        const int count = smaller(end - at, panels - at % panels);
        MatmulOp matmul = op->first;
        for (int index = 0; index < matmul.count; index++) matmul.matrices[index].panels += expert * op->strides[index];
        multiply_panels(&matmul, at % panels, at % panels + count, first, routing->first_jobs[expert + 1] - first);
        at += count;
    }
}

EXPORT const Kernel kernel_expert_matmul = {expert_items, run_expert_matmul};

static void run_mix(const void *untyped, const StepData *step, int item, int items) {
    const ExpertsOp *op = untyped;
    const Routing *routing = op->routing;
    const size_t width = op->width;
    FOR_SHARE(row, step->rows) {
        const float *routes = routes_of(op, row);
        const vfloat gate = splat(op->shared ? routes[2 * routing->used] : 0);
        for (size_t at = 0; at < width; at += LANES) {
            vfloat sum = op->shared ? gate * load_floats(op->shared + row * width + at) : splat(0);
            for (int rank = 0; rank < routing->used; rank++) {
                vfloat result = load_floats(op->results + routing->jobs[row * routing->used + rank] * width + at);
                sum = fused(result, splat(routes[2 * rank + 1]), sum);
            }
            store_floats(op->out + row * width + at, load_floats(op->out + row * width + at) + sum);
        }
    }
}

EXPORT const Kernel kernel_mix = {row_items, run_mix};
