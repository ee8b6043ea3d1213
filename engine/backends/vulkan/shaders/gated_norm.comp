#version 450
// Norms each head of DeltaNet's result, and multiplies it by the SiLU or the sigmoid of its gate.
// Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

layout(push_constant) uniform Arguments {
    Output target;
    Floats4 x, weight, gates;
    uint head_quads, gate_quads;
    float epsilon;
    bool gates_by_sigmoid;
};

vec4 compute(uint row, uint quad) {
    const uint index = row * target.quads + quad, within = quad % head_quads;
    float squares = 0;
    for (uint other = index - within; other < index - within + head_quads; other++) squares += dot(x.at[other], x.at[other]);
    const vec4 normed = weight.at[within] * x.at[index] * inversesqrt(squares / (4 * head_quads) + epsilon);
    const vec4 z = gates.at[row * gate_quads + quad];
    return normed * (gates_by_sigmoid ? sigmoid(z) : silu(z));
}

void main() { EMIT_ROWS(target, compute); }
