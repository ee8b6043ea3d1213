// The tiles of each weight format, for vector instructions.
#include "tiles.h"

#include "grid_formats.h"

enum { MAX_TILE_TOKENS = TILE_TOKENS > EXPANDED_TILE_TOKENS ? TILE_TOKENS : EXPANDED_TILE_TOKENS };

INLINE void multiply_dense(const Tile *tile, const int tokens, Sums *out, vfloat unpack(const uint8_t *), int bytes) {
    const float *x = tile->x;
    vfloat sums[TILE_TOKENS][2] = {0};
    for (int column = 0; column < tile->columns; column++) {
        if (column % BLOCK_VALUES == 0) prefetch(tile, column / BLOCK_VALUES);
        vfloat weights[2];
        UNROLL for (int half = 0; half < 2; half++)
            weights[half] = unpack(tile->panel + ((size_t)column * 2 + half) * LANES * bytes);
        UNROLL for (int token = 0; token < tokens; token++) {
            const vfloat value = splat(x[(size_t)token * tile->x_width + column]);
            UNROLL for (int half = 0; half < 2; half++) sums[token][half] = fused(weights[half], value, sums[token][half]);
        }
    }
    UNROLL for (int token = 0; token < tokens; token++) out[token][0] = sums[token][0], out[token][1] = sums[token][1];
}

typedef Quad Unpack(const uint8_t *block, unsigned group, int quad);

UNPACK(expanded) {
    const Expanded *expanded = (const Expanded *)block;
    return (Quad){expanded->codes[quad], expanded->factors[quad / 4], -expanded->factors[1]};
}

// Sets each token's `dots` to the products of the values that share a scale, from a group's quad `first` on.
INLINE void take_dots(vint dots[][2], const InputBlock *x[], const int tokens, const uint8_t *halves[2], unsigned group,
                      const int first, Unpack unpack, const Blocks format) {
    const int quads = format.scale_values / 4, bias = format.zero == SIGNED ? SIGNED_BIAS : format.zero;
    UNROLL for (int token = 0; token < tokens; token++)
        dots[token][0] = dots[token][1] = splat_int(negated_sum(x[token], first, format.scale_values)) * bias;
#ifdef PAIR_SUMS
    // Two products are below 2^(code_bits + 8), so 16 bits hold this many steps' worth. They hold twice as many of
    // Q6_K's if they start with the zero point's share, since they then wrap round to a sum of centered codes.
    const bool is_centered = format.code_bits == 6 && format.zero == SIX_BIT_ZERO && format.scale_values == 16;
    const int run = is_centered ? quads : smaller(quads, 128 >> format.code_bits);
    vushort pairs[MAX_TILE_TOKENS][2] = {0};
    UNROLL for (int token = 0; token < tokens; token++)
        if (is_centered) {
            dots[token][0] = dots[token][1] = (vint){0};
            pairs[token][0] = pairs[token][1] = (vushort)splat_int(load_int(x[token]->zero_pairs[first / 4]));
        }
#endif
    UNROLL for (int step = 0; step < quads; step++) {
        vword codes[2];
        UNROLL for (int half = 0; half < 2; half++) codes[half] = unpack(halves[half], group, first + step).codes;
        UNROLL for (int token = 0; token < tokens; token++) {
            const int32_t four = load_int(x[token]->codes + 4 * (first + step));
            UNROLL for (int half = 0; half < 2; half++) {
                vint *dot = &dots[token][half];
#ifdef PAIR_SUMS
                if (run) {
                    vushort *pair = &pairs[token][half];
                    *pair = add_pairs(*pair, codes[half], four);
                    if ((step + 1) % run == 0) *dot += widen(*pair), *pair = (vushort){0};
                    continue;
                }
#endif
#ifdef LANE_DOTS
                if (unpack == unpack_expanded) {  // other tiles have no registers to spare
                    const vword sixteen = load_words(x[token]->codes + (first + step) / 4 * 16);
                    *dot = dot_lane(*dot, codes[half], sixteen, step % 4);
                    continue;
                }
#endif
                *dot = format.zero == SIGNED ? dot_signed(*dot, codes[half], four) : dot_unsigned(*dot, codes[half], four);
            }
        }
    }
}

