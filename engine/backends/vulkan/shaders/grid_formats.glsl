// The part of formats.glsl for the formats whose codes are indices into a grid (see grids.py).
// Their fields of one or two words a group are the `low` and `high` planes, unchanged. The rest are factors.

// Seven signs, and the eighth, which makes the number of minus signs even.
uint with_parity(uint seven) { return seven | (uint(bitCount(seven)) & 1u) << 7; }

// The index of the group's eight values number k, or in IQ3 of its quad number k.
uint grid_index(uvec2 low, Factors factors, uint group, uint k) {
    const uint byte = low[k / 4] >> k % 4 * 8 & 255u;
    if (FORMAT == IQ2_XS) return low[k / 2 % 2] >> k % 2 * 16 & 511u;
    if (FORMAT == IQ2_S) return byte | (factor_bits(factors, 2 + group, 1) >> 2 * k & 3u) << 8;
    if (FORMAT == IQ3_S) return byte | (factor_bits(factors, 2 + group, 1) >> k & 1u) << 8;
    if (FORMAT == IQ1_S) return byte | (factor_bits(factors, 2 + 2 * group, 2) >> 3 * k & 7u) << 8;
    if (FORMAT == IQ1_M) return byte | (factor_bits(factors, 2 * group, 2) >> 4 * k & 7u) << 8;
    return byte;
}

// Of the eight values number k. IQ1 has only the sign of their shift.
uint grid_signs(uvec2 low, uint high, Factors factors, uint group, uint k) {
    if (FORMAT == IQ2_XXS) return with_parity(low.y >> 7 * k & 127u);
    if (FORMAT == IQ2_XS) return with_parity(low[k / 2] >> k % 2 * 16 + 9 & 127u);
    if (FORMAT == IQ3_XXS) return with_parity(high >> 7 * k & 127u);
    if (FORMAT == IQ1_S) return factor_bits(factors, 2 + 2 * group, 2) >> 15;
    if (FORMAT == IQ1_M) return factor_bits(factors, 2 * group, 2) >> 4 * k + 3 & 1u;
    return high >> 8 * k & 255u;
}

// Each is the F16 factor times an odd number, in eighths, quarters or wholes.
vec2 grid_scales(uvec2 low, uint high, Factors factors, uint group) {
    float whole = factor(factors, 0);
    uvec2 halves;
    if (FORMAT == IQ2_XXS || FORMAT == IQ3_XXS) {
        halves = uvec2((FORMAT == IQ2_XXS ? low.y : high) >> 28);
    } else if (FORMAT == IQ2_XS || FORMAT == IQ2_S) {
        halves = uvec2(factor_bits(factors, FACTOR_BYTES - 8 + group, 1)) >> uvec2(0, 4) & 15u;
    } else if (FORMAT == IQ3_S) {
        halves = uvec2(factor_bits(factors, 10 + group / 2, 1) >> group % 2 * 4 & 15u);
    } else if (FORMAT == IQ1_S) {
        halves = uvec2(factor_bits(factors, 2 + 2 * group, 2) >> 12 & 7u);
    } else {  // each of IQ1_M's last four shorts has four 3-bit scales below a nibble of the factor
        const uvec2 shorts = Words2(factors.tiles).at[factors.start / 8 + 2];
        whole = unpackHalf2x16(shorts.x >> 12 & 15u | shorts.x >> 24 & 0xf0u | shorts.y >> 4 & 0xf00u | shorts.y >> 16 & 0xf000u).x;
        halves = uvec2((group < 4 ? shorts.x : shorts.y) >> group / 2 % 2 * 16 + group % 2 * 6) >> uvec2(0, 3) & 7u;
    }
    return whole * (FORMAT == IQ3_S ? 1 : FORMAT == IQ3_XXS ? 0.25 : 0.125) * vec2(2 * halves + 1);
}

Group grid_group(Words grid, uvec2 low, uint high, Factors factors, uint group) {
    Group loaded;
    UNROLL for (uint k = 0; k < 4; k++) {
        const uvec2 entry = IS_IQ3 ? uvec2(grid.at[grid_index(low, factors, group, 2 * k)], grid.at[grid_index(low, factors, group, 2 * k + 1)])
                                   : Words2(grid).at[grid_index(low, factors, group, k)];
        const uint signs = grid_signs(low, high, factors, group, k);
        // No magnitude is zero, so negating a byte carries nothing into the next. IQ1's zero is at 7 or at 9.
        const uvec2 ones = uvec2(signs & 15u, signs >> 4) * 0x00204081u & 0x01010101u;
        const uvec2 quads = IS_IQ1 ? entry + (121 - 2 * signs) * 0x01010101u ^ 0x80808080u : (entry ^ ones * 255) + ones;
        loaded.words[2 * k] = quads.x, loaded.words[2 * k + 1] = quads.y;
    }
    loaded.scale = grid_scales(low, high, factors, group), loaded.offset = vec2(0);
    return loaded;
}
