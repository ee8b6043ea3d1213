#version 450
// Pointwise of ops.py. The columns that it leaves alone are written again. Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

const uint COPY = 0, ADD = 1, SIGMOID_GATE = 2, GELU_GATE = 3, SQUARED_RELU = 4, SILU = 5;  // ops.Function
const uint GELU = 6, EXACT_GELU = 7, CLAMP = 8;
layout(constant_id = 2) const uint FUNCTION = COPY;
layout(constant_id = 3) const bool ONLY_IMAGES = false;

layout(push_constant) uniform Arguments {
    Output target;
    Floats4 x;
    uint x_quads, x_head_quads, x_start, start;  // in quads
    uint width, heads;                           // the former is a head's
    Rows rows;
    Floats least, most;  // of a clamp
};

// With Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 2e-7.
vec4 exact_gelu(vec4 v) {
    const vec4 t = 1 / (1 + 0.23164189 * abs(v));
    const vec4 series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    const vec4 tail = 0.5 * t * series * exp(-0.5 * v * v);
    return v * mix(1 - tail, tail, lessThan(v, vec4(0)));
}

vec4 combined(vec4 old, vec4 given) {
    if (FUNCTION == ADD) return old + given;
    if (FUNCTION == SIGMOID_GATE) return old * sigmoid(given);
    if (FUNCTION == GELU_GATE) return gelu(old) * given;
    if (FUNCTION == SILU) return silu(given);
    if (FUNCTION == GELU) return gelu(given);
    if (FUNCTION == EXACT_GELU) return exact_gelu(given);
    if (FUNCTION == CLAMP) return -at_most(-at_most(given, most.at[0]), -least.at[0]);
    return FUNCTION == SQUARED_RELU ? squared_relu(given) : given;
}

vec4 compute(uint row, uint quad) {
    const vec4 old = target.floats.at[row * target.quads + quad];
    const uint head_quads = ceil_div(target.width / heads, 4), head = quad / head_quads, own = quad % head_quads - start;
    if (own >= ceil_div(width, 4) || ONLY_IMAGES && rows.at[row].token_type == 0) return old;
    const bvec4 is_inside = lessThan(4 * own + uvec4(0, 1, 2, 3), uvec4(width));
    return mix(old, combined(old, x.at[row * x_quads + head * x_head_quads + x_start + own]), is_inside);
}

void main() { EMIT_ROWS(target, compute); }
