#version 450
// Pointwise of ops.py. The columns that it leaves alone are written again. Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

const uint COPY = 0, ADD = 1, SIGMOID_GATE = 2, GELU_GATE = 3, SQUARED_RELU = 4, SILU = 5;  // ops.Function
layout(constant_id = 2) const uint FUNCTION = COPY;

layout(push_constant) uniform Arguments {
    Output target;
    Floats4 x;
    uint x_quads, x_head_quads, x_start, start;  // in quads
    uint width, heads;                           // the former is a head's
};

vec4 combined(vec4 old, vec4 given) {
    if (FUNCTION == ADD) return old + given;
    if (FUNCTION == SIGMOID_GATE) return old * sigmoid(given);
    if (FUNCTION == GELU_GATE) return gelu(old) * given;
    if (FUNCTION == SILU) return silu(given);
    return FUNCTION == SQUARED_RELU ? squared_relu(given) : given;
}

vec4 compute(uint row, uint quad) {
    const vec4 old = target.floats.at[row * target.quads + quad];
    const uint head_quads = ceil_div(target.width / heads, 4), head = quad / head_quads, own = quad % head_quads - start;
    if (own >= ceil_div(width, 4)) return old;
    const bvec4 is_inside = lessThan(4 * own + uvec4(0, 1, 2, 3), uvec4(width));
    return mix(old, combined(old, x.at[row * x_quads + head * x_head_quads + x_start + own]), is_inside);
}

void main() { EMIT_ROWS(target, compute); }
