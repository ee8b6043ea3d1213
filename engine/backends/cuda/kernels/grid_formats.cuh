// The formats whose codes are indices into a grid (see grids.py), as formats.cuh has the others.
// sources.py defines GRID for the FORMAT that is being compiled: a byte for each value. It stays in the L1 cache.

DEVICE uint2 long_entry(u32 index) { return __ldg((const uint2 *)GRID + index); }
DEVICE uint2 short_entries(u32 first, u32 second) { return make_uint2(__ldg(GRID + first), __ldg(GRID + second)); }
DEVICE u32 word_of(uint4 v, int which) { return which < 2 ? which ? v.y : v.x : which == 2 ? v.z : v.w; }
DEVICE uint2 stream_two_words(const u8 *from) {
    uint2 v;
    asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(from));
    return v;
}
DEVICE u32 byte_of(uint2 v, int which) { return byte_of(which < 4 ? v.x : v.y, which % 4); }

// The eighth sign makes the number of minus signs even.
DEVICE u32 with_parity(u32 seven) { return seven | __popc(seven) << 7; }

// (2 * half + 1) * unit, twice. Codes are multiplied by this first, which is exact, as the scale itself may be subnormal.
DEVICE u32 odd_multiple(u32 half, float unit) {
    const u32 halves = subtract_halves(half * 0x10001 + 0x64006400, 0x64006400);
    return multiply_add_halves(halves, both_halves(2 * unit), both_halves(unit));
}

// Only the low byte of `signs` counts, and it must fit in 15 bits.
DEVICE uint4 signed_eight(uint2 magnitudes, u32 signs, u32 half, float unit, u32 factor) {
    const u32 odd = odd_multiple(half, unit), words[2] = {magnitudes.x, magnitudes.y};
    const u32 offset = multiply_halves(odd, both_halves(-1024)), spread = signs * 0x8001;
    u32 out[4];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        const u32 biased = __byte_perm(words[pair / 2], 0x64646464, pair % 2 ? 0x4342 : 0x4140);
        const u32 factors = twice(factor, 0) ^ (spread << (15 - 2 * pair) & 0x80008000);
        out[pair] = multiply_halves(multiply_add_halves(biased, odd, offset), factors);
    }
    return make_uint4(out[0], out[1], out[2], out[3]);
}

// Each 32 values have four index bytes, and a word with four times seven signs below a 4-bit scale.
struct IQ2_XXS {
    static constexpr int TILE_BYTES = 66 * TILE_ROWS;
    uint4 groups;
    u32 factor;
    MEMBER void load(const u8 *tile, int slot) { factor = stream_short(tile + slot / 4 * 2), groups = stream(AT(2) + slot * 16); }
    MEMBER uint4 eight(int j) const {
        const uint2 group = half_of(groups, j / 4);
        const u32 signs = with_parity(group.y >> j % 4 * 7 & 127);
        return signed_eight(long_entry(byte_of(group.x, j % 4)), signs, group.y >> 28, 0.125f, factor);
    }
};

// Each 8 values have a short: a 9-bit index below seven signs. Each 16 have a nibble of scale.
struct IQ2_XS {
    static constexpr int TILE_BYTES = 74 * TILE_ROWS;
    uint4 shorts;
    u32 factor, scales;
    MEMBER void load(const u8 *tile, int slot) {
        factor = stream_short(tile + slot / 4 * 2), shorts = stream(AT(2) + slot * 16), scales = stream_short(AT(66) + slot * 2);
    }
    MEMBER uint4 eight(int j) const {
        const u32 both = word_of(shorts, j / 2) >> j % 2 * 16;
        return signed_eight(long_entry(both & 511), with_parity(both >> 9 & 127), scales >> j / 2 * 4 & 15, 0.125f, factor);
    }
};

// The fields are index bytes, signs, two more bits of each index, and scales.
struct IQ2_S {
    static constexpr int TILE_BYTES = 82 * TILE_ROWS;
    uint2 indices, signs;
    u32 factor, high, scales;
    MEMBER void load(const u8 *tile, int slot) {
        factor = stream_short(tile + slot / 4 * 2), high = stream_short(AT(66) + slot * 2), scales = stream_short(AT(74) + slot * 2);
        indices = stream_two_words(AT(2) + slot * 8), signs = stream_two_words(AT(34) + slot * 8);
    }
    MEMBER uint4 eight(int j) const {
        const u32 index = byte_of(indices, j) | (high >> 2 * j & 3) << 8;
        return signed_eight(long_entry(index), byte_of(signs, j), scales >> j / 2 * 4 & 15, 0.125f, factor);
    }
};

