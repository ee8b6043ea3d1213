// Unpacks 32 values of a row of any weight format. The format is a specialization constant, so the driver keeps only
// its own branch.
#include "tiles.glsl"

// ggml's numbers
const uint F32 = 0, F16 = 1, BF16 = 30, Q8_0 = 8, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q2_K = 10, Q3_K = 11;
const uint Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39, TQ1_0 = 34, TQ2_0 = 35, Q1_0 = 41;
const uint I2_S = 36, NVFP4 = 40, IQ1_S = 19, IQ1_M = 29, IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21;

layout(constant_id = 10) const uint FORMAT = Q8_0;
layout(constant_id = 11) const uint LOW_BITS = 8;
layout(constant_id = 12) const uint HIGH_BITS = 0;
layout(constant_id = 13) const uint BLOCK_GROUPS = 1;
layout(constant_id = 14) const uint FACTOR_BYTES = 2;

const bool IS_DENSE = LOW_BITS > 8;
const bool IS_FP4 = FORMAT == MXFP4 || FORMAT == NVFP4;
const bool HAS_LEVELS = FORMAT == IQ4_NL || FORMAT == IQ4_XS || IS_FP4;
const bool IS_IQ1 = FORMAT == IQ1_S || FORMAT == IQ1_M, IS_IQ3 = FORMAT == IQ3_XXS || FORMAT == IQ3_S;
const bool HAS_GRID = IS_IQ1 || FORMAT == IQ2_XXS || FORMAT == IQ2_XS || FORMAT == IQ2_S || IS_IQ3;
const bool IS_SIGNED = FORMAT == Q8_0 || HAS_LEVELS || HAS_GRID;
const bool IS_TERNARY = FORMAT == TQ1_0 || FORMAT == TQ2_0 || FORMAT == I2_S;
const bool HAS_OFFSET = FORMAT == Q4_1 || FORMAT == Q5_1 || FORMAT == Q2_K || FORMAT == Q4_K || FORMAT == Q5_K;
// For formats with offsets this is the middle code, from where rounding the terms to F16 costs least.
const uint ZERO = IS_SIGNED || IS_DENSE ? 0 : IS_TERNARY || FORMAT == Q1_0 ? 1 : 1u << (LOW_BITS + HIGH_BITS - 1);

// value = scale * (code - ZERO) + offset, with a scale and an offset for each 16 values.
struct Group {
    uint words[32];  // the dense values, or in the first eight a quad of int8 codes each
    vec2 scale, offset;
};

// Where a row's block keeps its factors.
struct Factors {
    Words tiles;
    uint start;  // bytes
};

// Bytes that do not straddle words.
uint factor_bits(Factors factors, uint offset, int bytes) {
    const uint index = factors.start + offset;
    return bitfieldExtract(factors.tiles.at[index / 4], int(index % 4 * 8), 8 * bytes);
}
float factor(Factors factors, uint offset) { return unpackHalf2x16(factor_bits(factors, offset, 2)).x; }
vec2 two_factors(Factors factors, uint offset) { return unpackHalf2x16(factors.tiles.at[(factors.start + offset) / 4]); }
uvec2 two_bytes(Factors factors, uint offset) { return uvec2(factor_bits(factors, offset, 2)) >> uvec2(0, 8) & 255u; }

// A word of codes from the 1, 2 or 4 words that hold `bits` bits of each.
uint quad_of(uvec4 words, uint bits, uint quad) {
    return words[quad * bits / 8] >> quad * bits % 8 & ((1u << bits) - 1) * 0x01010101u;
}

uvec4 load_bits(Words tiles, uint plane, uint bits, uint slot) {
    if (bits == 4) return Words4(tiles).at[plane / 4 + slot];
    return bits == 2 ? uvec4(Words2(tiles).at[plane / 2 + slot], 0, 0) : uvec4(tiles.at[plane + slot], 0, 0, 0);
}

