// One unpack function per weight format. `block` points at LANES rows' copies of one block, interleaved:
// what lies at byte `offset` of a block in the file is found at AT(offset).
#pragma once

#include "kernels.h"

#define AT(offset) (block + (offset) * LANES)

// Dense formats give one column.
INLINE vfloat unpack_F32(const uint8_t *block) { return load_floats(block); }
INLINE vfloat unpack_F16(const uint8_t *block) { return load_f16(block); }
INLINE vfloat unpack_BF16(const uint8_t *block) { return (vfloat)(load_halves(block) << 16); }

// Quantized formats give four columns of a block, from 32 * group + 4 * quad: value = scale * (code - zero) + offset.
// Kernels unroll the quads but not always the groups, and the compiler drops whatever part of a result they do not use.
typedef struct {
    vword codes;
    vfloat scale, offset;
} Quad;

#define UNPACK(name) INLINE Quad unpack_##name(const uint8_t *block, __attribute__((unused)) unsigned group, int quad)

enum { SIGNED = -1 };  // in place of a zero point: the codes are int8

// Four codes of a field that is packed as `Field` in formats.py describes.
INLINE vword packed(const uint8_t *field, int bits, int run, unsigned group, int quad) {
    if (run == 1) return (load_words(field + 4 * group * LANES) >> 4 * quad & 15) * 0x00204081 & 0x01010101;
    const unsigned groups = run / 32, mask = ((1 << bits) - 1) * 0x01010101;  // groups in a run
    if (run == 8) return load_words(field + 16 * LANES * (size_t)group + (quad / 4 * 8 + quad % 2 * 4) * LANES) >> quad / 2 % 2 * 4 & mask;
    if (run == 16) return load_words(field + 16 * LANES * (size_t)group + quad % 4 * 4 * LANES) >> quad / 4 * 4 & mask;
    const size_t start = group / (groups * 8 / bits) * run + group % groups * 32;
    return load_words(field + start * LANES + 4 * quad * LANES) >> group / groups * bits % 8 & mask;
}

INLINE vfloat times(const uint8_t *f16, vword whole) { return load_f16(f16) * to_floats((vint)whole); }

UNPACK(Q8_0) { return (Quad){.codes = load_words(AT(2 + 4 * quad)), load_f16(AT(0))}; }

UNPACK(Q4_0) { return (Quad){.codes = packed(AT(2), 4, 16, 0, quad), load_f16(AT(0))}; }

UNPACK(Q4_1) { return (Quad){packed(AT(4), 4, 16, 0, quad), load_f16(AT(0)), load_f16(AT(2))}; }

UNPACK(Q5_0) {
    return (Quad){.codes = packed(AT(6), 4, 16, 0, quad) | packed(AT(2), 1, 1, 0, quad) << 4, load_f16(AT(0))};
}

UNPACK(Q5_1) {
    return (Quad){packed(AT(8), 4, 16, 0, quad) | packed(AT(4), 1, 1, 0, quad) << 4, load_f16(AT(0)), load_f16(AT(2))};
}

// Each 16 values have a byte: a 4-bit scale below a 4-bit minimum.
UNPACK(Q2_K) {
    vword both = load_bytes(AT(2 * group + quad / 4));
    return (Quad){packed(AT(16), 2, 32, group, quad), times(AT(80), both & 15), -times(AT(82), both >> 4)};
}

// Each 16 values have a 6-bit scale: its low bits are nibbles of bytes 96 to 103, its high bits pairs of 104 to 107.
UNPACK(Q3_K) {
    unsigned index = 2 * group + quad / 4;
    vword low = load_bytes(AT(96 + index % 8)) >> index / 8 * 4 & 15;
    vword high = load_bytes(AT(104 + index % 4)) >> index / 4 * 2 & 3;
    vword codes = packed(AT(32), 2, 32, group, quad) | packed(AT(0), 1, 32, group, quad) << 2;
    return (Quad){.codes = codes, times(AT(108), (low | high << 4) - 32)};
}

// Each group has a 6-bit scale and minimum. Those of the first four fill the low bits of bytes 4 to 7 and 8 to 11.
// The last four have their low bits in bytes 12 to 15, and their high bits on top of the first four.
INLINE Quad with_minimums(const uint8_t *block, unsigned group, vword codes) {
    const unsigned pair = group & 2, shift = group % 2 * 8;
    vword scale = load_halves(AT(4 + pair)) >> shift, minimum = load_halves(AT(8 + pair)) >> shift;
    if (group >= 4) {
        vword low = load_halves(AT(12 + pair)) >> shift;
        scale = (low & 15) | (scale >> 2 & 48), minimum = (low >> 4 & 15) | (minimum >> 2 & 48);
    }
    return (Quad){codes, times(AT(0), scale & 63), -times(AT(2), minimum & 63)};
}

UNPACK(Q4_K) { return with_minimums(block, group, packed(AT(16), 4, 32, group, quad)); }

UNPACK(Q5_K) {
    return with_minimums(block, group, packed(AT(48), 4, 32, group, quad) | packed(AT(16), 1, 32, group, quad) << 4);
}

// Each 16 values have an int8 scale.
UNPACK(Q6_K) {
    vword codes = packed(AT(0), 4, 64, group, quad) | packed(AT(128), 2, 32, group, quad) << 4;
    return (Quad){.codes = codes, times(AT(208), (load_bytes(AT(192 + 2 * group + quad / 4)) ^ 128) - 128)};
}

