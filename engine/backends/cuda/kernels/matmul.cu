// From 2 to 64 tokens times quantized weights, on tensor cores. Bound by memory: every weight is read once.
// Compiled for each FORMAT, TOKEN_TILES (of 8 tokens), ROW_TILES (per block) and WARPS (that share out the spans),
// with IS_GATED for such an epilogue, and with MAY_OVERFLOW for an x that has `peaks`.

// Decoding is 15% slower if registers keep a second block off a multiprocessor. Dense weights need them, though.
constexpr int MIN_BLOCKS = TOKEN_TILES == 1 && sizeof(FORMAT) < sizeof(F16) ? 2 : 0;

KERNEL(WARPS * 32, MIN_BLOCKS) matmul(const u8 *weights, const float *bias, int rows, int spans, BufferView x,
                                      int tokens, BufferView out, int first_column, int epilogue, float scale) {
    let_next_kernel_start();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    weights += (u64)blockIdx.x * ROW_TILES * spans * FORMAT::TILE_BYTES;

    FORMAT held[ROW_TILES][2];
    auto load = [&](int span) {
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
            UNROLL for (int half = 0; half < 2; half++)
                held[tile][half].load(weights + (tile * spans + span) * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    if (warp < spans) load(warp);
    wait_for_inputs();
    const auto row_of = [](int token) { return token; };
    const bool has_overflowed = MAY_OVERFLOW && x.has_overflowed<8 * TOKEN_TILES>(tokens, row_of);
    const uint4 *fragments = (const uint4 *)x.data;
    if (has_overflowed) {
        fragments = x.as(FRAGMENTS).rescale_own(tokens, row_of);
        load(min(warp, spans - 1));  // again, so that the above needs no registers beside these
    }

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
    for (int span = warp; span < spans; span += WARPS) {
        UNROLL for (int j = 0; j < 8; j++) {
            uint4 inputs[TOKEN_TILES];
            UNROLL for (int group = 0; group < TOKEN_TILES; group++)
                inputs[group] = TOKEN_TILES > 1 || lane / 4 < tokens ? fragments[((group * spans + span) * 8 + j) * 32 + lane]
                                                                     : make_uint4(0, 0, 0, 0);
            UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
                uint4 upper = held[tile][0].eight(j), lower = held[tile][1].eight(j);
                UNROLL for (int group = 0; group < TOKEN_TILES; group++)
                    mma_twice(sums[tile][group], upper, lower, inputs[group]);
            }
        }
        if (span + WARPS < spans) load(span + WARPS);
    }

    constexpr int PARTS = ROW_TILES * TOKEN_TILES;
    __shared__ float4 partial[PARTS][WARPS][32];
    UNROLL for (int part = 0; part < PARTS; part++) {
        const float(&sum)[4] = sums[part / TOKEN_TILES][part % TOKEN_TILES];
        partial[part][warp][lane] = make_float4(sum[0], sum[1], sum[2], sum[3]);
    }
    __syncthreads();
    for (int part = warp; part < PARTS; part += WARPS) {
        const int tile = blockIdx.x * ROW_TILES + part / TOKEN_TILES, row = tile * TILE_ROWS + lane / 4;
        const int token = part % TOKEN_TILES * 8 + lane % 4 * 2;
        if (token >= tokens) continue;
        float sum[2][2] = {};  // [upper or lower row][token]
        UNROLL for (int from = 0; from < WARPS; from++) {
            float4 v = partial[part][from][lane];
            sum[0][0] += v.x, sum[0][1] += v.y, sum[1][0] += v.z, sum[1][1] += v.w;
        }
        const int count = min(2, tokens - token), column = tile * 8 + lane / 4;
        UNROLL for (int next = 0; next < 2; next++) {
            const float factor = has_overflowed && next < count ? scale * x.unit(token + next) : scale;
            UNROLL for (int half = 0; half < 2; half++) sum[half][next] = sum[half][next] * factor + (bias ? bias[row + 8 * half] : 0);
            if (IS_GATED) sum[0][next] = gated(sum[0][next], sum[1][next], epilogue - GATED);
        }
        if (IS_GATED && column < out.width)
            out.store_all([&](auto put) {
                UNROLL for (int next = 0; next < 2; next++)
                    if (next < count) put(token + next, column, sum[0][next]);
            });
        UNROLL for (int at = 0; at < 4 * !IS_GATED; at++) {
            const int half = at % 2, next = at / 2;
            float *to = (float *)out.data + (u64)(token + next) * out.width + first_column + row + 8 * half;
            if (next >= count || row + 8 * half >= rows) continue;
            if (epilogue == ACCUMULATE) atomicAdd(to, sum[half][next]);  // nobody else adds, but this need not wait for a load
            else *to = sum[half][next];
        }
    }
}
