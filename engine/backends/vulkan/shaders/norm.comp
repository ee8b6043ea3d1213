#version 450
// RMS norm. Grid: (rows).
#include "common.glsl"
#include "output.glsl"
#include "sum.glsl"

layout(push_constant) uniform Arguments {
    Output target;
    Floats4 x, weight;
    Floats factor;  // of the sum; may be null
    float epsilon;
    bool accumulate;
};

void main() {
    const uint row = gl_WorkGroupID.x, start = row * target.quads;
    float squares = 0;
    for (uint quad = THREAD; quad < target.quads; quad += THREADS) {
        const vec4 values = x.at[start + quad];
        squares += dot(values, values);
    }
    const float scale = inversesqrt(workgroup_sum(squares) / target.width + epsilon);
    for (uint first = 0; first < target.quads; first += THREADS) {
        const uint quad = first + THREAD;
        vec4 values = vec4(0);
        if (quad < target.quads) {
            values = weight.at[quad] * x.at[start + quad] * scale;
            if (accumulate) values += target.floats.at[start + quad];
            if (!IS_NULL(factor)) values *= factor.at[0];
        }
        emit(target, row, quad, values);
    }
    finish_row(target, row);
}
