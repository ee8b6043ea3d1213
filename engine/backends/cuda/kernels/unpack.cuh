// Tiled weights back into plain rows, for a block of two warps.

// The block's tile, of a matrix that becomes [rows, spans * SPAN]. `store` gets eight halves, and their index in eights.
template <typename Format, typename Store> DEVICE void unpack_tile(const u8 *weights, int spans, Store store) {
    Format held;
    held.load(weights + (u64)blockIdx.x * Format::TILE_BYTES, threadIdx.x);
    __shared__ uint4 staged[64][9];  // turns each thread's 128 bytes into contiguous stores; padded against conflicts
    UNROLL for (int j = 0; j < 8; j++) staged[threadIdx.x][j] = held.eight(j);
    __syncthreads();
    wait_for_inputs();
    const int lane = threadIdx.x % 32;
    for (int row = threadIdx.x / 32; row < TILE_ROWS; row += 2)
        store(staged[row * 4 + lane / 8][lane % 8], (((u64)blockIdx.x / spans * TILE_ROWS + row) * spans + blockIdx.x % spans) * 32 + lane);
}

DEVICE float half_at(uint4 eight, int at) {
    const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
    return from_half(pairs[at / 2] >> at % 2 * 16);
}

template <typename Format> DEVICE void read_row(const u8 *weights, int spans, int row, float *out, int width, float scale) {
    for (int start = threadIdx.x * 64; start < width; start += 64 * 64) {
        Format held;
        held.load(weights + ((u64)row / TILE_ROWS * spans + start / SPAN) * Format::TILE_BYTES, row % TILE_ROWS * 4 + start % SPAN / 64);
        UNROLL for (int j = 0; j < 8; j++) {
            const uint4 eight = held.eight(j);
            UNROLL for (int at = 0; at < 8; at++)
                if (start + 8 * j + at < width) out[start + 8 * j + at] = scale * half_at(eight, at);
        }
    }
}
