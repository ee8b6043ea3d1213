#version 450
// The product for a few tokens, which is bound by memory. Grid: (blocks of TOKENS, tiles).
// A thread takes one row of the tile, and every SLICES-th group of it.
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 2) const uint TOKENS = 1;
layout(constant_id = 3) const uint IN_FLIGHT = 4;  // groups that a thread loads before it uses the first
const uint SLICES = THREADS / TILE_ROWS;

shared float slices[TOKENS * THREADS];

float multiply(Group group, uint x_group) {
    vec2 dots = vec2(0), sums = vec2(0);
#ifdef INTEGER_DOT
    const vec4 summary = uintBitsToFloat(x.at[3 * x_group + 2]);
    UNROLL for (uint side = 0; side < 2; side++) {
        const uvec4 codes = x.at[3 * x_group + side];
        int total = 0;
        UNROLL for (uint quad = 0; quad < 4; quad++) total += dotPacked4x8EXT(int(group.words[4 * side + quad]), int(codes[quad]));
        dots[side] = total * summary.x;
    }
    sums = summary.yz;
    if (ZERO > 0) dots -= ZERO * sums;
#else
    UNROLL for (uint quad = 0; quad < 8; quad++) {
        const vec4 values = uintBitsToFloat(x.at[8 * x_group + quad]);
        dots[quad / 4] += dot(unscaled_quad(group, quad), values);
        sums[quad / 4] += values.x + values.y + values.z + values.w;
    }
#endif
    return HAS_OFFSET ? dot(group.scale, dots) + dot(group.offset, sums) : dot(group.scale, dots);
}

void main() {
    const uint first_token = gl_WorkGroupID.x * TOKENS, first_row = gl_WorkGroupID.y * TILE_ROWS;
    Words tiles = matrix_of(EXPERTS ? routed_expert(Floats(routing), first_token) : 0);
    float sums[TOKENS];
    UNROLL for (uint token = 0; token < TOKENS; token++) sums[token] = 0;

    for (uint first = THREAD / TILE_ROWS; first < groups; first += IN_FLIGHT * SLICES) {
        Group loaded[IN_FLIGHT];
        UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++)
            loaded[ahead] = load_group(tiles, grid, groups, first_row + THREAD % TILE_ROWS, min(first + ahead * SLICES, groups - 1));
        UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++) {
            const uint group = first + ahead * SLICES;
            UNROLL for (uint token = 0; token < TOKENS; token++) {
                const float product = multiply(loaded[ahead], input_of(first_token + token) * groups + min(group, groups - 1));
                sums[token] += group < groups ? product : 0;
            }
        }
    }

    UNROLL for (uint token = 0; token < TOKENS; token++) slices[token * THREADS + THREAD] = sums[token];
    barrier();
    for (uint token = THREAD / TILE_ROWS; token < TOKENS; token += SLICES) {
        const uint lane = THREAD % TILE_ROWS;
        float sum = 0;
        UNROLL for (uint slice = 0; slice < SLICES; slice++) sum += slices[token * THREADS + slice * TILE_ROWS + lane];
        if (first_row + lane < rows) store(first_token + token, first_row + lane, sum);
    }
}
