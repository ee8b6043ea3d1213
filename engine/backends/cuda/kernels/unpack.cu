// Tiled weights back into plain rows. Compiled for each FORMAT.

// The whole matrix as F16 [rows, spans * SPAN], for cuBLAS. A block of two warps does a tile.
KERNEL(64) dequantize(const u8 *weights, int spans, uint4 *out) {
    let_next_kernel_start();
    unpack_tile<FORMAT>(weights, spans, [&](uint4 eight, u64 index) { out[index] = eight; });
}

// A block looks up one token.
KERNEL(64) embed(const u8 *weights, int spans, StepData step, float *out, int width, float scale, int index) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.x >= step.sizes->rows) return;
    const Row &row = step.rows[blockIdx.x];
    const int token = index == 0 ? row.token : index == 1 ? row.position : row.token_type;  // ops.RowIndex
    read_row<FORMAT>(weights, spans, token, out + (u64)blockIdx.x * width, width, scale);
}
