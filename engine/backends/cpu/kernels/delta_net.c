// Gated DeltaNet. An item is one head of one sequence, token after token, so chunking cannot change a result.
//
// A head's matrix is stored in strips of value columns, [strip][key][column]: a strip needs no other, and stays in
// the first cache while the tokens go by.
#include "kernels.h"

enum { PAST = CONVOLUTION_TAPS - 1, STRIP = 4 };

typedef struct {
    const float *x, *kept;
    float *convolved, *out, *slot;
    size_t x_width, channels, out_width;
    int rows;
    bool is_new;
} Sequence;

static int conv_heads(const DeltaNetOp *op) { return 2 * op->key_heads + op->value_heads; }

static Sequence sequence_of(const DeltaNetOp *op, const StepData *step, int index) {
    const size_t size = op->head_size, channels = conv_heads(op) * size, out_width = op->value_heads * size;
    const size_t x_width = channels + out_width + (op->kept ? 1 : 2) * op->value_heads, row = step->first_rows[index];
    return (Sequence){
        op->x + row * x_width, op->kept ? op->kept + row * out_width : NULL, op->convolved + row * channels, op->out + row * out_width,
        op->slots + step->states[index] * (PAST * channels + out_width * size),
        x_width, channels, out_width, step->counts[index], step->row_positions[row] == 0,
    };
}

static int convolve_items(const void *untyped, const StepData *step) {
    const int heads = conv_heads(untyped);
    return step->sequences * (step->rows == step->sequences ? smaller(heads, 4) : heads);
}

// The causal convolution and SiLU, for the LANES channels from `at` on, over one sequence's rows.
void convolve(const float *x, size_t x_width, int rows, const float *all_taps, const float *bias, size_t channels,
              size_t at, float *history, bool is_new, float *out) {
    vfloat taps[CONVOLUTION_TAPS], inputs[CONVOLUTION_TAPS] = {0};
    UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) taps[tap] = load_floats(all_taps + tap * channels + at);
    UNROLL for (int tap = 0; tap < PAST; tap++)
        if (!is_new) inputs[tap] = load_floats(history + tap * channels + at);
    for (int row = 0; row < rows; row++) {
        vfloat sum = bias ? load_floats(bias + at) : splat(0);
        inputs[PAST] = load_floats(x + row * x_width + at);
        UNROLL for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) sum = fused(taps[tap], inputs[tap], sum);
        UNROLL for (int tap = 0; tap < PAST; tap++) inputs[tap] = inputs[tap + 1];
        store_floats(out + row * channels + at, silu(sum));
    }
    UNROLL for (int tap = 0; tap < PAST; tap++) store_floats(history + tap * channels + at, inputs[tap]);
}

static void convolve_head(const DeltaNetOp *op, const Sequence *sequence, int head) {
    const size_t size = op->head_size, channels = sequence->channels;
    for (size_t at = head * size; at < (head + 1) * size; at += LANES)
        convolve(sequence->x, sequence->x_width, sequence->rows, op->taps, NULL, channels, at, sequence->slot,
                 sequence->is_new, sequence->convolved);
    for (int row = 0; head < 2 * op->key_heads && row < sequence->rows; row++) {
        float *values = sequence->convolved + row * channels + head * size;
        const float scale = 1 / sqrtf(sum_of_squares(values, size) + op->epsilon);
        for (size_t at = 0; at < size; at += LANES) store_floats(values + at, load_floats(values + at) * scale);
    }
}

static void run_convolve(const void *op, const StepData *step, int item, int items) {
    items /= step->sequences;
    const Sequence sequence = sequence_of(op, step, item / items);
    item %= items;
    FOR_SHARE(head, conv_heads(op)) convolve_head(op, &sequence, head);
}

EXPORT const Kernel kernel_convolve = {convolve_items, run_convolve};

