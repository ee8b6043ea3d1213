// The formats whose codes are indices into a grid (see grids.py). Vector gathers are slow on most processors, so a block
// is first expanded to plain 8-bit codes, by scalar look-ups. That is done once for all of a step's tokens.
//
// A grid entry is a word with a nibble for each of 8 values, the number of its level: values 0 to 3 are the low nibbles
// of its bytes. Grids of 4 values come twice, for the low nibbles and then for the high ones.
#pragma once

#include "tiles.h"

// 32 values of a block.
typedef struct {
    vword indices[4];  // for each 8 values: one, or two in the halves of the word
    vword signs;       // a bit for each value
    vfloat scales[2];  // for each 16 values
} GridGroup;

#define READ_GROUP(name) INLINE GridGroup read_group_##name(const uint8_t *block, unsigned group)
#define EACH_EIGHT(k) UNROLL for (int k = 0; k < 4; k++)

// The factor times an odd number.
INLINE vfloat odd_multiple(vfloat factor, vword half) { return factor * to_floats((vint)(2 * half + 1)); }

// Each byte has seven signs, and gets the eighth, which makes the number of minus signs even.
INLINE vword with_parity(vword sevens) {
    static const uint8_t parity[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | look_up(parity, (sevens ^ sevens >> 4) & 0x0f0f0f0f);
}

// From a word with four times seven signs below a 4-bit scale.
INLINE void read_signs_and_scale(GridGroup *out, vword word, vfloat factor) {
    const vword halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    out->signs = with_parity((halves & 0x007f007f) | (halves << 1 & 0x7f007f00));
    out->scales[0] = out->scales[1] = odd_multiple(factor, word >> 28);
}

INLINE void read_two_scales(GridGroup *out, vword nibbles, vfloat factor) {
    out->scales[0] = odd_multiple(factor, nibbles & 15), out->scales[1] = odd_multiple(factor, nibbles >> 4);
}

INLINE vword two_indices(const uint8_t *bytes) {
    const vword both = load_halves(bytes);
    return (both | both << 8) & 0x00ff00ff;
}

// Each group has four index bytes, and a word of signs and scale.
READ_GROUP(IQ2_XXS) {
    GridGroup out;
    EACH_EIGHT(k) out.indices[k] = load_words(AT(2 + 8 * group)) >> 8 * k & 255;
    read_signs_and_scale(&out, load_words(AT(6 + 8 * group)), load_f16(AT(0)) * 0.125f);
    return out;
}

// Each 8 values have a short: a 9-bit index below seven signs.
READ_GROUP(IQ2_XS) {
    GridGroup out = {0};
    EACH_EIGHT(k) {
        const vword both = load_halves(AT(2 + 8 * group + 2 * k));
        out.indices[k] = both & 511, out.signs |= both >> 9 << 8 * k;
    }
    out.signs = with_parity(out.signs);
    read_two_scales(&out, load_bytes(AT(66 + group)), load_f16(AT(0)) * 0.125f);
    return out;
}

// The fields are index bytes, signs, two more bits of each index, and scales.
READ_GROUP(IQ2_S) {
    GridGroup out = {.signs = load_words(AT(34 + 4 * group))};
    EACH_EIGHT(k) out.indices[k] = load_bytes(AT(2 + 4 * group + k)) | (load_bytes(AT(66 + group)) << (8 - 2 * k) & 0x300);
    read_two_scales(&out, load_bytes(AT(74 + group)), load_f16(AT(0)) * 0.125f);
    return out;
}

READ_GROUP(IQ3_XXS) {
    GridGroup out;
    EACH_EIGHT(k) out.indices[k] = two_indices(AT(2 + 8 * group + 2 * k));
    read_signs_and_scale(&out, load_words(AT(66 + 4 * group)), load_f16(AT(0)) * 0.25f);
    return out;
}

// The fields are index bytes, a ninth bit of each index, signs, and a nibble of scale for each group.
READ_GROUP(IQ3_S) {
    GridGroup out = {.signs = load_words(AT(74 + 4 * group))};
    const vword ninth = load_bytes(AT(66 + group)), spread = ninth | ninth << 15;
    EACH_EIGHT(k) out.indices[k] = two_indices(AT(2 + 8 * group + 2 * k)) | (spread << (8 - 2 * k) & 0x01000100);
    out.scales[0] = out.scales[1] = odd_multiple(load_f16(AT(0)), load_bytes(AT(106 + group / 2)) >> group % 2 * 4 & 15);
    return out;
}

// Each group has a short: three more bits of each index, a 3-bit scale, and the sign of the shift.
READ_GROUP(IQ1_S) {
    const vword high = load_halves(AT(34 + 2 * group));
    GridGroup out = {.signs = -(high >> 15)};
    EACH_EIGHT(k) out.indices[k] = load_bytes(AT(2 + 4 * group + k)) | (high >> 3 * k & 7) << 8;
    out.scales[0] = out.scales[1] = odd_multiple(load_f16(AT(0)) * 0.125f, high >> 12 & 7);
    return out;
}

// Each 8 values have a nibble: three more bits of the index, and the sign of the shift. Each of the last four shorts
// has four 3-bit scales below a nibble of the F16 factor.
READ_GROUP(IQ1_M) {
    const vword high = load_halves(AT(32 + 2 * group)), scales = load_halves(AT(48 + group / 2 * 2)) >> group % 2 * 6;
    GridGroup out = {0};
    vhalf factor = {0};
    EACH_EIGHT(k) {
        vhalf shorts;
        memcpy(&shorts, AT(48 + 2 * k), sizeof shorts);
        factor |= shorts >> 12 << 4 * k;
        out.indices[k] = load_bytes(AT(4 * group + k)) | (high >> 4 * k & 7) << 8;
        out.signs |= -(high >> (4 * k + 3) & 1) & 255u << 8 * k;
    }
    UNROLL for (int half = 0; half < 2; half++)
        out.scales[half] = odd_multiple(load_f16(&factor) * 0.125f, scales >> 3 * half & 7);
    return out;
}

// A level's code, and from 8 on that of its negative. In IQ1 the level is shifted up, and from 8 on down.
static const uint8_t IQ1_CODES[16] = {9, 17, 25, [8] = 7, 15, 23};
static const uint8_t IQ2_CODES[16] = {72, 89, 107, [8] = 56, 39, 21};
static const uint8_t IQ3_XXS_CODES[16] = {68, 76, 84, 92, 100, 108, 116, 126, 60, 52, 44, 36, 28, 20, 12, 2};
static const uint8_t IQ3_S_CODES[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

enum { GRID_BLOCK_VALUES = 256, GRID_GROUPS = GRID_BLOCK_VALUES / BLOCK_VALUES };
// The rest of their Blocks, once expanded. Narrow codes have 5 bits, and wide ones 7.
#define NARROW(scale_values) scale_values, 5, 16, false
#define WIDE(scale_values) scale_values, 7, 64, false
#define EXPANDED_FORMATS(X) X(NARROW, 16) X(NARROW, 32) X(WIDE, 16) X(WIDE, 32)

// name, bytes of a block, the format that it expands to, and the rest of its GridFormat
#define GRID_FORMATS(X)                          \
    X(IQ1_S, 50, NARROW, 32, 0, IQ1_CODES)       \
    X(IQ1_M, 56, NARROW, 16, 0, IQ1_CODES)       \
    X(IQ2_XXS, 66, WIDE, 32, 0, IQ2_CODES)       \
    X(IQ2_XS, 74, WIDE, 16, 0, IQ2_CODES)        \
    X(IQ2_S, 82, WIDE, 16, 0, IQ2_CODES)         \
    X(IQ3_XXS, 98, WIDE, 32, 256, IQ3_XXS_CODES) \
    X(IQ3_S, 110, NARROW, 32, 512, IQ3_S_CODES)

// Swaps the bits in `mask` with those `distance` above them.
INLINE vword swap_bits(vword x, uint32_t mask, int distance) {
    const vword different = (x ^ x >> distance) & mask;
    return x ^ different ^ different << distance;
}

typedef GridGroup (*ReadGroup)(const uint8_t *block, unsigned group);

// What kernels know of a grid format at compile time.
typedef struct {
    int short_entries;  // of a grid of 4 values, or 0
    const uint8_t *codes;
} GridFormat;

// Reads half a panel's block into memory, from where each lane's index can be loaded alone.
INLINE void read_groups(GridGroup groups[static GRID_GROUPS], const uint8_t *block, ReadGroup read_group) {
    UNROLL for (unsigned group = 0; group < GRID_GROUPS; group++) {
        const GridGroup read = read_group(block, group);
        EACH_EIGHT(k) groups[group].indices[k] = read.indices[k];
        // The sign of value 8k + j moves to the nibble of value j, at bit k.
        groups[group].signs = swap_bits(swap_bits(read.signs, 0x00aa00aa, 7), 0x0000cccc, 14);
        groups[group].scales[0] = read.scales[0], groups[group].scales[1] = read.scales[1];
    }
    __asm__ volatile("" ::"r"(groups) : "memory");  // or compilers extract the indices from registers, which is slower
}

// The codes of a group's values 4 * quad to 4 * quad + 3. Two neighbouring quads share most of this work.
INLINE vword look_up_quad(const GridGroup *group, int quad, const uint32_t *grid, const GridFormat format) {
    typedef uint16_t __attribute__((may_alias)) Index;
    const Index *indices = (const Index *)&group->indices[quad / 2];
    vword levels;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        const uint32_t second = format.short_entries ? (grid + format.short_entries)[indices[2 * lane + 1]] : 0;
        levels[lane] = grid[indices[2 * lane]] | second;
    }
    levels |= group->signs << (3 - quad / 2) & 0x88888888;
    return look_up(format.codes, levels >> quad % 2 * 4 & 0x0f0f0f0f);
}

// Half a panel's block, into the same half of GRID_GROUPS expanded groups.
INLINE void expand_grid(const uint8_t *block, const uint32_t *restrict grid, Expanded *restrict out, ReadGroup read_group,
                        const GridFormat format) {
    GridGroup groups[GRID_GROUPS];
    read_groups(groups, block, read_group);
    for (int group = 0; group < GRID_GROUPS; group++, out += 2) {
        vword words[2 + 8] = {(vword)groups[group].scales[0], (vword)groups[group].scales[1]};
        UNROLL for (int quad = 0; quad < 8; quad++) words[2 + quad] = look_up_quad(groups + group, quad, grid, format);
        UNROLL for (int word = 0; word < 2 + 8; word++) memcpy((vword *)out + word, words + word, sizeof(vword));
    }
}