// Adds to `sums` the products of one group of a block, which meets the InputBlocks numbered `input`.
INLINE void add_group(Sums *sums, const Tile *tile, const int tokens, const uint8_t *block, unsigned group,
                      unsigned input, Unpack unpack, const Blocks format) {
    const uint8_t *halves[2] = {block, block + LANES * format.bytes};
    const InputBlock *x[MAX_TILE_TOKENS];
    UNROLL for (int token = 0; token < tokens; token++)
        x[token] = (const InputBlock *)tile->x + (size_t)token * ((unsigned)tile->x_width / BLOCK_VALUES) + input;
    // Or GCC keeps one group's loads for the next, and spills.
    if (REGISTERS == 16 || unpack == unpack_expanded) __asm__ volatile("" ::: "memory");
    prefetch(tile, input);
    UNROLL for (int token = 0; token < tokens; token++)  // a small tile means few tokens, which stay in the L1 cache
        if (unpack == unpack_expanded && tokens > 4) __builtin_prefetch(x[token] + tile->next_inputs);
    UNROLL for (int first = 0; first < BLOCK_VALUES / 4; first += format.scale_values / 4) {
        vint dots[MAX_TILE_TOKENS][2];
        take_dots(dots, x, tokens, halves, group, first, unpack, format);
        UNROLL for (int half = 0; half < 2; half++) {
            const Quad factors = unpack(halves[half], group, first);
            UNROLL for (int token = 0; token < tokens; token++) {
                // The same number either way. With the load, GCC spills in a lone token's unrolled block.
                const vfloat negated = tokens > 1 && format.scale_values == BLOCK_VALUES
                                           ? splat(x[token]->negated_float_sum)
                                           : to_floats(splat_int(negated_sum(x[token], first, format.scale_values)));
                sums[token][half] = add_scaled(sums[token][half], dots[token][half], factors.scale, -factors.offset,
                                               x[token]->scale, negated, format.has_offset);
            }
        }
    }
}

INLINE void multiply_quantized(const Tile *tile, const int tokens, Sums *out, Unpack unpack, const Blocks format) {
    const unsigned inputs = tile->columns / BLOCK_VALUES;
    const unsigned groups = format.values / BLOCK_VALUES;
    // A lone token's time goes on unpacking, which is cheaper with the group as a constant.
    const unsigned unrolled = tokens == 1 ? groups : 1;
    vfloat sums[TILE_TOKENS][2] = {0};
    for (unsigned input = 0; input < inputs; input += unrolled) {
        const uint8_t *block = tile->panel + (size_t)(input / groups) * PANEL_ROWS * format.bytes;
        UNROLL for (unsigned next = 0; next < unrolled; next++)
            add_group(sums, tile, tokens, block, tokens == 1 ? next : input % groups, input + next, unpack, format);
    }
    UNROLL for (int token = 0; token < tokens; token++) out[token][0] = sums[token][0], out[token][1] = sums[token][1];
}

INLINE void add_expanded(const Tile *tile, const int tokens, Sums *out, const Blocks stored) {
    Blocks format = stored;
    format.values = BLOCK_VALUES, format.bytes = EXPANDED_BYTES;
    const Tile own = *tile;
    // Only AVX-512 has the registers for a whole tile's sums too. Adding to them in memory beats what compilers spill.
    Sums held[EXPANDED_TILE_TOKENS], *sums = LANES == 16 || tokens <= 3 ? held : out;
    UNROLL for (int token = 0; token < tokens; token++) sums[token][0] = out[token][0], sums[token][1] = out[token][1];
    for (unsigned input = 0; can_expand(format) && input < (unsigned)own.columns / BLOCK_VALUES; input++)
        add_group(sums, &own, tokens, own.panel + input * 2 * sizeof(Expanded), 0, input, unpack_expanded, format);
    UNROLL for (int token = 0; token < tokens; token++) out[token][0] = sums[token][0], out[token][1] = sums[token][1];
}

