#version 450
// RopeAndCacheLatent of ops.py, whose `out` is `heads.qkv`. Grid: (the query heads and then the key, rows).
#include "common.glsl"
#include "angles.glsl"
#include "heads.glsl"
#include "sum.glsl"

const uint TURNED_QUADS = HEAD_QUADS - VALUE_QUADS;

layout(push_constant) uniform Arguments {
    Heads heads;
    Words2 turns;
    Floats4 queries, compressed, norm;
    OutFloats4 plain;
    uint plain_quads;
    float magnitude, epsilon;
};

shared bool spoils;

vec4 turned(vec4 x, uint quad, uint position) {
    const vec4 angles = vec4(angle_of(turns, 2 * quad, position), angle_of(turns, 2 * quad + 1, position));
    return (x * angles.xxzz + vec4(-x.y, x.x, -x.w, x.z) * angles.yyww) * magnitude;
}

void main() {
    const uint index = gl_WorkGroupID.y, head = gl_WorkGroupID.x;
    const Row row = heads.rows.at[index];
    if (row.position == UNUSED) return;
    if (head < heads.count) {
        const uint own = index * heads.count + head, start = own * (plain_quads + TURNED_QUADS);
        for (uint quad = THREAD; quad < plain_quads; quad += THREADS) plain.at[own * plain_quads + quad] = queries.at[start + quad];
        for (uint quad = THREAD; quad < TURNED_QUADS; quad += THREADS)
            heads.qkv.at[head_start(heads, index, head) + VALUE_QUADS + quad] =
                turned(queries.at[start + plain_quads + quad], quad, row.position);
        return;
    }

    const uint start = index * HEAD_QUADS;
    OutWords2 page = OutWords2(page_of(heads, row, row.position));
    if (THREAD == 0) spoils = false;
    float squares = 0;
    for (uint quad = THREAD; quad < VALUE_QUADS; quad += THREADS) squares += dot(compressed.at[start + quad], compressed.at[start + quad]);
    const float scale = inversesqrt(workgroup_sum(squares) / LATENT + epsilon);
    // What is beyond F16 makes the turned part NaN, which is reported. The latent is a value too, and must stay finite.
    for (uint quad = THREAD; quad < VALUE_QUADS; quad += THREADS) {
        const vec4 normed = compressed.at[start + quad] * scale * norm.at[quad];
        if (!fits_f16(normed)) spoils = true;
        page.at[key_index(0, row.position, quad)] = fits_f16(normed) ? to_halves(normed) : uvec2(0);
    }
    barrier();
    for (uint quad = THREAD; quad < TURNED_QUADS; quad += THREADS) {
        const vec4 key = turned(compressed.at[start + VALUE_QUADS + quad], quad, row.position);
        page.at[key_index(0, row.position, VALUE_QUADS + quad)] = spoils || !fits_f16(key) ? uvec2(0x7e007e00u) : to_halves(key);
    }
}
