// What goes into the caches of sparse attention. Each kernel's grid is (columns, rows).

// `out` points to the first value that turns. A thread does a pair.
KERNEL(256) rotate(StepData step, const double *turns, int pairs, int half_split, float magnitude, int heads, int head_size,
                   int block, int is_back, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, head = (blockIdx.x * 256 + threadIdx.x) / pairs, pair = (blockIdx.x * 256 + threadIdx.x) % pairs;
    if (row >= step.sizes->rows || head >= heads) return;
    const double revolutions = step.rows[row].position / block * block * turns[pair];  // a float would lose the phase
    float sine, cosine;
    sincospif((is_back ? -2 : 2) * (float)(revolutions - floor(revolutions)), &sine, &cosine);
    float *first = out + (u64)row * width + head * head_size + (half_split ? pair : 2 * pair), *second = first + (half_split ? pairs : 1);
    const float a = *first * magnitude, b = *second * magnitude;
    *first = a * cosine - b * sine, *second = a * sine + b * cosine;
}

KERNEL(256) store_rows(StepData step, RowCache cache, const float *x, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x, length = step.rows[row].position + 1;
    if (row >= step.sizes->rows || column >= cache.width || length % cache.block) return;
    cache.row(step.rows[row], length / cache.block - 1)[column] = to_half(x[(u64)(row + 1) * width - cache.width + column]);
}

// The softmax is a running one.
KERNEL(256) pool_block(StepData step, RowCache cache, const float *bias, int block, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, own = blockIdx.x * 256 + threadIdx.x, length = step.rows[row].position + 1;
    if (row >= step.sizes->rows || own >= width) return;
    const int gates = cache.width / 2, overlaps = gates == 2 * width;
    float peak = -3e38f, total = 0, sum = 0;
    for (int token = length - (overlaps && length > block ? 2 : 1) * block; length % block == 0 && token < length; token++) {
        const int column = overlaps && token >= length - block ? width + own : own;
        const u16 *cached = cache.row(step.rows[row], token) + column;
        const float gate = bias ? from_half(cached[gates]) + bias[token % block * gates + column] : 0;
        const float higher = fmaxf(peak, gate), kept = expf(peak - higher), weight = expf(gate - higher);
        peak = higher, total = total * kept + weight, sum = sum * kept + weight * from_half(*cached);
    }
    out[(u64)row * width + own] = length % block ? 0 : sum / total;
}

KERNEL(256) convolve_rows(StepData step, RowCache cache, const float *taps, int dilation, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (row >= step.sizes->rows || column >= width) return;
    float sum = 0;
    UNROLL for (int tap = 0; tap < 4; tap++)
        if (const int token = step.rows[row].position - (3 - tap) * dilation; token >= 0)
            sum += taps[4 * column + tap] * from_half(cache.row(step.rows[row], token)[column]);
    out[(u64)row * width + column] += silu(sum);
}
