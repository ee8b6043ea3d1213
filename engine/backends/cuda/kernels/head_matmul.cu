// Each head of some tokens times a matrix of its own, on tensor cores. Each warp has a tile of rows, and all share the
// inputs. Compiled for each FORMAT, TOKEN_TILES (of 8 tokens, in a block) and WARPS.

constexpr int BLOCK_TOKENS = 8 * TOKEN_TILES;

// x is F32 [tokens, heads, columns]. A head has `tiles` tiles. Grid: (tokens, heads * a head's tiles in blocks).
KERNEL(WARPS * 32) multiply_heads(const u8 *weights, int spans, int tiles, const float *x, int tokens, int heads, int columns,
                                  float *out, int out_head_size) {
    let_next_kernel_start();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_token = blockIdx.x * BLOCK_TOKENS;
    const int head = blockIdx.y % heads, tile = blockIdx.y / heads * WARPS + warp;
    weights += ((u64)head * tiles + min(tile, tiles - 1)) * spans * FORMAT::TILE_BYTES;
    FORMAT held[2];
    auto load = [&](int span) {
        UNROLL for (int half = 0; half < 2; half++) held[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    load(0);
    wait_for_inputs();

    // A span of each input as [eighth][quarter], padded against conflicts. It is divided by its unit, so that it fits F16.
    __shared__ uint4 staged[BLOCK_TOKENS][36];
    __shared__ float units[BLOCK_TOKENS];
    float sums[TOKEN_TILES][4] = {};
    for (int span = 0; span < spans; span++) {
        const int column = span * SPAN + lane % 4 * 64 + lane / 4 * 8;
        UNROLL for (int first = 0; first < BLOCK_TOKENS; first += WARPS) {
            const int token = first + warp;
            const float4 *from = (const float4 *)(x + ((u64)(first_token + token) * heads + head) * columns + column);
            const bool is_inside = first_token + token < tokens && column < columns;
            const float4 a = is_inside ? from[0] : float4{}, b = is_inside ? from[1] : float4{};
            auto largest = [](float4 v) { return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))); };
            const float unit = warp_max(fmaxf(largest(a), largest(b))) / 1024 + 1e-30f, inverse = 1 / unit;
            auto halves = [&](float one, float other) { return to_halves(one * inverse, other * inverse); };
            staged[token][lane] = make_uint4(halves(a.x, a.y), halves(a.z, a.w), halves(b.x, b.y), halves(b.z, b.w));
            if (lane == 0) units[token] = unit;
        }
        __syncthreads();
        float products[TOKEN_TILES][4] = {};
        UNROLL for (int j = 0; j < 8; j++) {
            const uint4 upper = held[0].eight(j), lower = held[1].eight(j);
            UNROLL for (int part = 0; part < TOKEN_TILES; part++)
                mma_twice(products[part], upper, lower, staged[part * 8 + lane / 4][4 * j + lane % 4]);
        }
        if (span + 1 < spans) load(span + 1);
        UNROLL for (int at = 0; at < 4 * TOKEN_TILES; at++)
            sums[at / 4][at % 4] += products[at / 4][at % 4] * units[at / 4 * 8 + lane % 4 * 2 + at % 2];
        __syncthreads();
    }

    UNROLL for (int at = 0; at < 4 * TOKEN_TILES; at++) {
        const u64 token = first_token + at / 4 * 8 + lane % 4 * 2 + at % 2, row = tile * TILE_ROWS + at % 4 / 2 * 8 + lane / 4;
        if (token < tokens && tile < tiles) out[(token * heads + head) * out_head_size + row] = sums[at / 4][at % 4];
    }
}
