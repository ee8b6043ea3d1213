// Many tokens times quantized weights, on Hopper's warpgroup instructions. Weights become F16 only in registers.
// Compiled for sm_90a, and for each FORMAT, TOKEN_TILES, WARPS (in fours; a tile of rows each) and STAGES.
//
// The instructions read tokens from shared memory. A plain copy brings in a slab of them, since `arrange` in rowwise.cu
// has put them in the order that is needed.

constexpr int TILE_TOKENS = 128, SLAB_TOKEN_BYTES = SPAN;

#define FOUR_SUMS(n) "+f"(c[n]), "+f"(c[n + 1]), "+f"(c[n + 2]), "+f"(c[n + 3])
#define SIXTEEN_SUMS(n) FOUR_SUMS(n), FOUR_SUMS(n + 4), FOUR_SUMS(n + 8), FOUR_SUMS(n + 12)

// As sixteen of `mma` side by side, for four warps, but it only starts the work. `b` is the address of two pairs.
DEVICE void start_mma(float (&c)[64], uint2 upper, uint2 lower, u32 b) {
    constexpr u64 NEXT_PAIR = 8, NEXT_TOKENS = 8 * SLAB_PAIRS;  // like the address, in units of 16 bytes
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,"
                 "%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"
                 : SIXTEEN_SUMS(0), SIXTEEN_SUMS(16), SIXTEEN_SUMS(32), SIXTEEN_SUMS(48)
                 : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "l"(NEXT_TOKENS << 32 | NEXT_PAIR << 16 | b));
}

// `tokens` is a multiple of 64. Shared memory holds STAGES slabs of the block's tokens. `x` gives the slabs' units.
// Grid: (tokens, rows).
KERNEL(WARPS * 32, 1) multiply(const u8 *weights, const float *bias, int rows, int spans, const u8 *slabs, int tokens,
                               BufferView x, BufferView out, int first_column, int epilogue, float scale) {
    let_next_kernel_start();
    constexpr int BLOCK_TOKENS = TOKEN_TILES * TILE_TOKENS, STAGE_BYTES = BLOCK_TOKENS * SLAB_TOKEN_BYTES;
    extern __shared__ __align__(128) u8 stages[];
    __shared__ Barrier filled[STAGES], emptied[STAGES];
    const int lane = threadIdx.x % 32, tile = blockIdx.y * WARPS + threadIdx.x / 32;
    const int first_token = blockIdx.x * BLOCK_TOKENS, own_tokens = min(BLOCK_TOKENS, tokens - first_token);
    const u32 first_stage = __cvta_generic_to_shared(stages);
    weights += (u64)min(tile, (rows - 1) / TILE_ROWS) * spans * FORMAT::TILE_BYTES;

    FORMAT held[2], next[2];
    auto load = [&](int span) {
        UNROLL for (int half = 0; half < 2; half++) next[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    auto fetch = [&](int slab) {
        if (threadIdx.x || slab >= 2 * spans) return;
        if (slab >= STAGES) emptied[slab % STAGES].wait(slab / STAGES - 1);
        filled[slab % STAGES].arrive_with_copy(first_stage + slab % STAGES * STAGE_BYTES,
                                               slabs + ((u64)slab * tokens + first_token) * SLAB_TOKEN_BYTES,
                                               own_tokens * SLAB_TOKEN_BYTES);
    };
    load(0);
    if (threadIdx.x < STAGES) filled[threadIdx.x].prepare(1), emptied[threadIdx.x].prepare(WARPS);
    publish_shared();
    __syncthreads();
    wait_for_inputs();
    for (int slab = 0; slab < STAGES - 1; slab++) fetch(slab);
    const bool has_overflowed = x.has_overflowed<BLOCK_TOKENS>(own_tokens, [&](int token) { return first_token + token; });

    float sums[TOKEN_TILES][64] = {};
    for (int span = 0; span < spans; span++) {
        held[0] = next[0], held[1] = next[1];
        if (span + 1 < spans) load(span + 1);
        UNROLL for (int j = 0; j < 8; j++) {
            const int slab = 2 * span + j / 4;
            const uint4 upper = held[0].eight(j), lower = held[1].eight(j);
            if (j % 4 == 0) filled[slab % STAGES].wait(slab / STAGES);
            const u32 b = (first_stage + slab % STAGES * STAGE_BYTES) / 16 + j % 4 * 32;
            begin_products();
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int part = 0; part < TOKEN_TILES; part++)
                    start_mma(sums[part], half_of(upper, half), half_of(lower, half), b + half * 16 + part * TILE_TOKENS * SLAB_PAIRS);
            end_products();
            finish_all_but<1>();
            if (j % 4 == 0 && slab && lane == 0) emptied[(slab - 1) % STAGES].arrive();
            if (j % 4 == 2) fetch(slab + STAGES - 1);  // a little later, so as not to wait for the other warps
        }
    }
    finish_all_but<0>();
    UNROLL for (int part = 0; part < TOKEN_TILES; part++)
        UNROLL for (int at = 0; at < 64; at++) asm volatile("" : "+f"(sums[part][at])::"memory");  // none is read sooner

    const int row = tile * TILE_ROWS + lane / 4;
    if (row >= rows) return;
    const float biases[2] = {bias ? bias[row] : 0, bias ? bias[row + 8] : 0};
    auto for_each_sum = [&](auto visit) {
        UNROLL for (int first = 0; first < BLOCK_TOKENS; first += 64)
            if (first < own_tokens)  // the others' sums are of whatever was in shared memory
                UNROLL for (int at = 0; at < 16; at++) {
                    float *sum = sums[first / TILE_TOKENS] + first % TILE_TOKENS / 2 + at / 2 * 4 + at % 2;
                    visit(first_token + first + at / 2 * 8 + lane % 4 * 2 + at % 2, sum[0], sum[2]);
                }
    };
    if (has_overflowed) for_each_sum([&](int token, float &upper, float &lower) { upper *= x.unit(token), lower *= x.unit(token); });
    auto for_each_token = [&](auto visit) {
        for_each_sum([&](int token, float upper, float lower) { visit(token, upper * scale + biases[0], lower * scale + biases[1]); });
    };
    if (epilogue >= GATED) {
        const int column = tile * 8 + lane / 4;
        if (column >= out.width) return;
        return out.as(out.layout == FLOATS ? FLOATS : HALVES).store_all([&](auto put) {
            for_each_token([&](int token, float gate, float up) { put(token, column, gated(gate, up, epilogue - GATED)); });
        });
    }
    for_each_token([&](int token, float upper, float lower) {
        float *to = (float *)out.data + (u64)token * out.width + first_column + row;
        store_two_rows(to, upper, lower, row + 8 < rows, epilogue);
    });
}
