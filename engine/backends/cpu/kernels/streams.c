// Residual streams: see graph/stream_ops.py.
#include "kernels.h"

enum { STREAMS = 4 };

// All four ops' settings. abi.py mirrors it.
typedef struct {
    const float *x, *weights;  // to weigh and to read, x is the streams; to gate, `weights` is the queries
    float *out;
    const float *scale, *base;
    int32_t width, weights_width, mixes, iterations;  // `width` is one stream's
    float epsilon, floor;
} StreamsOp;

static float logistic(float x) { return 1 / (1 + expf(-x)); }

// Divides each run of STREAMS values, `step` apart, by its sum.
static void divide_by_sums(float *c, int step, float floor) {
    for (int run = 0; run < STREAMS; run++) {
        float *first = c + run * (STREAMS / step), sum = floor;
        for (int at = 0; at < STREAMS; at++) sum += first[at * step];
        for (int at = 0; at < STREAMS; at++) first[at * step] /= sum;
    }
}

static void run_weigh(const void *untyped, const StepData *step, int item, int items) {
    const StreamsOp *op = untyped;
    const int width = STREAMS * op->width;
    FOR_SHARE(row, step->rows) {
        const float norm = 1 / sqrtf(sum_of_squares(op->x + (size_t)row * width, width) / width + op->epsilon);
        float *m = op->out + row * op->weights_width, *c = m + 2 * STREAMS;
        for (int at = 0; at < op->weights_width; at++) {
            m[at] = op->scale[smaller(at / STREAMS, 2)] * m[at] * norm + op->base[at];
            if (at < 2 * STREAMS) m[at] = at < STREAMS ? logistic(m[at]) + op->floor : 2 * logistic(m[at]);
        }
        if (op->weights_width == STREAMS) continue;
        for (float *own = c; own < c + STREAMS * STREAMS; own += STREAMS) {
            const float peak = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
            for (int at = 0; at < STREAMS; at++) own[at] = expf(own[at] - peak);
        }
        divide_by_sums(c, 1, 0);
        for (int at = 0; at < STREAMS * STREAMS; at++) c[at] += op->floor;
        for (int turn = 1; turn < 2 * op->iterations; turn++) divide_by_sums(c, turn % 2 ? STREAMS : 1, op->floor);
    }
}

EXPORT const Kernel kernel_weigh_streams = {row_items, run_weigh};

static void run_read(const void *untyped, const StepData *step, int item, int items) {
    const StreamsOp *op = untyped;
    const size_t width = op->width;
    FOR_SHARE(row, step->rows)
        for (size_t at = 0; at < width; at += LANES) {
            vfloat sum = {0};
            UNROLL for (int s = 0; s < STREAMS; s++) {
                const float a = op->weights ? op->weights[row * op->weights_width + s] : 1.0f / STREAMS;
                sum = fused(splat(a), load_floats(op->x + (row * STREAMS + s) * width + at), sum);
            }
            store_floats(op->out + row * width + at, sum);
        }
}

EXPORT const Kernel kernel_read_streams = {row_items, run_read};

static void run_write(const void *untyped, const StepData *step, int item, int items) {
    const StreamsOp *op = untyped;
    const size_t width = op->width;
    FOR_SHARE(row, step->rows) {
        const float *weights = op->weights + row * op->weights_width, *c = weights + 2 * STREAMS;
        float b[STREAMS], *streams = op->out + row * STREAMS * width;
        for (int t = 0; t < STREAMS; t++) b[t] = op->mixes ? weights[STREAMS + t] : 2 * logistic(weights[op->weights_width - STREAMS + t]);
        for (size_t at = 0; at < width; at += LANES) {
            vfloat old[STREAMS];
            UNROLL for (int s = 0; s < STREAMS; s++) old[s] = load_floats(streams + s * width + at);
            UNROLL for (int t = 0; t < STREAMS; t++) {
                vfloat sum = b[t] * load_floats(op->x + row * width + at);
                UNROLL for (int s = 0; s < STREAMS; s++) sum = fused(splat(op->mixes ? c[s * STREAMS + t] : s == t), old[s], sum);
                store_floats(streams + t * width + at, sum);
            }
        }
    }
}

EXPORT const Kernel kernel_write_streams = {row_items, run_write};

static void run_gate(const void *untyped, const StepData *step, int item, int items) {
    const StreamsOp *op = untyped;
    const size_t width = op->width;
    FOR_SHARE(stream, step->rows * STREAMS) {
        float *out = op->out + stream * width;
        vfloat products = {0};
        for (size_t at = 0; at < width; at += LANES)
            products = fused(load_floats(out + at), load_floats(op->weights + stream * width + at), products);
        const float s = sum_lanes(products) / sqrtf(width);
        const float gate = logistic(s == 0 ? 0 : copysignf(sqrtf(fabsf(s) < 1e-6f ? 1e-6f : fabsf(s)), s));
        for (size_t at = 0; at < width; at += LANES) store_floats(out + at, gate * load_floats(op->x + stream / STREAMS * width + at));
    }
}

EXPORT const Kernel kernel_gate_streams = {row_items, run_gate};
