#version 450
// SparseAttention, a tile of keys at a time. First each thread scores one key for all of a workgroup's query heads. Then
// each sums four dimensions of the values. Leaves parts for `merge`. Grid: (KV heads x their queries, splits, rows).
#include "common.glsl"
#include "row_cache.glsl"

layout(constant_id = 1) const uint HEADS = 1;
layout(constant_id = 2) const uint KV_HEADS = 1;
layout(constant_id = 3) const uint HEAD_QUADS = 32;
layout(constant_id = 4) const uint VALUE_START = 0;  // in quads
layout(constant_id = 5) const uint VALUE_QUADS = 32;
layout(constant_id = 6) const uint BLOCK = 0;
layout(constant_id = 7) const uint WINDOW = 0;
layout(constant_id = 8) const uint CHOSEN = 0;
layout(constant_id = 9) const uint FAR_KEYS = 1;  // that a finished block gives
const uint QUERIES = 8, SHARING = HEADS / KV_HEADS;

layout(push_constant) uniform Arguments {
    RowCache cache, far_cache;
    Rows rows;
    Floats4 queries;
    Floats chosen;
    OutFloats4 parts;
    uint query_quads;
    float scale;
};

shared float weights[THREADS * QUERIES];
shared uvec3 places[THREADS];
shared uint best_scores[QUERIES];  // so far, ordered

void main() {
    const uint index = gl_WorkGroupID.z, kv_head = gl_WorkGroupID.x % KV_HEADS;
    const uint first_head = kv_head * SHARING + gl_WorkGroupID.x / KV_HEADS * QUERIES, heads = min(QUERIES, (kv_head + 1) * SHARING - first_head);
    const Row row = rows.at[index];
    // The keys that it sees are numbered from 0: the far ones, then the latest tokens. An unused row has none.
    const uint length = row.position + 1, finished = BLOCK > 0 ? length / max(BLOCK, 1) : 0;
    const uint far = (CHOSEN > 0 ? min(finished, CHOSEN) : finished) * FAR_KEYS;
    const uint keys = far + (WINDOW > 0 ? min(WINDOW, length) : length % max(BLOCK, 1)), tiles = ceil_div(keys, THREADS);
    if (gl_WorkGroupID.y >= tiles) return;
    const uint listed = 4 * index * quads_in_row(CHOSEN + 1), own_queries = index * query_quads + first_head * HEAD_QUADS;

    if (THREAD < QUERIES) best_scores[THREAD] = to_ordered(-1e30);
    barrier();
    float best[QUERIES], totals[QUERIES];
    vec4 sums[QUERIES];
    UNROLL for (uint query = 0; query < QUERIES; query++)
        best[query] = -1e30, totals[query] = CHOSEN > 0 ? chosen.at[listed + CHOSEN] : 0, sums[query] = vec4(0);
    for (uint first = gl_WorkGroupID.y * THREADS; first < keys; first += gl_NumWorkGroups.y * THREADS) {
        const uint key = min(first + THREAD, keys - 1), block = key / FAR_KEYS;
        Place place;
        if (key >= far) place = place_of(cache, row, length - keys + key);
        else place = place_of(far_cache, row, (CHOSEN > 0 ? uint(chosen.at[listed + block]) : block) * FAR_KEYS + key % FAR_KEYS);
        place.start += kv_head * HEAD_QUADS;
        float scores[QUERIES];
        UNROLL for (uint query = 0; query < QUERIES; query++) scores[query] = 0;
        for (uint quad = 0; quad < HEAD_QUADS; quad++) {
            const vec4 four = cached_quad(place, quad) * scale;
            UNROLL for (uint query = 0; query < QUERIES; query++)
                scores[query] += dot(four, queries.at[own_queries + min(query, heads - 1) * HEAD_QUADS + quad]);
        }
        UNROLL for (uint query = 0; query < QUERIES; query++)
            if (scores[query] > best[query]) atomicMax(best_scores[query], to_ordered(scores[query]), IN_WORKGROUP);
        barrier();
        places[THREAD] = uvec3(place.page, place.start + VALUE_START);
        UNROLL for (uint query = 0; query < QUERIES; query++) {
            const float higher = from_ordered(best_scores[query]), kept = exp(best[query] - higher);
            weights[THREAD * QUERIES + query] = exp(scores[query] - higher), best[query] = higher, totals[query] *= kept, sums[query] *= kept;
        }
        barrier();
        for (uint at = 0; at < min(THREADS, keys - first); at++) {
            const vec4 values = cached_quad(Place(places[at].xy, places[at].z), min(THREAD, VALUE_QUADS - 1));
            UNROLL for (uint query = 0; query < QUERIES; query++)
                sums[query] += weights[at * QUERIES + query] * values, totals[query] += weights[at * QUERIES + query];
        }
    }
    UNROLL for (uint query = 0; query < QUERIES; query++) {
        const uint start = ((index * HEADS + first_head + query) * gl_NumWorkGroups.y + gl_WorkGroupID.y) * (VALUE_QUADS + 1);
        if (query < heads && THREAD < VALUE_QUADS) parts.at[start + THREAD] = sums[query];
        if (query < heads && THREAD == 0) parts.at[start + VALUE_QUADS] = vec4(best[query], totals[query], min(tiles, gl_NumWorkGroups.y), 0);
    }
}
