#version 450
// Ops in which a value depends on one or two others. Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

const uint SILU = 0, GELU = 1, SQUARED_RELU = 2, CLAMPED_SWIGLU = 3, CLAMPED_SILU = 4;  // ops.Activation
const uint COPY = 5, SELECT = 6, DROP_GATES = 7, GATE_HEADS = 8, SOFT_CAP = 9, KEEP_RANKS = 10, KEEP_OUTPUT_RANKS = 11;
const uint SELECT_FIRST = 12, SELECT_MEAN = 13;
layout(constant_id = 2) const uint FUNCTION = COPY;
layout(constant_id = 3) const bool HAS_GATE = true;  // of an activation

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
    if (FUNCTION == CLAMPED_SWIGLU) return at_most(gate, 7) * sigmoid(1.702 * at_most(gate, 7));
    if (FUNCTION == CLAMPED_SILU) return silu(at_most(gate, 10));
    return FUNCTION == SILU ? silu(gate) : FUNCTION == GELU ? gelu(gate) : squared_relu(gate);
}

vec4 within(vec4 v, float most) { return -at_most(-at_most(v, most), most); }

vec4 gated(vec4 gate, vec4 up) {
    return activate(gate) * (FUNCTION == CLAMPED_SWIGLU ? within(up, 7) + 1 : FUNCTION == CLAMPED_SILU ? within(up, 10) : up);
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

vec4 pooled(uint last, uint quad) {
    const uint first = last - rows.at[last].before;
    vec4 sum = x.at[first * x_quads + quad];
    if (FUNCTION == SELECT_FIRST) return sum;
    for (uint row = first + 1; row <= last; row++) sum += x.at[row * x_quads + quad];
    return sum / (last + 1 - first);
}

vec4 compute(uint row, uint quad) {
    if (FUNCTION == SELECT_FIRST || FUNCTION == SELECT_MEAN) return pooled(selected.at[row], quad);
    if (FUNCTION == KEEP_RANKS || FUNCTION == KEEP_OUTPUT_RANKS) {  // x has each column's owner
        const uint adapter = rows.at[FUNCTION == KEEP_RANKS ? row : selected.at[row]].adapter;
        return mix(vec4(0), target.floats.at[row * target.quads + quad], equal(x.at[quad], vec4(adapter)));
    }
    const uint start = (FUNCTION == SELECT ? selected.at[row] : row) * x_quads;
    if (FUNCTION == COPY || FUNCTION == SELECT) return x.at[start + quad];
    if (FUNCTION == SOFT_CAP) return limit * careful_tanh(x.at[start + quad] / limit);
    if (!HAS_GATE) return activate(x.at[start + quad]);
    if (run == 0) return gated(x.at[start + quad], second_half(start, quad));
    const uint first = start + quad + quad / max(run, 1) * run, second = first + run;
    if (FUNCTION == DROP_GATES) return x.at[quad < paired ? first : start + paired + quad];
    if (FUNCTION == GATE_HEADS) return target.floats.at[row * target.quads + quad] * sigmoid(x.at[second]);
    return gated(x.at[first], x.at[second]);
}

void main() { EMIT_ROWS(target, compute); }
