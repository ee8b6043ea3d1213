// Kernels that depend on no weight format and no head size.

// One byte of a row's span in a tile.
struct Place {
    int start, row_step;  // where it is for row 0, and how much further for each next row
    int bits[8];          // where its bits are in the span as the file has it
};

// Moves rows from the file's order into tiles, a block for each row. Rows land in runs of 8, `run_stride` apart.
KERNEL(256) repack(const u8 *rows, int row_bytes, int first_row, int row_offset, int run_stride, const Place *places,
                   int span_bytes, int spans, u8 *tiles) {
    const int source_row = first_row + blockIdx.x, row = source_row / 8 * run_stride + source_row % 8 + row_offset;
    rows += (u64)blockIdx.x * row_bytes;
    for (int byte = threadIdx.x; byte < span_bytes; byte += 256) {
        const Place place = places[byte];
        for (int span = 0; span < spans; span++) {
            u32 gathered = 0;
            UNROLL for (int bit = 0; bit < 8; bit++) {
                const int from = span * span_bytes + place.bits[bit] / 8;
                if (from < row_bytes) gathered |= (rows[from] >> place.bits[bit] % 8 & 1) << bit;
            }
            const u64 tile = (u64)row / TILE_ROWS * spans + span;
            tiles[tile * span_bytes * TILE_ROWS + place.start + row % TILE_ROWS * place.row_step] = gathered;
        }
    }
}

// A block does a row. With no weight, this only changes the layout. To accumulate, `out` must be FLOATS,
// and the sum is multiplied by `factor`.
constexpr int NORM_THREADS = 1024, NORM_HELD = 8;
KERNEL(NORM_THREADS) rms_norm(const float *x, const float *weight, float epsilon, BufferView out, int accumulate, float factor) {
    let_next_kernel_start();
    // The first NORM_HELD values of each thread stay in registers, which covers widths up to 8192.
    float weights[NORM_HELD], values[NORM_HELD], squares = 0;
    UNROLL for (int part = 0; part < NORM_HELD; part++) {
        int column = part * blockDim.x + threadIdx.x;
        weights[part] = weight && column < out.width ? weight[column] : 1;
    }
    wait_for_inputs();
    x += (u64)blockIdx.x * out.width;
    UNROLL for (int part = 0; part < NORM_HELD; part++) {
        int column = part * blockDim.x + threadIdx.x;
        values[part] = column < out.width ? x[column] : 0;
    }
    UNROLL for (int part = 0; part < NORM_HELD; part++) squares += values[part] * values[part];
    const int rest = NORM_HELD * blockDim.x + threadIdx.x;
    for (int column = rest; column < out.width; column += blockDim.x) squares += x[column] * x[column];
    squares = block_sum(squares);
    const float scale = weight ? rsqrtf(squares / out.width + epsilon) : 1;

    auto each = [&](auto put) {
        UNROLL for (int part = 0; part < NORM_HELD; part++) {
            int column = part * blockDim.x + threadIdx.x;
            if (column < out.width) put(blockIdx.x, column, values[part] * scale * weights[part]);
        }
        for (int column = rest; column < out.width; column += blockDim.x)
            put(blockIdx.x, column, x[column] * scale * (weight ? weight[column] : 1));
    };
    if (!accumulate) return out.store_all(each);
    each([&](int row, int column, float value) {
        float &sum = ((float *)out.data)[(u64)row * out.width + column];
        sum = (sum + value) * factor;
    });
}

// In place. `out` points to the first group. Grid: (groups, rows).
KERNEL(NORM_THREADS) norm_groups(float *out, int width, int size, const float *weight, int weight_step, const float *bias,
                                 float epsilon) {
    let_next_kernel_start();
    wait_for_inputs();
    out += (u64)blockIdx.y * width + blockIdx.x * size;
    float mean = 0, squares = 0;
    if (bias) {
        for (int at = threadIdx.x; at < size; at += blockDim.x) mean += out[at];
        mean = block_sum(mean) / size;
        __syncthreads();
    }
    for (int at = threadIdx.x; at < size; at += blockDim.x) squares += (out[at] - mean) * (out[at] - mean);
    const float scale = rsqrtf(block_sum(squares) / size + epsilon);
    for (int at = threadIdx.x; at < size; at += blockDim.x)
        out[at] = (out[at] - mean) * scale * (weight ? weight[blockIdx.x * weight_step + at] : 1) + (bias ? bias[at] : 0);
}

