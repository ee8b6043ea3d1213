// A prompt's attention on any card's tensor cores: see prompt_tiles.cuh. Pages pass through shared memory as F16.
// A warp takes QUERY_TILES times 16 queries, and so reads each fragment once for all of them.

constexpr int QUERY_TILES = HEAD_SIZE <= 128 ? 2 : 1, WARPS = PROMPT_QUERIES / 16 / QUERY_TILES, PAGE_FRAGMENTS = 4 * STEPS;

KERNEL(32 * WARPS, QUERY_TILES) attend_prompt(Heads heads, StepData step, float scale, const float *sink_logits, BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    PromptTile tile;
    if (!tile.find(heads, step)) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    extern __shared__ __align__(128) u8 shared[];
    const auto stages = (uint4(*)[PAGE_FRAGMENTS][32])shared;  // two: one is filled while the other is read

    int next_page = tile.page(tile.first_page);
    auto fill = [&](int stage, int index) {
        const u16 *page = heads.keys(next_page, blockIdx.x);
        next_page = tile.page(index + 1);
#if __CUDA_ARCH__ >= 800 && !KEY_BITS
        UNROLL for (int first = 0; first < PAGE_FRAGMENTS; first += WARPS)
            if (first + WARPS <= PAGE_FRAGMENTS || first + warp < PAGE_FRAGMENTS)
                start_copy(&stages[stage][first + warp][lane], (const uint4 *)page + 32 * first + threadIdx.x);
#else
        constexpr int SHARE = (2 * STEPS + WARPS - 1) / WARPS;
        KeyPiece keys[SHARE];
        ValuePiece values[SHARE];
        auto part_of = [&](int own) { return min(warp * SHARE + own, 2 * STEPS - 1); };
        UNROLL for (int own = 0; own < SHARE; own++) keys[own].load(page, part_of(own)), values[own].load(page, part_of(own));
        UNROLL for (int own = 0; own < SHARE; own++)
            stages[stage][part_of(own)][lane] = keys[own].fragment(), stages[stage][2 * STEPS + part_of(own)][lane] = values[own].fragment();
#endif
    };
    fill(0, tile.first_page);

    Softmax softmax[QUERY_TILES];
    uint4 held_queries[STEPS];  // of each step. Registers have no room for a second tile's
    const auto spare_queries = (uint4(*)[32 * WARPS])(stages + 2);
    auto query = [&](int m, int k) -> uint4 & { return m ? spare_queries[k][threadIdx.x] : held_queries[k]; };
    UNROLL for (int m = 0; m < QUERY_TILES; m++) {
        const int first = 16 * (warp * QUERY_TILES + m);
        softmax[m].begin(tile, first, sink_logits);
        UNROLL for (int k = 0; k < STEPS; k++) {
            float4 v[2];
            UNROLL for (int half = 0; half < 2; half++)
                v[half] = ((const float4 *)heads.head(tile.first_row + tile.later(first, half), tile.head(first, half)))[4 * k + lane % 4];
            query(m, k) = make_uint4(to_halves(v[0].x, v[0].y), to_halves(v[1].x, v[1].y), to_halves(v[0].z, v[0].w), to_halves(v[1].z, v[1].w));
        }
    }

    scale *= LOG2_E;
    float sums[QUERY_TILES][2 * STEPS][4] = {};
    for (int index = tile.first_page, stage = 0; index <= tile.last_page; index++, stage ^= 1) {
        finish_copies();
        __syncthreads();
        if (index < tile.last_page) fill(stage ^ 1, index + 1);

        float scores[QUERY_TILES][4][4] = {};
        UNROLL for (int k = 0; k < STEPS; k++) {
            uint4 a[QUERY_TILES];
            UNROLL for (int m = 0; m < QUERY_TILES; m++) a[m] = query(m, k);
            UNROLL for (int side = 0; side < 2; side++) {
                const uint4 b = stages[stage][2 * k + side][lane];
                UNROLL for (int at = 0; at < 2 * QUERY_TILES; at++) {
                    const uint4 own = a[at / 2];
                    mma(scores[at / 2][2 * side + at % 2], make_uint2(own.x, own.z), make_uint2(own.y, own.w), half_of(b, at % 2));
                }
            }
        }
#if KEY_BITS || __CUDA_ARCH__ < 800
        for (int line = threadIdx.x * LINE_HALVES; line < HEAD_PAGE_HALVES; line += 32 * WARPS * LINE_HALVES)
            prefetch_nearby(heads.keys(next_page, blockIdx.x) + line);
#endif
        u32 weights[QUERY_TILES][4][2];
        UNROLL for (int m = 0; m < QUERY_TILES; m++)
            softmax[m].weigh(scores[m], index * PAGE_TOKENS, [&](int n) { return 8 * n + lane % 4 * 2; }, scale, weights[m], sums[m]);
        UNROLL for (int part = 0; part < 2 * STEPS; part++) {
            const uint4 b = stages[stage][2 * STEPS + part][lane];
            UNROLL for (int at = 0; at < 2 * QUERY_TILES; at++) {
                const auto w = weights[at % QUERY_TILES] + at / QUERY_TILES * 2;
                mma(sums[at % QUERY_TILES][part], make_uint2(w[0][0], w[1][0]), make_uint2(w[0][1], w[1][1]), half_of(b, at / QUERY_TILES));
            }
        }
    }
    UNROLL for (int m = 0; m < QUERY_TILES; m++) softmax[m].finish(tile, 16 * (warp * QUERY_TILES + m), sums[m], out);
}
