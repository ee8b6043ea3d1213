// Matrix products over repacked weights, and the embedding look-up, which reads the same layout.
#include "amx.h"
#include "tiles.h"

enum {
    GROUP_TOKENS = 96,  // tokens whose activations stay in cache while panels stream past
    CHUNK_COLUMNS = 512,  // are expanded at a time, and stay in the L1 cache while a group's tokens pass
    STREAM_AHEAD = 8192,  // bytes beyond the present block, whose fields are read out of order
};

// Of so many columns of a panel.
static size_t stored_bytes(const Format *format, int columns) {
    return (size_t)columns * PANEL_ROWS * format->blocks.bytes / format->blocks.values;
}

static size_t panel_bytes(const Matrix *matrix) { return stored_bytes(matrix->format, matrix->columns); }

static int panels_of(const Matrix *matrix) { return ceil_div(matrix->rows, PANEL_ROWS); }

static void multiply_stored(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const size_t bytes = panel_bytes(matrix), lead = STREAM_AHEAD + PANEL_ROWS * format->blocks.bytes;
    const int tiles = ceil_div(tokens, TILE_TOKENS);
    Tile tile = {.panel = matrix->panels + panel * bytes, .columns = matrix->columns, .x_width = op->x_width};
    tile.ahead_step = stored_bytes(format, BLOCK_VALUES) / tiles;
    for (int index = 0; index < tiles; index++) {
        // A lone tile is bound by memory and prefetches its own stream. Several share out the next panel.
        tile.ahead = tile.panel + (tiles == 1 ? lead : bytes + bytes * index / tiles);
        int from = share_start(tokens, index, tiles), to = share_start(tokens, index + 1, tiles);
        size_t offset = (size_t)(first_token + from) * op->x_width;
        tile.x = format->blocks.values == 1 ? (const void *)(op->x + offset) : op->quantized + offset / BLOCK_VALUES;
        format->multiply(&tile, to - from, out + from);
    }
}

typedef struct {
    _Alignas(CACHE_LINE) Expanded halves[CHUNK_COLUMNS / BLOCK_VALUES * 2];
} Chunk;

static void multiply_expanded(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const int tiles = ceil_div(tokens, EXPANDED_TILE_TOKENS), fewest = tokens / tiles, larger_tiles = tokens % tiles;
    const ptrdiff_t inputs = op->x_width / BLOCK_VALUES;
    const uint8_t *stored = matrix->panels + panel * panel_bytes(matrix);
    const size_t chunk_bytes = stored_bytes(format, CHUNK_COLUMNS);
    Chunk chunk;
    Tile tile = {.panel = (const uint8_t *)&chunk, .x_width = op->x_width};
    tile.ahead_step = ceil_div(stored_bytes(format, BLOCK_VALUES), tiles);
    memset(out, 0, tokens * sizeof *out);
    for (int first = 0; first < matrix->columns; first += CHUNK_COLUMNS, stored += chunk_bytes) {
        tile.columns = smaller(CHUNK_COLUMNS, matrix->columns - first);
        format->expand(stored, tile.columns, matrix->grid, chunk.halves);
        const int groups = tile.columns / BLOCK_VALUES;
        for (int index = 0, from = 0; index < tiles; index++) {
            const int count = fewest + (index < larger_tiles);
            tile.x = op->quantized + (first_token + from) * inputs + first / BLOCK_VALUES;
            tile.next_inputs = index + 1 < tiles ? count * inputs : groups - from * inputs;
            tile.ahead = stored + chunk_bytes + index * groups * tile.ahead_step;
            format->add_expanded(&tile, count, out + from);
            from += count;
        }
    }
}

#ifdef WITH_AMX
static void multiply_on_amx(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    const Format *format = matrix->format;
    const uint8_t *stored = matrix->panels + panel * panel_bytes(matrix);
    const size_t chunk_bytes = stored_bytes(format, CHUNK_COLUMNS);
    Chunk chunk;
    Tile tile = {.panel = (const uint8_t *)&chunk, .x_width = op->x_width};
    tile.ahead_step = ceil_div(stored_bytes(format, BLOCK_VALUES), ceil_div(tokens, AMX_TOKENS));
    memset(out, 0, tokens * sizeof *out);
    amx_configure();
    for (int first = 0; first < matrix->columns; first += CHUNK_COLUMNS, stored += chunk_bytes) {
        tile.columns = smaller(CHUNK_COLUMNS, matrix->columns - first);
        format->expand(stored, tile.columns, matrix->grid, chunk.halves);
        tile.ahead = stored + chunk_bytes;
        tile.x = op->quantized + ((size_t)first_token * op->x_width + first) / BLOCK_VALUES;
        amx_add_expanded(&format->blocks, chunk.halves, &tile, tokens, out);
    }
    amx_release();
}
#endif

typedef void MultiplyPanel(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out);

// All of these give the same bits.
static MultiplyPanel *fastest_product(const Format *format, int tokens) {
#ifdef WITH_AMX
    // With fewer tokens, or with a scale for every 16 values, VNNI is the faster.
    if (uses_amx && tokens >= 4 * AMX_TOKENS && format->blocks.scale_values == BLOCK_VALUES) return multiply_on_amx;
#endif
    return tokens >= format->expanding_tokens ? multiply_expanded : multiply_stored;
}

// One panel times up to GROUP_TOKENS tokens, with the scale and the bias.
static void multiply_panel(const MatmulOp *op, const Matrix *matrix, int panel, int first_token, int tokens, Sums *out) {
    fastest_product(matrix->format, tokens)(op, matrix, panel, first_token, tokens, out);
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

void dequantize_panel(const Matrix *matrix, int panel, int first, int columns, float *out, int stride) {
    const Format *format = matrix->format;
    const uint8_t *stored = matrix->panels + panel * panel_bytes(matrix);
    for (int half = 0; format->multiply && half < 2; half++)
        format->read_rows(stored + half * LANES * format->blocks.bytes, first, columns, matrix->scale, out + half * LANES * stride, stride);
    for (int at = first, count; !format->multiply && at < first + columns; at += count) {
        const int inside = at % format->blocks.values;
        Chunk chunk;
        count = smaller(first + columns - at, format->blocks.values - inside);
        format->expand(stored + stored_bytes(format, at - inside), format->blocks.values, matrix->grid, chunk.halves);
        for (int half = 0; half < 2; half++)
            format->read_rows((const uint8_t *)(chunk.halves + half), inside, count, matrix->scale, out + half * LANES * stride + at - first, stride);
    }
}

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
    const uint8_t *panel = table->panels + token / PANEL_ROWS * panel_bytes(table);
    float *out = op->out + (size_t)row * table->columns;
    if (format->multiply) format->read_row(panel + half * LANES * format->blocks.bytes, token % LANES, table->columns, out);
    for (int first = 0; !format->multiply && first < table->columns; first += CHUNK_COLUMNS) {
        const int columns = smaller(CHUNK_COLUMNS, table->columns - first);
        Chunk chunk;
        format->expand(panel + stored_bytes(format, first), columns, table->grid, chunk.halves);
        format->read_row((const uint8_t *)(chunk.halves + half), token % LANES, columns, out + first);
    }
    for (int column = 0; column < table->columns; column++) out[column] *= table->scale;
}

EXPORT const Kernel kernel_embed = {embed_items, run_embed};