uint look_up_levels(uint codes) {
    // -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
    uvec4 table = uvec4(0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u);
    // 0, 1, 2, 3, 4, 6, 8, 12, and their negatives
    if (IS_FP4) table = uvec4(0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu);
    const uvec4 code = uvec4(codes) >> uvec4(0, 8, 16, 24);
    const bvec4 is_odd = notEqual(code & 4u, uvec4(0)), is_late = notEqual(code & 8u, uvec4(0));
    const uvec4 words = mix(mix(table.xxxx, table.yyyy, is_odd), mix(table.zzzz, table.wwww, is_odd), is_late);
    const uvec4 bytes = (words >> (code & 3u) * 8 & 255u) << uvec4(0, 8, 16, 24);
    return bytes.x | bytes.y | bytes.z | bytes.w;
}

// A byte is a base 3 fraction of 256. Values take one digit of bytes 0 to 31 after another, five in all, then
// likewise of bytes 32 to 47, then four digits of bytes 48 to 51.
uint ternary_digits(Factors factors, uint group, uint quad) {
    const uint sixteen = 2 * group + quad / 4;
    const uint start = sixteen < 10 ? 4 * quad : sixteen < 15 ? 32 + quad % 4 * 4 : 48;
    const uint digit = sixteen < 10 ? group : sixteen < 15 ? sixteen - 10 : quad % 4;
    const uint power = digit == 4 ? 81 : 0x1b090301u >> 8 * digit & 255u;
    const uint word = factor_bits(factors, start, 2) | factor_bits(factors, start + 2, 2) << 16;
    const uvec2 fractions = (uvec2(word, word >> 8) & 0x00ff00ffu) * power & 0x00ff00ffu;
    return fractions.x * 3 >> 8 & 0x00030003u | fractions.y * 3 & 0x03000300u;
}

// (scale of the first 16 values, of the rest, then the offsets at code 0), for a group of a block.
vec4 scales_and_offsets(Factors factors, uint group) {
    if (FORMAT == Q4_1 || FORMAT == Q5_1) return two_factors(factors, 0).xxyy;
    if (FORMAT == Q2_K) {  // each 16 values have a byte: a 4-bit scale below a 4-bit minimum
        const uvec2 both = two_bytes(factors, 2 * group);
        return two_factors(factors, 16).xxyy * vec4(both & 15u, -vec2(both >> 4));
    }
    if (FORMAT == Q4_K || FORMAT == Q5_K) {
        // 6-bit scales and minimums. The first four of each fill the low bits of a word. The last four have their low
        // bits in the last word, and their high bits on top of the first four.
        const uvec4 head = Words4(factors.tiles).at[factors.start / 16];
        const uvec2 fours = group < 4 ? head.yz : uvec2(head.w, head.w >> 4) & 0x0f0f0f0fu | head.yz >> 2 & 0x30303030u;
        return (unpackHalf2x16(head.x) * vec2(fours >> group % 4 * 8 & 63u) * vec2(1, -1)).xxyy;
    }
    vec2 scale;
    if (FORMAT == Q3_K) {  // 6-bit scales: low bits in the nibbles of bytes 0 to 7, high bits in the pairs of 8 to 11
        const uvec2 low = two_bytes(factors, group % 4 * 2) >> group / 4 * 4 & 15u;
        const uvec2 high = two_bytes(factors, 8 + group % 2 * 2) >> group / 2 * 2 & 3u;
        scale = factor(factors, 12) * (vec2(low | high << 4) - 32);
    } else if (FORMAT == Q6_K) {
        scale = factor(factors, 16) * (vec2(two_bytes(factors, 2 * group) ^ 128u) - 128);
    } else if (FORMAT == IQ4_XS) {  // 6-bit scales: two bits in the short after the F16 factor, and a nibble
        const uvec2 head = Words2(factors.tiles).at[factors.start / 8];
        scale = unpackHalf2x16(head.x).xx * (float(head.y >> 4 * group & 15u | (head.x >> 16 + 2 * group & 3u) << 4) - 32);
    } else if (FORMAT == MXFP4) {  // 2^(byte - 128)
        scale = vec2(uintBitsToFloat(max(factor_bits(factors, 0, 1), 1) - 1 << 23));
    } else if (FORMAT == NVFP4) {  // unsigned E4M3, whose NaN counts as zero
        const uvec2 bytes = two_bytes(factors, 2 * group), bits = bytes & 127u;
        scale = mix(uintBitsToFloat(bits + (119u << 3) << 20), vec2(bits) / 1024, lessThan(bits, uvec2(8)));
        scale = mix(scale, vec2(0), equal(bytes, uvec2(127)));
    } else if (FORMAT == I2_S) {
        scale = vec2(Floats(factors.tiles).at[factors.start / 4]);
    } else {
        scale = vec2(factor(factors, FORMAT == TQ1_0 ? 52 : 0));
    }
    return vec4(scale, 0, 0);
}

