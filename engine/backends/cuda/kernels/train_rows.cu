// The ops of training that treat each row alone, or with its few neighbours.

// For all the kernels here. In a backward op, `out` is dx.
struct RowOp {
    View x, y, dy, out, d_other;
    const float *weights;
    const int *table;
    float scale, epsilon;
    int choice, count, is_back, rows;
};

// Grid: (rows, blocks across `view`). Gives each thread its `row`, `group` and `at`.
#define FIND_COLUMN(view)                                                            \
    const int row = blockIdx.x, column = (blockIdx.y * 256 + threadIdx.x) * VECTOR; \
    const int group = column / (view).size, at = column % (view).size;               \
    if (group >= (view).groups) return

// A warp takes one group of one row of x. Grid: all those, over 8.
#define FIND_GROUP                                                                                       \
    const int row = (blockIdx.x * 8 + threadIdx.x / 32) / op.x.groups, group = (blockIdx.x * 8 + threadIdx.x / 32) % op.x.groups; \
    if (row >= op.rows) return
#define FOR_GROUP _Pragma("unroll 4") for (int at = threadIdx.x % 32 * VECTOR; at < op.x.size; at += 32 * VECTOR)

#define GET(view) get(op.view, row, group, at)
#define PUT(view, values) put(op.view, row, group, at, values)

// Rows of `stride` operands, in which each group comes `count` times.
KERNEL(256) to_operands(RowOp op, Operand *out, int stride) {
    FIND_COLUMN(op.x);
    const Floats x = GET(x);
    Operands<VECTOR> converted;
    EACH(i) converted.v[i] = to_operand(x.v[i]);
    for (int copy = 0; copy < op.count; copy++)
        *(Operands<VECTOR> *)(out + (u64)row * stride + (group * op.count + copy) * op.x.size + at) = converted;
}

// The reverse: sums each `count` groups of x.
KERNEL(256) sum_groups(RowOp op) {
    FIND_COLUMN(op.out);
    Floats total = {};
    for (int copy = 0; copy < op.count; copy++) {
        const Floats x = get(op.x, row, group * op.count + copy, at);
        EACH(i) total.v[i] += x.v[i];
    }
    PUT(out, total);
}

DEVICE Floats gain(const RowOp &op, int at) { return get(View{(float *)op.weights}, 0, 0, at, 1); }

KERNEL(256) group_norm(RowOp op) {
    FIND_GROUP;
    float squares = 0;
    FOR_GROUP {
        const Floats x = GET(x);
        EACH(i) squares += x.v[i] * x.v[i];
    }
    const float inverse = op.scale * rsqrtf(warp_sum(squares) / op.x.size + op.epsilon);
    FOR_GROUP {
        Floats x = GET(x), weights = gain(op, at);
        EACH(i) x.v[i] *= inverse * weights.v[i];
        PUT(out, x);
    }
}

KERNEL(256) norm_backward(RowOp op) {
    FIND_GROUP;
    float squares = 0, along = 0;
    FOR_GROUP {
        const Floats x = GET(x), dy = GET(dy), weights = gain(op, at);
        EACH(i) squares += x.v[i] * x.v[i], along += dy.v[i] * weights.v[i] * x.v[i];
    }
    const float inverse = rsqrtf(warp_sum(squares) / op.x.size + op.epsilon);
    along = warp_sum(along) / op.x.size * inverse * inverse;
    FOR_GROUP {
        Floats x = GET(x), dy = GET(dy), weights = gain(op, at);
        EACH(i) x.v[i] = op.scale * inverse * (dy.v[i] * weights.v[i] - x.v[i] * along);
        PUT(out, x);
    }
}

KERNEL(256) row_dots(RowOp op) {
    FIND_GROUP;
    float total = 0;
    FOR_GROUP {
        const Floats x = GET(x), y = GET(y);
        EACH(i) total += x.v[i] * y.v[i];
    }
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0) *op.out.cell(row) = total + (op.out.adds ? *op.out.cell(row) : 0);
}

// `weights` is a rope_table of `count` pairs, and `table` has the positions. `choice` says that pairs are half a head apart.
KERNEL(256) turn_pairs(RowOp op) {
    FIND_COLUMN(op.x);
    const float *cos = op.weights + (u64)op.table[row] * 2 * op.count, *head = op.x.cell(row, group);
    Floats x = GET(x);
    EACH(i) {
        const int own = at + i;
        if (own >= 2 * op.count) continue;
        const bool is_second = op.choice ? own >= op.count : own % 2;
        const int pair = op.choice ? own - is_second * op.count : own / 2, apart = op.choice ? op.count : 1;
        const float other = head[is_second ? own - apart : own + apart] * cos[op.count + pair];
        x.v[i] = x.v[i] * cos[pair] + (is_second != (bool)op.is_back ? other : -other);
    }
    PUT(out, x);
}

