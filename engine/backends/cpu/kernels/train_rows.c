// The ops of training that treat each row alone, or with its few neighbours.
#include "training.h"

// For all the kernels here. In a backward op, `out` is dx.
typedef struct {
    View x, y, dy, out, d_other;
    const float *weights;
    float scale, epsilon;
    int32_t choice, pairs, is_back;
} RowOp;

static int items_of(const void *op, const StepData *step) { return ceil_div(rows_of(&((const RowOp *)op)->out, step), ITEM_ROWS); }

// Defines a kernel by what it does with one group of one row.
#define GROUP_KERNEL(name)                                                                      \
    INLINE void name(const RowOp *op, const TrainingStep *step, int row, int group);            \
    static void run_##name(const void *untyped, const StepData *step, int item, int items) {    \
        const RowOp op = *(const RowOp *)untyped;                                               \
        FOR_SHARE(row, rows_of(&op.out, step))                                                  \
            for (int group = 0; group < op.out.groups; group++) name(&op, (const TrainingStep *)step, row, group); \
    }                                                                                           \
    EXPORT const Kernel kernel_##name = {items_of, run_##name};                                 \
    INLINE void name(const RowOp *op, __attribute__((unused)) const TrainingStep *step, int row, int group)

#define FOR_VECTORS(view) for (int at = 0; at < (view).size; at += LANES)
#define GET(view) get(&op->view, row, group, at)
#define PUT(view, values) put(&op->view, row, group, at, values)

INLINE vfloat gain(const RowOp *op, int at) {
    return op->scale * (op->weights ? load_some(op->weights + at, op->x.size - at) : splat(1));
}

INLINE float inverse_rms(const RowOp *op, int row, int group) {
    return 1 / sqrtf(sum_of_squares(cell(&op->x, row, group), op->x.size) / op->x.size + op->epsilon);
}

GROUP_KERNEL(group_norm) {
    const float inverse = inverse_rms(op, row, group);
    FOR_VECTORS(op->x) PUT(out, GET(x) * inverse * gain(op, at));
}

GROUP_KERNEL(norm_backward) {
    const float inverse = inverse_rms(op, row, group);
    vfloat sums = {0};
    FOR_VECTORS(op->x) sums = fused(GET(dy) * gain(op, at), GET(x), sums);
    const float along = sum_lanes(sums) / op->x.size * inverse * inverse;
    FOR_VECTORS(op->x) PUT(out, inverse * (GET(dy) * gain(op, at) - GET(x) * along));
}

// `weights` is a rope_table. `choice` says that pairs are half a head apart.
GROUP_KERNEL(turn_pairs) {
    const float *cos = op->weights + (size_t)step->base.row_positions[row] * 2 * op->pairs, *sin = cos + op->pairs;
    const float *x = cell(&op->x, row, group), sign = op->is_back ? -1 : 1;
    float turned[MAX_HEAD_SIZE];
    memcpy(turned, x, op->x.size * sizeof(float));
#define TURN(first, second)                                                     \
    for (int pair = 0; pair < op->pairs; pair++) {                              \
        turned[first] = x[first] * cos[pair] - x[second] * (sign * sin[pair]);  \
        turned[second] = x[first] * (sign * sin[pair]) + x[second] * cos[pair]; \
    }
    if (op->choice) TURN(pair, pair + op->pairs)
    else TURN(2 * pair, 2 * pair + 1)
    FOR_VECTORS(op->x) PUT(out, load_floats(turned + at));
}

GROUP_KERNEL(sum) {
    FOR_VECTORS(op->out) PUT(out, op->scale * ((op->x.data ? GET(x) : splat(0)) + (op->y.data ? GET(y) : splat(0))));
}

typedef struct {
    vfloat value, slope;
} Curve;

