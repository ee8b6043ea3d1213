// Training's matrix products: the gradient through quantized weights, and LoRA's matrices in both directions.
#include "tiles.h"
#include "training.h"

enum {
    TILE_ROWS = REGISTERS / 4,
    CHUNK_ROWS = 128, CHUNK_COLUMNS = 96,  // of a matrix are dequantized at a time
    CHUNK_TOKENS = 512,                    // then pass over them
    LORA_TOKENS = 12, LORA_COLUMNS = 8 * TILE_COLUMNS,
};

// Rows past the last one repeat it, and are not stored. `columns` is less than the vectors hold only if there is one.
INLINE void multiply_tile(int rows, const int vectors, const int columns, int k, Strided a, const float *b,
                          ptrdiff_t b_stride, float *c, ptrdiff_t c_stride, bool adds) {
    const float *from[TILE_ROWS];
    vfloat sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        from[row] = a.data + smaller(row, rows - 1) * a.row_step;
        UNROLL for (int part = 0; part < vectors; part++)
            sums[row][part] = adds ? load_some(c + smaller(row, rows - 1) * c_stride + part * LANES, columns) : splat(0);
    }
    for (ptrdiff_t at = 0; k > 0; k--, at += a.column_step, b += b_stride) {
        vfloat values[TILE_VECTORS];
        UNROLL for (int part = 0; part < vectors; part++) values[part] = load_some(b + part * LANES, columns);
        UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            const vfloat factor = splat(from[row][at]);
            UNROLL for (int part = 0; part < vectors; part++) sums[row][part] = fused(factor, values[part], sums[row][part]);
        }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; row++)
        UNROLL for (int part = 0; part < vectors; part++)
            if (row < rows) store_some(c + row * c_stride + part * LANES, sums[row][part], columns);
}

void multiply_floats(int m, int n, int k, Strided a, const float *b, ptrdiff_t b_stride, float *c, ptrdiff_t c_stride,
                     bool adds) {
    for (int row = 0; row < m; row += TILE_ROWS, a.data += TILE_ROWS * a.row_step, c += TILE_ROWS * c_stride) {
        int at = 0;
#define TILE(vectors, columns) multiply_tile(m - row, vectors, columns, k, a, b + at, b_stride, c + at, c_stride, adds)
        for (; at + TILE_COLUMNS <= n; at += TILE_COLUMNS) TILE(TILE_VECTORS, LANES);
        if (at + 2 * LANES <= n) TILE(2, LANES), at += 2 * LANES;
        if (at + LANES <= n) TILE(1, LANES), at += LANES;
        if (at < n) TILE(1, n - at);
    }
}

static void run_quantize_jobs(const void *untyped, const StepData *step, int item, int items) {
    const NormOp *op = untyped;
    FOR_SHARE(job, ((const TrainingStep *)step)->jobs)
        quantize_row(op->x + (size_t)job * op->width, op->width, op->quantized + (size_t)job * op->width / BLOCK_VALUES);
}

EXPORT const Kernel kernel_quantize_jobs = {row_items, run_quantize_jobs};

typedef struct {
    View dy, dx;
    int32_t count;
    Matrix matrices[MAX_PROJECTIONS];
    const Routing *routing;  // for jobs, with one matrix: the first expert's
    Stride stride;
} BackwardMatmulOp;

// dx[tokens, columns] (+)= dy[tokens, rows] @ the matrix's columns from `first` on.
static void multiply_back(const Matrix *matrix, int first, int columns, int tokens, const float *dy, int dy_stride,
                          float *dx, int dx_stride, bool adds) {
    _Alignas(CACHE_LINE) float chunk[CHUNK_ROWS][CHUNK_COLUMNS];
    for (int row = 0; row < matrix->rows; row += CHUNK_ROWS) {
        const int rows = smaller(CHUNK_ROWS, matrix->rows - row);
        for (int at = 0; at < rows; at += PANEL_ROWS)
            dequantize_panel(matrix, (row + at) / PANEL_ROWS, first, columns, chunk[at], CHUNK_COLUMNS);
        // A strip of the chunk stays in the L1 cache while the tokens pass.
        for (int at = 0; at < columns; at += TILE_COLUMNS)
            multiply_floats(tokens, smaller(TILE_COLUMNS, columns - at), rows, (Strided){dy + row, dy_stride, 1},
                            chunk[0] + at, CHUNK_COLUMNS, dx + at, dx_stride, adds || row);
    }
}

