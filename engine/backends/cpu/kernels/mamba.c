// Mamba-2. An item is one head of one sequence, token after token, so chunking cannot change a result.
#include "kernels.h"

enum { PAST = CONVOLUTION_TAPS - 1, STRIP = 4, CONVOLVE_SHARES = 16 };

INLINE size_t out_width(const MambaOp *op) { return op->value_heads * op->value_size; }
INLINE size_t channels_of(const MambaOp *op) { return out_width(op) + 2 * op->key_heads * op->key_size; }
INLINE size_t x_width(const MambaOp *op) { return out_width(op) + channels_of(op) + op->value_heads; }

static float *slot_of(const MambaOp *op, const StepData *step, int sequence) {
    return op->slots + step->states[sequence] * (PAST * channels_of(op) + out_width(op) * op->key_size);
}

static int convolve_items(const void *op, const StepData *step) {
    (void)op;
    return step->sequences * (step->rows == step->sequences ? 4 : CONVOLVE_SHARES);
}

static void run_convolve(const void *untyped, const StepData *step, int item, int items) {
    const MambaOp *op = untyped;
    items /= step->sequences;
    const size_t sequence = item / items, row = step->first_rows[sequence], channels = channels_of(op);
    item %= items;
    FOR_SHARE(vector, channels / LANES)
        convolve(op->x + row * x_width(op) + out_width(op), x_width(op), step->counts[sequence], op->taps, op->taps_bias,
                 channels, vector * LANES, slot_of(op, step, sequence), step->row_positions[row] == 0, op->convolved + row * channels);
}

EXPORT const Kernel kernel_mamba_convolve = {convolve_items, run_convolve};

static int scan_items(const void *op, const StepData *step) { return step->sequences * ((const MambaOp *)op)->value_heads; }

static void run_scan(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const MambaOp *op = untyped;
    const int sequence = item / op->value_heads, head = item % op->value_heads, first = step->first_rows[sequence];
    const size_t keys = op->key_size, values = op->value_size, channels = channels_of(op);
    float *matrix = slot_of(op, step, sequence) + PAST * channels + head * values * keys;
    if (step->row_positions[first] == 0) memset(matrix, 0, values * keys * sizeof(float));
    for (size_t row = first; row < (size_t)first + step->counts[sequence]; row++) {
        const float *x = op->x + row * x_width(op), *v = op->convolved + row * channels + head * values;
        const float *k = op->convolved + row * channels + out_width(op) + head / (op->value_heads / op->key_heads) * keys;
        const float *q = k + op->key_heads * keys, length = softplus(x[x_width(op) - op->value_heads + head] + op->bias[head]);
        const vfloat kept = exponential(splat(op->decay[head] * length));
        float *out = op->out + row * out_width(op) + head * values;
        for (size_t value = 0; value < values; value += STRIP) {
            vfloat sums[STRIP] = {0};
            for (size_t key = 0; key < keys; key += LANES)
                UNROLL for (int part = 0; part < STRIP; part++) {
                    float *at = matrix + (value + part) * keys + key;
                    const vfloat updated = fused(splat(length * v[value + part]), load_floats(k + key), kept * load_floats(at));
                    store_floats(at, updated);
                    sums[part] = fused(updated, load_floats(q + key), sums[part]);
                }
            UNROLL for (int part = 0; part < STRIP; part++) out[value + part] = sum_lanes(sums[part]);
        }
        for (size_t at = 0; at < values; at += LANES) {
            const vfloat sum = fused(splat(op->skip[head]), load_floats(v + at), load_floats(out + at));
            store_floats(out + at, sum * silu(load_floats(x + head * values + at)));
        }
    }
}

EXPORT const Kernel kernel_mamba_scan = {scan_items, run_scan};
