// What the matrix product asks of a weight format: tiles, each one panel times a few tokens.
#pragma once

#include "formats.h"

enum {
    // A tile keeps this many tokens' sums for one panel in registers. AVX2 spills some, but gains more by unpacking less.
    TILE_TOKENS = REGISTERS * LANES >= 128 ? 6 : 3,
    EXPANDED_TILE_TOKENS = 6,
    CACHE_LINE = 64,
};

typedef vfloat Sums[2];  // one token, one panel

// BLOCK_VALUES columns of half a panel, with nothing left to unpack. A chunk of a panel is [group][half] of these.
typedef struct {
    vfloat factors[2];  // a scale for each 16 values, or one scale and its negated offset
    vword codes[BLOCK_VALUES / 4];
} Expanded;

enum { EXPANDED_BYTES = sizeof(Expanded) / LANES };

// Dense formats have nothing to unpack, and Q2_K has four factors.
INLINE bool can_expand(const Blocks format) { return format.values > 1 && !(format.has_offset && format.scale_values == 16); }

typedef struct {
    const uint8_t *panel;  // as it is stored, or an expanded chunk
    const void *x;         // floats or InputBlocks, [tokens, x_width]
    int columns, x_width;
    const uint8_t *ahead;  // weights to ask memory for meanwhile, `ahead_step` bytes per BLOCK_VALUES columns
    int ahead_step;
    ptrdiff_t next_inputs;  // with an expanded chunk: from a token's InputBlocks to those that the next tile reads
} Tile;

typedef void Multiply(const Tile *tile, int tokens, Sums *out);

struct Format {
    Blocks blocks;
    int expanding_tokens;  // from this many on, a panel is expanded
    Multiply *multiply;  // of a stored panel, into `out`. A grid format has none
    // Expands `columns` of a panel, in whole blocks.
    void (*expand)(const uint8_t *panel, int columns, const uint32_t *grid, Expanded *out);
    Multiply *add_expanded;  // adds an expanded chunk's products to `out`
    void (*read_row)(const uint8_t *half_panel, int lane, int columns, float *out);  // of a grid format, once expanded
    // As floats: `columns` of half a panel from `first` on, which is where a group begins. Likewise once expanded.
    void (*read_rows)(const uint8_t *half_panel, int first, int columns, float scale, float *out, int stride);
};

// The same for a whole panel, with the matrix's scale.
void dequantize_panel(const Matrix *matrix, int panel, int first, int columns, float *out, int stride);

INLINE void prefetch(const Tile *tile, int block) {
    const uint8_t *from = tile->ahead + (size_t)block * tile->ahead_step;
    for (int offset = 0; offset < tile->ahead_step; offset += CACHE_LINE) __builtin_prefetch(from + offset, 0, 2);
}

// Of the `values` codes from quad `first` on.
INLINE int32_t negated_sum(const InputBlock *x, int first, int values) {
    return values == BLOCK_VALUES ? x->negated_sum : first ? x->negated_sum - x->negated_half_sum : x->negated_half_sum;
}

// Adds to `sum` the integer dot products of values that share a scale. Every kind of tile rounds in this one way.
INLINE vfloat add_scaled(vfloat sum, vint dots, vfloat scale, vfloat negated_offset, float x_scale, vfloat x_negated_sum,
                         const bool has_offset) {
    if (!has_offset) return fused(to_floats(dots), scale * x_scale, sum);
    return fused(fused(x_negated_sum, negated_offset, to_floats(dots) * scale), splat(x_scale), sum);
}
