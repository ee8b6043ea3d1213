#version 450
// Each row's best logits, in the layout of sampling/top_k.py. Grid: (rows).
//
// Threads find the maxima of SHARES parts of the row. The LEAST-th best of those bounds the list from below: at least
// LEAST logits reach it, and seldom many more. Values are compared as ordered words, in which a NaN is the largest.
#include "common.glsl"

layout(constant_id = 1) const uint LEAST = 80;
layout(constant_id = 2) const uint MOST = 127;
const uint SHARES = 256, IN_FLIGHT = 8;  // THREADS is a multiple of SHARES

layout(push_constant) uniform Arguments {
    Floats4 logits;
    OutWords table;
    uint width;
};

shared uint peaks[SHARES], values[MOST], tokens[MOST], bound, count;

uvec4 quad_at(uint quad) {
    const uint quads = quads_in_row(width);
    const vec4 x = logits.at[gl_WorkGroupID.x * quads + min(quad, quads - 1)];
    const uvec4 ordered = uvec4(to_ordered(x.x), to_ordered(x.y), to_ordered(x.z), to_ordered(x.w));
    const uvec4 marked = mix(ordered, uvec4(~0u), greaterThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000u)));
    return mix(uvec4(0), marked, lessThan(4 * quad + uvec4(0, 1, 2, 3), uvec4(width)));
}

void main() {
    if (THREAD < SHARES) peaks[THREAD] = 0;
    if (THREAD == 0) count = 0;
    barrier();
    uvec4 four = uvec4(0);
    for (uint first = THREAD; 4 * first < width; first += IN_FLIGHT * THREADS) {
        UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++) four = max(four, quad_at(first + ahead * THREADS));
    }
    const uint peak = max(max(four.x, four.y), max(four.z, four.w));
    atomicMax(peaks[THREAD % SHARES], peak, IN_WORKGROUP);
    if (peak > to_ordered(3e38)) atomicAdd(count, MOST + 1, IN_WORKGROUP);  // the host must see a NaN
    barrier();
    if (THREAD < SHARES) {
        const uint own = peaks[THREAD];
        uint rank = 0;
        for (uint other = 0; other < SHARES; other++) rank += uint(peaks[other] > own || peaks[other] == own && other < THREAD);
        if (rank == LEAST - 1) bound = max(own, 1);
    }
    barrier();
    for (uint first = THREAD; peak >= bound && 4 * first < width; first += IN_FLIGHT * THREADS) {
        uvec4 loaded[IN_FLIGHT];
        UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++) loaded[ahead] = quad_at(first + ahead * THREADS);
        UNROLL for (uint index = 0; index < 4 * IN_FLIGHT; index++) {
            if (loaded[index / 4][index % 4] < bound) continue;
            const uint at = atomicAdd(count, 1, IN_WORKGROUP);
            if (at < MOST) values[at] = loaded[index / 4][index % 4], tokens[at] = 4 * (first + index / 4 * THREADS) + index % 4;
        }
    }
    barrier();
    const uint listed = count <= MOST ? count : 0, start = gl_WorkGroupID.x * 2 * (1 + MOST);
    if (THREAD == 0) table.at[start] = listed;
    if (THREAD >= listed) return;
    const uint value = values[THREAD], token = tokens[THREAD];
    uint rank = 0;
    for (uint other = 0; other < listed; other++) rank += uint(values[other] > value || values[other] == value && tokens[other] < token);
    table.at[start + 1 + rank] = token, table.at[start + 2 + MOST + rank] = floatBitsToUint(from_ordered(value));
}