INLINE void update_strip(const DeltaNetOp *op, const Sequence *sequence, int head, int column, const int vectors) {
    const size_t size = op->head_size, keys = op->key_heads * size;
    const int run = op->is_grouped ? op->value_heads / op->key_heads : op->value_heads;  // that has its [b][a]
    const int key_head = op->is_grouped ? head / run : head % op->key_heads;
    float *strip = sequence->slot + PAST * sequence->channels + (head * size + column) * size;
    if (sequence->is_new) memset(strip, 0, size * vectors * sizeof(vfloat));
    for (int row = 0; row < sequence->rows; row++) {
        const float *convolved = sequence->convolved + row * sequence->channels;
        const float *q = convolved + key_head * size, *k = q + keys;
        const float *v = convolved + 2 * keys + head * size + column;
        const float *b = sequence->x + row * sequence->x_width + sequence->channels + sequence->out_width + head / run * run + head;
        const vfloat kept = op->kept ? splat(1) : exponential(splat(op->decay[head] * softplus(b[run] + op->bias[head])));
        const vfloat rate = sigmoid(splat(*b));
        for (size_t key = 0; op->kept && key < size; key++)
            UNROLL for (int part = 0; part < vectors; part++) {
                float *at = strip + (key * vectors + part) * LANES;
                store_floats(at, load_floats(at) * sequence->kept[row * sequence->out_width + head * size + key]);
            }

        vfloat changes[STRIP] = {0}, outs[STRIP] = {0};
        for (size_t key = 0; key < size; key++)
            UNROLL for (int part = 0; part < vectors; part++)
                changes[part] = fused(load_floats(strip + (key * vectors + part) * LANES), splat(k[key]), changes[part]);
        UNROLL for (int part = 0; part < vectors; part++)
            changes[part] = rate * (load_floats(v + part * LANES) - kept * changes[part]);
        for (size_t key = 0; key < size; key++)
            UNROLL for (int part = 0; part < vectors; part++) {
                float *at = strip + (key * vectors + part) * LANES;
                const vfloat updated = fused(changes[part], splat(k[key]), kept * load_floats(at));
                store_floats(at, updated);
                outs[part] = fused(updated, splat(q[key]), outs[part]);
            }
        float *out = sequence->out + row * sequence->out_width + head * size + column;
        UNROLL for (int part = 0; part < vectors; part++) store_floats(out + part * LANES, outs[part] / sqrtf(size));
    }
}

static int delta_items(const void *op, const StepData *step) {
    return step->sequences * ((const DeltaNetOp *)op)->value_heads;
}

static void run_delta_rule(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const DeltaNetOp *op = untyped;
    const Sequence sequence = sequence_of(op, step, item / op->value_heads);
    const int head = item % op->value_heads, size = op->head_size;
    int column = 0;
    for (; column + STRIP * LANES <= size; column += STRIP * LANES) update_strip(op, &sequence, head, column, STRIP);
    for (; column < size; column += LANES) update_strip(op, &sequence, head, column, 1);
    for (int row = 0; row < sequence.rows; row++) {
        float *out = sequence.out + row * sequence.out_width + head * size;
        const float *z = sequence.x + row * sequence.x_width + sequence.channels + head * size;
        normalize(out, op->norm, size, op->epsilon, false, out);
        for (int at = 0; at < size; at += LANES) {
            const vfloat gate = load_floats(z + at);
            store_floats(out + at, load_floats(out + at) * (op->gates_by_sigmoid ? sigmoid(gate) : silu(gate)));
        }
    }
}

EXPORT const Kernel kernel_delta_rule = {delta_items, run_delta_rule};

static void run_key_decay(const void *untyped, const StepData *step, int item, int items) {
    const KeyDecayOp *op = untyped;
    FOR_SHARE(row, step->rows)
        for (int at = 0; at < op->width; at += LANES) {
            float *out = op->out + (size_t)row * op->width + at;
            const vfloat x = load_floats(out) + load_floats(op->bias + at);
            store_floats(out, exponential(op->least * sigmoid(-op->decay[at / op->head_size] * x)));
        }
}

EXPORT const Kernel kernel_key_decay = {row_items, run_key_decay};
