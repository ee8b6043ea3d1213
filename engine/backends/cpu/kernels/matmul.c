// Matrix products over repacked weights, and the embedding look-up, which reads the same layout.
#include "formats.h"

enum {
    TILE_TOKENS = REGISTERS == 32 ? 6 : 3,  // a tile keeps this many tokens' sums for one panel in registers
    GROUP_TOKENS = 96,                      // tokens whose activations stay in cache while panels stream past
    CACHE_LINE = 64,
    STREAM_AHEAD = 4096,  // bytes
};

typedef vfloat Sums[2];  // one token, one panel

typedef struct {
    const uint8_t *panel;
    const void *x;  // floats or InputBlocks, [tokens, columns]
    int columns;
    const uint8_t *ahead;  // weights to ask memory for meanwhile, `ahead_step` bytes per BLOCK_VALUES columns
    int ahead_step;
} Tile;

struct Format {
    void (*multiply)(const Tile *tile, int tokens, Sums *out);
    void (*read_row)(const uint8_t *half_panel, int lane, int columns, float *out);
    int block_values, block_bytes;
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
        UNROLL for (int half = 0; half < 2; half++) {
            vfloat weights = unpack(tile->panel + ((size_t)column * 2 + half) * LANES * bytes);
            UNROLL for (int token = 0; token < tokens; token++)
                sums[token][half] = fused(weights, splat(x[(size_t)token * tile->columns + column]), sums[token][half]);
        }
    }
    UNROLL for (int token = 0; token < tokens; token++) out[token][0] = sums[token][0], out[token][1] = sums[token][1];
}

