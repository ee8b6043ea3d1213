#version 450
// Adds up the results of each row's experts. Grid: (quads of a row, rows).
#include "common.glsl"
#include "sink.glsl"

layout(push_constant) uniform Arguments {
    Sink sink;
    Words2 choices;
    Floats4 results, shared_result;  // the second may be null
    Floats scores;
    uint score_stride, experts, used;
};

vec4 compute(uint row, uint quad) {
    const uint index = row * sink.quads + quad;
    vec4 sum = vec4(0);
    for (uint choice = row * used; choice < (row + 1) * used; choice++)
        sum += uintBitsToFloat(choices.at[choice].y) * results.at[choice * sink.quads + quad];
    if (!IS_NULL(shared_result)) sum += sigmoid(scores.at[row * score_stride + experts]) * shared_result.at[index];
    return sink.floats.at[index] + sum;
}

void main() { EMIT_ROWS(sink, compute); }
