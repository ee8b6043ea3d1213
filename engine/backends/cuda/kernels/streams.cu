// Residual streams: see graph/stream_ops.py. `width` is one stream's.

constexpr int STREAMS = 4;

// A block does a row. In its first warp, lane 4s + t and the one 16 further both have C[s, t].
KERNEL(1024) weigh_streams(const float *streams, int width, const float *scale, const float *base, float epsilon, float floor,
                           int iterations, float *out, int out_width) {
    let_next_kernel_start();
    wait_for_inputs();
    streams += (u64)blockIdx.x * STREAMS * width, out += blockIdx.x * out_width;
    float squares = 0;
    for (int at = threadIdx.x; at < STREAMS * width; at += blockDim.x) squares += streams[at] * streams[at];
    const float norm = rsqrtf(block_sum(squares) / (STREAMS * width) + epsilon);
    const int lane = threadIdx.x;
    auto m = [&](int at) { return scale[min(at / STREAMS, 2)] * out[at] * norm + base[at]; };
    if (lane < min(2 * STREAMS, out_width)) out[lane] = lane < STREAMS ? sigmoid(m(lane)) + floor : 2 * sigmoid(m(lane));
    if (lane >= 32 || out_width == STREAMS) return;
    auto sum = [](float x, int step) {
        x += __shfl_xor_sync(WHOLE_WARP, x, step);
        return x + __shfl_xor_sync(WHOLE_WARP, x, 2 * step);
    };
    float c = m(2 * STREAMS + lane % 16);
    c = expf(c - quad_max(c));
    c = c / sum(c, 1) + floor;
    for (int turn = 1; turn < 2 * iterations; turn++) c /= sum(c, turn % 2 ? STREAMS : 1) + floor;
    if (lane < 16) out[2 * STREAMS + lane] = c;
}

// Grid: (columns, rows).
KERNEL(256) read_streams(const float *streams, const float *weights, int weights_width, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (column >= width) return;
    float sum = 0;
    UNROLL for (int s = 0; s < STREAMS; s++)
        sum += (weights ? weights[row * weights_width + s] : 1.0f / STREAMS) * streams[(row * STREAMS + s) * width + column];
    out[row * width + column] = sum;
}

// Grid: (columns, rows).
KERNEL(256) write_streams(const float *x, const float *weights, int weights_width, int mixes, float *streams, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.y, column = blockIdx.x * 256 + threadIdx.x;
    if (column >= width) return;
    weights += row * weights_width, streams += row * STREAMS * width + column;
    float old[STREAMS];
    UNROLL for (int s = 0; s < STREAMS; s++) old[s] = streams[s * width];
    UNROLL for (int t = 0; t < STREAMS; t++) {
        float sum = (mixes ? weights[STREAMS + t] : 2 * sigmoid(weights[weights_width - STREAMS + t])) * x[row * width + column];
        UNROLL for (int s = 0; s < STREAMS; s++) sum += (mixes ? weights[(2 + s) * STREAMS + t] : s == t) * old[s];
        streams[t * width] = sum;
    }
}

// Grid: (streams, rows).
KERNEL(256) gate_streams(const float *queries, const float *value, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 start = ((u64)blockIdx.y * STREAMS + blockIdx.x) * width;
    float s = 0;
    for (int at = threadIdx.x; at < width; at += 256) s += out[start + at] * queries[start + at];
    s = block_sum(s) * rsqrtf(width);
    const float root = sqrtf(fabsf(s) < 1e-6f ? 1e-6f : fabsf(s)), gate = sigmoid(s == 0 ? 0 : s < 0 ? -root : root);
    for (int at = threadIdx.x; at < width; at += 256) out[start + at] = gate * value[(u64)blockIdx.y * width + at];
}