// x and `out` point to their first columns, and `columns` are a head's. Grid: (all heads' columns, rows).
enum Function { COPY, ADD, SIGMOID_GATE, GELU_GATE, SQUARE_POSITIVE, SILU_OF_X, GELU_OF_X, EXACT_GELU, CLAMP };
KERNEL(256) pointwise(int function, int columns, int heads, const float *x, int x_width, float *out, int width,
                      StepData step, int only_images, float least, float most) {
    let_next_kernel_start();
    wait_for_inputs();
    if (only_images && !step.rows[blockIdx.y].token_type) return;
    const int head = (blockIdx.x * 256 + threadIdx.x) / columns, column = (blockIdx.x * 256 + threadIdx.x) % columns;
    if (head >= heads) return;
    const float value = x[(u64)blockIdx.y * x_width + x_width / heads * head + column];
    out += (u64)blockIdx.y * width + width / heads * head + column;
    if (function == COPY) *out = value;
    if (function == ADD) *out += value;
    if (function == SIGMOID_GATE) *out *= sigmoid(value);
    if (function == GELU_GATE) *out = gated(*out, value, GELU);
    if (function == SQUARE_POSITIVE) *out = activate(value, SQUARED_RELU);
    if (function == SILU_OF_X) *out = silu(value);
    if (function == GELU_OF_X) *out = activate(value, GELU);
    if (function == EXACT_GELU) *out = 0.5f * value * erfcf(-0.70710678f * value);
    if (function == CLAMP) *out = value < least ? least : value > most ? most : value;
}

// Grid: (columns, rows).
KERNEL(256) key_decay(const float *decay, const float *bias, int head_size, float least, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int column = blockIdx.x * 256 + threadIdx.x;
    out += (u64)blockIdx.y * width;
    if (column < width) out[column] = expf(least * sigmoid(-decay[column / head_size] * (out[column] + bias[column])));
}

// Rows of halves, whose width is a multiple of 8, into slabs. Padding becomes zero. Grid: (spans, tokens in 32s).
KERNEL(256) arrange(BufferView x, uint4 *slabs) {
    let_next_kernel_start();
    wait_for_inputs();
    const int span = blockIdx.x, token = blockIdx.y * 32 + threadIdx.x / 8, j = threadIdx.x % 8;
    uint4 v[4];
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
        const int column = span * SPAN + 64 * quarter + 8 * j;
        v[quarter] = column < x.width ? ((const uint4 *)x.data)[((u64)token * x.width + column) / 8] : make_uint4(0, 0, 0, 0);
    }
    if (x.originals && x.peaks[token])
        UNROLL for (int quarter = 0; quarter < 4; quarter++) v[quarter] = x.rescaled(v[quarter], token, span * SPAN + 64 * quarter + 8 * j);
    slabs += (((u64)(2 * span + j / 4) * gridDim.y * 4 + token / 8) * SLAB_PAIRS + j % 4 * 4) * 8 + token % 8;
    slabs[0] = make_uint4(v[0].x, v[1].x, v[2].x, v[3].x), slabs[8] = make_uint4(v[0].y, v[1].y, v[2].y, v[3].y);
    slabs[16] = make_uint4(v[0].z, v[1].z, v[2].z, v[3].z), slabs[24] = make_uint4(v[0].w, v[1].w, v[2].w, v[3].w);
}

// Rows of halves, whose width is a multiple of 8, into fragments, divided by their units. Grid: (columns in 8s, rows).
KERNEL(256) to_fragments(BufferView x, BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, column = 8 * (blockIdx.x * 256 + threadIdx.x);
    if (column >= x.width) return;
    uint4 eight = ((const uint4 *)x.data)[((u64)row * x.width + column) / 8];
    if (x.originals && x.peaks[row]) eight = x.rescaled(eight, row, column);
    ((uint4 *)out.data)[out.as(FRAGMENTS).index(row, column) / 8] = eight;
}

// A row of `both` alternates `run` values of the gate with the same `run` of up. Grid: (columns, rows).
KERNEL(256) gate(const float *both, int both_width, int run, BufferView out, int activation) {
    let_next_kernel_start();
    wait_for_inputs();
    both += (u64)blockIdx.y * both_width;
    float gates[4], ups[4];
    UNROLL for (int part = 0; part < 4; part++) {
        const int column = min((blockIdx.x * 4 + part) * 256 + threadIdx.x, out.width - 1);
        const float *at = both + column / run * run + column;
        gates[part] = at[0], ups[part] = at[run];
    }
    out.store_all([&](auto put) {
        UNROLL for (int part = 0; part < 4; part++) {
            const int column = (blockIdx.x * 4 + part) * 256 + threadIdx.x;
            if (column < out.width) put(blockIdx.y, column, gated(gates[part], ups[part], activation));
        }
    });
}

