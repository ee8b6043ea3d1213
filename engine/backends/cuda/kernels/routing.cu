// Which experts each row goes to, and the sum of their results. Compiled for each EXPERTS, USED and GATES_SHARED.
//
// Job USED * row + rank is a row on its rank-th best expert. An expert group is up to `group_size` jobs of one expert,
// which one block of experts.cu multiplies together. No result depends on the group that a job lands in.

constexpr int ROUTES_WIDTH = 2 * USED + GATES_SHARED;  // see Route in ops.py
constexpr int ROUTE_THREADS = 1024, HELD_SCORES = (EXPERTS + 31) / 32;

// For a warp. Gives USED different experts whatever the scores are. A NaN spoils the shares, and so is reported.
DEVICE void route_row(const float *all_scores, u64 row, float *routes) {
    const float *row_scores = all_scores + row * (EXPERTS + GATES_SHARED);
    routes += row * ROUTES_WIDTH;
    const int lane = threadIdx.x % 32;
    const float taken = __int_as_float(0xff800000), lowest = -3e38f;
    float scores[HELD_SCORES], poison = 0, best = 0, share = 0;
    UNROLL for (int part = 0; part < HELD_SCORES; part++) {
        const bool is_expert = part * 32 + lane < EXPERTS;
        const float score = is_expert ? row_scores[part * 32 + lane] : 0;
        if (score != score) poison = score;
        scores[part] = is_expert ? fmaxf(score, lowest) : taken;
    }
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
        if (rank == 0) best = peak;
        if (lane == rank) routes[2 * rank] = expert, share = __expf(peak - best);
    }
    const float total = warp_sum(share + poison);
    if (lane < USED) routes[2 * lane + 1] = share / total;
    if (GATES_SHARED && lane == 0) routes[2 * USED] = sigmoid(row_scores[EXPERTS]);
}

// A warp does a row.
KERNEL(128) route(const float *scores, StepData step, float *routes) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row < step.sizes->rows) route_row(scores, row, routes);
}

// One block. With `scores`, it first does what `route` does, which spares a launch; it then needs a warp for each row.
// `groups` becomes their count, then each one's expert. `members` is [groups][group_size] jobs, or -1.
KERNEL(ROUTE_THREADS) group_jobs(const float *scores, StepData step, float *routes, int group_size, int *groups, int *members) {
    let_next_kernel_start();
    __shared__ int counts[EXPERTS], group_count;
    const int rows = step.sizes->rows;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) group_count = 0;
    wait_for_inputs();
    if (const int row = threadIdx.x / 32; scores && row < rows) route_row(scores, row, routes);
    __syncthreads();
    auto expert_of = [&](int job) { return (int)routes[job / USED * ROUTES_WIDTH + job % USED * 2]; };
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) atomicAdd(counts + expert_of(job), 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int count = counts[expert], needed = (count + group_size - 1) / group_size;
        if (!count) continue;
        const int first = atomicAdd(&group_count, needed);
        for (int group = first; group < first + needed; group++) groups[1 + group] = expert;
        for (int member = count; member < needed * group_size; member++) members[first * group_size + member] = -1;
        counts[expert] = first * group_size;  // from here on, where the expert's next job goes
    }
    __syncthreads();
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) members[atomicAdd(counts + expert_of(job), 1)] = job;
    if (threadIdx.x == 0) groups[0] = group_count;
}

// Grid: (columns, rows).
KERNEL(256) mix(const float *results, const float *routes, const float *shared, StepData step, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (row >= step.sizes->rows || column >= width) return;
    routes += row * ROUTES_WIDTH;
    float sum = GATES_SHARED ? routes[2 * USED] * shared[row * width + column] : 0;
    UNROLL for (int rank = 0; rank < USED; rank++) sum += routes[2 * rank + 1] * results[(row * USED + rank) * width + column];
    out[row * width + column] += sum;
}
