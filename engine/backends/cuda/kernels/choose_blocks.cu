// An indexer's choice of blocks. Compiled for each number of HEADS, and their SIZE.
// A step's rows take turns at `scores`, which is [the rows from `first_row` on][most_blocks].

// A thread holds a block's key. Grid: (threads that share out the blocks, rows).
KERNEL(128) score_blocks(StepData step, RowCache cache, int first_row, int count, float *scores, int most_blocks,
                         const float4 *queries, const float *weights) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = first_row + blockIdx.y;
    if (row >= step.sizes->rows) return;
    const int blocks = (step.rows[row].position + 1) / cache.block;
    for (int block = blockIdx.x * 128 + threadIdx.x; blocks > count && block < blocks; block += gridDim.x * 128) {
        const uint2 *halves = (const uint2 *)cache.row(step.rows[row], block);
        float4 key[SIZE / 4];
        UNROLL for (int quad = 0; quad < SIZE / 4; quad++) key[quad] = from_halves(halves[quad].x, halves[quad].y);
        float score = 0;
        _Pragma("unroll 2") for (int head = 0; head < HEADS; head++) {
            float product = 0;
            UNROLL for (int quad = 0; quad < SIZE / 4; quad++) product = dot(key[quad], queries[(row * HEADS + head) * (SIZE / 4) + quad], product);
            score += (weights ? weights[row * HEADS + head] : 1) * (product < 0 ? 0 : product);
        }
        scores[(u64)blockIdx.y * most_blocks + block] = score;
    }
}

// Words that sort as the floats do.
DEVICE u32 ordered(float x) {
    const u32 bits = __float_as_uint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

// A block does a row. It finds the lowest score that is chosen, a byte at a time.
KERNEL(256) choose_blocks(StepData step, RowCache cache, int first_row, int count, const float *scores, int most_blocks, float *out) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = first_row + blockIdx.x, thread = threadIdx.x;
    if (row >= step.sizes->rows) return;
    const int blocks = (step.rows[row].position + 1) / cache.block;
    scores += (u64)blockIdx.x * most_blocks, out += (u64)row * (count + 1);
    if (thread == 0) out[count] = 0;
    if (blocks <= count) {
        for (int at = thread; at < count; at += 256) out[at] = at < blocks ? at : 0;
        return;
    }
    __shared__ int counts[256], equal_counts[256];
    u32 least = 0;
    int equals = count;  // still to be chosen among those that start as `least` does
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[thread] = 0;
        __syncthreads();
        for (int block = thread; block < blocks; block += 256)
            if (const u32 own = ordered(scores[block]); (own ^ least) >> shift >> 8 == 0) atomicAdd(counts + (own >> shift & 255), 1);
        __syncthreads();
        int byte = 255;
        while (counts[byte] < equals) equals -= counts[byte--];
        least |= (u32)byte << shift;
        __syncthreads();
    }
    // Each thread lists a run of blocks, after those of the threads before it.
    const int run = (blocks + 255) / 256, first = thread * run, end = min(first + run, blocks);
    int above = 0, equal = 0;
    for (int block = first; block < end; block++) above += ordered(scores[block]) > least, equal += ordered(scores[block]) == least;
    counts[thread] = above, equal_counts[thread] = equal;
    __syncthreads();
    above = equal = 0;
    for (int other = 0; other < thread; other++) above += counts[other], equal += equal_counts[other];
    for (int block = first, at = above + min(equal, equals); block < end; block++) {
        const u32 own = ordered(scores[block]);
        if (own > least || (own == least && equal++ < equals)) out[at++] = block;
        if (!(fabsf(scores[block]) < 3.4e38f)) out[count] = __int_as_float(0x7fffffff);
    }
}
