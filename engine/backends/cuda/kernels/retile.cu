// Turns the CPU's panels into tiles, for experts that are streamed from host memory.
// Compiled for a format's SPAN_BYTES and BLOCK_BYTES, for PIECE_BITS (that stay together) and for the CPU's LANES.

constexpr int ROWS = 32, PIECES = 8 / PIECE_BITS, PANEL_BYTES = 2 * LANES * SPAN_BYTES;

// One byte of a row's span in a tile.
struct Place {
    int start, row_step;  // where it is for row 0, and how much further for each next row
    struct {
        int start, row_step, shift;  // likewise in the span's panel, and within that byte
    } pieces[PIECES];
};

// A word of padding after every 16 keeps a warp's bytes in different banks.
DEVICE int padded(int byte) { return byte + byte / 64 * 4; }

// Rows land in runs of 8, `run_stride` apart. If `inner` is set, so many gate rows alternate with as many up rows.
// Grid: (spans * rows / ROWS).
KERNEL(256) retile(const u8 *panels, int row_bytes, int spans, const Place *places, int inner, int row_offset, int run_stride,
                   u8 *tiles) {
    __shared__ u32 staged[ROWS * SPAN_BYTES / 4 * 17 / 16 + 1];
    const int span = blockIdx.x % spans, length = 2 * LANES * min(SPAN_BYTES, row_bytes - span * SPAN_BYTES);
    int first_row = blockIdx.x / spans * ROWS;
    panels += (u64)first_row * row_bytes + span * PANEL_BYTES;
    _Pragma("unroll 8") for (int at = 4 * threadIdx.x; at < ROWS * SPAN_BYTES; at += 4 * blockDim.x) {
        const int within = at % PANEL_BYTES;
        staged[padded(at) / 4] = within < length ? *(const u32 *)(panels + at / PANEL_BYTES * 2 * LANES * row_bytes + within) : 0;
    }
    __syncthreads();
    if (inner) row_offset = first_row / inner % 2 * 8, first_row = first_row / (2 * inner) * inner + first_row % inner;
    for (int byte = threadIdx.x; byte < SPAN_BYTES; byte += blockDim.x) {
        const Place place = places[byte];
        UNROLL for (int run = 0; run < ROWS / 8; run++) {
            const int target = (first_row / 8 + run) * run_stride + row_offset;
            u8 *to = tiles + ((u64)target / TILE_ROWS * spans + span) * SPAN_BYTES * TILE_ROWS + place.start + target % TILE_ROWS * place.row_step;
            UNROLL for (int row = 8 * run; row < 8 * run + 8; row++) {
                const int half_panel = row / (2 * LANES) * PANEL_BYTES + row / LANES % 2 * LANES * BLOCK_BYTES;
                u32 gathered = 0;
                UNROLL for (int piece = 0; piece < PIECES; piece++) {
                    const auto from = place.pieces[piece];
                    const u32 stored = ((const u8 *)staged)[padded(half_panel + from.start + row % LANES * from.row_step)];
                    gathered |= (stored >> from.shift & ((1 << PIECE_BITS) - 1)) << piece * PIECE_BITS;
                }
                to[row % 8 * place.row_step] = gathered;
            }
        }
    }
}
