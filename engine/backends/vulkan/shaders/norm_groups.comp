#version 450
// RMS norm, or with a bias LayerNorm, of runs of columns, in place. Grid: (groups, rows).
#include "common.glsl"
#include "sum.glsl"

layout(push_constant) uniform Arguments {
    OutFloats4 values;  // from the first group on
    Floats4 weight, bias;  // may be null
    uint row_quads, group_quads, weight_step;
    float epsilon;
};

void main() {
    const uint start = gl_WorkGroupID.y * row_quads + gl_WorkGroupID.x * group_quads;
    float mean = 0, squares = 0;
    if (!IS_NULL(bias)) {
        for (uint quad = THREAD; quad < group_quads; quad += THREADS) mean += dot(values.at[start + quad], vec4(1));
        mean = workgroup_sum(mean) / (4 * group_quads);
        barrier();
    }
    for (uint quad = THREAD; quad < group_quads; quad += THREADS) squares += dot(values.at[start + quad] - mean, values.at[start + quad] - mean);
    const float scale = inversesqrt(workgroup_sum(squares) / (4 * group_quads) + epsilon);
    for (uint quad = THREAD; quad < group_quads; quad += THREADS) {
        const vec4 normed = (values.at[start + quad] - mean) * (IS_NULL(weight) ? vec4(scale) : scale * weight.at[gl_WorkGroupID.x * weight_step + quad]);
        values.at[start + quad] = IS_NULL(bias) ? normed : normed + bias.at[quad];
    }
}
