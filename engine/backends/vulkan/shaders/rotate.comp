#version 450
// Rotate of sparse_ops.py. A thread does a pair. Grid: (all heads' pairs, rows).
#include "common.glsl"
#include "angles.glsl"

layout(push_constant) uniform Arguments {
    Rows rows;
    Words2 turns;
    OutFloats values;  // from the first that turns
    uint stride, heads, head_size, pairs, block;
    bool half_split, is_back;
    float magnitude;
};

void main() {
    const uint head = gl_GlobalInvocationID.x / pairs, pair = gl_GlobalInvocationID.x % pairs, position = rows.at[gl_WorkGroupID.y].position;
    if (head >= heads || position == UNUSED) return;
    const vec2 angle = angle_of(turns, pair, position / block * block) * vec2(magnitude, is_back ? -magnitude : magnitude);
    const uint first = gl_WorkGroupID.y * stride + head * head_size + (half_split ? pair : 2 * pair), second = first + (half_split ? pairs : 1);
    const float a = values.at[first], b = values.at[second];
    values.at[first] = a * angle.x - b * angle.y, values.at[second] = a * angle.y + b * angle.x;
}