static int backward_items(const void *untyped, const StepData *step) {
    const BackwardMatmulOp *op = untyped;
    const int chunks = ceil_div(op->dx.size, CHUNK_COLUMNS), tokens = rows_of(&op->dy, step);
    if (op->routing) return chunks * op->routing->active_count;
    const int for_threads = smaller(ceil_div(3 * (step->threads - 1), chunks), ceil_div(tokens, 48));
    return chunks * (for_threads > ceil_div(tokens, CHUNK_TOKENS) ? for_threads : ceil_div(tokens, CHUNK_TOKENS));
}

static void run_backward_matmul(const void *untyped, const StepData *step, int item, int items) {
    const BackwardMatmulOp *op = untyped;
    const int chunks = ceil_div(op->dx.size, CHUNK_COLUMNS), share = item / chunks, first = item % chunks * CHUNK_COLUMNS;
    const int expert = op->routing ? op->routing->active[share] : 0, tokens = rows_of(&op->dy, step);
    const int begin = op->routing ? op->routing->first_jobs[expert] : share_start(tokens, share, items / chunks);
    const int end = op->routing ? op->routing->first_jobs[expert + 1] : share_start(tokens, share + 1, items / chunks);
    const float *dy = cell(&op->dy, begin, 0);
    for (int index = 0; index < op->count; dy += op->matrices[index++].rows) {
        Matrix matrix = op->matrices[index];
        matrix.panels += expert * op->stride.panel_bytes;
        if (op->stride.scales) matrix.scale = op->stride.scales[expert];
        multiply_back(&matrix, first, smaller(CHUNK_COLUMNS, op->dx.size - first), end - begin, dy, op->dy.stride,
                      cell(&op->dx, begin, 0) + first, op->dx.stride, op->dx.adds || index);
    }
}

EXPORT const Kernel kernel_backward_matmul = {backward_items, run_backward_matmul};

// See LowRank in graph/training_ops.py. `y` is the result, or in the backward pass its gradient.
typedef struct {
    View x, y, dx;
    const float *a, *b;
    float *da, *db;
    float *ranks, *d_ranks;  // [tokens, count * rank] each, with the scale
    int32_t count, rank, outputs[MAX_PROJECTIONS];
    float scale;
} LoraOp;

// out[m, n] = scale * x[m, k] @ y[n, k].T
static void take_dots(int m, int n, int k, const float *x, ptrdiff_t x_stride, const float *y, ptrdiff_t y_stride,
                      float scale, float *out, ptrdiff_t out_stride) {
    enum { ROWS = 3, COLUMNS = 4 };
    for (int row = 0; row < m; row += ROWS)
        for (int column = 0; column < n; column += COLUMNS) {
            const float *lefts[ROWS], *rights[COLUMNS];
            UNROLL for (int i = 0; i < ROWS; i++) lefts[i] = x + smaller(row + i, m - 1) * x_stride;
            UNROLL for (int j = 0; j < COLUMNS; j++) rights[j] = y + smaller(column + j, n - 1) * y_stride;
            vfloat sums[ROWS][COLUMNS] = {0};
            int at = 0;
#define ADD_PRODUCTS(count)                          \
    UNROLL for (int j = 0; j < COLUMNS; j++)         \
        UNROLL for (int i = 0; i < ROWS; i++)        \
            sums[i][j] = fused(load_some(lefts[i] + at, count), load_some(rights[j] + at, count), sums[i][j])
            for (; at + LANES <= k; at += LANES) ADD_PRODUCTS(LANES);
            if (at < k) ADD_PRODUCTS(k - at);
            UNROLL for (int i = 0; i < ROWS; i++)
                UNROLL for (int j = 0; j < COLUMNS; j++)
                    if (row + i < m && column + j < n) out[(row + i) * out_stride + column + j] = scale * sum_lanes(sums[i][j]);
        }
}

