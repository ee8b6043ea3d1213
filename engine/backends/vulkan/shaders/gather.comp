#version 450
// Lists the choices that fell on each expert, in any order: a product does not depend on it. Grid: (experts).
#include "common.glsl"

layout(push_constant) uniform Arguments {
    Rows step_rows;
    Floats routes;
    OutWords lists;  // [expert][a count, then room for every row]
    uint rows, used, routes_stride;
};

shared uint count;

void main() {
    const uint expert = gl_WorkGroupID.x, start = expert * (rows + 1);
    if (THREAD == 0) count = 0;
    barrier();
    // Rows beyond the step's own are left out: their routes may name one expert many times.
    for (uint choice = THREAD; choice < rows * used; choice += THREADS)
        if (routes.at[choice / used * routes_stride + choice % used * 2] == expert && step_rows.at[choice / used].position != UNUSED)
            lists.at[start + 1 + atomicAdd(count, 1u, IN_WORKGROUP)] = choice;
    barrier();
    if (THREAD == 0) lists.at[start] = count;
}