INLINE Curve curve(int choice, vfloat x) {
    enum { SILU_CURVE, GELU_CURVE, SIGMOID_CURVE };
    const float root = 1.59576912f, cubic = 0.044715f;  // 2 * sqrt(2 / pi)
    const vfloat share = sigmoid(choice == GELU_CURVE ? root * (x + cubic * x * x * x) : x), slope = share * (1.0f - share);
    if (choice == SIGMOID_CURVE) return (Curve){share, slope};
    return (Curve){x * share, share + x * slope * (choice == GELU_CURVE ? root * (1.0f + 3 * cubic * x * x) : splat(1))};
}

GROUP_KERNEL(curve_gate) {
    FOR_VECTORS(op->x) PUT(out, curve(op->choice, GET(x)).value * (op->y.data ? GET(y) : splat(1)));
}

GROUP_KERNEL(gate_backward) {
    FOR_VECTORS(op->x) {
        const Curve here = curve(op->choice, GET(x));
        PUT(out, GET(dy) * here.slope * (op->y.data ? GET(y) : splat(1)));
        if (op->d_other.data) PUT(d_other, GET(dy) * here.value);
    }
}

GROUP_KERNEL(scale_rows) {
    FOR_VECTORS(op->x) PUT(out, GET(x) * *cell(&op->y, row, 0));
}

GROUP_KERNEL(row_dots) { put(&op->out, row, group, 0, splat(dot(cell(&op->x, row, 0), cell(&op->y, row, 0), op->x.size))); }

GROUP_KERNEL(gather) {
    const int token = op->out.kind == JOBS ? step->job_tokens[row] : step->base.output_rows[row];
    FOR_VECTORS(op->x) PUT(out, get(&op->x, token, group, at));
}

GROUP_KERNEL(sum_jobs) {
    const int used = step->jobs / step->base.rows;
    FOR_VECTORS(op->x) {
        vfloat total = {0};
        for (int rank = 0; rank < used; rank++) total += get(&op->x, step->token_jobs[row * used + rank], group, at);
        PUT(out, total);
    }
}

static void run_scatter_piece(const void *untyped, const StepData *step, int item, int items) {
    const RowOp *op = untyped;
    FOR_SHARE(row, step->outputs)
        FOR_VECTORS(op->x) put(&op->out, step->output_rows[row], 0, at, get(&op->x, row, 0, at));
}

EXPORT const Kernel kernel_scatter_piece = {items_of, run_scatter_piece};

// `weights` is [CONVOLUTION_TAPS][columns].
GROUP_KERNEL(convolve_tokens) {
    const int32_t *positions = step->base.row_positions;
    FOR_VECTORS(op->x) {
        vfloat total = {0};
        for (int distance = 0; distance < CONVOLUTION_TAPS; distance++) {
            const int later = op->is_back ? row + distance : row;
            if (later >= step->base.rows || positions[later] < distance) break;
            const vfloat tap = load_some(op->weights + (CONVOLUTION_TAPS - 1 - distance) * op->x.size + at, op->x.size - at);
            total = fused(tap, get(&op->x, op->is_back ? later : row - distance, group, at), total);
        }
        PUT(out, total);
    }
}

// `scale` is the cap.
GROUP_KERNEL(cross_entropy) {
    const float cap = op->scale;
    const int target = step->targets[row];
    vfloat peaks = splat(-INFINITY), sums = {0};
    FOR_VECTORS(op->x) {
        vfloat x = GET(x);
        if (cap) PUT(x, x = cap * (2.0f * sigmoid(2 / cap * x) - 1.0f));
        peaks = larger(peaks, choose(lane_numbers() < op->x.size - at, x, peaks));
    }
    const float peak = max_lanes(peaks);
    FOR_VECTORS(op->x) sums += choose(lane_numbers() < op->x.size - at, exponential(GET(x) - peak), splat(0));
    const float log_total = peak + logf(sum_lanes(sums));
    *cell(&op->out, row, 0) = log_total - cell(&op->x, row, 0)[target];
    FOR_VECTORS(op->x) {
        const vfloat x = GET(x), slope = exponential(x - log_total) - choose(lane_numbers() == target - at, splat(1), splat(0));
        PUT(x, cap ? slope * (1.0f - x * x / (cap * cap)) : slope);
    }
}
