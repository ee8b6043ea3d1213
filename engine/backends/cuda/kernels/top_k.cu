// Each row's best logits, in the layout of sampling/top_k.py. Compiled with its LEAST and MOST.
//
// Each thread finds the maximum of its share. The LEAST-th best of those bounds the list from below: at least LEAST
// logits reach it, and seldom many more.

constexpr int THREADS = 1024;

// How many of the values beat the one at `index`. The lower id wins a tie.
DEVICE int rank_of(const float *values, const int *ids, int count, int index) {
    int rank = 0;
    for (int other = 0; other < count; other++)
        rank += values[other] > values[index] || (values[other] == values[index] && (ids ? ids[other] < ids[index] : other < index));
    return rank;
}

// A block does a row.
KERNEL(THREADS) top_k(const float *logits, int width, int *table) {
    let_next_kernel_start();
    __shared__ float peaks[THREADS / 4], bound, values[MOST];
    __shared__ int tokens[MOST], count;
    if (threadIdx.x == 0) count = 0;
    wait_for_inputs();
    logits += (u64)blockIdx.x * width, table += blockIdx.x * 2 * (1 + MOST);
    float peak = -3e38f;
    bool is_sound = true;
    _Pragma("unroll 16") for (int token = threadIdx.x; token < width; token += THREADS)
        peak = fmaxf(peak, logits[token]), is_sound &= logits[token] < 3e38f;
    float shared_peak = fmaxf(peak, __shfl_xor_sync(WHOLE_WARP, peak, 1));  // fewer, larger shares are quicker to rank
    shared_peak = fmaxf(shared_peak, __shfl_xor_sync(WHOLE_WARP, shared_peak, 2));
    if (threadIdx.x % 4 == 0) peaks[threadIdx.x / 4] = shared_peak;
    __syncthreads();
    if (threadIdx.x < THREADS / 4 && rank_of(peaks, nullptr, THREADS / 4, threadIdx.x) == LEAST - 1) bound = peaks[threadIdx.x];
    if (!is_sound) atomicAdd(&count, MOST + 1);  // the host must see a NaN
    __syncthreads();
    if (peak >= bound)
        _Pragma("unroll 16") for (int token = threadIdx.x; token < width; token += THREADS)
            if (logits[token] >= bound)
                if (const int at = atomicAdd(&count, 1); at < MOST) tokens[at] = token, values[at] = logits[token];
    __syncthreads();
    const int listed = count <= MOST ? count : 0;
    if (threadIdx.x == 0) table[0] = listed;
    if (threadIdx.x >= listed) return;
    const int rank = rank_of(values, tokens, listed, threadIdx.x);
    table[1 + rank] = tokens[threadIdx.x], ((float *)table)[2 + MOST + rank] = values[threadIdx.x];
}
