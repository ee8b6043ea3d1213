// Moves weights from the file's row order into panels.
#include "kernels.h"

EXPORT const int32_t panel_rows = PANEL_ROWS;

INLINE void spread(uint8_t *to, const uint8_t *from, int size, const int unit) {
    for (int offset = 0; offset < size; offset += unit) memcpy(to + offset * LANES, from + offset, unit);
}

// `fields` is [field_count][size, unit]. `rows` holds `count` rows, the first of which is row `first` of the matrix.
EXPORT void repack(uint8_t *panels, const uint8_t *rows, int32_t first, int32_t count, int32_t blocks,
                   const int32_t *fields, int32_t field_count) {
    size_t block_bytes = 0;
    for (int field = 0; field < field_count; field++) block_bytes += fields[2 * field];
    for (size_t row = first; row < (size_t)first + count; row++) {
        uint8_t *to = panels + (row / PANEL_ROWS * blocks * 2 + row % PANEL_ROWS / LANES) * LANES * block_bytes;
        for (int block = 0; block < blocks; block++, to += LANES * block_bytes)  // and skip the other half
            for (int field = 0; field < field_count; field++) {
                int size = fields[2 * field], unit = fields[2 * field + 1];
                if (unit == 4) spread(to + row % LANES * 4, rows, size, 4);
                else if (unit == 2) spread(to + row % LANES * 2, rows, size, 2);
                else spread(to + row % LANES, rows, size, 1);
                rows += size, to += size * LANES;
            }
    }
}
