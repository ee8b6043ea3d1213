// From 9 to 64 tokens times quantized weights. With so many, fetching the tokens can cost more than the weights. So a
// block's warps, each with ROW_TILES tiles of rows, share them in shared memory. A matrix with too few rows to fill the
// GPU that way has its spans split over several blocks, of which the last to finish adds up their sums, in order.
// Compiled for each FORMAT and TOKEN_TILES (of 8 tokens), and with MAY_OVERFLOW as for matmul.cu.
// For a gated epilogue, IS_GATED is one more than the Activation.

constexpr int THREADS = 32 * WARPS, PARTS = ROW_TILES * TOKEN_TILES, SPAN_VECTORS = 8 * 32;

// `partials` is [blocks][splits][PARTS][THREADS]. `arrivals` counts each block's splits, and is left at zero.
// Grid: (splits, blocks).
KERNEL(THREADS, MIN_BLOCKS) matmul(const u8 *weights, const float *bias, int rows, int spans, BufferView x, int tokens,
                                   BufferView out, int first_column, int epilogue, float scale, float4 *partials, int *arrivals) {
    let_next_kernel_start();
    const int lane = threadIdx.x % 32, first_tile = (blockIdx.y * WARPS + threadIdx.x / 32) * ROW_TILES;
    const int splits = gridDim.x, first_span = spans * blockIdx.x / splits, end_span = spans * (blockIdx.x + 1) / splits;
    weights += (u64)min(first_tile, (rows - 1) / TILE_ROWS / ROW_TILES * ROW_TILES) * spans * FORMAT::TILE_BYTES;

    FORMAT held[DEPTH][ROW_TILES][2];
    auto load = [&](int slot, int span) {
        UNROLL for (int at = 0; at < 2 * ROW_TILES; at++)
            if (span < end_span) held[slot][at / 2][at % 2].load(weights + (at / 2 * spans + span) * FORMAT::TILE_BYTES, at % 2 * 32 + lane);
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

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
    for (int first = first_span; first < end_span; first += DEPTH)
        UNROLL for (int slot = 0; slot < DEPTH; slot++) {
            const int span = first + slot;
            if (span >= end_span) break;
            finish_copies();
            __syncthreads();
            if (span + 1 < end_span) fill(span + 1);
            UNROLL for (int j = 0; j < 8; j++) {
                uint4 halves[ROW_TILES][2];
                UNROLL for (int at = 0; at < 2 * ROW_TILES; at++) halves[at / 2][at % 2] = held[slot][at / 2][at % 2].eight(j);
                UNROLL for (int group = 0; group < TOKEN_TILES; group++) {
                    const uint4 inputs = stages[span % 2][group][32 * j + lane];
                    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) mma_twice(sums[tile][group], halves[tile][0], halves[tile][1], inputs);
                }
            }
            load(slot, span + DEPTH);
        }

    if (splits > 1) {
        partials += (u64)blockIdx.y * splits * PARTS * THREADS + threadIdx.x;
        UNROLL for (int part = 0; part < PARTS; part++) {
            float(&sum)[4] = sums[part / TOKEN_TILES][part % TOKEN_TILES];
            partials[(blockIdx.x * PARTS + part) * THREADS] = make_float4(sum[0], sum[1], sum[2], sum[3]);
            sum[0] = sum[1] = sum[2] = sum[3] = 0;
        }
        __syncthreads();
        int &arrived = *(int *)shared;
        if (threadIdx.x == 0) __threadfence(), arrived = atomicAdd(arrivals + blockIdx.y, 1) + 1, __threadfence();
        __syncthreads();
        if (arrived < splits) return;
        if (threadIdx.x == 0) arrivals[blockIdx.y] = 0;
        _Pragma("unroll 2") for (int split = 0; split < splits; split++)
            UNROLL for (int part = 0; part < PARTS; part++) {
                float(&sum)[4] = sums[part / TOKEN_TILES][part % TOKEN_TILES];
                const float4 v = __ldcg(partials + (split * PARTS + part) * THREADS);
                sum[0] += v.x, sum[1] += v.y, sum[2] += v.z, sum[3] += v.w;
            }
    }

    // `visit` gets (a token, a tile, the sums of this thread's upper and lower row there).
    auto for_each_sum = [&](auto visit) {
        UNROLL for (int at = 0; at < 2 * PARTS; at++) {
            float(&sum)[4] = sums[at / 2 / TOKEN_TILES][at / 2 % TOKEN_TILES];
            const int token = at / 2 % TOKEN_TILES * 8 + lane % 4 * 2 + at % 2, tile = first_tile + at / 2 / TOKEN_TILES;
            if (tile * TILE_ROWS + lane / 4 < rows) visit(token, tile, sum[at % 2], sum[2 + at % 2]);
        }
    };
    if (has_overflowed) for_each_sum([&](int token, int, float &upper, float &lower) { upper *= x.unit(token), lower *= x.unit(token); });
    for_each_sum([&](int, int, float &upper, float &lower) { upper *= scale, lower *= scale; });
    if (bias) for_each_sum([&](int, int tile, float &upper, float &lower) { upper += bias[tile * TILE_ROWS + lane / 4], lower += bias[tile * TILE_ROWS + lane / 4 + 8]; });
    if (IS_GATED) {
        for_each_sum([&](int, int, float &gate, float up) { gate = gated(gate, up, IS_GATED - 1); });
        return out.as(out.layout == FLOATS ? FLOATS : FRAGMENTS).store_all([&](auto put) {
            for_each_sum([&](int token, int tile, float value, float) {
                if (tile * 8 + lane / 4 < out.width) put(token, tile * 8 + lane / 4, value);
            });
        });
    }
    for_each_sum([&](int token, int tile, float upper, float lower) {
        const int row = tile * TILE_ROWS + lane / 4;
        float *to = (float *)out.data + (u64)token * out.width + first_column + row;
        if (epilogue == ACCUMULATE) {  // nobody else adds, but this need not wait for a load
            atomicAdd(to, upper);
            if (row + 8 < rows) atomicAdd(to + 8, lower);
        } else {
            to[0] = upper;
            if (row + 8 < rows) to[8] = lower;
        }
    });
}
