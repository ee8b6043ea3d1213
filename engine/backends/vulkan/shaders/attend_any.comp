#version 450
// Attention over a cache that has sinks or a sketch, for one head of one row. First each thread scores a key
// of a block, then it sums one dimension of the block's values. Leaves parts for `merge`. Grid: (heads, splits, rows).
#include "common.glsl"
#include "heads.glsl"
#include "coded.glsl"
#include "rotation.glsl"

layout(push_constant) uniform Arguments {
    Heads heads;
    OutFloats parts;
    Floats levels, sink_queries;
    float scale;
    uint window, sinks;
};

const float NO_SCORE = -1e30;

shared float queries[4][THREADS];  // the usual one and the sinks', then their sketches
shared uint positions[THREADS];

vec4 stored(Row row, uint kv_head, uint part, uint position, uint quad) {
    const uvec2 page = page_of(heads, row, position);
    if (KEY_BITS > 0) return decoded_quad(Words(page), levels, kv_head, part, position, quad);
    const uint index = part == KEYS ? key_index(kv_head, position, quad) : value_index(kv_head, position, quad);
    return from_halves(Words2(page).at[index]);
}

vec4 query_quad(uint kind, uint quad) {
    return vec4(queries[kind][4 * quad], queries[kind][4 * quad + 1], queries[kind][4 * quad + 2], queries[kind][4 * quad + 3]);
}

void main() {
    const uint head = gl_WorkGroupID.x, kv_head = head / (heads.count / heads.kv_count), row_index = gl_WorkGroupID.z;
    const Row row = heads.rows.at[row_index];
    if (row.position == UNUSED) return;
    // The keys that it sees are numbered from 0: the sinks, then the window.
    const uint end = row.position + 1, seen_sinks = min(sinks, end), oldest = max(seen_sinks, end - min(end, window));
    const uint keys = seen_sinks + end + keys_ahead(row, 0) - oldest, blocks = ceil_div(keys, THREADS);
    if (gl_WorkGroupID.y >= blocks) return;

    const bool is_inside = THREAD < HEAD_SIZE;
    for (uint kind = 0; kind <= min(sinks, 1); kind++) {
        float x = 0;
        if (is_inside && kind == 0) x = heads.qkv.at[head_start(heads, row_index, head) + THREAD / 4][THREAD % 4];
        if (is_inside && kind == 1) x = sink_queries.at[4 * sink_query_start(heads, row_index, head) + THREAD];
        if (KEY_BITS > 0) x = rotate(x, 0);
        queries[kind][THREAD] = x * scale;
        if (HAS_SKETCH == 1) queries[2 + kind][THREAD] = rotate(x, 1) * scale;
    }
    barrier();

    float best = NO_SCORE, total = 0, sum = 0;
    for (uint block = gl_WorkGroupID.y; block < blocks; block += gl_NumWorkGroups.y) {
        const uint key = block * THREADS + THREAD, count = min(THREADS, keys - block * THREADS);
        const uint kind = uint(key < seen_sinks), position = kind == 1 ? key : oldest + key - seen_sinks;
        float score = 0;
        for (uint quad = 0; THREAD < count && quad < HEAD_QUADS; quad++) {
            score += dot(query_quad(kind, quad), stored(row, kv_head, KEYS, position, quad));
            if (HAS_SKETCH == 1) score += dot(query_quad(2 + kind, quad), stored(row, kv_head, SKETCH, position, quad));
        }
        share(score);
        positions[THREAD] = position;
        float better = best;
        for (uint at = 0; at < count; at++) better = max(better, exchanged[at]);
        share(exp(score - better));
        total *= exp(best - better), sum *= exp(best - better), best = better;
        for (uint at = 0; at < count; at++) {
            total += exchanged[at];
            if (is_inside) sum += exchanged[at] * stored(row, kv_head, VALUES, positions[at], THREAD / 4)[THREAD % 4];
        }
    }

    if (KEY_BITS > 0) sum = flip_sign(hadamard(sum), 0);
    const uint start = ((row_index * heads.count + head) * gl_NumWorkGroups.y + gl_WorkGroupID.y) * (HEAD_SIZE + 4);
    if (is_inside) parts.at[start + THREAD] = sum;
    if (THREAD < 3) parts.at[start + HEAD_SIZE + THREAD] = vec3(best, total, min(blocks, gl_NumWorkGroups.y))[THREAD];
}
