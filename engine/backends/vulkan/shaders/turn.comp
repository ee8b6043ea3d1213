#version 450
// Rotates heads in place: queries into a compressed cache's space, or attention's result back. Grid: (heads, rows).
#include "common.glsl"
#include "heads.glsl"
#include "rotation.glsl"

layout(push_constant) uniform Arguments {
    OutFloats values;
    uint stride;
    bool is_back;
};

void main() {
    const uint index = gl_WorkGroupID.y * stride + gl_WorkGroupID.x * HEAD_SIZE + THREAD;
    const float x = THREAD < HEAD_SIZE ? values.at[index] : 0;
    const float turned = hadamard(is_back ? x : flip_sign(x, 0));
    if (THREAD < HEAD_SIZE) values.at[index] = is_back ? flip_sign(turned, 0) : turned;
}