INLINE void expand_quantized(const uint8_t *panel, int columns, Expanded *restrict out, Unpack unpack, const Blocks format) {
    const unsigned groups = format.values / BLOCK_VALUES;
    for (int index = 0; can_expand(format) && index < 2 * columns / format.values; index++) {
        const uint8_t *block = panel + (size_t)index * LANES * format.bytes;
        UNROLL for (unsigned group = 0; group < groups; group++) {
            Expanded *to = out + (index / 2 * groups + group) * 2 + index % 2;
            const Quad first = unpack(block, group, 0);
            to->factors[0] = first.scale, to->factors[1] = format.has_offset ? -first.offset : unpack(block, group, 4).scale;
            UNROLL for (int quad = 0; quad < BLOCK_VALUES / 4; quad++) to->codes[quad] = unpack(block, group, quad).codes;
        }
    }
}

// Makes the token count a constant in each copy of a tile, so that its sums live in registers.
#define FOR_EACH_TILE_SIZE(most, multiply, ...)     \
    UNROLL for (int size = 1; size <= most; size++) \
        if (size == tokens) multiply(tile, size, out, __VA_ARGS__)

#define DEFINE_DENSE(name, bytes)                                                              \
    static void multiply_##name(const Tile *tile, int tokens, Sums *out) {                     \
        FOR_EACH_TILE_SIZE(TILE_TOKENS, multiply_dense, unpack_##name, bytes);                 \
    }                                                                                          \
    static void read_##name(const uint8_t *half_panel, int lane, int columns, float *out) {    \
        for (int column = 0; column < columns; column++)                                       \
            out[column] = unpack_##name(half_panel + (size_t)column * PANEL_ROWS * bytes)[lane]; \
    }                                                                                          \
    static void read_rows_##name(const uint8_t *half_panel, int first, int columns, float scale, float *out, int stride) { \
        for (int column = 0; column < columns; column++) {                                     \
            const vfloat values = scale * unpack_##name(half_panel + (size_t)(first + column) * PANEL_ROWS * bytes); \
            UNROLL for (int lane = 0; lane < LANES; lane++) out[lane * stride + column] = values[lane]; \
        }                                                                                      \
    }                                                                                          \
    EXPORT const Format format_##name = {                                                      \
        {1, bytes, 0, 0, 0, false}, NEVER, multiply_##name, NULL, NULL, read_##name, read_rows_##name};

INLINE void read_quantized(const uint8_t *half_panel, int lane, int columns, float *out, Unpack unpack,
                           const Blocks format) {
    for (int column = 0; column < columns; column += 4) {
        const uint8_t *block = half_panel + (size_t)(column / format.values) * PANEL_ROWS * format.bytes;
        Quad quad = unpack(block, column % format.values / BLOCK_VALUES, column % BLOCK_VALUES / 4);
        for (int byte = 0; byte < 4; byte++) {
            uint8_t code = quad.codes[lane] >> 8 * byte;
            int centered = format.zero == SIGNED ? (int8_t)code : code - format.zero;
            out[column + byte] = quad.scale[lane] * centered + (format.has_offset ? quad.offset[lane] : 0);
        }
    }
}

