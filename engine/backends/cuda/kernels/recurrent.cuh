// What delta_net.cu and mamba.cu share. Both are compiled for each KEY_HEADS, VALUE_HEADS, KEY_SIZE and VALUE_SIZE,
// and for the X_WIDTH of their input.
//
// A slot is [PAST][CHANNELS] inputs of the convolution, then the matrices as [value head][value][key].

constexpr int PAST = 3, OUT_WIDTH = VALUE_HEADS * VALUE_SIZE, CHANNELS = 2 * KEY_HEADS * KEY_SIZE + OUT_WIDTH;
constexpr u64 SLOT_FLOATS = PAST * CHANNELS + OUT_WIDTH * KEY_SIZE;
constexpr int PARTS = (KEY_SIZE + 31) / 32;  // of a key, in each lane
constexpr int COLUMNS = 4;                   // a warp keeps so many values' rows of one matrix in registers

#define FOR_HEAD(part, at) \
    UNROLL for (int part = 0; part < PARTS; part++) if (const int at = part * 32 + threadIdx.x % 32; at < KEY_SIZE)

// (first row, rows, state slot, whether it starts in this step) of the sequence that a row belongs to.
DEVICE int4 sequence_of(StepData step, int row) {
    const Row own = step.rows[row];
    return {row - own.before, own.before + 1 + own.after, own.state, own.position == own.before};
}

// A channel's input for `row`, which may lie up to PAST rows before the sequence's first in this step.
// Here and below, x points to the first channel.
DEVICE float input_at(const float *x, const float *slots, int4 sequence, int row, int channel) {
    if (row >= sequence.x) return x[(u64)row * X_WIDTH + channel];
    return sequence.w ? 0 : slots[sequence.z * SLOT_FLOATS + (row - sequence.x + PAST) * CHANNELS + channel];
}

DEVICE float convolution(const float *x, const float *slots, int4 sequence, int row, int channel, float4 taps) {
    auto input = [&](int age) { return input_at(x, slots, sequence, row - age, channel); };
    return taps.x * input(3) + taps.y * input(2) + taps.z * input(1) + taps.w * input(0);
}

// Stores a channel's last inputs. It must come after the kernel that convolves, which needs the old ones.
DEVICE void keep_inputs(const float *x, float *slots, int4 sequence, int channel) {
    float inputs[PAST];
    UNROLL for (int tap = 0; tap < PAST; tap++)
        inputs[tap] = input_at(x, slots, sequence, sequence.x + sequence.y - PAST + tap, channel);
    UNROLL for (int tap = 0; tap < PAST; tap++) slots[sequence.z * SLOT_FLOATS + tap * CHANNELS + channel] = inputs[tap];
}

// Gives a sequence's tokens to `advance(token, row, held)`, each fetched a row early. `first` is the warp's first value.
template <typename Fetch, typename Advance> DEVICE void scan(float *slots, int4 sequence, int first, Fetch fetch, Advance advance) {
    float *matrix = slots + sequence.z * SLOT_FLOATS + PAST * CHANNELS + (u64)first * KEY_SIZE;
    float held[COLUMNS][PARTS] = {};
    UNROLL for (int column = 0; column < COLUMNS; column++)
        FOR_HEAD(part, at) held[column][part] = sequence.w ? 0 : matrix[column * KEY_SIZE + at];
    auto next = fetch(sequence.x);
    for (int row = sequence.x, end = sequence.x + sequence.y; row < end; row++) {
        const auto token = next;
        if (row + 1 < end) next = fetch(row + 1);
        advance(token, row, held);
    }
    UNROLL for (int column = 0; column < COLUMNS; column++)
        FOR_HEAD(part, at) matrix[column * KEY_SIZE + at] = held[column][part];
}

struct Token {
    float q[PARTS], k[PARTS];
    float4 v;
    float2 gates;  // (share kept, rate of change)
};
