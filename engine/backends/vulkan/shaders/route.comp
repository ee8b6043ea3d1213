#version 450
// Chooses each row's experts. Grid: (rows). Ranks are distinct even for NaN, so every choice is a real expert.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    Floats scores;
    OutFloats routes;  // see Route in ops.py
    uint stride, routes_stride, experts, used;
    bool gates_shared;
};

shared uint chosen[THREADS];
shared float chosen_scores[THREADS];

void main() {
    const uint start = gl_WorkGroupID.x * stride;
    for (uint expert = THREAD; expert < experts; expert += THREADS) {
        const uint own = to_ordered(scores.at[start + expert]);
        uint rank = 0;
        for (uint first = 0; first < experts; first += 4) {
            const vec4 others = Floats4(scores).at[(start + first) / 4];
            UNROLL for (uint lane = 0; lane < 4; lane++) {
                const uint other = to_ordered(others[lane]);
                rank += uint(first + lane < experts && (other > own || other == own && first + lane < expert));
            }
        }
        if (rank < used) chosen[rank] = expert, chosen_scores[rank] = from_ordered(own);
    }
    barrier();
    if (THREAD >= used) return;
    const float best = chosen_scores[0];
    float total = 0;
    for (uint rank = 0; rank < used; rank++) total += exp(chosen_scores[rank] - best);
    const float share = exp(chosen_scores[THREAD] - best) / total;
    const uint own = gl_WorkGroupID.x * routes_stride;
    routes.at[own + 2 * THREAD] = chosen[THREAD], routes.at[own + 2 * THREAD + 1] = share;
    if (gates_shared && THREAD == 0) routes.at[own + 2 * used] = sigmoid(scores.at[start + experts]);
}