INLINE void multiply_quantized(const Tile *tile, const int tokens, Sums *out, Quad unpack(const uint8_t *, int),
                               int bytes, int zero) {
    const int blocks = tile->columns / BLOCK_VALUES;
    vfloat sums[TILE_TOKENS][2] = {0};
    for (int block = 0; block < blocks; block++) {
        prefetch(tile, block);
        const uint8_t *weights = tile->panel + (size_t)block * PANEL_ROWS * bytes;
        const InputBlock *x = (const InputBlock *)tile->x + block;
        vint dots[TILE_TOKENS][2];
        UNROLL for (int token = 0; token < tokens; token++)
            dots[token][0] = dots[token][1] =
                splat_int(x[token * blocks].negated_sum) * (zero == SIGNED ? SIGNED_BIAS : zero);
        UNROLL for (int quad = 0; quad < BLOCK_VALUES / 4; quad++) {
            vword codes[2] = {unpack(weights, quad).codes, unpack(weights + LANES * bytes, quad).codes};
            UNROLL for (int token = 0; token < tokens; token++) {
                int32_t four;
                memcpy(&four, x[token * blocks].codes + 4 * quad, 4);
                UNROLL for (int half = 0; half < 2; half++)
                    dots[token][half] = zero == SIGNED ? dot_signed(dots[token][half], codes[half], four)
                                                       : dot_unsigned(dots[token][half], codes[half], four);
            }
        }
        UNROLL for (int half = 0; half < 2; half++) {
            vfloat scale = unpack(weights + half * LANES * bytes, 0).scale;
            UNROLL for (int token = 0; token < tokens; token++)
                sums[token][half] =
                    fused(to_floats(dots[token][half]), scale * x[token * blocks].scale, sums[token][half]);
        }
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
    EXPORT const Format format_##name = {multiply_##name, read_##name, 1, bytes};

INLINE void read_quantized(const uint8_t *half_panel, int lane, int columns, float *out,
                           Quad unpack(const uint8_t *, int), int bytes, int zero) {
    for (int column = 0; column < columns; column += 4) {
        Quad quad = unpack(half_panel + (size_t)(column / BLOCK_VALUES) * PANEL_ROWS * bytes, column % BLOCK_VALUES / 4);
        for (int byte = 0; byte < 4; byte++) {
            uint8_t code = quad.codes[lane] >> 8 * byte;
            out[column + byte] = quad.scale[lane] * (zero == SIGNED ? (int8_t)code : code - zero);
        }
    }
}

#define DEFINE_QUANTIZED(name, bytes, zero)                                                 \
    static void multiply_##name(const Tile *tile, int tokens, Sums *out) {                  \
        FOR_EACH_TILE_SIZE(multiply_quantized, unpack_##name, bytes, zero);                 \
    }                                                                                       \
    static void read_##name(const uint8_t *half_panel, int lane, int columns, float *out) { \
        read_quantized(half_panel, lane, columns, out, unpack_##name, bytes, zero);         \
    }                                                                                       \
    EXPORT const Format format_##name = {multiply_##name, read_##name, BLOCK_VALUES, bytes};

DENSE_FORMATS(DEFINE_DENSE)
QUANTIZED_FORMATS(DEFINE_QUANTIZED)

static size_t panel_bytes(const Matrix *matrix) {
    return (size_t)(matrix->columns / matrix->format->block_values) * matrix->format->block_bytes * PANEL_ROWS;
}

static int panels_of(const Matrix *matrix) { return ceil_div(matrix->rows, PANEL_ROWS); }

// One panel times up to GROUP_TOKENS tokens, plus the bias.
static void multiply_panel(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const size_t bytes = panel_bytes(matrix);
    const int tiles = ceil_div(tokens, TILE_TOKENS);
    Tile tile = {.panel = matrix->panels + panel * bytes, .columns = matrix->columns};
    tile.ahead_step = BLOCK_VALUES * PANEL_ROWS * format->block_bytes / format->block_values / tiles;
    for (int index = 0; index < tiles; index++) {
        // A lone tile is bound by memory and prefetches its own stream. Several share out the next panel.
        tile.ahead = tile.panel + (tiles == 1 ? STREAM_AHEAD : bytes + bytes * index / tiles);
        int from = share_start(tokens, index, tiles), to = share_start(tokens, index + 1, tiles);
        size_t offset = (size_t)(first_token + from) * matrix->columns;
        tile.x = format->block_values == 1 ? (const void *)(op->x + offset) : op->quantized + offset / BLOCK_VALUES;
        format->multiply(&tile, to - from, out + from);
    }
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

    Sums sums[GROUP_TOKENS], ups[GROUP_TOKENS];
    multiply_panel(op, matrix, panel, first_token, tokens, sums);
    if (op->gated) multiply_panel(op, matrix + 1, panel, first_token, tokens, ups);
    for (int token = 0; token < tokens; token++)
        for (int half = 0; half < 2; half++) {
            int row = panel * PANEL_ROWS + half * LANES;
            float *to = out + (size_t)token * op->out_width + row;
            vfloat value = sums[token][half];
            if (op->gated) value = value / (1.0f + exponential(-value)) * ups[token][half];
            if (op->accumulate) value += load_some(to, matrix->rows - row);
            store_some(to, value, matrix->rows - row);
        }
}

static int count_panels(const MatmulOp *op) {
    int panels = 0;
    for (int index = 0; index < (op->gated ? 1 : op->count); index++) panels += panels_of(op->matrices + index);
    return panels;
}

static int count_tokens(const MatmulOp *op, const Step *step) { return op->per_output ? step->outputs : step->rows; }

static int matmul_items(const void *op, const Step *step) {
    int shares = step->threads == 1 ? 1 : 3 * step->threads;
    return count_tokens(op, step) ? smaller(count_panels(op), shares) : 0;
}

// Shares shrink towards the end, so that streams are long and yet the threads finish together.
static int tapered_start(int panels, int item, int items) {
    int64_t left = items - item;
    return panels - (int)(left + (panels - items) * left * left / ((int64_t)items * items));
}

static void run_matmul(const void *op, const Step *step, int item, int items) {
    const int tokens = count_tokens(op, step), groups = ceil_div(tokens, GROUP_TOKENS), panels = count_panels(op);
    const int begin = tapered_start(panels, item, items), end = tapered_start(panels, item + 1, items);
    for (int group = 0; group < groups; group++) {
        int first = share_start(tokens, group, groups), count = share_start(tokens, group + 1, groups) - first;
        for (int panel = begin; panel < end; panel++) run_panel(op, panel, first, count);
    }
}

EXPORT const Kernel kernel_matmul = {matmul_items, run_matmul};

static int embed_items(const void *op, const Step *step) {
    (void)op;
    return step->rows;
}

static void run_embed(const void *untyped, const Step *step, int row, int rows) {
    (void)rows;
    const EmbedOp *op = untyped;
    const Matrix *table = &op->table;
    int token = step->tokens[row], half = token % PANEL_ROWS / LANES;
    const uint8_t *panel = table->panels + token / PANEL_ROWS * panel_bytes(table);
    table->format->read_row(panel + half * LANES * table->format->block_bytes, token % LANES, table->columns,
                            op->out + (size_t)row * table->columns);
}

EXPORT const Kernel kernel_embed = {embed_items, run_embed};