static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

UNPACK(IQ4_NL) { return (Quad){.codes = look_up(IQ4_LEVELS, packed(AT(2), 4, 16, 0, quad)), load_f16(AT(0))}; }

// Each group has a 6-bit scale: two bits in bytes 2 and 3, and a nibble in bytes 4 to 7.
UNPACK(IQ4_XS) {
    vword low = load_bytes(AT(4 + group / 2)) >> group % 2 * 4 & 15, high = load_halves(AT(2)) >> 2 * group & 3;
    vword codes = look_up(IQ4_LEVELS, packed(AT(8), 4, 16, group, quad));
    return (Quad){.codes = codes, times(AT(0), (low | high << 4) - 32)};
}

// Twice the values of E2M1, plus 12.
static const uint8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The scale is 2^(byte 0 - 128), which is subnormal for the bytes 0 and 1.
UNPACK(MXFP4) {
    vword exponent = load_bytes(AT(0));
    vfloat scale = choose((vint)exponent < 2, (vfloat)((exponent + 1) << 21), (vfloat)((exponent - 1) << 23));
    return (Quad){.codes = look_up(FP4_LEVELS, packed(AT(1), 4, 16, 0, quad)), scale};
}

// Each 16 values have an unsigned E4M3 scale, whose NaN counts as zero.
UNPACK(NVFP4) {
    const vint byte = (vint)load_bytes(AT(2 * group + quad / 4)), bits = byte & 127;
    const vfloat scale = choose(bits < 8, to_floats(bits) * 0x1p-10f, (vfloat)((bits + (119 << 3)) << 20));
    return (Quad){.codes = look_up(FP4_LEVELS, packed(AT(4), 4, 8, group, quad)), choose(byte == 127, splat(0), scale)};
}

// A byte is a base 3 fraction of 256. Values take one digit of bytes 0 to 31 after another, five in all, then
// likewise of bytes 32 to 47, then four digits of bytes 48 to 51.
UNPACK(TQ1_0) {
    static const uint16_t powers[5] = {1, 3, 9, 27, 81};
    const unsigned sixteen = 2 * group + quad / 4;
    const unsigned start = sixteen < 10 ? 4u * quad : sixteen < 15 ? 32u + quad % 4 * 4 : 48;
    const uint16_t power = powers[sixteen < 10 ? group : sixteen < 15 ? sixteen - 10 : quad % 4u];
    vushort bytes = (vushort)load_words(AT(start));
    vushort even = bytes * power & 255, odd = (bytes >> 8) * power & 255;
    return (Quad){.codes = (vword)(even * 3 >> 8 | (odd * 3 & 0x300)), load_f16(AT(52))};
}

UNPACK(TQ2_0) { return (Quad){.codes = packed(AT(0), 2, 32, group, quad), load_f16(AT(64))}; }

UNPACK(Q1_0) { return (Quad){.codes = packed(AT(2), 1, 1, group, quad) << 1, load_f16(AT(0))}; }

UNPACK(I2_S) { return (Quad){.codes = packed(AT(4), 2, 32, 3 - group, quad), load_floats(AT(0))}; }

// What the shared kernels need to know of a quantized format, all at compile time.
typedef struct {
    int values, bytes;  // of a block
    int scale_values;   // that share a scale within a group: 16 or 32
    int code_bits;      // once unpacked
    int zero;
    bool has_offset;
} Blocks;

// name, bytes per value
#define DENSE_FORMATS(X) X(F32, 4) X(F16, 2) X(BF16, 2)
enum { NEVER = INT32_MAX };
// name, the fewest tokens for which expanding a panel first is faster (measured with AVX2), Blocks
#define QUANTIZED_FORMATS(X)                     \
    X(Q8_0, NEVER, 32, 34, 32, 8, SIGNED, false) \
    X(Q4_0, 48, 32, 18, 32, 4, 8, false)         \
    X(Q4_1, 48, 32, 20, 32, 4, 0, true)          \
    X(Q5_0, 7, 32, 22, 32, 5, 16, false)         \
    X(Q5_1, 7, 32, 24, 32, 5, 0, true)           \
    X(Q2_K, NEVER, 256, 84, 16, 2, 0, true)      \
    X(Q3_K, 7, 256, 110, 16, 3, 4, false)        \
    X(Q4_K, 7, 256, 144, 32, 4, 0, true)         \
    X(Q5_K, 7, 256, 176, 32, 5, 0, true)         \
    X(Q6_K, 7, 256, 210, 16, 6, 32, false)       \
    X(IQ4_NL, 24, 32, 18, 32, 8, SIGNED, false)  \
    X(IQ4_XS, 7, 256, 136, 32, 8, SIGNED, false) \
    X(MXFP4, 12, 32, 17, 32, 5, 12, false)       \
    X(NVFP4, 7, 64, 36, 16, 5, 12, false)        \
    X(TQ1_0, 7, 256, 54, 32, 2, 1, false)        \
    X(TQ2_0, 18, 256, 66, 32, 2, 1, false)       \
    X(Q1_0, 7, 128, 18, 32, 2, 1, false)         \
    X(I2_S, 18, 128, 36, 32, 2, 1, false)
