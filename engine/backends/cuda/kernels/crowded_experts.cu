// As experts.cu, for a prompt, where an expert has many jobs. Each warp has rows of its own, and all share the inputs.
// Compiled for each FORMAT, TOKEN_TILES (a crew is 8 of them) and WARPS (a tile of rows each).

constexpr int CREW = 8 * TOKEN_TILES;

// Grid: (an expert's tiles in blocks, crews).
KERNEL(WARPS * 32) multiply_experts(const u8 *weights, int spans, const int *crews, const int *members, Sink x,
                                    int jobs_per_input, Sink out, int first_column, int epilogue, int tiles) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.y >= crews[0]) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tile = blockIdx.x * WARPS + warp;
    weights += ((u64)crews[1 + blockIdx.y] * tiles + min(tile, tiles - 1)) * spans * FORMAT::TILE_BYTES;
    members += blockIdx.y * CREW;
    const auto row_of = [&](int seat) { return members[seat] < 0 ? -1 : members[seat] / jobs_per_input; };

    __shared__ uint4 staged[CREW][36];  // a span of each input as [eighth][quarter], padded against conflicts
    __shared__ int inputs[CREW];        // where each begins in x, in eights
    for (int seat = threadIdx.x; seat < CREW; seat += WARPS * 32) inputs[seat] = row_of(seat) < 0 ? -1 : x.index(row_of(seat), 0) / 8;
    const bool has_overflowed = x.has_overflowed<CREW>(CREW, row_of);
    const uint4 *halves = has_overflowed ? x.rescale_own(CREW, row_of) : (const uint4 *)x.data;
    const bool is_half_empty = members[CREW / 2] < 0;

    float sums[TOKEN_TILES][4] = {};
    for (int span = 0; span < spans; span++) {
        FORMAT held[2];
        UNROLL for (int half = 0; half < 2; half++) held[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
        if (span + 1 < spans)
            for (int at = lane * 128; at < FORMAT::TILE_BYTES; at += 32 * 128) prefetch(weights + (span + 1) * FORMAT::TILE_BYTES + at);
        const int column = span * SPAN + lane % 4 * 64 + lane / 4 * 8;
        const uint4 *from = halves + x.index(0, column) / 8;
        __syncthreads();
        UNROLL for (int first = 0; first < CREW; first += WARPS) {
            const int input = inputs[first + warp];
            staged[first + warp][lane] = input >= 0 && column < x.width ? from[input] : make_uint4(0, 0, 0, 0);
        }
        __syncthreads();
        auto multiply = [&](int groups) {
            UNROLL for (int j = 0; j < 8; j++) {
                const uint4 upper = held[0].eight(j), lower = held[1].eight(j);
                UNROLL for (int group = 0; group < groups; group++)
                    mma_twice(sums[group], upper, lower, staged[group * 8 + lane / 4][4 * j + lane % 4]);
            }
        };
        is_half_empty ? multiply(TOKEN_TILES / 2) : multiply(TOKEN_TILES);
    }

    if (tile >= tiles) return;
    auto for_each_job = [&](auto visit) {
        UNROLL for (int at = 0; at < 2 * TOKEN_TILES; at++) {
            const int job = members[at / 2 * 8 + lane % 4 * 2 + at % 2];
            if (job >= 0) visit(job, sums[at / 2][at % 2], sums[at / 2][2 + at % 2]);
        }
    };
    if (has_overflowed)
        for_each_job([&](int job, float &upper, float &lower) { upper *= x.unit(job / jobs_per_input), lower *= x.unit(job / jobs_per_input); });
    if (epilogue == GATED)
        return out.as(HALVES).store_all([&](auto put) {
            for_each_job([&](int job, float gate, float up) { put(job, tile * 8 + lane / 4, silu(gate) * up); });
        });
    for_each_job([&](int job, float upper, float lower) {
        float *to = (float *)out.data + (u64)job * out.width + first_column + tile * TILE_ROWS + lane / 4;
        to[0] = upper, to[8] = lower;
    });
}
