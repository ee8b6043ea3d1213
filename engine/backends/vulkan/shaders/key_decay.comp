#version 450
// KeyDecay of ops.py. Grid: (quads of a row, rows).
#include "common.glsl"

layout(push_constant) uniform Arguments {
    OutFloats4 values;
    Floats decay;
    Floats4 bias;
    uint width, head_size;
    float least;
};

void main() {
    const uint quad = gl_GlobalInvocationID.x, index = gl_WorkGroupID.y * quads_in_row(width) + quad;
    if (4 * quad < width) values.at[index] = exp(least * sigmoid(-decay.at[4 * quad / head_size] * (values.at[index] + bias.at[quad])));
}