static int lora_items(const void *op, const StepData *step) {
    (void)op;
    return ceil_div(step->rows, LORA_TOKENS);
}

// Fills in the ranks of an item's tokens. Gives how many those are.
static int take_ranks(const LoraOp *op, const StepData *step, int first) {
    const int tokens = smaller(LORA_TOKENS, step->rows - first), ranks = op->count * op->rank;
    take_dots(tokens, ranks, op->x.size, cell(&op->x, first, 0), op->x.stride, op->a, op->x.size, op->scale,
              op->ranks + (size_t)first * ranks, ranks);
    return tokens;
}

static void run_lora(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const LoraOp *op = untyped;
    const int first = item * LORA_TOKENS, tokens = take_ranks(op, step, first), ranks = op->count * op->rank;
    for (int index = 0, start = 0; index < op->count; start += op->outputs[index++])
        multiply_floats(tokens, op->outputs[index], op->rank, (Strided){op->ranks + (size_t)first * ranks + index * op->rank, ranks, 1},
                        op->b + start, op->y.size, cell(&op->y, first, 0) + start, op->y.stride, true);
}

EXPORT const Kernel kernel_lora = {lora_items, run_lora};

static void run_lora_backward(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const LoraOp *op = untyped;
    const int first = item * LORA_TOKENS, tokens = take_ranks(op, step, first), ranks = op->count * op->rank;
    float *d_ranks = op->d_ranks + (size_t)first * ranks;
    for (int index = 0, start = 0; index < op->count; start += op->outputs[index++])
        take_dots(tokens, op->rank, op->outputs[index], cell(&op->y, first, 0) + start, op->y.stride, op->b + start,
                  op->y.size, op->scale, d_ranks + index * op->rank, ranks);
    if (op->dx.data)
        multiply_floats(tokens, op->x.size, ranks, (Strided){d_ranks, ranks, 1}, op->a, op->x.size, cell(&op->dx, first, 0),
                        op->dx.stride, true);
}

EXPORT const Kernel kernel_lora_backward = {lora_items, run_lora_backward};

// An item is some columns of A, or of one weight's B.
static int gradient_items(const void *untyped, const StepData *step) {
    (void)step;
    const LoraOp *op = untyped;
    int items = ceil_div(op->x.size, LORA_COLUMNS);
    for (int index = 0; index < op->count; index++) items += ceil_div(op->outputs[index], LORA_COLUMNS);
    return items;
}

// gradient[count, item's columns] += ranks[tokens, count].T @ values[tokens, item's columns]
static void add_outer(const float *ranks, int ranks_stride, int count, const View *values, int start, int width, int item,
                      int tokens, float *gradient) {
    enum { TOKENS_AT_ONCE = 32 };
    const int first = start + item * LORA_COLUMNS, columns = smaller(LORA_COLUMNS, start + width - first);
    for (int token = 0; token < tokens; token += TOKENS_AT_ONCE)
        multiply_floats(count, columns, smaller(TOKENS_AT_ONCE, tokens - token),
                        (Strided){ranks + (size_t)token * ranks_stride, 1, ranks_stride}, cell(values, token, 0) + first,
                        values->stride, gradient + first, values->size, true);
}

static void run_lora_gradients(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const LoraOp *op = untyped;
    const int ranks = op->count * op->rank, of_a = ceil_div(op->x.size, LORA_COLUMNS);
    if (item < of_a) {
        add_outer(op->d_ranks, ranks, ranks, &op->x, 0, op->x.size, item, step->rows, op->da);
        return;
    }
    int index = 0, start = 0;
    for (item -= of_a; item >= ceil_div(op->outputs[index], LORA_COLUMNS); start += op->outputs[index++])
        item -= ceil_div(op->outputs[index], LORA_COLUMNS);
    add_outer(op->ranks + index * op->rank, ranks, op->rank, &op->y, start, op->outputs[index], item, step->rows, op->db);
}

EXPORT const Kernel kernel_lora_gradients = {gradient_items, run_lora_gradients};
