// One token times a matrix: see matvec.cuh. Compiled for each FORMAT, and perhaps for the NEXT_FORMAT of a second one.

struct Matrix {
    const u8 *weights;
    const float *bias;
    int rows, first_column;
    float scale;
};

template <typename Format>
DEVICE void multiply(Matrix matrix, int block, int block_strips, int spans, BufferView x, BufferView out, int epilogue, RmsNorm norm) {
    const int first_strip = block * block_strips, strips = min(block_strips, (matrix.rows - 1) / TILE_ROWS + 1 - first_strip);
    const u8 *weights = matrix.weights + (u64)first_strip * spans * Format::TILE_BYTES;
    Staged staged(spans);
    multiply_tiles<Format>(staged, strips * spans, [&](int tile) { return weights + tile * Format::TILE_BYTES; }, Remainder(spans), [&] {
        for (int at = 32 * threadIdx.x; NORMS && at < x.width; at += 32 * THREADS) prefetch_nearby(norm.weight + at);
        wait_for_inputs();
        staged.take(x.as(FRAGMENTS), spans, norm);
    });
    for_each_row(strips, [&](int strip, int within, bool exists) {
        const int row = (first_strip + strip) * TILE_ROWS + within, column = (first_strip + strip) * 8 + within;
        const float value = staged.total(strip * spans, 1, spans, within, x.width, norm) * matrix.scale + (matrix.bias ? matrix.bias[row] : 0);
        if (epilogue >= GATED) {
            const float up = __shfl_xor_sync(WHOLE_WARP, value, 8);
            if (exists && within < 8 && column < out.width) out.store(0, column, gated(value, up, epilogue - GATED));
        } else if (exists && row < matrix.rows) {
            float *result = (float *)out.data + matrix.first_column + row;
            if (epilogue == ACCUMULATE) atomicAdd(result, value);  // nobody else adds, but this need not wait for a load
            else *result = value;
        }
    });
}

// A block does `block_strips` strips of TILE_ROWS rows. Those from `blocks` on do the next matrix.
KERNEL(THREADS, BLOCKS) matvec(Matrix matrix, Matrix next, int blocks, int block_strips, int spans, BufferView x,
                                   BufferView out, int epilogue, RmsNorm norm) {
    let_next_kernel_start();
#ifdef NEXT_FORMAT
    if (blockIdx.x >= blocks) return multiply<NEXT_FORMAT>(next, blockIdx.x - blocks, block_strips, spans, x, out, epilogue, norm);
#endif
    multiply<FORMAT>(matrix, blockIdx.x, block_strips, spans, x, out, epilogue, norm);
}
