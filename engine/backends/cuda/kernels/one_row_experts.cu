// One token's experts in two launches: see matvec.cuh. Compiled for each FORMAT, ACTIVATION and Route, with IS_DOWN for
// the second. Every warp routes the row for itself, which is quicker than a launch for that.

// Gives the routes in shared memory. With no scores, they have been worked out already.
DEVICE const float *own_routes(Router router, StepData step, const float *given) {
    __shared__ float routes[WARPS][ROUTES_WIDTH];
    float *own = routes[threadIdx.x / 32];
    if (router.scores) route_row(router, step, 0, own);
    else for (int at = threadIdx.x % 32; at < ROUTES_WIDTH; at += 32) own[at] = __ldcg(given + at);
    __syncwarp();
    return own;
}

struct Experts {
    const u8 *weights;
    Affine affine;
    const float *layer_routes;  // see ExpertFfn
    int strips, block_strips, spans;  // of TILE_ROWS rows: an expert's, and a block's

    MEMBER const u8 *first_tile(const float *routes, int rank) const {
        return weights + ((u64)routes[2 * rank] * strips + blockIdx.x * block_strips) * spans * FORMAT::TILE_BYTES;
    }
    MEMBER int own_strips() const { return min(block_strips, strips - (int)blockIdx.x * block_strips); }

    MEMBER float finished(float sum, const float *routes, int rank, int row) const {
        const u64 expert = (layer_routes ? layer_routes : routes)[2 * rank];
        if (affine.scales) sum *= row % TILE_ROWS < 8 ? affine.scales[expert].x : affine.scales[expert].y;
        return affine.biases ? sum + affine.biases[expert * strips * TILE_ROWS + row] : sum;
    }
};

#if !IS_DOWN
// Row `rank` of `out` gets that expert's result. Grid: (an expert's blocks, ranks).
KERNEL(THREADS, BLOCKS) multiply(Experts experts, Router router, StepData step, const float *given, BufferView x, RmsNorm norm,
                                     BufferView out, int epilogue) {
    for (int at = 32 * threadIdx.x; NORMS && at < x.width; at += 32 * THREADS) prefetch_nearby(norm.weight + at);
    wait_for_inputs();
    let_next_kernel_start();  // only now, since it reads the scores without waiting
    const float *routes = own_routes(router, step, given);
    const int rank = blockIdx.y, spans = experts.spans;
    const u8 *weights = experts.first_tile(routes, rank);
    Staged staged(spans);
    multiply_tiles<FORMAT>(staged, experts.own_strips() * spans, [&](int tile) { return weights + tile * FORMAT::TILE_BYTES; },
                           Remainder(spans), [&] { staged.take(x.as(FRAGMENTS), spans, norm); });
    for_each_row(experts.own_strips(), [&](int own, int within, bool exists) {
        const int strip = blockIdx.x * experts.block_strips + own, row = strip * TILE_ROWS + within;
        const float value = experts.finished(staged.total(own * spans, 1, spans, within, x.width, norm), routes, rank, row);
        const float up = __shfl_xor_sync(WHOLE_WARP, value, 8);
        if (exists && epilogue == ACTIVATED) out.as(HALVES).store(rank, row, activate(value, ACTIVATION));
        else if (exists && within < 8) out.as(HALVES).store(rank, strip * 8 + within, gated(value, up, ACTIVATION));
    });
}
#else
// A block does the same rows of every expert, and adds them up as `mix` does. Its tiles go by strip, span, then rank.
KERNEL(THREADS, BLOCKS) multiply(Experts experts, Router router, StepData step, const float *given, BufferView x,
                                     const float *shared, float *out, int accumulate) {
    let_next_kernel_start();
    const float *routes = own_routes(router, step, given);
    const int spans = experts.spans;
    const Remainder remainder(spans);
    Staged staged(USED * spans);
    multiply_tiles<FORMAT>(
        staged, experts.own_strips() * spans * USED,
        [&](int tile) { return experts.first_tile(routes, tile % USED) + tile / USED * FORMAT::TILE_BYTES; },
        [&](int tile) { return tile % USED * spans + remainder(tile / USED); },
        [&] { wait_for_inputs(), staged.take_halves<USED>(x.as(HALVES), spans); });
    for_each_row(experts.own_strips(), [&](int own, int within, bool exists) {
        const int row = (blockIdx.x * experts.block_strips + own) * TILE_ROWS + within;
        float sum = GATES_SHARED ? routes[2 * USED] * shared[row] : 0;
        UNROLL for (int rank = 0; rank < USED; rank++)
            sum += routes[2 * rank + 1] * experts.finished(staged.total(own * spans * USED + rank, USED, spans, within, 0, {}), routes, rank, row);
        if (exists && accumulate) atomicAdd(out + row, sum);  // nobody else adds, but this need not wait for a load
        else if (exists) out[row] = sum;
    });
}
#endif
