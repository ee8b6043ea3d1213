// Tiled weights back into plain rows. Compiled for each FORMAT.

// The whole matrix as F16 [rows, spans * SPAN], for cuBLAS. A block of two warps does a tile.
KERNEL(64) dequantize(const u8 *weights, int spans, uint4 *out) {
    let_next_kernel_start();
    FORMAT held;
    held.load(weights + (u64)blockIdx.x * FORMAT::TILE_BYTES, threadIdx.x);
    __shared__ uint4 staged[64][9];  // turns each thread's 128 bytes into contiguous stores; padded against conflicts
    UNROLL for (int j = 0; j < 8; j++) staged[threadIdx.x][j] = held.eight(j);
    __syncthreads();
    wait_for_inputs();
    const int lane = threadIdx.x % 32;
    for (int row = threadIdx.x / 32; row < TILE_ROWS; row += 2)
        out[(((u64)blockIdx.x / spans * TILE_ROWS + row) * spans + blockIdx.x % spans) * 32 + lane] =
            staged[row * 4 + lane / 8][lane % 8];
}

// A block looks up one token.
KERNEL(64) embed(const u8 *weights, int spans, StepData step, float *out, int width, float scale, int index) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.x >= step.sizes->rows) return;
    const Row &row = step.rows[blockIdx.x];
    const int token = index == 0 ? row.token : index == 1 ? row.position : row.token_type;  // ops.RowIndex
    for (int start = threadIdx.x * 64; start < width; start += 64 * 64) {
        FORMAT held;
        held.load(weights + ((u64)token / TILE_ROWS * spans + start / SPAN) * FORMAT::TILE_BYTES,
                  token % TILE_ROWS * 4 + start % SPAN / 64);
        UNROLL for (int j = 0; j < 8; j++) {
            const uint4 eight = held.eight(j);
            const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
            UNROLL for (int at = 0; at < 8; at++)
                if (start + 8 * j + at < width)
                    out[(u64)blockIdx.x * width + start + 8 * j + at] = scale * from_half(pairs[at / 2] >> at % 2 * 16);
        }
    }
}
