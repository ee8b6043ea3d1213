// As experts.cu, for a prompt, where an expert has many jobs. Each warp has rows of its own, and all share the inputs.
// Compiled for each FORMAT, ACTIVATION, TOKEN_TILES (of 8 jobs, in a group) and WARPS (a tile of rows each).

constexpr int GROUP_SIZE = 8 * TOKEN_TILES;

// Grid: (an expert's tiles in blocks, groups).
KERNEL(WARPS * 32) multiply_experts(const u8 *weights, int spans, Affine affine, const int2 *groups, const int *members,
                                    BufferView x, int jobs_per_input, BufferView out, int first_column, int epilogue, int tiles) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.y >= groups[0].x) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tile = blockIdx.x * WARPS + warp;
    weights += ((u64)groups[1 + blockIdx.y].x * tiles + min(tile, tiles - 1)) * spans * FORMAT::TILE_BYTES;
    members += blockIdx.y * GROUP_SIZE;
    const auto row_of = [&](int member) { return members[member] < 0 ? -1 : members[member] / jobs_per_input; };

    __shared__ uint4 staged[GROUP_SIZE][36];  // a span of each input as [eighth][quarter], padded against conflicts
    __shared__ int inputs[GROUP_SIZE];        // where each begins in x, in eights
    for (int member = threadIdx.x; member < GROUP_SIZE; member += WARPS * 32) inputs[member] = row_of(member) < 0 ? -1 : x.index(row_of(member), 0) / 8;
    const bool has_overflowed = x.has_overflowed<GROUP_SIZE>(GROUP_SIZE, row_of);
    const uint4 *halves = has_overflowed ? x.rescale_own(GROUP_SIZE, row_of) : (const uint4 *)x.data;
    const bool is_half_empty = members[GROUP_SIZE / 2] < 0;

    float sums[TOKEN_TILES][4] = {};
    for (int span = 0; span < spans; span++) {
        FORMAT held[2];
        UNROLL for (int half = 0; half < 2; half++) held[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
        if (span + 1 < spans)
            for (int at = lane * 128; at < FORMAT::TILE_BYTES; at += 32 * 128) prefetch(weights + (span + 1) * FORMAT::TILE_BYTES + at);
        const int column = span * SPAN + lane % 4 * 64 + lane / 4 * 8;
        const uint4 *from = halves + x.index(0, column) / 8;
        __syncthreads();
        UNROLL for (int first = 0; first < GROUP_SIZE; first += WARPS) {
            const int input = inputs[first + warp];
            staged[first + warp][lane] = input >= 0 && column < x.width ? from[input] : make_uint4(0, 0, 0, 0);
        }
        __syncthreads();
        auto multiply = [&](int parts) {
            UNROLL for (int j = 0; j < 8; j++) {
                const uint4 upper = held[0].eight(j), lower = held[1].eight(j);
                UNROLL for (int part = 0; part < parts; part++)
                    mma_twice(sums[part], upper, lower, staged[part * 8 + lane / 4][4 * j + lane % 4]);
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
    if (affine.scales || affine.biases) {
        const float4 line = affine.of(groups[1 + blockIdx.y].y, tile, tiles);
        for_each_job([&](int, float &upper, float &lower) { upper = upper * line.x + line.z, lower = lower * line.y + line.w; });
    }
    if (epilogue == ACTIVATED)
        return out.as(HALVES).store_all([&](auto put) {
            for_each_job([&](int job, float upper, float lower) {
                const int column = tile * TILE_ROWS + lane / 4;
                put(job, column, activate(upper, ACTIVATION)), put(job, column + 8, activate(lower, ACTIVATION));
            });
        });
    if (epilogue >= GATED)
        return out.as(HALVES).store_all([&](auto put) {
            for_each_job([&](int job, float gate, float up) { put(job, tile * 8 + lane / 4, gated(gate, up, ACTIVATION)); });
        });
    for_each_job([&](int job, float upper, float lower) {
        float *to = (float *)out.data + (u64)job * out.width + first_column + tile * TILE_ROWS + lane / 4;
        to[0] = upper, to[8] = lower;
    });
}
