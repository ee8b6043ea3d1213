// Gated DeltaNet, in three kernels. Compiled for each HEAD_SIZE, KEY_HEADS and VALUE_HEADS.
//
// A slot is [PAST][CHANNELS] inputs of the convolution, then the matrices as [value head][value][key].

constexpr int PAST = 3, CONV_HEADS = 2 * KEY_HEADS + VALUE_HEADS, CHANNELS = CONV_HEADS * HEAD_SIZE;
constexpr int OUT_WIDTH = VALUE_HEADS * HEAD_SIZE, X_WIDTH = CHANNELS + OUT_WIDTH + 2 * VALUE_HEADS;
constexpr u64 SLOT_FLOATS = PAST * CHANNELS + OUT_WIDTH * HEAD_SIZE;
constexpr int PARTS = (HEAD_SIZE + 31) / 32;  // of a head, in each lane

#define FOR_HEAD(part, at) \
    UNROLL for (int part = 0; part < PARTS; part++) if (const int at = part * 32 + threadIdx.x % 32; at < HEAD_SIZE)

// (first row, rows, state slot, whether it starts in this step) of the sequence that a row belongs to.
DEVICE int4 sequence_of(StepData step, int row) {
    const Row own = step.rows[row];
    return {row - own.before, own.before + 1 + own.after, own.state, own.position == own.before};
}

// A channel's input for `row`, which may lie up to PAST rows before the sequence's first in this step.
DEVICE float input_at(const float *x, const float *slots, int4 sequence, int row, int channel) {
    if (row >= sequence.x) return x[(u64)row * X_WIDTH + channel];
    return sequence.w ? 0 : slots[sequence.z * SLOT_FLOATS + (row - sequence.x + PAST) * CHANNELS + channel];
}

// A warp does a head of a row, and works out a value head's (share kept, rate of change). Grid: (heads in fours, rows).
KERNEL(128) convolve(const float *x, const float *slots, StepData step, const float4 *taps, const float *decay,
                     const float *bias, float epsilon, float *convolved, float2 *gates) {
    let_next_kernel_start();
    const int row = blockIdx.y, head = blockIdx.x * 4 + threadIdx.x / 32, value_head = head - 2 * KEY_HEADS;
    if (row >= step.sizes->rows || head >= CONV_HEADS) return wait_for_inputs();
    const int4 sequence = sequence_of(step, row);
    float4 weights[PARTS];
    FOR_HEAD(part, at) weights[part] = taps[head * HEAD_SIZE + at];
    wait_for_inputs();

    float values[PARTS], squares = 0;
    FOR_HEAD(part, at) {
        auto input = [&](int age) { return input_at(x, slots, sequence, row - age, head * HEAD_SIZE + at); };
        const float4 w = weights[part];
        values[part] = silu(w.x * input(3) + w.y * input(2) + w.z * input(1) + w.w * input(0));
        squares += values[part] * values[part];
    }
    const float scale = value_head < 0 ? rsqrtf(warp_sum(squares) + epsilon) : 1;
    FOR_HEAD(part, at) convolved[(u64)row * CHANNELS + head * HEAD_SIZE + at] = values[part] * scale;
    if (value_head >= 0 && threadIdx.x % 32 == 0) {
        const float *b = x + (u64)row * X_WIDTH + CHANNELS + OUT_WIDTH + value_head;
        const float a = b[VALUE_HEADS] + bias[value_head], softplus = a > 20 ? a : log1pf(expf(a));
        gates[row * VALUE_HEADS + value_head] = make_float2(expf(decay[value_head] * softplus), sigmoid(*b));
    }
}

