// Which experts each row goes to, and the sum of their results. Compiled for each Route: see sources.py.
//
// Job USED * row + rank is a row on its rank-th best expert. An expert group is up to `group_size` jobs of one expert,
// which one block of experts.cu multiplies together. No result depends on the group that a job lands in.

constexpr int ROUTES_WIDTH = 2 * USED + GATES_SHARED;  // see Route in ops.py
enum { SOFTMAX, SIGMOID, ROOT_OF_SOFTPLUS };  // values of SCORE
constexpr int ROUTE_THREADS = 1024, HELD_SCORES = (EXPERTS + 31) / 32;

struct Router {
    const float *scores, *bias, *table;
    float scale;
};

// For a warp, with a lane for each group of experts. Whether this lane's group is among the USED_GROUPS best.
template <typename Merit> DEVICE bool is_among_best_groups(Merit merit_of) {
    const int lane = threadIdx.x % 32, first = min(lane, GROUPS - 1) * (EXPERTS / GROUPS);
    float best = -3e38f, second = best;
    for (int expert = first; expert < first + EXPERTS / GROUPS; expert++) {
        const float merit = merit_of(expert);
        second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
    }
    const float own = HAS_BIAS ? best + second : best;
    int rank = 0;
    for (int group = 0; group < GROUPS; group++) {
        const float other = __shfl_sync(WHOLE_WARP, own, group);
        rank += other > own || (other == own && group < lane);
    }
    return rank < USED_GROUPS;
}

// For a warp. Gives USED different experts whatever the scores are. A NaN spoils the shares, and so is reported.
DEVICE void route_row(Router router, StepData step, u64 row, float *routes) {
    const float *row_scores = router.scores + row * (EXPERTS + GATES_SHARED);
    routes += row * ROUTES_WIDTH;
    const int lane = threadIdx.x % 32;
    const float taken = __int_as_float(0xff800000), lowest = -3e38f;
    float scores[HELD_SCORES], poison = 0, top = lowest, total = 0;
    UNROLL for (int part = 0; part < HELD_SCORES; part++) {
        scores[part] = part * 32 + lane < EXPERTS ? row_scores[part * 32 + lane] : taken;
        if (scores[part] != scores[part]) poison = scores[part];
        top = fmaxf(top, scores[part]);
    }
    constexpr bool NEEDS_TOTAL = SCORE == SOFTMAX && (HAS_BIAS || HAS_TABLE || !NORMALIZES);  // otherwise it cancels
    if (NEEDS_TOTAL) {
        top = warp_max(top);
        UNROLL for (int part = 0; part < HELD_SCORES; part++) total += __expf(scores[part] - top);
        total = warp_sum(total);
    }
    auto p_of = [&](float score) {
        return SCORE == SOFTMAX ? __expf(score - top) / (NEEDS_TOTAL ? total : 1) : SCORE == SIGMOID ? sigmoid(score) : sqrtf(softplus(score));
    };
    auto merit = [&](float score, int expert) {
        float times = 0;
        UNROLL for (int rank = 0; HAS_TABLE && rank < USED; rank++) times += router.table[(u64)step.rows[row].token * USED + rank] == expert;
        return HAS_TABLE ? times : fmaxf(HAS_BIAS ? p_of(score) + router.bias[expert] : score, lowest);
    };
    const int is_used = GROUPS == 1 || is_among_best_groups([&](int expert) { return merit(row_scores[expert], expert); });
    UNROLL for (int part = 0; part < HELD_SCORES; part++) {
        const int expert = part * 32 + lane;
        const bool competes = GROUPS == 1 || __shfl_sync(WHOLE_WARP, is_used, min(expert, EXPERTS - 1) / (EXPERTS / GROUPS));
        scores[part] = expert < EXPERTS && competes ? merit(scores[part], expert) : taken;
    }
    float own_score = 0, times = 1;
    for (int rank = 0; rank < USED; rank++) {
        float peak = scores[0];
        int expert = lane;
        UNROLL for (int part = 1; part < HELD_SCORES; part++)
            if (scores[part] > peak) peak = scores[part], expert = part * 32 + lane;
        UNROLL for (int distance = 16; distance; distance /= 2) {
            const float other_peak = __shfl_xor_sync(WHOLE_WARP, peak, distance);
            const int other = __shfl_xor_sync(WHOLE_WARP, expert, distance);
            if (other_peak > peak || (other_peak == peak && other < expert)) peak = other_peak, expert = other;
        }
        UNROLL for (int part = 0; part < HELD_SCORES; part++)
            if (part * 32 + lane == expert) scores[part] = taken;
        if (rank == 0 && !NEEDS_TOTAL) top = peak;
        if (lane == rank) routes[2 * rank] = expert, own_score = HAS_BIAS || HAS_TABLE ? row_scores[expert] : peak;
        if (HAS_TABLE && lane == rank) times = peak;
    }
    const float share = lane < USED ? times * p_of(own_score) : 0, sum = warp_sum(share + poison);
    if (lane < USED) routes[2 * lane + 1] = router.scale * share / (NORMALIZES ? sum + 1e-20f : 1 + 0 * sum);
    if (GATES_SHARED && lane == 0) routes[2 * USED] = sigmoid(row_scores[EXPERTS]);
}

// A warp does a row.
KERNEL(128) route(Router router, StepData step, float *routes) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row < step.sizes->rows) route_row(router, step, row, routes);
}

// One block. With scores, it first does what `route` does, which spares a launch; it then needs a warp for each row.
// `groups` becomes their count, then each one's expert as `routes` and as `layer_routes` name it (see ExpertFfn).
// `members` is [groups][group_size] jobs, or -1.
KERNEL(ROUTE_THREADS) group_jobs(Router router, StepData step, float *routes, const float *layer_routes, int group_size,
                                 int2 *groups, int *members) {
    let_next_kernel_start();
    __shared__ int counts[EXPERTS], group_count;
    const int rows = step.sizes->rows;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) group_count = 0;
    wait_for_inputs();
    if (const int row = threadIdx.x / 32; router.scores && row < rows) route_row(router, step, row, routes);
    __syncthreads();
    auto place_of = [](int job) { return job / USED * ROUTES_WIDTH + job % USED * 2; };
    auto expert_of = [&](int job) { return (int)routes[place_of(job)]; };
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) atomicAdd(counts + expert_of(job), 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int count = counts[expert], needed = (count + group_size - 1) / group_size;
        if (!count) continue;
        const int first = atomicAdd(&group_count, needed);
        for (int group = first; group < first + needed; group++) groups[1 + group] = make_int2(expert, expert);
        for (int member = count; member < needed * group_size; member++) members[first * group_size + member] = -1;
        counts[expert] = first * group_size;  // from here on, where the expert's next job goes
    }
    __syncthreads();
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) {
        const int member = atomicAdd(counts + expert_of(job), 1);
        members[member] = job;
        if (layer_routes && member % group_size == 0) groups[1 + member / group_size].y = layer_routes[place_of(job)];
    }
    if (threadIdx.x == 0) groups[0].x = group_count;
}

// Grid: (columns, rows).
KERNEL(256) mix(const float *results, const float *routes, const float *shared, StepData step, float *out, int width,
                int accumulate) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (row >= step.sizes->rows || column >= width) return;
    routes += row * ROUTES_WIDTH;
    float sum = GATES_SHARED ? routes[2 * USED] * shared[row * width + column] : 0;
    UNROLL for (int rank = 0; rank < USED; rank++) sum += routes[2 * rank + 1] * results[(row * USED + rank) * width + column];
    out[row * width + column] = accumulate ? out[row * width + column] + sum : sum;
}
