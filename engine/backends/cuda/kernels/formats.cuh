// One struct per weight format. It holds a thread's 64 values of one row, still quantized.
//   load(tile, slot)   slot = 4 * row + quarter
//   eight(j)           values 8j to 8j + 7, as halves
// A tile keeps each field of the format in planes of its own (tiling.py), so that a warp's load is contiguous:
// first [64 slots][16 bytes] planes for a long field, or one [16 rows][bytes] plane for a short one.
// So a field at byte n of a row's span starts at AT(n).

constexpr int PLANE = 64 * 16;
#define AT(offset) (tile + (offset) * TILE_ROWS)

// Weights are read once per step: keep them from pushing activations out of the L1 cache.
DEVICE uint4 stream(const u8 *from) {
#if __CUDA_ARCH__ >= 700
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
#else
    return __ldg((const uint4 *)from);
#endif
}

// Volatile, like `stream`, so that the load is not put off until after wait_for_inputs.
DEVICE u32 stream_word(const u8 *from) {
    u32 word;
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}
DEVICE u32 stream_short(const u8 *from) {
    u32 word;
    asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}

template <int COUNT> DEVICE void stream_planes(uint4 (&into)[COUNT], const u8 *planes, int slot) {
    UNROLL for (int plane = 0; plane < COUNT; plane++) into[plane] = stream(planes + plane * PLANE + slot * 16);
}

DEVICE uint2 half_of(uint4 v, int which) { return which ? make_uint2(v.z, v.w) : make_uint2(v.x, v.y); }
DEVICE u32 twice(u32 halves, int which) { return __byte_perm(halves, 0, which ? 0x3232 : 0x1010); }
DEVICE u32 both_halves(float x) { return to_halves(x, x); }
DEVICE u32 byte_of(u32 word, int which) { return word >> 8 * which & 255; }

// scale * (code - zero) for eight unsigned bytes. The half with bits 0x64cc is exactly 1024 + cc.
DEVICE uint4 scale_codes(uint2 codes, u32 zero, u32 scales) {
    const u32 words[2] = {codes.x, codes.y};
    u32 out[4];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        u32 biased = __byte_perm(words[pair / 2], 0x64646464, pair % 2 ? 0x4342 : 0x4140);
        out[pair] = multiply_halves(subtract_halves(biased, 0x64006400 + zero * 0x10001), scales);
    }
    return make_uint4(out[0], out[1], out[2], out[3]);
}

struct F16 {
    static constexpr int TILE_BYTES = 8 * PLANE;
    uint4 values[8];
    MEMBER void load(const u8 *tile, int slot) { stream_planes(values, tile, slot); }
    MEMBER uint4 eight(int j) const { return values[j]; }
};

struct BF16 : F16 {
    DEVICE u32 convert(u32 two) { return to_halves(__uint_as_float(two << 16), __uint_as_float(two & 0xffff0000)); }
    MEMBER uint4 eight(int j) const {
        return make_uint4(convert(values[j].x), convert(values[j].y), convert(values[j].z), convert(values[j].w));
    }
};

struct F32 : F16 {
    static constexpr int TILE_BYTES = 16 * PLANE;
    DEVICE u32 convert(u32 first, u32 second) { return to_halves(__uint_as_float(first), __uint_as_float(second)); }
    MEMBER void load(const u8 *tile, int slot) {
        UNROLL for (int j = 0; j < 8; j++) {
            uint4 v[2];
            stream_planes(v, tile + 2 * j * PLANE, slot);
            values[j] = make_uint4(convert(v[0].x, v[0].y), convert(v[0].z, v[0].w), convert(v[1].x, v[1].y),
                                   convert(v[1].z, v[1].w));
        }
    }
};

struct Q8_0 {
    static constexpr int TILE_BYTES = 256 + 4 * PLANE;
    u32 scales;
    uint4 codes[4];
    MEMBER void load(const u8 *tile, int slot) {
        scales = stream_word(tile + slot * 4);
        stream_planes(codes, tile + 256, slot);
    }
    MEMBER uint4 eight(int j) const {
        uint2 bytes = half_of(codes[j / 2], j % 2);
        return scale_codes(make_uint2(bytes.x ^ 0x80808080, bytes.y ^ 0x80808080), 128, twice(scales, j / 4));
    }
};

