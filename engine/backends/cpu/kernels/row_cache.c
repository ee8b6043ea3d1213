// What goes into the caches of sparse attention.
#include "row_cache.h"

static void run_rotate(const void *untyped, const StepData *step, int item, int items) {
    const RotateOp *op = untyped;
    FOR_SHARE(row, step->rows)
        for (int pair = 0; pair < op->pairs; pair++) {
            const double angle = step->row_positions[row] / op->block * op->block * op->frequencies[pair];
            const float cosine = cos(angle) * op->magnitude, sine = sin(op->is_back ? -angle : angle) * op->magnitude;
            for (int head = 0; head < op->heads; head++) {
                float *a = op->out + (size_t)row * op->width + head * op->head_size + (op->half_split ? pair : 2 * pair);
                float *b = a + (op->half_split ? op->pairs : 1), first = *a;
                *a = first * cosine - *b * sine, *b = first * sine + *b * cosine;
            }
        }
}

EXPORT const Kernel kernel_rotate = {row_items, run_rotate};

static void run_store_rows(const void *untyped, const StepData *step, int item, int items) {
    const CachedRowsOp *op = untyped;
    FOR_SHARE(row, step->rows) {
        const int length = step->row_positions[row] + 1;
        if (length % op->cache.block) continue;
        const float *x = op->values + (size_t)(row + 1) * op->width - op->cache.width;
        uint16_t *to = cached_row(&op->cache, step, row, length / op->cache.block - 1);
        for (int at = 0; at < op->cache.width; at++) to[at] = to_f16(x[at]);
    }
}

EXPORT const Kernel kernel_store_rows = {row_items, run_store_rows};

// The LANES columns from `at` on. The softmax is a running one.
static vfloat pooled(const CachedRowsOp *op, const StepData *step, int row, int length, int at) {
    const int gates = op->cache.width / 2, overlaps = gates == 2 * op->width;
    vfloat peak = splat(-INFINITY), total = {0}, sum = {0};
    for (int token = length - (overlaps && length > op->span ? 2 : 1) * op->span; token < length; token++) {
        const int column = overlaps && token >= length - op->span ? op->width + at : at;
        const uint16_t *cached = cached_row(&op->cache, step, row, token) + column;
        const vfloat gate = op->weights ? load_f16(cached + gates) + load_floats(op->weights + token % op->span * gates + column) : splat(0);
        const vfloat higher = larger(peak, gate), kept = exponential(peak - higher), weight = exponential(gate - higher);
        peak = higher, total = total * kept + weight, sum = sum * kept + weight * load_f16(cached);
    }
    return sum / total;
}

static void run_pool_block(const void *untyped, const StepData *step, int item, int items) {
    const CachedRowsOp *op = untyped;
    FOR_SHARE(row, step->rows)
        for (int at = 0, length = step->row_positions[row] + 1; at < op->width; at += LANES)
            store_floats(op->values + (size_t)row * op->width + at, length % op->span ? splat(0) : pooled(op, step, row, length, at));
}

EXPORT const Kernel kernel_pool_block = {row_items, run_pool_block};

static void run_convolve_rows(const void *untyped, const StepData *step, int item, int items) {
    const CachedRowsOp *op = untyped;
    FOR_SHARE(row, step->rows) {
        const uint16_t *inputs[CONVOLUTION_TAPS];
        for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
            const int token = step->row_positions[row] - (CONVOLUTION_TAPS - 1 - tap) * op->span;
            inputs[tap] = token < 0 ? NULL : cached_row(&op->cache, step, row, token);
        }
        float *out = op->values + (size_t)row * op->width;
        for (int at = 0; at < op->width; at += LANES) {
            vfloat sum = {0};
            UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++)
                if (inputs[tap]) sum = fused(load_floats(op->weights + tap * op->width + at), load_f16(inputs[tap] + at), sum);
            store_floats(out + at, load_floats(out + at) + silu(sum));
        }
    }
}

EXPORT const Kernel kernel_convolve_rows = {row_items, run_convolve_rows};