KERNEL(256) sum(RowOp op) {
    FIND_COLUMN(op.out);
    Floats x = GET(x), y = GET(y);
    EACH(i) x.v[i] = op.scale * (x.v[i] + y.v[i]);
    PUT(out, x);
}

// Its value and its slope.
DEVICE float2 curve(int choice, float x) {
    enum { SILU_CURVE, GELU_CURVE, SIGMOID_CURVE };
    const float root = 1.59576912f, cubic = 0.044715f;  // 2 * sqrt(2 / pi)
    const float share = sigmoid(choice == GELU_CURVE ? root * (x + cubic * x * x * x) : x), slope = share * (1 - share);
    if (choice == SIGMOID_CURVE) return make_float2(share, slope);
    return make_float2(x * share, share + x * slope * (choice == GELU_CURVE ? root * (1 + 3 * cubic * x * x) : 1));
}

KERNEL(256) curve_gate(RowOp op) {
    FIND_COLUMN(op.x);
    Floats x = GET(x), y = get(op.y, row, group, at, 1);
    EACH(i) x.v[i] = curve(op.choice, x.v[i]).x * y.v[i];
    PUT(out, x);
}

KERNEL(256) gate_backward(RowOp op) {
    FIND_COLUMN(op.x);
    Floats x = GET(x), y = get(op.y, row, group, at, 1), dy = GET(dy);
    EACH(i) {
        const float2 here = curve(op.choice, x.v[i]);
        x.v[i] = dy.v[i] * here.y * y.v[i], y.v[i] = dy.v[i] * here.x;
    }
    PUT(out, x);
    if (op.d_other.data) PUT(d_other, y);
}

KERNEL(256) scale_rows(RowOp op) {
    FIND_COLUMN(op.x);
    Floats x = GET(x);
    EACH(i) x.v[i] *= *op.y.cell(row);
    PUT(out, x);
}

// Each row gets the sum of the `count` rows that `table` names for it.
KERNEL(256) gather(RowOp op) {
    FIND_COLUMN(op.x);
    Floats total = {};
    for (int rank = 0; rank < op.count; rank++) {
        const Floats x = get(op.x, op.table[row * op.count + rank], group, at);
        EACH(i) total.v[i] += x.v[i];
    }
    PUT(out, total);
}

KERNEL(256) scatter(RowOp op) {
    FIND_COLUMN(op.x);
    put(op.out, op.table[row], group, at, GET(x));
}

// `weights` is [columns][4], and `table` has the positions.
KERNEL(256) convolve_tokens(RowOp op) {
    FIND_COLUMN(op.x);
    Floats total = {};
    for (int distance = 0; distance < 4; distance++) {
        const int later = op.is_back ? row + distance : row;
        if (later >= op.rows || op.table[later] < distance) break;
        const Floats x = get(op.x, op.is_back ? later : row - distance, group, at);
        EACH(i) total.v[i] += op.weights[4 * (at + i) + 3 - distance] * x.v[i];
    }
    PUT(out, total);
}

// A block takes a row. `scale` is the cap, and `table` has the targets.
KERNEL(256) cross_entropy(RowOp op) {
    const int row = blockIdx.x, group = 0, target = op.table[row];
    const float cap = op.scale;
    auto capped = [&](float x) { return cap ? cap * tanhf(x / cap) : x; };
    const float wanted = capped(op.x.cell(row)[target]);
    float peak = -1e30f, total = 0;
#define FOR_ROW _Pragma("unroll 4") for (int at = threadIdx.x * VECTOR; at < op.x.size; at += 256 * VECTOR)
    FOR_ROW {
        const Floats logits = GET(x);
        EACH(i) {
            const float x = capped(logits.v[i]);
            if (x > peak) total *= __expf(peak - x), peak = x;
            total += __expf(x - peak);
        }
    }
    __shared__ float peaks[8];
    if (const float top = warp_max(peak); threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = top;
    __syncthreads();
    const float top = warp_max(peaks[threadIdx.x % 8]), log_total = top + logf(block_sum(total * __expf(peak - top)));
    if (threadIdx.x == 0) *op.out.cell(row) = log_total - wanted;
    FOR_ROW {
        Floats logits = GET(x);
        EACH(i) {
            const float x = capped(logits.v[i]);
            logits.v[i] = (__expf(x - log_total) - (at + i == target)) * (cap ? 1 - x * x / (cap * cap) : 1);
        }
        PUT(x, logits);
    }
}
