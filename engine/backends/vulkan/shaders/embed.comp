#version 450
// Looks up the tokens that lie in one piece of the table. Grid: (groups of a row, rows).
#include "common.glsl"
#include "formats.glsl"

const uint TOKEN = 0, POSITION = 1;  // ops.RowIndex
layout(push_constant) uniform Arguments {
    Words tiles, grid;
    Rows rows;
    OutFloats4 result;
    uint groups, first_token, tokens;
    float scale;
    uint index;
};

void main() {
    const uint group = gl_GlobalInvocationID.x, row = gl_WorkGroupID.y;
    const Row own = rows.at[row];
    const uint token = (index == TOKEN ? own.token : index == POSITION ? own.position : own.token_type) - first_token;
    if (group >= groups || token >= tokens) return;
    const Group loaded = load_group(tiles, grid, groups, token, group);
    UNROLL for (uint quad = 0; quad < 8; quad++) result.at[(row * groups + group) * 8 + quad] = quad_values(loaded, quad) * scale;
}
