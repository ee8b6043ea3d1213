// Which experts each row goes to, and the sum of their results. Compiled for each EXPERTS and USED.
//
// Job USED * row + rank is a row on its rank-th best expert. A crew is up to `crew_size` jobs of one expert, which
// one block of experts.cu multiplies together. No result depends on the crew that a job lands in.

constexpr int ROUTE_THREADS = 1024, HELD_SCORES = (EXPERTS + 31) / 32;

// For a warp. Gives USED different experts whatever the scores are. A NaN spoils the shares, and so is reported.
DEVICE void choose_experts(const float *row_scores, int *chosen, float *shares) {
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
        if (lane == rank) chosen[rank] = expert, share = __expf(peak - best);
    }
    const float total = warp_sum(share + poison);
    if (lane < USED) shares[lane] = share / total;
}

// Too many rows for `route` to choose for: a warp does a row.
KERNEL(128) choose(const float *scores, int score_width, Step step, int *chosen, float *shares) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.x * 4 + threadIdx.x / 32;
    if (row < step.sizes->rows) choose_experts(scores + row * score_width, chosen + row * USED, shares + row * USED);
}

// One block. With no `scores`, `choose` has run. `crews` becomes their count, then each one's expert.
// `members` is [crews][crew_size] jobs, or -1.
KERNEL(ROUTE_THREADS) route(const float *scores, int score_width, Step step, int crew_size, int *chosen, float *shares,
                            int *crews, int *members) {
    let_next_kernel_start();
    __shared__ int counts[EXPERTS], crew_count;
    const int rows = step.sizes->rows;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counts[expert] = 0;
    if (threadIdx.x == 0) crew_count = 0;
    wait_for_inputs();
    if (const int row = threadIdx.x / 32; scores && row < rows)
        choose_experts(scores + (u64)row * score_width, chosen + row * USED, shares + row * USED);
    __syncthreads();
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) atomicAdd(counts + chosen[job], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
        const int count = counts[expert], needed = (count + crew_size - 1) / crew_size;
        if (!count) continue;
        const int first = atomicAdd(&crew_count, needed);
        for (int crew = first; crew < first + needed; crew++) crews[1 + crew] = expert;
        for (int seat = count; seat < needed * crew_size; seat++) members[first * crew_size + seat] = -1;
        counts[expert] = first * crew_size;  // from here on, the expert's next free seat
    }
    __syncthreads();
    for (int job = threadIdx.x; job < rows * USED; job += blockDim.x) members[atomicAdd(counts + chosen[job], 1)] = job;
    if (threadIdx.x == 0) crews[0] = crew_count;
}

// A shared expert's gate follows each row's scores. Grid: (columns, rows).
KERNEL(256) mix(const float *results, const float *shares, const float *shared, const float *scores, Step step,
                float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (row >= step.sizes->rows || column >= width) return;
    float sum = shared ? sigmoid(scores[row * (EXPERTS + 1) + EXPERTS]) * shared[row * width + column] : 0;
    UNROLL for (int rank = 0; rank < USED; rank++)
        sum += shares[row * USED + rank] * results[(row * USED + rank) * width + column];
    out[row * width + column] += sum;
}
