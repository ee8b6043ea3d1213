// Matrix products over repacked weights, and the embedding look-up, which reads the same layout.
#include "grid_formats.h"

enum {
    // A tile keeps this many tokens' sums for one panel in registers. AVX2 spills some, but gains more by unpacking less.
    TILE_TOKENS = REGISTERS * LANES >= 128 ? 6 : 3,
    GROUP_TOKENS = 96,  // tokens whose activations stay in cache while panels stream past
    CACHE_LINE = 64,
    EXPANDED_BLOCKS = 2,  // of a grid format, at a time
    EXPANDED_TILE_TOKENS = REGISTERS == 16 && TILE_TOKENS > 4 ? 4 : TILE_TOKENS,  // they need no unpacking, so none spill
    STREAM_AHEAD = 8192,  // bytes beyond the present block, whose fields are read out of order
};

typedef vfloat Sums[2];  // one token, one panel

typedef struct {
    const uint8_t *panel;
    const void *x;  // floats or InputBlocks, [tokens, x_width]
    int columns, x_width;
    const uint8_t *ahead;  // weights to ask memory for meanwhile, `ahead_step` bytes per BLOCK_VALUES columns
    int ahead_step;
} Tile;

struct Format {
    void (*multiply)(const Tile *tile, int tokens, Sums *out);
    void (*read_row)(const uint8_t *half_panel, int lane, int columns, float *out);
    int block_values, block_bytes;
    // Of a grid format. The two functions above then read what this one writes.
    void (*expand)(const uint8_t *half_block, const uint32_t *grid, uint8_t *out);
};

INLINE void prefetch(const Tile *tile, int block) {
    const uint8_t *from = tile->ahead + (size_t)block * tile->ahead_step;
    for (int offset = 0; offset < tile->ahead_step; offset += CACHE_LINE) __builtin_prefetch(from + offset, 0, 2);
}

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

// Of the `values` codes from quad `first` on.
INLINE int32_t negated_sum(const InputBlock *x, int first, int values) {
    return values == BLOCK_VALUES ? x->negated_sum : first ? x->negated_sum - x->negated_half_sum : x->negated_half_sum;
}

// Adds the products of `quads` quads of a group, from quad `first` on, to each token's `dots`.
INLINE void add_dots(vint dots[][2], const InputBlock *x[], const int tokens, const uint8_t *halves[2], unsigned group,
                     const int first, const int quads, Unpack unpack, const Blocks format) {
#ifdef PAIR_SUMS
    // Two products are below 2^(code_bits + 8), so 16 bits hold this many steps' worth.
    const int run = smaller(quads, 128 >> format.code_bits);
    vushort pairs[TILE_TOKENS][2] = {0};
#endif
    UNROLL for (int step = 0; step < quads; step++) {
        vword codes[2];
        UNROLL for (int half = 0; half < 2; half++) codes[half] = unpack(halves[half], group, first + step).codes;
        UNROLL for (int token = 0; token < tokens; token++) {
            int32_t four;
            memcpy(&four, x[token]->codes + 4 * (first + step), 4);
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
                *dot = format.zero == SIGNED ? dot_signed(*dot, codes[half], four) : dot_unsigned(*dot, codes[half], four);
            }
        }
    }
}

// Adds to `sums` the products of one group of a block, which meets the InputBlocks numbered `input`.
INLINE void add_group(Sums *sums, const Tile *tile, const int tokens, const uint8_t *block, unsigned group,
                      unsigned input, Unpack unpack, const Blocks format) {
    const int quads = format.scale_values / 4, bias = format.zero == SIGNED ? SIGNED_BIAS : format.zero;
    const uint8_t *halves[2] = {block, block + LANES * format.bytes};
    const InputBlock *x[TILE_TOKENS];
    UNROLL for (int token = 0; token < tokens; token++)
        x[token] = (const InputBlock *)tile->x + (size_t)token * ((unsigned)tile->x_width / BLOCK_VALUES) + input;
    if (REGISTERS == 16) __asm__ volatile("" ::: "memory");  // or GCC keeps one group's loads for the next, and spills
    prefetch(tile, input);
    UNROLL for (int first = 0; first < BLOCK_VALUES / 4; first += quads) {
        vint dots[TILE_TOKENS][2];
        UNROLL for (int token = 0; token < tokens; token++)
            dots[token][0] = dots[token][1] = splat_int(negated_sum(x[token], first, format.scale_values)) * bias;
        add_dots(dots, x, tokens, halves, group, first, quads, unpack, format);
        UNROLL for (int half = 0; half < 2; half++) {
            const Quad factors = unpack(halves[half], group, first);
            UNROLL for (int token = 0; token < tokens; token++) {
                vfloat dot = to_floats(dots[token][half]), *sum = &sums[token][half];
                if (format.has_offset) {
                    vfloat negated = to_floats(splat_int(negated_sum(x[token], first, format.scale_values)));
                    vfloat product = fused(negated, -factors.offset, dot * factors.scale);
                    *sum = fused(product, splat(x[token]->scale), *sum);
                } else {
                    *sum = fused(dot, factors.scale * x[token]->scale, *sum);
                }
            }
        }
    }
}

