#version 450
// The causal convolution of DeltaNet and Mamba2.
// Grid: (channels, rows). A slot starts with the last three inputs, [3][channel].
#include "common.glsl"

layout(push_constant) uniform Arguments {
    Rows rows;
    Words2 slots;  // each one's address
    Floats x;
    Floats4 taps;
    Floats bias;  // may be null
    OutFloats convolved;
    uint channels, x_stride, convolved_stride;
};

float input_at(uint row) { return x.at[row * x_stride + gl_GlobalInvocationID.x]; }

void convolve(uint row, vec4 inputs) {
    const uint channel = gl_GlobalInvocationID.x;
    const float sum = dot(taps.at[channel], inputs) + (IS_NULL(bias) ? 0 : bias.at[channel]);
    convolved.at[row * convolved_stride + channel] = sum * sigmoid(sum);
}

void main() {
    const uint channel = gl_GlobalInvocationID.x, index = gl_WorkGroupID.y;
    const Row row = rows.at[index];
    if (channel >= channels || row.position == UNUSED) return;
    if (row.before >= 3) convolve(index, vec4(input_at(index - 3), input_at(index - 2), input_at(index - 1), input_at(index)));
    if (row.before > 0) return;

    // A sequence's first thread does all the rows that read the slot, and so may overwrite it.
    OutFloats history = OutFloats(slots.at[row.state]);
    vec3 past = vec3(0);
    if (row.position > 0) past = vec3(history.at[channel], history.at[channels + channel], history.at[2 * channels + channel]);
    for (uint own = index; own <= index + min(row.after, 2); own++) {
        const vec4 inputs = vec4(past, input_at(own));
        convolve(own, inputs);
        past = inputs.yzw;
    }
    const uint last = index + row.after;
    if (row.after > 2) past = vec3(input_at(last - 2), input_at(last - 1), input_at(last));
    UNROLL for (uint age = 0; age < 3; age++) history.at[age * channels + channel] = past[age];
}
