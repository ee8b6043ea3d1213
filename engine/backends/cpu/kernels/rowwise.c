// Ops that treat each row alone: norms, activation quantization, gates, row selection.
#include "kernels.h"

float sum_of_squares(const float *x, int width) {
    vfloat squares = {0};
    for (int at = 0; at < width; at += LANES) {
        vfloat values = load_some(x + at, width - at);
        squares = fused(values, values, squares);
    }
    return sum_lanes(squares);
}

void normalize(const float *x, const float *weight, int width, float epsilon, bool accumulate, float *out) {
    float scale = 1 / sqrtf(sum_of_squares(x, width) / width + epsilon);
    for (int at = 0; at < width; at += LANES) {
        vfloat normed = load_some(x + at, width - at) * scale * (weight ? load_some(weight + at, width - at) : splat(1));
        store_some(out + at, accumulate ? normed + load_some(out + at, width - at) : normed, width - at);
    }
}

EXPORT const int32_t input_block_bytes = sizeof(InputBlock);

#ifdef PAIR_SUMS
INLINE void set_zero_pairs(InputBlock *block) {
    UNROLL for (int half = 0; half < 2; half++) {
        const vword zero = (vword)splat_int(SIX_BIT_ZERO * 0x01010101);
        vushort pairs = {0};
        UNROLL for (int quad = 0; quad < 4; quad++)
            pairs = add_pairs(pairs, zero, load_int(block->codes + 16 * half + 4 * quad));
        pairs = -pairs;
        memcpy(block->zero_pairs[half], &pairs, sizeof block->zero_pairs[half]);
    }
}
#endif

