#version 450
// Chooses each row's experts: see Route in ops.py. Grid: (rows).
// Ranks are distinct even for NaN, so every choice is a real expert.
#include "common.glsl"

layout(constant_id = 1) const uint EXPERTS = 8;
layout(constant_id = 2) const bool HAS_BIAS = false;
layout(constant_id = 3) const uint SCORE = 0;
layout(constant_id = 4) const bool NORMALIZES = true;
layout(constant_id = 5) const uint GROUPS = 1;
layout(constant_id = 6) const uint USED_GROUPS = 1;
const uint SOFTMAX = 0, SIGMOID = 1;  // ops.Score
const uint GROUP_SIZE = EXPERTS / GROUPS;

layout(push_constant) uniform Arguments {
    Floats scores, bias, table;
    Rows rows;
    OutFloats routes;
    uint stride, routes_stride, used;
    bool gates_shared;
    float scale;
};

shared uint merits[EXPERTS], group_merits[GROUPS];  // ordered
shared uint chosen[THREADS];
shared float chosen_scores[THREADS];

float top = -3e38, total = 1;  // of the softmax
float score_of(uint expert) { return scores.at[gl_WorkGroupID.x * stride + expert]; }
float p_of(float score) { return SCORE == SOFTMAX ? exp(score - top) / total : SCORE == SIGMOID ? sigmoid(score) : sqrt(softplus(score)); }

// How often the table names the expert for this row's token.
float times_listed(uint expert) {
    float times = 0;
    for (uint rank = 0; rank < used; rank++) times += float(table.at[rows.at[gl_WorkGroupID.x].token * used + rank] == expert);
    return times;
}

// A thread takes a group, and gives its experts the lowest merit unless it is among the best.
void drop_groups() {
    const uint first = THREAD * GROUP_SIZE;
    uint best = 0, second = 0;
    for (uint expert = first; THREAD < GROUPS && expert < first + GROUP_SIZE; expert++)
        second = max(second, min(best, merits[expert])), best = max(best, merits[expert]);
    const uint own = HAS_BIAS ? to_ordered(from_ordered(best) + from_ordered(second)) : best;
    if (THREAD < GROUPS) group_merits[THREAD] = own;
    barrier();
    uint rank = 0;
    for (uint group = 0; group < GROUPS; group++) rank += uint(group_merits[group] > own || group_merits[group] == own && group < THREAD);
    for (uint expert = first; THREAD < GROUPS && rank >= USED_GROUPS && expert < first + GROUP_SIZE; expert++) merits[expert] = 0;
    barrier();
}

float share_of(uint rank) { return p_of(chosen_scores[rank]) * (IS_NULL(table) ? 1 : from_ordered(merits[chosen[rank]])); }

void main() {
    bool needs_total = SCORE != SOFTMAX ? false : NORMALIZES && IS_NULL(table) ? HAS_BIAS : true;  // otherwise the softmax's sum cancels
    if (needs_total) {
        total = 0;
        for (uint expert = 0; expert < EXPERTS; expert++) top = max(top, score_of(expert));
        for (uint expert = 0; expert < EXPERTS; expert++) total += exp(score_of(expert) - top);
    }
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS)
        merits[expert] = to_ordered(!IS_NULL(table) ? times_listed(expert) : HAS_BIAS ? p_of(score_of(expert)) + bias.at[expert] : score_of(expert));
    barrier();
    if (GROUPS > 1) drop_groups();
    for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
        const uint own = merits[expert];
        uint rank = 0;
        for (uint other = 0; other < EXPERTS; other++) rank += uint(merits[other] > own || merits[other] == own && other < expert);
        if (rank < used) chosen[rank] = expert, chosen_scores[rank] = score_of(expert);
    }
    barrier();
    if (THREAD >= used) return;
    if (!needs_total) top = chosen_scores[0];
    float sum = NORMALIZES ? 1e-20 : 1;
    for (uint rank = 0; NORMALIZES && rank < used; rank++) sum += share_of(rank);
    const uint own = gl_WorkGroupID.x * routes_stride;
    routes.at[own + 2 * THREAD] = chosen[THREAD], routes.at[own + 2 * THREAD + 1] = scale * share_of(THREAD) / sum;
    if (gates_shared && THREAD == 0) routes.at[own + 2 * used] = sigmoid(score_of(EXPERTS));
}
