#version 450
// Adds up the results of each row's experts. Grid: (quads of a row, rows).
#include "common.glsl"
#include "output.glsl"

layout(push_constant) uniform Arguments {
    Output target;
    Floats routes;
    Floats4 results, shared_result;  // the second may be null
    uint routes_stride, used;
    bool accumulate;
};

vec4 compute(uint row, uint quad) {
    const uint index = row * target.quads + quad;
    vec4 sum = vec4(0);
    for (uint rank = 0; rank < used; rank++)
        sum += routes.at[row * routes_stride + 2 * rank + 1] * results.at[(row * used + rank) * target.quads + quad];
    if (!IS_NULL(shared_result)) sum += routes.at[row * routes_stride + 2 * used] * shared_result.at[index];
    return accumulate ? target.floats.at[index] + sum : sum;
}

void main() { EMIT_ROWS(target, compute); }