void quantize_row(const float *x, int width, InputBlock *out) {
    // One reduction gives sum + (first half's sum << HALF_SHIFT). That stays below 2^24, so floats hold it exactly.
    enum { VECTORS = BLOCK_VALUES / LANES, HALF_SHIFT = 13 };
    for (int block = 0; block < width / BLOCK_VALUES; block++, x += BLOCK_VALUES) {
        vfloat values[VECTORS], peaks = {0}, sums = {0};
        UNROLL for (int part = 0; part < VECTORS; part++) {
            values[part] = load_floats(x + part * LANES);
            peaks = larger(peaks, (vfloat)((vword)values[part] & 0x7fffffff));
        }
        float peak = max_lanes(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
        UNROLL for (int part = 0; part < VECTORS; part++) {
            vfloat shifted = values[part] * inverse + ROUNDING_MAGIC;
            store_int8(out[block].codes + part * LANES, (vint)((vword)shifted - (vword)splat(ROUNDING_MAGIC)));
            sums += shifted - ROUNDING_MAGIC;
            if (part == VECTORS / 2 - 1) sums *= (1 << HALF_SHIFT) + 1;
        }
        float sum = sum_lanes(sums);
        // Integer codes cannot carry a NaN, so the scale does: bad numbers must reach the logits and be reported.
        out[block].scale = isnan(sum) ? NAN : peak / 127;
        int32_t both = isnan(sum) ? 0 : -(int32_t)sum, half = (both + (1 << (HALF_SHIFT - 1))) >> HALF_SHIFT;
        out[block].negated_half_sum = half;
        out[block].negated_sum = both - half * (1 << HALF_SHIFT);
        out[block].negated_float_sum = out[block].negated_sum;
#ifdef PAIR_SUMS
        set_zero_pairs(out + block);
#endif
    }
}

static int norm_rows(const NormOp *op, const StepData *step) { return op->per_output ? step->outputs : step->rows; }

static int norm_items(const void *op, const StepData *step) { return ceil_div(norm_rows(op, step), ITEM_ROWS); }

static void run_norm(const void *untyped, const StepData *step, int item, int items) {
    const NormOp *op = untyped;
    FOR_SHARE(row, norm_rows(op, step)) {
        size_t offset = (size_t)row * op->width;
        if (op->weight) normalize(op->x + offset, op->weight, op->width, op->epsilon, op->accumulate, op->out + offset);
        for (int at = 0; op->accumulate && op->scale != 1 && at < op->width; at++) op->out[offset + at] *= op->scale;
        if (op->quantized)
            quantize_row((op->weight ? op->out : op->x) + offset, op->width, op->quantized + offset / BLOCK_VALUES);
    }
}

EXPORT const Kernel kernel_norm = {norm_items, run_norm};

static void take_mean_off(float *x, int width) {
    vfloat sums = {0};
    for (int at = 0; at < width; at += LANES) sums += load_some(x + at, width - at);
    const float mean = sum_lanes(sums) / width;
    for (int at = 0; at < width; at += LANES) store_some(x + at, load_some(x + at, width - at) - mean, width - at);
}

static void run_norm_groups(const void *untyped, const StepData *step, int item, int items) {
    const NormGroupsOp *op = untyped;
    FOR_SHARE(row, step->rows)
        for (int group = 0; group < op->groups; group++) {
            float *values = op->out + (size_t)row * op->width + group * op->size;
            if (op->bias) take_mean_off(values, op->size);
            normalize(values, op->weight ? op->weight + group * op->weight_step : NULL, op->size, op->epsilon, false, values);
            for (int at = 0, left = op->size; op->bias && left > 0; at += LANES, left -= LANES)
                store_some(values + at, load_some(values + at, left) + load_some(op->bias + at, left), left);
        }
}

EXPORT const Kernel kernel_norm_groups = {row_items, run_norm_groups};

// With Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 2e-7.
INLINE vfloat exact_gelu(vfloat x) {
    const vfloat size = (vfloat)((vword)x & 0x7fffffff), t = 1.0f / (1.0f + 0.23164189f * size);
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vfloat series = splat(1.061405429f);
    UNROLL for (int term = 0; term < 4; term++) series = fused(series, t, splat(terms[term]));
    const vfloat tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x * choose(x < 0, tail, 1.0f - tail);
}

static void run_pointwise(const void *untyped, const StepData *step, int item, int items) {
    enum { COPY, ADD, SIGMOID_GATE, GELU_GATE, SQUARE_POSITIVE, SILU_OF_X, GELU_OF_X, EXACT_GELU, CLAMP };
    const PointwiseOp *op = untyped;
    FOR_SHARE(row, step->rows * op->heads)
        for (int at = 0, left = op->only_images && !token_type(step, row / op->heads) ? 0 : op->width; left > 0;
             at += LANES, left -= LANES) {
            float *out = op->out + (size_t)row * op->out_width + at;
            const vfloat x = load_some(op->x + (size_t)row * op->x_width + at, left), old = load_some(out, left);
            switch (op->function) {
                case COPY: store_some(out, x, left); break;
                case ADD: store_some(out, old + x, left); break;
                case SIGMOID_GATE: store_some(out, old * sigmoid(x), left); break;
                case GELU_GATE: store_some(out, gated(old, x, GELU), left); break;
                case SQUARE_POSITIVE: store_some(out, activate(x, SQUARED_RELU), left); break;
                case SILU_OF_X: store_some(out, silu(x), left); break;
                case GELU_OF_X: store_some(out, activate(x, GELU), left); break;
                case EXACT_GELU: store_some(out, exact_gelu(x), left); break;
                case CLAMP: store_some(out, larger(splat(op->least), -larger(splat(-op->most), -x)), left); break;
            }
        }
}

EXPORT const Kernel kernel_pointwise = {row_items, run_pointwise};

static void run_drop_gates(const void *untyped, const StepData *step, int item, int items) {
    const GatesOp *op = untyped;
    const int size = op->head_size, queries = op->heads * size;
    FOR_SHARE(row, step->rows) {
        const float *x = op->x + (size_t)row * op->x_width;
        float *out = op->out + (size_t)row * (op->x_width - queries);
        for (int at = 0; at < queries; at += size) memcpy(out + at, x + 2 * at, size * sizeof(float));
        memcpy(out + queries, x + 2 * queries, (op->x_width - 2 * queries) * sizeof(float));
    }
}

EXPORT const Kernel kernel_drop_gates = {row_items, run_drop_gates};

static void run_gate_heads(const void *untyped, const StepData *step, int item, int items) {
    const GatesOp *op = untyped;
    const int size = op->head_size, width = op->heads * size;
    FOR_SHARE(row, step->rows)
        for (int at = 0; at < width; at += LANES) {
            float *out = op->out + (size_t)row * width + at;
            const float *gate = op->x + (size_t)row * op->x_width + (at / size + 1) * size + at;
            store_floats(out, load_floats(out) * sigmoid(load_floats(gate)));
        }
}

EXPORT const Kernel kernel_gate_heads = {row_items, run_gate_heads};

static int soft_cap_items(const void *op, const StepData *step) {
    return ((const SoftCapOp *)op)->per_output ? step->outputs : step->rows;
}

static void run_soft_cap(const void *untyped, const StepData *step, int row, int rows) {
    (void)step, (void)rows;
    const SoftCapOp *op = untyped;
    float *out = op->out + (size_t)row * op->width;
    for (int at = 0; at < op->width; at += LANES) {
        vfloat tanh = 2.0f * sigmoid(load_some(out + at, op->width - at) * (2 / op->limit)) - 1.0f;
        store_some(out + at, tanh * op->limit, op->width - at);
    }
}

EXPORT const Kernel kernel_soft_cap = {soft_cap_items, run_soft_cap};

static int adapter_rows(const AdapterOp *op, const StepData *step) { return op->per_output ? step->outputs : step->rows; }

static int adapter_items(const void *op, const StepData *step) { return ceil_div(adapter_rows(op, step), ITEM_ROWS); }

static void run_keep_own_ranks(const void *untyped, const StepData *step, int item, int items) {
    const AdapterOp *op = untyped;
    FOR_SHARE(row, adapter_rows(op, step)) {
        const int sequence = step->row_sequences[op->per_output ? step->output_rows[row] : row];
        const float adapter = step->adapters[sequence];
        for (int at = 0; at < op->width; at++)
            if (op->x[at] != adapter) op->out[(size_t)row * op->width + at] = 0;
    }
}

EXPORT const Kernel kernel_keep_own_ranks = {adapter_items, run_keep_own_ranks};

static void run_gate(const void *untyped, const StepData *step, int item, int items) {
    const AdapterOp *op = untyped;
    FOR_SHARE(row, adapter_rows(op, step))
        for (int at = 0, left = op->width; left > 0; at += LANES, left -= LANES) {
            const float *gate = op->x + (size_t)row * 2 * op->width + at;
            const vfloat result = gated(load_some(gate, left), load_some(gate + op->width, left), op->activation);
            store_some(op->out + (size_t)row * op->width + at, result, left);
        }
}

EXPORT const Kernel kernel_gate = {adapter_items, run_gate};

static int select_items(const void *op, const StepData *step) {
    (void)op;
    return ceil_div(step->outputs, ITEM_ROWS);
}

static void run_select(const void *untyped, const StepData *step, int item, int items) {
    const SelectOp *op = untyped;
    enum { OWN, FIRST, MEAN };
    FOR_SHARE(output, step->outputs) {
        const int own = step->output_rows[output], first = op->pooling == OWN ? own : step->first_rows[step->row_sequences[own]];
        float *restrict out = op->out + (size_t)output * op->width;
        memcpy(out, op->x + (size_t)first * op->width, op->width * sizeof(float));
        if (op->pooling != MEAN) continue;
        for (int row = first + 1; row <= own; row++)
            for (int at = 0; at < op->width; at++) out[at] += op->x[(size_t)row * op->width + at];
        for (int at = 0; at < op->width; at++) out[at] /= own + 1 - first;
    }
}

EXPORT const Kernel kernel_select = {select_items, run_select};