#include "grid_formats.glsl"

Group load_group(Words tiles, Words grid, uint groups, uint row, uint group) {
    const Planes planes = planes_of(groups, LOW_BITS, HIGH_BITS, BLOCK_GROUPS, FACTOR_BYTES);
    const uint tile = row / TILE_ROWS * planes.end, lane = row % TILE_ROWS;
    Factors factors = Factors(tiles, 4 * (tile + planes.factors) + (group / BLOCK_GROUPS * TILE_ROWS + lane) * FACTOR_BYTES);
    Group loaded;
    if (LOW_BITS >= 8) {
        UNROLL for (uint vector = 0; vector < LOW_BITS / 4; vector++) {
            const uvec4 words = Words4(tiles).at[tile / 4 + (group * (LOW_BITS / 4) + vector) * TILE_ROWS + lane];
            UNROLL for (uint word = 0; word < 4; word++) loaded.words[4 * vector + word] = words[word];
        }
    } else if (FORMAT == TQ1_0) {
        UNROLL for (uint quad = 0; quad < 8; quad++) loaded.words[quad] = ternary_digits(factors, group % BLOCK_GROUPS, quad);
    } else {
        const uint slot = group * TILE_ROWS + lane;
        const uvec4 low = load_bits(tiles, tile, LOW_BITS, slot);
        const uvec4 high = HIGH_BITS > 0 ? load_bits(tiles, tile + planes.high, HIGH_BITS, slot) : uvec4(0);
        if (HAS_GRID) return grid_group(grid, low.xy, high.x, factors, group % BLOCK_GROUPS);
        UNROLL for (uint quad = 0; quad < 8; quad++) {
            const uint codes = quad_of(low, LOW_BITS, quad) | quad_of(high, HIGH_BITS, quad) << LOW_BITS;
            loaded.words[quad] = HAS_LEVELS ? look_up_levels(codes) : FORMAT == Q1_0 ? codes << 1 : codes;
        }
    }
    const vec4 both = IS_DENSE ? vec4(1, 1, 0, 0) : scales_and_offsets(factors, group % BLOCK_GROUPS);
    loaded.scale = both.xy;
    loaded.offset = HAS_OFFSET ? both.zw + both.xy * ZERO : vec2(0);
    return loaded;
}

// A quad's codes as unsigned bytes, which are BYTE_ZERO where the code is ZERO.
const uint BYTE_ZERO = IS_SIGNED ? 128 : ZERO;
uint unsigned_codes(Group group, uint quad) { return IS_SIGNED ? group.words[quad] ^ 0x80808080u : group.words[quad]; }

// Four values, before their scale and offset.
vec4 unscaled_quad(Group group, uint quad) {
    if (!IS_DENSE) {
        // The float with bits 0x4b0000cc is exactly 2^23 + cc, which spares a slow conversion.
        const uvec4 bytes = uvec4(unsigned_codes(group, quad)) >> uvec4(0, 8, 16, 24) & 255u;
        precise vec4 centered = uintBitsToFloat(bytes | 0x4b000000u) - float(0x800000u + BYTE_ZERO);
        return centered;
    }
    const uint first = quad * (LOW_BITS / 8);
    const uvec2 two = uvec2(group.words[first], group.words[first + 1]);
    if (FORMAT == F16) return from_halves(two);
    if (FORMAT == BF16) return uintBitsToFloat(two.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u);
    return uintBitsToFloat(uvec4(two, group.words[first + 2], group.words[first + 3]));
}

vec4 quad_values(Group group, uint quad) {
    const vec4 values = unscaled_quad(group, quad) * group.scale[quad / 4];
    return HAS_OFFSET ? values + group.offset[quad / 4] : values;
}
