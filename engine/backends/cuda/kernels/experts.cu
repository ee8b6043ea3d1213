// The jobs of one expert group (see routing.cu) times 16 rows of their expert, on tensor cores.
// Compiled for each FORMAT, ACTIVATION, TOKEN_TILES (of 8 jobs, in a group) and WARPS (that share out the spans),
// with MAY_OVERFLOW for an x that has `peaks`, and with IS_AFFINE for experts that have scales or biases.

// Row job / jobs_per_input of x is a job's input, and row `job` of `out` its result. Grid: (an expert's tiles, groups).
KERNEL(WARPS * 32) multiply_experts(const u8 *weights, int spans, Affine affine, const int2 *groups, const int *members,
                                    BufferView x, int jobs_per_input, BufferView out, int first_column, int epilogue) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.y >= groups[0].x) return;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    weights += ((u64)groups[1 + blockIdx.y].x * gridDim.x + blockIdx.x) * spans * FORMAT::TILE_BYTES;
    members += blockIdx.y * 8 * TOKEN_TILES;

    FORMAT held[2];
    auto load = [&](int span) {
        UNROLL for (int half = 0; half < 2; half++) held[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    float sums[TOKEN_TILES][4] = {};
    u32 peaks = 0;
    auto multiply = [&](const uint4 *halves) {
        if (warp < spans) load(warp);
        const uint4 *inputs[TOKEN_TILES];
        UNROLL for (int part = 0; part < TOKEN_TILES; part++) {
            const int job = members[part * 8 + lane / 4];
            inputs[part] = job < 0 ? nullptr : halves + x.index(job / jobs_per_input, lane % 4 * 64) / 8;
            if (MAY_OVERFLOW && job >= 0) peaks |= x.peaks[job / jobs_per_input];
        }
        const int eighth_stride = x.index(0, 8) / 8, span_stride = x.index(0, SPAN) / 8;
        for (int span = warp; span < spans; span += WARPS) {
            UNROLL for (int j = 0; j < 8; j++) {
                const uint4 upper = held[0].eight(j), lower = held[1].eight(j);
                const bool is_inside = span * SPAN + lane % 4 * 64 + 8 * j < x.width;
                UNROLL for (int part = 0; part < TOKEN_TILES; part++)
                    mma_twice(sums[part], upper, lower,
                              inputs[part] && is_inside ? inputs[part][span * span_stride + j * eighth_stride]
                                                         : make_uint4(0, 0, 0, 0));
            }
            if (span + WARPS < spans) load(span + WARPS);
        }
    };
    // Overflow is rare, so the product is done again after it. Asking first would hold up the loads of the inputs.
    multiply((const uint4 *)x.data);
    const bool has_overflowed = MAY_OVERFLOW && __any_sync(WHOLE_WARP, peaks);
    if (has_overflowed) {
        UNROLL for (int at = 0; at < 4 * TOKEN_TILES; at++) sums[at / 4][at % 4] = 0;
        multiply(x.rescale_own(8 * TOKEN_TILES, [&](int member) { return members[member] < 0 ? -1 : members[member] / jobs_per_input; }));
    }

    const float4 line = IS_AFFINE ? affine.of(groups[1 + blockIdx.y].y, blockIdx.x, gridDim.x) : float4{};
    __shared__ float4 partial[TOKEN_TILES][WARPS][32];
    UNROLL for (int part = 0; part < TOKEN_TILES; part++)
        partial[part][warp][lane] = make_float4(sums[part][0], sums[part][1], sums[part][2], sums[part][3]);
    __syncthreads();
    for (int part = warp; part < TOKEN_TILES; part += WARPS) {
        float uppers[2] = {}, lowers[2] = {};
        UNROLL for (int from = 0; from < WARPS; from++) {
            const float4 v = partial[part][from][lane];
            uppers[0] += v.x, uppers[1] += v.y, lowers[0] += v.z, lowers[1] += v.w;
        }
        UNROLL for (int next = 0; next < 2; next++) {
            const int job = members[part * 8 + lane % 4 * 2 + next], column = first_column + blockIdx.x * 16 + lane / 4;
            if (job < 0) continue;
            if (has_overflowed) uppers[next] *= x.unit(job / jobs_per_input), lowers[next] *= x.unit(job / jobs_per_input);
            float upper = uppers[next], lower = lowers[next];
            if (IS_AFFINE) upper = upper * line.x + line.z, lower = lower * line.y + line.w;
            if (epilogue == ACTIVATED) upper = activate(upper, ACTIVATION), lower = activate(lower, ACTIVATION);
            if (epilogue >= GATED) out.store(job, blockIdx.x * 8 + lane / 4, gated(upper, lower, ACTIVATION));
            else out.store(job, column, upper), out.store(job, column + 8, lower);
        }
    }
}
