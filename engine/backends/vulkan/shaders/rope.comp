#version 450
// Norms and rotates a head, and stores it if it is a key or a value. Grid: (heads of Q, K and V, rows).
// A compressed cache is left to `encode`.
#include "common.glsl"
#include "angles.glsl"
#include "heads.glsl"
#include "sum.glsl"

layout(constant_id = 12) const uint KEY_BITS = 0;
layout(constant_id = 18) const bool HAS_AXES = false;

layout(push_constant) uniform Arguments {
    Heads heads;
    Words2 turns;
    Words axes;  // each pair's, with M-RoPE
    Floats4 query_norm, key_norm;
    OutFloats4 sink_queries;
    uint last_place, pairs;
    bool half_split;
    float magnitude, epsilon, temperature;
    uint original_context;
    bool norms_values;
};

shared float unrotated[HEAD_SIZE];

float rotated(uint dimension, uvec3 places) {
    if (dimension >= 2 * pairs) return unrotated[dimension];
    const uint pair = half_split ? dimension % pairs : dimension / 2, gap = half_split ? pairs : 1;
    const bool is_second = half_split ? dimension >= pairs : dimension % 2 == 1;
    const vec2 angle = angle_of(turns, pair, HAS_AXES ? places[axes.at[pair]] : places.x);
    const float partner = is_second ? unrotated[dimension - gap] : -unrotated[dimension + gap];
    return (unrotated[dimension] * angle.x + partner * angle.y) * magnitude;
}

void main() {
    const uint head = gl_WorkGroupID.x, quad = THREAD, index = head_start(heads, gl_WorkGroupID.y, head) + quad;
    const Row row = heads.rows.at[gl_WorkGroupID.y];
    if (row.position == UNUSED) return;
    const bool is_query = head < heads.count, is_value = head >= heads.count + heads.kv_count;
    const bool is_inside = quad < HEAD_QUADS;
    vec4 values = is_inside ? heads.qkv.at[index] : vec4(0);
    // A key or a value beyond F16 makes the key NaN, which is reported. The value must stay finite, since the page's
    // next owner multiplies what is left in it by zero.
    const float limit = norms_values ? 1e17 : F16_OVERFLOW;  // the norm's sum of squares must not overflow
    const bool spoils =
        is_inside && !is_query && !is_value && largest_size(heads.qkv.at[index + heads.kv_count * HEAD_QUADS]) >= floatBitsToUint(limit);
    const float scale = inversesqrt(workgroup_sum(dot(values, values)) / HEAD_SIZE + epsilon);
    Floats4 norm = Floats4(is_query ? uvec2(query_norm) : uvec2(key_norm));
    if (is_value && norms_values) values *= scale;
    if (is_inside && !is_value) {
        if (!IS_NULL(norm)) values *= scale * norm.at[quad];
        if (is_query && temperature != 0) values *= 1 + temperature * log(float(1 + row.position / original_context));
        UNROLL for (uint lane = 0; lane < 4; lane++) unrotated[4 * quad + lane] = values[lane];
    }
    barrier();
    if (!is_inside) return;
    if (!is_value) {
        const uvec3 places = HAS_AXES ? uvec3(row.time, row.y, row.x) : uvec3(row.position);
        UNROLL for (uint lane = 0; lane < 4; lane++) values[lane] = rotated(4 * quad + lane, places);
    }
    if (is_query && !IS_NULL(sink_queries)) {
        vec4 early;
        UNROLL for (uint lane = 0; lane < 4; lane++) early[lane] = rotated(4 * quad + lane, uvec3(min(row.position, last_place)));
        sink_queries.at[sink_query_start(heads, gl_WorkGroupID.y, head) + quad] = early;
    }
    if (spoils || !is_query && !fits_f16(values)) values = vec4(is_value && KEY_BITS == 0 ? 0 : uintBitsToFloat(0x7fc00000u));
    if (is_query || KEY_BITS > 0) {
        heads.qkv.at[index] = values;
    } else {
        const uint kv_head = (head - heads.count) % heads.kv_count;
        const uint place = is_value ? value_index(kv_head, row.position, quad) : key_index(kv_head, row.position, quad);
        OutWords2(page_of(heads, row, row.position)).at[place] = to_halves(values);
    }
}