// Index bytes, and then IQ2_XXS's words of signs and scale.
struct IQ3_XXS {
    static constexpr int TILE_BYTES = 98 * TILE_ROWS;
    uint4 indices;
    uint2 words;
    u32 factor;
    MEMBER void load(const u8 *tile, int slot) {
        factor = stream_short(tile + slot / 4 * 2), indices = stream(AT(2) + slot * 16), words = stream_two_words(AT(66) + slot * 8);
    }
    MEMBER uint4 eight(int j) const {
        const u32 four = word_of(indices, j / 2), word = j < 4 ? words.x : words.y;
        const uint2 magnitudes = short_entries(byte_of(four, j % 2 * 2), byte_of(four, j % 2 * 2 + 1));
        return signed_eight(magnitudes, with_parity(word >> j % 4 * 7 & 127), word >> 28, 0.25f, factor);
    }
};

// The fields are index bytes, a ninth bit of each index, signs, and a nibble of scale for each 32 values.
struct IQ3_S {
    static constexpr int TILE_BYTES = 110 * TILE_ROWS;
    uint4 indices;
    uint2 signs;
    u32 factor, ninth, scales, quarter;
    MEMBER void load(const u8 *tile, int slot) {
        factor = stream_short(tile + slot / 4 * 2), indices = stream(AT(2) + slot * 16), ninth = stream_short(AT(66) + slot * 2);
        signs = stream_two_words(AT(74) + slot * 8), scales = stream_word(AT(106) + slot / 4 * 4), quarter = slot % 4;
    }
    MEMBER u32 index(int quad) const {
        const u32 high = (ninth >> quad / 4 * 4 & 15) * 0x00204081 & 0x01010101;  // a byte for each of four indices
        return __byte_perm(word_of(indices, quad / 4), high, 0x40 + quad % 4 * 0x11) & 0x1ff;
    }
    MEMBER uint4 eight(int j) const {
        const u32 half = scales >> (8 * quarter + j / 4 * 4) & 15;
        return signed_eight(short_entries(index(2 * j), index(2 * j + 1)), byte_of(signs, j), half, 1, factor);
    }
};

// IQ1's grid has 0, 8 and 16, so its zero is at 7 if it is shifted up, and at 9 if down.
DEVICE uint4 shifted_eight(u32 index, u32 is_down, u32 half, u32 factor) {
    const uint4 exact = scale_codes(long_entry(index), 7 + 2 * is_down, odd_multiple(half, 0.125f));
    const u32 factors = twice(factor, 0);
    return make_uint4(multiply_halves(exact.x, factors), multiply_halves(exact.y, factors),
                      multiply_halves(exact.z, factors), multiply_halves(exact.w, factors));
}

// Each 32 values have a short: three more bits of each index, a 3-bit scale, and the sign of the shift.
struct IQ1_S {
    static constexpr int TILE_BYTES = 50 * TILE_ROWS;
    uint2 indices;
    u32 factor, shorts;
    MEMBER void load(const u8 *tile, int slot) {
        factor = stream_short(tile + slot / 4 * 2), indices = stream_two_words(AT(2) + slot * 8), shorts = stream_word(AT(34) + slot * 4);
    }
    MEMBER uint4 eight(int j) const {
        const u32 high = shorts >> j / 4 * 16;
        return shifted_eight(byte_of(indices, j) | (high >> j % 4 * 3 & 7) << 8, high >> 15 & 1, high >> 12 & 7, factor);
    }
};

// Each 8 values have a nibble: three more bits of the index, and the sign of the shift. Each of the last four shorts
// has four 3-bit scales below a nibble of the F16 factor.
struct IQ1_M {
    static constexpr int TILE_BYTES = 56 * TILE_ROWS;
    uint2 indices, shorts;
    u32 nibbles, quarter;
    MEMBER void load(const u8 *tile, int slot) {
        indices = stream_two_words(tile + slot * 8), nibbles = stream_word(AT(32) + slot * 4);
        shorts = stream_two_words(AT(48) + slot / 4 * 8), quarter = slot % 4;
    }
    MEMBER uint4 eight(int j) const {
        const u32 factor = (shorts.x >> 12 & 15) | (shorts.x >> 24 & 0xf0) | (shorts.y >> 4 & 0xf00) | (shorts.y >> 16 & 0xf000);
        const u32 scales = (quarter < 2 ? shorts.x : shorts.y) >> quarter % 2 * 16, high = nibbles >> 4 * j;
        return shifted_eight(byte_of(indices, j) | (high & 7) << 8, high >> 3 & 1, scales >> j / 2 * 3 & 7, factor);
    }
};