INLINE void multiply_quantized(const Tile *tile, const int tokens, Sums *out, Unpack unpack, const Blocks format) {
    const bool is_expanded = unpack == unpack_expanded;  // then the tile has some of the columns, and adds to its sums
    const unsigned inputs = tile->columns / BLOCK_VALUES;
    const unsigned groups = format.values / BLOCK_VALUES;
    // A lone token's time goes on unpacking, which is cheaper with the group as a constant.
    const unsigned unrolled = tokens == 1 ? groups : 1;
    vfloat sums[TILE_TOKENS][2] = {0};
    UNROLL for (int token = 0; token < tokens; token++)
        if (is_expanded) sums[token][0] = out[token][0], sums[token][1] = out[token][1];
    for (unsigned input = 0; input < inputs; input += unrolled) {
        const uint8_t *block = tile->panel + (size_t)(input / groups) * PANEL_ROWS * format.bytes;
        UNROLL for (unsigned next = 0; next < unrolled; next++)
            add_group(sums, tile, tokens, block, tokens == 1 ? next : input % groups, input + next, unpack, format);
    }
    UNROLL for (int token = 0; token < tokens; token++) out[token][0] = sums[token][0], out[token][1] = sums[token][1];
}

// Makes the token count a constant in each copy of a tile, so that its sums live in registers.
#define FOR_EACH_TILE_SIZE(multiply, ...)                               \
    UNROLL for (int size = 1; size <= TILE_TOKENS; size++)              \
        if (size == tokens) multiply(tile, size, out, __VA_ARGS__)

#define DEFINE_DENSE(name, bytes)                                                              \
    static void multiply_##name(const Tile *tile, int tokens, Sums *out) {                     \
        FOR_EACH_TILE_SIZE(multiply_dense, unpack_##name, bytes);                              \
    }                                                                                          \
    static void read_##name(const uint8_t *half_panel, int lane, int columns, float *out) {    \
        for (int column = 0; column < columns; column++)                                       \
            out[column] = unpack_##name(half_panel + (size_t)column * PANEL_ROWS * bytes)[lane]; \
    }                                                                                          \
    EXPORT const Format format_##name = {multiply_##name, read_##name, 1, bytes, NULL};

INLINE void read_quantized(const uint8_t *half_panel, int lane, int columns, float *out, Unpack unpack,
                           const Blocks format) {
    for (int column = 0; column < columns; column += 4) {
        const uint8_t *block = half_panel + (size_t)(column / format.values) * PANEL_ROWS * format.bytes;
        Quad quad = unpack(block, column % format.values / BLOCK_VALUES, column % BLOCK_VALUES / 4);
        for (int byte = 0; byte < 4; byte++) {
            uint8_t code = quad.codes[lane] >> 8 * byte;
            int centered = format.zero == SIGNED ? (int8_t)code : code - format.zero;
            out[column + byte] = quad.scale[lane] * centered + quad.offset[lane];
        }
    }
}

#define DEFINE_KERNELS(name, unpack, ...)                                                     \
    static void multiply_##name(const Tile *tile, int tokens, Sums *out) {                    \
        FOR_EACH_TILE_SIZE(multiply_quantized, unpack, (Blocks){__VA_ARGS__});                \
    }                                                                                         \
    static void read_##name(const uint8_t *half_panel, int lane, int columns, float *out) {   \
        read_quantized(half_panel, lane, columns, out, unpack, (Blocks){__VA_ARGS__});        \
    }

