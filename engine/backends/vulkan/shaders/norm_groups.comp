#version 450
// RMS norm of runs of columns, in place. Grid: (groups, rows).
#include "common.glsl"
#include "sum.glsl"

layout(push_constant) uniform Arguments {
    OutFloats4 values;  // from the first group on
    Floats4 weight;     // may be null
    uint row_quads, group_quads, weight_step;
    float epsilon;
};

void main() {
    const uint start = gl_WorkGroupID.y * row_quads + gl_WorkGroupID.x * group_quads;
    float squares = 0;
    for (uint quad = THREAD; quad < group_quads; quad += THREADS) squares += dot(values.at[start + quad], values.at[start + quad]);
    const float scale = inversesqrt(workgroup_sum(squares) / (4 * group_quads) + epsilon);
    for (uint quad = THREAD; quad < group_quads; quad += THREADS)
        values.at[start + quad] *= IS_NULL(weight) ? vec4(scale) : scale * weight.at[gl_WorkGroupID.x * weight_step + quad];
}
