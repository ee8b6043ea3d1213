#version 450
// Lists the choices that fell on each expert, in any order: a product does not depend on it. Grid: (experts).
#include "common.glsl"

layout(push_constant) uniform Arguments {
    Words2 choices;
    OutWords lists;  // [expert][a count, then room for every row]
    uint rows, used;
};

shared uint count;

void main() {
    const uint expert = gl_WorkGroupID.x, start = expert * (rows + 1);
    if (THREAD == 0) count = 0;
    barrier();
    for (uint choice = THREAD; choice < rows * used; choice += THREADS)
        if (choices.at[choice].x == expert) lists.at[start + 1 + atomicAdd(count, 1u, IN_WORKGROUP)] = choice;
    barrier();
    if (THREAD == 0) lists.at[start] = count;
}
