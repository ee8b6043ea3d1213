#version 450
// Ops in which a value depends on one or two others. Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

const uint SILU_GATE = 0, GELU_GATE = 1, SQUARED_RELU_GATE = 2;  // ops.Activation
const uint COPY = 3, SELECT = 4, DROP_GATES = 5, GATE_HEADS = 6, SOFT_CAP = 7, KEEP_RANKS = 8, KEEP_OUTPUT_RANKS = 9;
layout(constant_id = 2) const uint FUNCTION = COPY;

layout(push_constant) uniform Arguments {
    Output target;
    Floats4 x;
    uint x_quads;
    uint run;     // x alternates between this many quads of one factor and as many of the other; 0 for two halves
    uint paired;  // the quads of the result that come from such runs
    float limit;
    Words selected;
    Rows rows;
};

vec4 activate(vec4 gate) {
    if (FUNCTION == SILU_GATE) return silu(gate);
    if (FUNCTION == GELU_GATE) return gate * sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate));
    const vec4 positive = mix(gate, vec4(0), lessThan(gate, vec4(0)));
    return positive * positive;
}

// The built-in may overflow, and loses the digits of small values.
vec4 careful_tanh(vec4 v) {
    const vec4 square = v * v, series = v * (1 + square * (-1. / 3 + square * (2. / 15 - square * (17. / 315))));
    return mix(2 * sigmoid(2 * v) - 1, series, lessThan(square, vec4(0.04)));
}

// The second half of a row need not start at a quad.
vec4 second_half(uint start, uint quad) {
    vec4 values;
    UNROLL for (uint lane = 0; lane < 4; lane++)
        values[lane] = Floats(x).at[4 * start + target.width + min(4 * quad + lane, target.width - 1)];
    return values;
}

vec4 compute(uint row, uint quad) {
    if (FUNCTION == KEEP_RANKS || FUNCTION == KEEP_OUTPUT_RANKS) {  // x has each column's owner
        const uint adapter = rows.at[FUNCTION == KEEP_RANKS ? row : selected.at[row]].adapter;
        return mix(vec4(0), target.floats.at[row * target.quads + quad], equal(x.at[quad], vec4(adapter)));
    }
    const uint start = (FUNCTION == SELECT ? selected.at[row] : row) * x_quads;
    if (FUNCTION == COPY || FUNCTION == SELECT) return x.at[start + quad];
    if (FUNCTION == SOFT_CAP) return limit * careful_tanh(x.at[start + quad] / limit);
    if (run == 0) return activate(x.at[start + quad]) * second_half(start, quad);
    const uint first = start + quad + quad / max(run, 1) * run, second = first + run;
    if (FUNCTION == DROP_GATES) return x.at[quad < paired ? first : start + paired + quad];
    if (FUNCTION == GATE_HEADS) return target.floats.at[row * target.quads + quad] * sigmoid(x.at[second]);
    return activate(x.at[first]) * x.at[second];
}

void main() { EMIT_ROWS(target, compute); }
