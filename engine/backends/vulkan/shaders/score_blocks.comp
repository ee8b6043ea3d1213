#version 450
// A thread holds a block's key, and scores it. Grid: (threads that share out the blocks, rows).
#include "common.glsl"
#include "indexer.glsl"

layout(constant_id = 1) const uint QUADS = 32;  // of a key

void main() {
    const uint index = first_row + gl_WorkGroupID.y, blocks = finished_blocks(rows.at[index]);
    for (uint block = gl_GlobalInvocationID.x; blocks > count && block < blocks; block += gl_NumWorkGroups.x * THREADS) {
        const Place place = place_of(cache, rows.at[index], block);
        vec4 key[QUADS];
        UNROLL for (uint quad = 0; quad < QUADS; quad++) key[quad] = cached_quad(place, quad);
        float score = 0;
        for (uint head = 0; head < heads; head++) {
            const uint start = index * quads_in_row(4 * heads * QUADS) + head * QUADS;
            float product = 0;
            UNROLL for (uint quad = 0; quad < QUADS; quad++) product += dot(key[quad], queries.at[start + quad]);
            score -= (IS_NULL(weights) ? 1 : weights.at[4 * index * quads_in_row(heads) + head]) * at_most(vec4(-product), 0).x;
        }
        scores.at[gl_WorkGroupID.y * most_blocks + block] = score;
    }
}