#define DEFINE_QUANTIZED(name, values, bytes, ...)                   \
    DEFINE_KERNELS(name, unpack_##name, values, bytes, __VA_ARGS__)  \
    EXPORT const Format format_##name = {multiply_##name, read_##name, values, bytes, NULL};

#define DEFINE_EXPANDED(kind, scale_values) DEFINE_KERNELS(kind##scale_values, unpack_expanded, kind(scale_values))

#define DEFINE_GRID(name, bytes, kind, scale_values, ...)                                      \
    static void expand_##name(const uint8_t *half_block, const uint32_t *grid, uint8_t *out) { \
        expand(half_block, grid, out, read_group_##name, (GridFormat){__VA_ARGS__});           \
    }                                                                                          \
    EXPORT const Format format_##name = {multiply_##kind##scale_values, read_##kind##scale_values, \
                                         GRID_BLOCK_VALUES, bytes, expand_##name};

DENSE_FORMATS(DEFINE_DENSE)
QUANTIZED_FORMATS(DEFINE_QUANTIZED)
EXPANDED_FORMATS(DEFINE_EXPANDED)
GRID_FORMATS(DEFINE_GRID)

typedef struct {
    _Alignas(CACHE_LINE) uint8_t bytes[GRID_GROUPS * PANEL_ROWS * EXPANDED_BYTES];
} ExpandedBlock;

static size_t panel_bytes(const Matrix *matrix) {
    return (size_t)(matrix->columns / matrix->format->block_values) * matrix->format->block_bytes * PANEL_ROWS;
}

static int panels_of(const Matrix *matrix) { return ceil_div(matrix->rows, PANEL_ROWS); }

static void multiply_stored(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const size_t bytes = panel_bytes(matrix), lead = STREAM_AHEAD + PANEL_ROWS * format->block_bytes;
    const int tiles = ceil_div(tokens, TILE_TOKENS);
    Tile tile = {.panel = matrix->panels + panel * bytes, .columns = matrix->columns, .x_width = op->x_width};
    tile.ahead_step = BLOCK_VALUES * PANEL_ROWS * format->block_bytes / format->block_values / tiles;
    for (int index = 0; index < tiles; index++) {
        // A lone tile is bound by memory and prefetches its own stream. Several share out the next panel.
        tile.ahead = tile.panel + (tiles == 1 ? lead : bytes + bytes * index / tiles);
        int from = share_start(tokens, index, tiles), to = share_start(tokens, index + 1, tiles);
        size_t offset = (size_t)(first_token + from) * op->x_width;
        tile.x = format->block_values == 1 ? (const void *)(op->x + offset) : op->quantized + offset / BLOCK_VALUES;
        format->multiply(&tile, to - from, out + from);
    }
}

static void multiply_expanded(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const int tiles = ceil_div(tokens, EXPANDED_TILE_TOKENS), blocks = matrix->columns / GRID_BLOCK_VALUES;
    const uint8_t *stored = matrix->panels + panel * panel_bytes(matrix);
    ExpandedBlock expanded[EXPANDED_BLOCKS];
    memset(out, 0, tokens * sizeof *out);
    for (int first = 0; first < blocks; first += EXPANDED_BLOCKS) {
        const int count = smaller(EXPANDED_BLOCKS, blocks - first);
        Tile tile = {expanded->bytes, NULL, count * GRID_BLOCK_VALUES, op->x_width, stored + STREAM_AHEAD, 0};
        for (int half = 0; half < 2 * count; half++, stored += LANES * format->block_bytes)
            format->expand(stored, matrix->grid, expanded[half / 2].bytes + half % 2 * LANES * EXPANDED_BYTES);
        for (int index = 0; index < tiles; index++) {
            const int from = share_start(tokens, index, tiles), to = share_start(tokens, index + 1, tiles);
            tile.x = op->quantized + (size_t)(first_token + from) * op->x_width / BLOCK_VALUES + first * GRID_GROUPS;
            tile.ahead_step = index ? 0 : PANEL_ROWS * format->block_bytes / GRID_GROUPS;
            format->multiply(&tile, to - from, out + from);
        }
    }
}

// One panel times up to GROUP_TOKENS tokens, with the scale and the bias.
static void multiply_panel(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    (matrix->format->expand ? multiply_expanded : multiply_stored)(op, matrix, panel, first_token, tokens, out);
    for (int token = 0; matrix->scale != 1 && token < tokens; token++)
        out[token][0] *= matrix->scale, out[token][1] *= matrix->scale;
    for (int half = 0; matrix->bias && half < 2; half++) {
        int row = panel * PANEL_ROWS + half * LANES;
        vfloat bias = load_some(matrix->bias + row, matrix->rows - row);
        for (int token = 0; token < tokens; token++) out[token][half] += bias;
    }
}

static void run_panel(const MatmulOp *op, int panel, int first_token, int tokens) {
    const Matrix *matrix = op->matrices;
    float *out = op->out + (size_t)first_token * op->out_width;
    for (; panel >= panels_of(matrix); matrix++) panel -= panels_of(matrix), out += matrix->rows;

    // Each token's results go to a line of their own, far from the next one's. Those are fetched meanwhile.
    for (int token = 0; token < tokens; token++)
        for (int row = 0; row < PANEL_ROWS; row += CACHE_LINE / sizeof(float))
            __builtin_prefetch(out + (size_t)token * op->out_width + panel * PANEL_ROWS + row, 1, 2);
    Sums sums[GROUP_TOKENS], ups[GROUP_TOKENS];
    multiply_panel(op, matrix, panel, first_token, tokens, sums);
    if (op->gated) multiply_panel(op, matrix + 1, panel, first_token, tokens, ups);
    for (int token = 0; token < tokens; token++)
        for (int half = 0; half < 2; half++) {
            int row = panel * PANEL_ROWS + half * LANES;
            float *to = out + (size_t)token * op->out_width + row;
            vfloat value = sums[token][half];
            if (op->gated) value = gated(value, ups[token][half], op->activation);
            else if (op->activates) value = activate(value, op->activation);
            if (op->accumulate) value += load_some(to, matrix->rows - row);
            store_some(to, value, matrix->rows - row);
        }
}

int count_panels(const MatmulOp *op) {
    int panels = 0;
    for (int index = 0; index < (op->gated ? 1 : op->count); index++) panels += panels_of(op->matrices + index);
    return panels;
}

static int count_tokens(const MatmulOp *op, const StepData *step) { return op->per_output ? step->outputs : step->rows; }

// With many tokens, as an encoder has, an item takes one group of them. It then reads no other's inputs.
static int token_shares(int tokens) { return tokens > 4 * GROUP_TOKENS ? ceil_div(tokens, GROUP_TOKENS) : 1; }

static int matmul_items(const void *op, const StepData *step) {
    const int tokens = count_tokens(op, step), across = token_shares(tokens);
    const int shares = step->threads == 1 ? 1 : across == 1 ? 3 * step->threads : ceil_div(8 * step->threads, across);
    return tokens ? across * smaller(count_panels(op), shares) : 0;
}

// Shares shrink towards the end, so that streams are long and yet the threads finish together.
static int tapered_start(int panels, int item, int items) {
    int64_t left = items - item;
    return panels - (int)(left + (panels - items) * left * left / ((int64_t)items * items));
}

void multiply_panels(const MatmulOp *op, int begin, int end, int first_token, int tokens) {
    const int groups = ceil_div(tokens, GROUP_TOKENS);
    for (int group = 0; group < groups; group++) {
        int first = share_start(tokens, group, groups), count = share_start(tokens, group + 1, groups) - first;
        for (int panel = begin; panel < end; panel++) run_panel(op, panel, first_token + first, count);
    }
}

static void run_matmul(const void *op, const StepData *step, int item, int items) {
    const int panels = count_panels(op), tokens = count_tokens(op, step), across = token_shares(tokens);
    const int share = item / across, shares = items / across, first = share_start(tokens, item % across, across);
    multiply_panels(op, tapered_start(panels, share, shares), tapered_start(panels, share + 1, shares), first,
                    share_start(tokens, item % across + 1, across) - first);
}

EXPORT const Kernel kernel_matmul = {matmul_items, run_matmul};

static int embed_items(const void *op, const StepData *step) {
    (void)op;
    return step->rows;
}

static void run_embed(const void *untyped, const StepData *step, int row, int rows) {
    (void)rows;
    const EmbedOp *op = untyped;
    const Matrix *table = &op->table;
    const int indices[] = {step->tokens[row], step->row_positions[row], token_type(step, row)};
    const int token = indices[op->index], half = token % PANEL_ROWS / LANES;
    const Format *format = table->format;
    const uint8_t *stored = table->panels + token / PANEL_ROWS * panel_bytes(table) + half * LANES * format->block_bytes;
    float *out = op->out + (size_t)row * table->columns;
    if (!format->expand) format->read_row(stored, token % LANES, table->columns, out);
    for (int block = 0; format->expand && block < table->columns / GRID_BLOCK_VALUES; block++) {
        ExpandedBlock expanded;
        format->expand(stored + (size_t)block * PANEL_ROWS * format->block_bytes, table->grid, expanded.bytes);
        format->read_row(expanded.bytes, token % LANES, GRID_BLOCK_VALUES, out + block * GRID_BLOCK_VALUES);
    }
    for (int column = 0; column < table->columns; column++) out[column] *= table->scale;
}

EXPORT const Kernel kernel_embed = {embed_items, run_embed};