// A warp keeps COLUMNS values' rows of one matrix in registers while a sequence's tokens go by.
// Grid: (OUT_WIDTH / COLUMNS in fours, sequences).
constexpr int COLUMNS = 4;
KERNEL(128) delta_rule(const float *convolved, const float2 *gates, float *slots, StepData step, float *recalled) {
    let_next_kernel_start();
    if (blockIdx.y >= step.sizes->sequences) return wait_for_inputs();
    const int4 sequence = sequence_of(step, step.first_rows[blockIdx.y]);
    const int first = (blockIdx.x * 4 + threadIdx.x / 32) * COLUMNS, head = first / HEAD_SIZE;
    float *matrix = slots + sequence.z * SLOT_FLOATS + PAST * CHANNELS + (u64)first * HEAD_SIZE;
    wait_for_inputs();
    float held[COLUMNS][PARTS] = {};
    UNROLL for (int column = 0; column < COLUMNS; column++)
        FOR_HEAD(part, at) held[column][part] = sequence.w ? 0 : matrix[column * HEAD_SIZE + at];

    struct Token {
        float q[PARTS], k[PARTS];
        float4 v;
        float2 gates;
    };
    auto fetch = [&](int row) {
        const float *values = convolved + (u64)row * CHANNELS, *q = values + head % KEY_HEADS * HEAD_SIZE;
        Token token = {};
        FOR_HEAD(part, at) token.q[part] = q[at], token.k[part] = q[KEY_HEADS * HEAD_SIZE + at];
        token.v = *(const float4 *)(values + 2 * KEY_HEADS * HEAD_SIZE + first);
        token.gates = gates[row * VALUE_HEADS + head];
        return token;
    };
    Token next = fetch(sequence.x);
    for (int row = sequence.x, end = sequence.x + sequence.y; row < end; row++) {
        const Token token = next;
        if (row + 1 < end) next = fetch(row + 1);
        const float v[COLUMNS] = {token.v.x, token.v.y, token.v.z, token.v.w}, kept = token.gates.x;
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            float known = 0, out = 0;
            UNROLL for (int part = 0; part < PARTS; part++) known += held[column][part] * token.k[part];
            const float change = token.gates.y * (v[column] - kept * warp_sum(known));
            UNROLL for (int part = 0; part < PARTS; part++) {
                held[column][part] = kept * held[column][part] + change * token.k[part];
                out += held[column][part] * token.q[part];
            }
            out = warp_sum(out) * rsqrtf(HEAD_SIZE);
            if (threadIdx.x % 32 == 0) recalled[(u64)row * OUT_WIDTH + first + column] = out;
        }
    }
    UNROLL for (int column = 0; column < COLUMNS; column++)
        FOR_HEAD(part, at) matrix[column * HEAD_SIZE + at] = held[column][part];
}

// Norms and gates the result. Also stores the convolution's last inputs, now that no row needs the old ones.
// Grid: as for `convolve`.
KERNEL(128) finish(const float *x, const float *recalled, float *slots, StepData step, const float *norm, float epsilon,
                   BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, head = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= step.sizes->rows || head >= CONV_HEADS) return;
    const int4 sequence = sequence_of(step, row);
    if (row == sequence.x + sequence.y - 1)
        FOR_HEAD(part, at) {
            const int channel = head * HEAD_SIZE + at;
            float inputs[PAST];
            UNROLL for (int tap = 0; tap < PAST; tap++)
                inputs[tap] = input_at(x, slots, sequence, row + 1 - PAST + tap, channel);
            UNROLL for (int tap = 0; tap < PAST; tap++)
                slots[sequence.z * SLOT_FLOATS + tap * CHANNELS + channel] = inputs[tap];
        }
    if (head >= VALUE_HEADS) return;
    const float *z = x + (u64)row * X_WIDTH + CHANNELS + head * HEAD_SIZE;
    recalled += (u64)row * OUT_WIDTH + head * HEAD_SIZE;
    float squares = 0;
    FOR_HEAD(part, at) squares += recalled[at] * recalled[at];
    const float scale = rsqrtf(warp_sum(squares) / HEAD_SIZE + epsilon);
    FOR_HEAD(part, at) out.store(row, head * HEAD_SIZE + at, recalled[at] * scale * norm[at] * silu(z[at]));
}
