// 32 or 64 tokens times quantized weights. With so many, fetching the tokens can cost more than the weights. So a
// block's warps, each with a tile of rows, share them in shared memory. A matrix with too few rows to fill the
// GPU that way has its spans split over several blocks, of which the last to finish adds up their sums, in order.
// Compiled for each FORMAT and TOKEN_TILES (of 8 tokens), and with MAY_OVERFLOW as for matmul.cu.
// For a gated epilogue, GATING is one more than the Activation, and HALF_LAYOUT is that of an F16 result.

constexpr int WARPS = 4, THREADS = 32 * WARPS, SPAN_VECTORS = 8 * 32;
constexpr int DEPTH = 2;  // spans of weights in registers, or on their way there

// `partials` is [blocks][splits][TOKEN_TILES][THREADS]. `arrivals` counts each block's splits, and is left at zero.
// Grid: (splits, blocks).
KERNEL(THREADS, 3) matmul(const u8 *weights, const float *bias, int rows, int spans, BufferView x, int tokens,
                                   BufferView out, int first_column, int epilogue, float scale, float4 *partials, int *arrivals) {
    let_next_kernel_start();
    const int lane = threadIdx.x % 32, tile = blockIdx.y * WARPS + threadIdx.x / 32;
    const int splits = gridDim.x, first_span = spans * blockIdx.x / splits, end_span = spans * (blockIdx.x + 1) / splits;
    weights += (u64)min(tile, (rows - 1) / TILE_ROWS) * spans * FORMAT::TILE_BYTES;

    FORMAT held[DEPTH][2];
    auto load = [&](int slot, int span) {
        UNROLL for (int half = 0; half < 2; half++)
            if (span < end_span) held[slot][half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    UNROLL for (int slot = 0; slot < DEPTH; slot++) load(slot, first_span + slot);
    wait_for_inputs();

    extern __shared__ __align__(128) u8 shared[];
    const auto stages = (uint4(*)[TOKEN_TILES][SPAN_VECTORS])shared;  // two: one is filled while the other is read
    const uint4 *fragments = (const uint4 *)x.data;
    auto fill = [&](int span) {
        UNROLL for (int first = 0; first < TOKEN_TILES * SPAN_VECTORS; first += THREADS) {
            const int group = first / SPAN_VECTORS, at = first % SPAN_VECTORS + threadIdx.x;
            start_copy(&stages[span % 2][group][at], fragments + (group * spans + span) * SPAN_VECTORS + at);
        }
    };
    fill(first_span);
    const auto row_of = [](int token) { return token; };
    const bool has_overflowed = MAY_OVERFLOW && x.has_overflowed<8 * TOKEN_TILES>(tokens, row_of);
    if (has_overflowed) {
        finish_copies();
        fragments = x.as(FRAGMENTS).rescale_own(tokens, row_of), fill(first_span);
    }

    float sums[TOKEN_TILES][4] = {};
    for (int first = first_span; first < end_span; first += DEPTH)
        UNROLL for (int slot = 0; slot < DEPTH; slot++) {
            const int span = first + slot;
            if (span >= end_span) break;
            finish_copies();
            __syncthreads();
            if (span + 1 < end_span) fill(span + 1);
            UNROLL for (int j = 0; j < 8; j++) {
                const uint4 upper = held[slot][0].eight(j), lower = held[slot][1].eight(j);
                UNROLL for (int part = 0; part < TOKEN_TILES; part++) mma_twice(sums[part], upper, lower, stages[span % 2][part][32 * j + lane]);
            }
            load(slot, span + DEPTH);
        }

    if (splits > 1) {
        partials += (u64)blockIdx.y * splits * TOKEN_TILES * THREADS + threadIdx.x;
        UNROLL for (int part = 0; part < TOKEN_TILES; part++) {
            float(&sum)[4] = sums[part];
            partials[(blockIdx.x * TOKEN_TILES + part) * THREADS] = make_float4(sum[0], sum[1], sum[2], sum[3]);
            sum[0] = sum[1] = sum[2] = sum[3] = 0;
        }
        __syncthreads();
        int &arrived = *(int *)shared;
        if (threadIdx.x == 0) __threadfence(), arrived = atomicAdd(arrivals + blockIdx.y, 1) + 1, __threadfence();
        __syncthreads();
        if (arrived < splits) return;
        if (threadIdx.x == 0) arrivals[blockIdx.y] = 0;
        _Pragma("unroll 2") for (int split = 0; split < splits; split++)
            UNROLL for (int part = 0; part < TOKEN_TILES; part++) {
                float(&sum)[4] = sums[part];
                const float4 v = __ldcg(partials + (split * TOKEN_TILES + part) * THREADS);
                sum[0] += v.x, sum[1] += v.y, sum[2] += v.z, sum[3] += v.w;
            }
    }

    const int row = tile * TILE_ROWS + lane / 4, column = tile * 8 + lane / 4;
    if (row >= rows || (GATING && column >= out.width)) return;
    // `visit` gets a token, and the sums of this thread's upper and lower row for it.
    auto for_each_sum = [&](auto visit) {
        UNROLL for (int at = 0; at < 2 * TOKEN_TILES; at++) visit(at / 2 * 8 + lane % 4 * 2 + at % 2, sums[at / 2][at % 2], sums[at / 2][2 + at % 2]);
    };
    if (has_overflowed) for_each_sum([&](int token, float &upper, float &lower) { upper *= x.unit(token), lower *= x.unit(token); });
    const float biases[2] = {bias ? bias[row] : 0, bias ? bias[row + 8] : 0};
    for_each_sum([&](int, float &upper, float &lower) { upper = upper * scale + biases[0], lower = lower * scale + biases[1]; });
    if (GATING) {
        for_each_sum([&](int, float &gate, float up) { gate = gated(gate, up, GATING - 1); });
        return out.as(out.layout == FLOATS ? FLOATS : HALF_LAYOUT).store_all([&](auto put) {
            for_each_sum([&](int token, float value, float) { put(token, column, value); });
        });
    }
    for_each_sum([&](int token, float upper, float lower) {
        float *to = (float *)out.data + (u64)token * out.width + first_column + row;
        store_two_rows(to, upper, lower, row + 8 < rows, epilogue);
    });
}