// A row of x starts with pairs of a query head and its gate; `queries` counts the former's values. Grid: (columns, rows).
KERNEL(256) drop_gates(const float *x, int queries, int head_size, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int column = blockIdx.x * 256 + threadIdx.x, skipped = min(column / head_size * head_size, queries);
    if (column < width) out[(u64)blockIdx.y * width + column] = x[(u64)blockIdx.y * (width + queries) + column + skipped];
}

// Grid: (columns, rows).
KERNEL(256) gate_heads(const float *x, int x_width, int head_size, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int column = blockIdx.x * 256 + threadIdx.x, gate = (column / head_size + 1) * head_size + column;
    if (column < width) out[(u64)blockIdx.y * width + column] *= sigmoid(x[(u64)blockIdx.y * x_width + gate]);
}

// Grid: (columns, rows).
KERNEL(256) soft_cap(float limit, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int column = blockIdx.x * 256 + threadIdx.x;
    out += (u64)blockIdx.y * width;
    if (column < width) out[column] = limit * tanhf(out[column] / limit);
}

KERNEL(256) clear_peaks(u32 *peaks, int count) {
    let_next_kernel_start();
    wait_for_inputs();
    for (int at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) peaks[at] = 0;
}

// Comes before cuBLAS, which knows nothing of units, and divides x in place. If the product is added to `sums`, those are
// divided too. A block does a row.
KERNEL(256) rescale_rows(BufferView x, int columns, float *sums, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.x;
    if (!x.peaks[row]) return;
    u16 *halves = (u16 *)x.data + (u64)row * x.width;
    for (int column = threadIdx.x; x.originals && column < x.width; column += 256)
        halves[column] = x.rescaled(halves[column], row, column);
    for (int column = threadIdx.x; sums && column < columns; column += 256) sums[(u64)row * width + column] /= x.unit(row);
}

// Comes after cuBLAS: multiplies by the units of x, and adds any bias. A block does a row.
KERNEL(256) finish_rows(BufferView x, const float *bias, int columns, float *out, int out_width) {
    let_next_kernel_start();
    wait_for_inputs();
    const float unit = x.unit(blockIdx.x);
    if (unit == 1 && !bias) return;
    out += (u64)blockIdx.x * out_width;
    for (int column = threadIdx.x; column < columns; column += 256) out[column] = out[column] * unit + (bias ? bias[column] : 0);
}

// A block does a row.
enum Pooling { OWN, FIRST, MEAN };
KERNEL(1024) select_outputs(const float *x, int width, StepData step, float *out, int pooling) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.x >= step.sizes->outputs) return;
    const int own = step.output_rows[blockIdx.x], before = pooling == OWN ? 0 : step.rows[own].before;
    const int rows = pooling == MEAN ? before + 1 : 1;
    x += (u64)(own - before) * width;
    for (int column = threadIdx.x; column < width; column += 1024) {
        float sum = x[column];
        for (int row = 1; row < rows; row++) sum += x[(u64)row * width + column];
        out[(u64)blockIdx.x * width + column] = pooling == MEAN ? sum / rows : sum;
    }
}

// A block does a row.
KERNEL(128) keep_own_ranks(const float *owners, StepData step, int per_output, float *out, int width) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.x >= (per_output ? step.sizes->outputs : step.sizes->rows)) return;
    const float adapter = step.rows[per_output ? step.output_rows[blockIdx.x] : blockIdx.x].adapter;
    for (int column = threadIdx.x; column < width; column += 128)
        if (owners[column] != adapter) out[(u64)blockIdx.x * width + column] = 0;
}

// Also copies a slot of recurrent state. Either side may be pinned host memory. Grid: (caches, slices of a page).
KERNEL(256) copy_page(const uint4 *const *sources, int from, uint4 *const *targets, int to, const int *page_vectors) {
    const u64 size = page_vectors[blockIdx.x];
    const uint4 *source = sources[blockIdx.x] + from * size;
    uint4 *target = targets[blockIdx.x] + to * size;
    for (int at = blockIdx.y * 256 + threadIdx.x; at < size; at += gridDim.y * 256) target[at] = source[at];
}
