#version 450
// Mamba-2's selective scan. Grid: (columns of the result, sequences).
// A slot's matrices are [4 keys][column]. A thread keeps one column in registers for the whole step.
#include "common.glsl"

layout(constant_id = 2) const uint KEY_SIZE = 128;
const uint KEY_QUADS = KEY_SIZE / 4;

layout(push_constant) uniform Arguments {
    Rows rows;
    Words first_rows;
    Words2 slots;
    Floats4 convolved;
    Floats x, decay, bias, skip;
    OutFloats result;
    uint key_heads, value_heads, value_size, x_stride;
};

void main() {
    const uint first_row = first_rows.at[gl_WorkGroupID.y], column = gl_GlobalInvocationID.x, width = value_heads * value_size;
    if (first_row == UNUSED || column >= width) return;
    const Row first = rows.at[first_row];
    const uint head = column / value_size, channels = width + 2 * key_heads * KEY_SIZE;
    OutFloats4 slot = OutFloats4(slots.at[first.state]);
    const uint start = 3 * channels / 4 + column;

    vec4 held[KEY_QUADS];
    UNROLL for (uint quad = 0; quad < KEY_QUADS; quad++) held[quad] = first.position > 0 ? slot.at[start + quad * width] : vec4(0);
    for (uint row = first_row; row <= first_row + first.after; row++) {
        const uint row_start = row * quads_in_row(channels), key = row_start + width / 4 + head * key_heads / value_heads * KEY_QUADS;
        const float value = Floats(convolved).at[4 * row_start + column];
        const float rate = softplus(x.at[row * x_stride + width + channels + head] + bias.at[head]), kept = exp(decay.at[head] * rate);
        vec4 sums = vec4(0);
        UNROLL for (uint quad = 0; quad < KEY_QUADS; quad++) {
            held[quad] = kept * held[quad] + rate * value * convolved.at[key + quad];
            sums += held[quad] * convolved.at[key + key_heads * KEY_QUADS + quad];
        }
        const float z = x.at[row * x_stride + column];
        result.at[4 * row * quads_in_row(width) + column] = (dot(sums, vec4(1)) + skip.at[head] * value) * z * sigmoid(z);
    }
    UNROLL for (uint quad = 0; quad < KEY_QUADS; quad++) slot.at[start + quad * width] = held[quad];
}