// A thread's share of a field with BITS bits of each code. Pair p of a word is at bit p * BITS of both its halves.
template <int BITS> struct Packed {
    u32 words[2 * BITS];
    MEMBER void load(const u8 *field, int slot) {
        if constexpr (BITS == 1) {
            asm volatile("ld.global.nc.v2.u32 {%0,%1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(field + slot * 8));
        } else {
            uint4 planes[BITS / 2];
            stream_planes(planes, field, slot);
            UNROLL for (int plane = 0; plane < BITS / 2; plane++) {
                u32 *to = words + 4 * plane;
                to[0] = planes[plane].x, to[1] = planes[plane].y, to[2] = planes[plane].z, to[3] = planes[plane].w;
            }
        }
    }
    // `halves`, with the bits of values 2 * pair and the next set from bit `at` of each half.
    MEMBER u32 insert(u32 halves, int pair, int at) const {
        const int from = pair * BITS % 16;
        const u32 word = words[pair * BITS / 16], moved = from >= at ? word >> (from - at) : word << (at - from);
        const u32 mask = (((1 << BITS) - 1) << at) * 0x10001;
        asm("lop3.b32 %0, %1, %2, %0, 0xea;" : "+r"(halves) : "r"(moved), "r"(mask));  // moved & mask | halves
        return halves;
    }
};
template <> struct Packed<0> {
    MEMBER u32 insert(u32 halves, int, int) const { return halves; }
};

// Codes whose LOW bits are in one field, and whose HIGH bits, if any, are in another.
template <int LOW, int HIGH = 0> struct Codes {
    Packed<LOW> low;
    Packed<HIGH> high;

    // code - zero, exactly. Codes stay where they are in their byte, under the exponent that makes that bit count 1.
    MEMBER u32 centered(int pair, int zero) const {
        const int at = pair * LOW % 8;
        const u32 power = ((25 - at) << 10) * 0x10001;
        const u32 biased = high.insert(low.insert(power, pair, at), pair, at + LOW);
        return subtract_halves(biased, power + (zero << at) * 0x10001);
    }
    // scale * (code - zero)
    MEMBER uint4 scaled(int j, int zero, u32 scales) const {
        u32 out[4];
        UNROLL for (int pair = 0; pair < 4; pair++) out[pair] = multiply_halves(centered(4 * j + pair, zero), scales);
        return make_uint4(out[0], out[1], out[2], out[3]);
    }
    // scale * code + offset. It is worked out from the middle code, where rounding the terms to F16 costs least.
    MEMBER uint4 shifted(int j, float scale, float offset) const {
        constexpr int MIDDLE = 1 << (LOW + HIGH - 1);
        const u32 scales = both_halves(scale), middles = both_halves(fmaf(scale, MIDDLE, offset));
        u32 out[4];
        UNROLL for (int pair = 0; pair < 4; pair++)
            out[pair] = multiply_add_halves(centered(4 * j + pair, MIDDLE), scales, middles);
        return make_uint4(out[0], out[1], out[2], out[3]);
    }
    // scale * (table[code] - 128), for a table of 16 bytes.
    MEMBER uint4 looked_up(int j, uint4 table, u32 scales) const {
        u32 found[2];  // even values, odd values
        UNROLL for (int odd = 0; odd < 2; odd++) {
            const u32 four = low.words[j] >> 16 * odd, within = four & 0x7777;
            found[odd] = __byte_perm(__byte_perm(table.x, table.y, within), __byte_perm(table.z, table.w, within),
                                     0x3210 | (four & 0x8888) >> 1);
        }
        return scale_codes(make_uint2(__byte_perm(found[0], found[1], 0x5140), __byte_perm(found[0], found[1], 0x7362)),
                           128, scales);
    }
};

struct Q4_0 : Codes<4> {
    static constexpr int TILE_BYTES = 8 * 18 * TILE_ROWS;
    u32 scales;
    MEMBER void load(const u8 *tile, int slot) { scales = stream_word(tile + slot * 4), low.load(AT(16), slot); }
    MEMBER uint4 eight(int j) const { return scaled(j, 8, twice(scales, j / 4)); }
};

struct Q5_0 : Codes<4, 1> {
    static constexpr int TILE_BYTES = 8 * 22 * TILE_ROWS;
    u32 scales;
    MEMBER void load(const u8 *tile, int slot) {
        scales = stream_word(tile + slot * 4), high.load(AT(16), slot), low.load(AT(48), slot);
    }
    MEMBER uint4 eight(int j) const { return scaled(j, 16, twice(scales, j / 4)); }
};

// Each block has an F16 scale and an F16 offset.
template <int HIGH> struct WithOffset : Codes<4, HIGH> {
    static constexpr int TILE_BYTES = 8 * (20 + 4 * HIGH) * TILE_ROWS;
    u32 factors[2];
    MEMBER void load(const u8 *tile, int slot) {
        UNROLL for (int block = 0; block < 2; block++) factors[block] = stream_word(tile + slot * 8 + block * 4);
        if constexpr (HIGH) this->high.load(AT(32), slot);
        this->low.load(AT(32 + 32 * HIGH), slot);
    }
    MEMBER uint4 eight(int j) const {
        return this->shifted(j, from_half(factors[j / 4]), from_half(factors[j / 4] >> 16));
    }
};
using Q4_1 = WithOffset<0>;
using Q5_1 = WithOffset<1>;

// Each 16 values have a byte: a 4-bit scale below a 4-bit minimum.
struct Q2_K : Codes<2> {
    static constexpr int TILE_BYTES = 84 * TILE_ROWS;
    u32 scales, factors;
    MEMBER void load(const u8 *tile, int slot) {
        scales = stream_word(tile + slot * 4), low.load(AT(16), slot), factors = stream_word(AT(80) + slot / 4 * 4);
    }
    MEMBER uint4 eight(int j) const {
        const u32 both = byte_of(scales, j / 2);
        return shifted(j, from_half(factors) * (both & 15), -from_half(factors >> 16) * (both >> 4));
    }
};

// Each 16 values have a 6-bit scale: its low bits are nibbles of bytes 0 to 7, its high bits pairs of bytes 8 to 11.
struct Q3_K : Codes<2, 1> {
    static constexpr int TILE_BYTES = 110 * TILE_ROWS;
    u32 nibbles, pairs, factor, quarter;
    MEMBER void load(const u8 *tile, int slot) {
        high.load(tile, slot), low.load(AT(32), slot), quarter = slot % 4;
        const u8 *scales = AT(96) + slot / 4 * 12;
        nibbles = stream_word(scales + quarter % 2 * 4), pairs = stream_word(scales + 8);
        factor = stream_short(AT(108) + slot / 4 * 2);
    }
    MEMBER uint4 eight(int j) const {
        const u32 scales = (nibbles >> quarter / 2 * 4 & 0x0f0f0f0f) | (pairs >> quarter * 2 & 0x03030303) << 4;
        return scaled(j, 4, both_halves(from_half(factor) * ((int)byte_of(scales, j / 2) - 32)));
    }
};

// Each 32 values have a 6-bit scale and minimum. The first four of each fill the low bits of a word. The last four
// have their low bits in the third word, and their high bits on top of the first four.
template <int HIGH> struct WithMinimums : Codes<4, HIGH> {
    static constexpr int TILE_BYTES = (144 + 32 * HIGH) * TILE_ROWS;
    uint4 head;  // two F16 factors, and the three words
    int quarter;
    MEMBER void load(const u8 *tile, int slot) {
        head = stream(tile + slot / 4 * 16), quarter = slot % 4;
        if constexpr (HIGH) this->high.load(AT(16), slot);
        this->low.load(AT(16 + 32 * HIGH), slot);
    }
    MEMBER float six_bits(u32 first, u32 last, int j) const {
        const u32 four = quarter < 2 ? first & 0x3f3f3f3f : (last & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
        // The float with bits 0x4b0000cc is exactly 2^23 + cc, which spares a slow conversion.
        return __uint_as_float(__byte_perm(four, 0x4b000000, 0x7440 + quarter % 2 * 2 + j / 4)) - 0x1p23f;
    }
    MEMBER uint4 eight(int j) const {
        return this->shifted(j, from_half(head.x) * six_bits(head.y, head.w, j),
                             -from_half(head.x >> 16) * six_bits(head.z, head.w >> 4, j));
    }
};
using Q4_K = WithMinimums<0>;
using Q5_K = WithMinimums<1>;

// Each 16 values have an int8 scale.
struct Q6_K : Codes<4, 2> {
    static constexpr int TILE_BYTES = 210 * TILE_ROWS;
    u32 scales, factor;
    MEMBER void load(const u8 *tile, int slot) {
        low.load(tile, slot), high.load(AT(128), slot);
        scales = stream_word(AT(192) + slot * 4), factor = stream_short(AT(208) + slot / 4 * 2);
    }
    MEMBER uint4 eight(int j) const {
        const uint4 four = scale_codes(make_uint2(scales ^ 0x80808080, 0), 128, twice(factor, 0));
        return scaled(j, 32, twice(j < 4 ? four.x : four.y, j / 2 % 2));
    }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113, each plus 128
#define IQ4_LEVELS make_uint4(0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5)

struct IQ4_NL : Q4_0 {
    MEMBER uint4 eight(int j) const { return looked_up(j, IQ4_LEVELS, twice(scales, j / 4)); }
};

// Each 32 values have a 6-bit scale: two bits in the short after the F16 factor, and a nibble.
struct IQ4_XS : Codes<4> {
    static constexpr int TILE_BYTES = 136 * TILE_ROWS;
    u32 head, nibbles, quarter;
    MEMBER void load(const u8 *tile, int slot) {
        head = stream_word(tile + slot / 4 * 4), nibbles = stream_word(AT(4) + slot / 4 * 4), quarter = slot % 4;
        low.load(AT(8), slot);
    }
    MEMBER uint4 eight(int j) const {
        const int group = 2 * quarter + j / 4;
        const int scale = (nibbles >> 4 * group & 15) | (head >> (16 + 2 * group) & 3) << 4;
        return looked_up(j, IQ4_LEVELS, both_halves(from_half(head) * (scale - 32)));
    }
};

// 0, 1, 2, 3, 4, 6, 8, 12 and their negatives, each plus 128: twice the values of E2M1
#define FP4_LEVELS make_uint4(0x83828180, 0x8c888684, 0x7d7e7f80, 0x74787a7c)

// The scale is 2^(exponent - 128).
struct MXFP4 : Codes<4> {
    static constexpr int TILE_BYTES = 8 * 17 * TILE_ROWS;
    u32 exponents;
    MEMBER void load(const u8 *tile, int slot) { exponents = stream_short(tile + slot * 2), low.load(AT(8), slot); }
    MEMBER uint4 eight(int j) const {
        // Saturated, so that a zero stays zero under any exponent.
        const float scale = fminf(__uint_as_float(byte_of(exponents, j / 4) << 23) / 2, 65504);
        return looked_up(j, FP4_LEVELS, both_halves(scale));
    }
};

// Each 16 values have an unsigned E4M3 scale, whose NaN counts as zero. Its bits, moved up, are a half of 2^-8 the size.
struct NVFP4 : Codes<4> {
    static constexpr int TILE_BYTES = 4 * 36 * TILE_ROWS;
    u32 scales;
    MEMBER void load(const u8 *tile, int slot) { scales = stream_word(tile + slot * 4), low.load(AT(16), slot); }
    MEMBER uint4 eight(int j) const {
        const u32 byte = byte_of(scales, j / 2), small = byte == 127 ? 0 : (byte & 127) * 0x00800080;
        return looked_up(j, FP4_LEVELS, multiply_halves(small, both_halves(128)));
    }
};

// A byte is a base 3 fraction of 256. Values take one digit of bytes 0 to 31 after another, five in all, then
// likewise of bytes 32 to 47, then four digits of bytes 48 to 51.
struct TQ1_0 {
    static constexpr int TILE_BYTES = 54 * TILE_ROWS;
    uint4 bytes[4];  // for each 16 values
    u32 last, scale, quarter;
    MEMBER void load(const u8 *tile, int slot) {
        quarter = slot % 4;
        UNROLL for (int part = 0; part < 4; part++)
            bytes[part] = stream(tile + slot / 4 * 48 + (4 * quarter + part < 10 ? part % 2 * 16 : 32));
        last = stream_word(AT(48) + slot / 4 * 4), scale = stream_short(AT(52) + slot / 4 * 2);
    }
    MEMBER u32 four_codes(u32 word, int sixteen, int quad) const {
        const int digit = sixteen < 10 ? sixteen / 2 : sixteen < 15 ? sixteen - 10 : quad;
        const u32 power = __byte_perm(0x1b090301, 81, 0x5550 + digit);
        if (sixteen == 15) word = last;
        const u32 even = (word & 0x00ff00ff) * power & 0x00ff00ff, odd = (word >> 8 & 0x00ff00ff) * power & 0x00ff00ff;
        return __byte_perm(even * 3, odd * 3, 0x7351);
    }
    MEMBER uint4 eight(int j) const {
        const uint2 words = half_of(bytes[j / 2], j % 2);
        const int sixteen = 4 * quarter + j / 2, quad = j % 2 * 2;
        return scale_codes(make_uint2(four_codes(words.x, sixteen, quad), four_codes(words.y, sixteen, quad + 1)), 1,
                           twice(scale, 0));
    }
};

struct TQ2_0 : Codes<2> {
    static constexpr int TILE_BYTES = 66 * TILE_ROWS;
    u32 scale;
    MEMBER void load(const u8 *tile, int slot) { low.load(tile, slot), scale = stream_short(AT(64) + slot / 4 * 2); }
    MEMBER uint4 eight(int j) const { return scaled(j, 1, twice(scale, 0)); }
};

struct Q1_0 : Codes<1> {
    static constexpr int TILE_BYTES = 2 * 18 * TILE_ROWS;
    u32 scale;
    MEMBER void load(const u8 *tile, int slot) { scale = stream_short(tile + slot / 2 * 2), low.load(AT(4), slot); }
    MEMBER uint4 eight(int j) const { return shifted(j, 2 * from_half(scale), -from_half(scale)); }
};

struct I2_S : Codes<2> {
    static constexpr int TILE_BYTES = 2 * 36 * TILE_ROWS;
    u32 scale;
    MEMBER void load(const u8 *tile, int slot) { scale = stream_word(tile + slot / 2 * 4), low.load(AT(8), slot); }
    MEMBER uint4 eight(int j) const { return scaled(j, 1, both_halves(__uint_as_float(scale))); }
};