// The codes are transposed while they are still bytes, four at a time.
INLINE void read_quantized_rows(const uint8_t *half_panel, int first, int columns, float scale, float *out, int stride,
                                Unpack unpack, const Blocks format) {
    const vword flip = (vword)splat_int(format.zero == SIGNED ? 0x80808080 : 0);
    const int zero = format.zero == SIGNED ? 128 : format.zero;
    for (int column = first; column < first + columns; column += BLOCK_VALUES, out += BLOCK_VALUES) {
        const uint8_t *block = half_panel + (size_t)(column / format.values) * PANEL_ROWS * format.bytes;
        uint32_t codes[BLOCK_VALUES / 4][LANES];
        float scales[2][LANES], offsets[2][LANES];
        UNROLL for (int quad = 0; quad < BLOCK_VALUES / 4; quad++) {
            const Quad four = unpack(block, column % format.values / BLOCK_VALUES, quad);
            const vword flipped = four.codes ^ flip;
            memcpy(codes[quad], &flipped, sizeof flipped);
            if (quad % 4) continue;
            const Quad factors = format.scale_values == BLOCK_VALUES ? unpack(block, column % format.values / BLOCK_VALUES, 0) : four;
            store_floats(scales[quad / 4], scale * factors.scale);
            store_floats(offsets[quad / 4], format.has_offset ? scale * factors.offset : splat(0));
        }
        for (int lane = 0; lane < LANES; lane++)
            UNROLL for (int at = 0; at < BLOCK_VALUES; at += LANES) {
                vword words;
                UNROLL for (int value = 0; value < LANES; value++) words[value] = codes[(at + value) / 4][lane];
                const vint centered = (vint)(words >> (vword)(lane_numbers() % 4 * 8) & 255) - zero;
                store_floats(out + lane * stride + at, fused(to_floats(centered), splat(scales[at / 16][lane]), splat(offsets[at / 16][lane])));
            }
    }
}

#define DEFINE_SHARED(name, unpack, ...)                                                    \
    static void add_expanded_##name(const Tile *tile, int tokens, Sums *out) {              \
        FOR_EACH_TILE_SIZE(EXPANDED_TILE_TOKENS, add_expanded, (Blocks){__VA_ARGS__});      \
    }                                                                                       \
    static void read_##name(const uint8_t *half_panel, int lane, int columns, float *out) { \
        read_quantized(half_panel, lane, columns, out, unpack, (Blocks){__VA_ARGS__});      \
    }                                                                                       \
    static void read_rows_##name(const uint8_t *half_panel, int first, int columns, float scale, float *out, int stride) { \
        read_quantized_rows(half_panel, first, columns, scale, out, stride, unpack, (Blocks){__VA_ARGS__}); \
    }

#define DEFINE_QUANTIZED(name, expanding_tokens, ...)                                                   \
    DEFINE_SHARED(name, unpack_##name, __VA_ARGS__)                                                     \
    static void multiply_##name(const Tile *tile, int tokens, Sums *out) {                              \
        FOR_EACH_TILE_SIZE(TILE_TOKENS, multiply_quantized, unpack_##name, (Blocks){__VA_ARGS__});      \
    }                                                                                                   \
    static void expand_##name(const uint8_t *panel, int columns, const uint32_t *grid, Expanded *out) { \
        (void)grid;                                                                                     \
        expand_quantized(panel, columns, out, unpack_##name, (Blocks){__VA_ARGS__});                    \
    }                                                                                                   \
    EXPORT const Format format_##name = {                                                               \
        {__VA_ARGS__}, expanding_tokens, multiply_##name, expand_##name, add_expanded_##name, read_##name, \
        read_rows_##name};

#define DEFINE_EXPANDED(kind, scale_values) \
    DEFINE_SHARED(kind##scale_values, unpack_expanded, BLOCK_VALUES, EXPANDED_BYTES, kind(scale_values))

#define DEFINE_GRID(name, bytes, kind, scale_values, ...)                                                \
    static void expand_##name(const uint8_t *panel, int columns, const uint32_t *grid, Expanded *out) {  \
        for (int half = 0; half < 2 * columns / GRID_BLOCK_VALUES; half++)                               \
            expand_grid(panel + half * LANES * bytes, grid, out + half / 2 * 2 * GRID_GROUPS + half % 2, \
                        read_group_##name, (GridFormat){__VA_ARGS__});                                   \
    }                                                                                                    \
    EXPORT const Format format_##name = {{GRID_BLOCK_VALUES, bytes, kind(scale_values)}, 1, NULL,        \
                                         expand_##name, add_expanded_##kind##scale_values, read_##kind##scale_values, \
                                         read_rows_##kind##scale_values};

DENSE_FORMATS(DEFINE_DENSE)
QUANTIZED_FORMATS(DEFINE_QUANTIZED)
EXPANDED_FORMATS(DEFINE_EXPANDED)
GRID_FORMATS(DEFINE_GRID)
