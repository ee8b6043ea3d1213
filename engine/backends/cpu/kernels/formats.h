// One unpack function per weight format. `block` points at LANES rows' copies of one block, interleaved:
// what lies at byte `offset` of a block in the file is found at AT(offset).
#pragma once

#include "kernels.h"

#define AT(offset) (block + (offset) * LANES)

// Dense formats give one column.
INLINE vfloat unpack_F32(const uint8_t *block) { return load_floats(block); }
INLINE vfloat unpack_F16(const uint8_t *block) { return load_f16(block); }
INLINE vfloat unpack_BF16(const uint8_t *block) { return (vfloat)(load_halves(block) << 16); }

// Quantized formats give four columns, 4 * quad onwards: value = scale * (code - zero).
typedef struct {
    vword codes;
    vfloat scale;
} Quad;

enum { SIGNED = -1 };  // in place of a zero point: the codes are int8

INLINE Quad unpack_Q8_0(const uint8_t *block, int quad) {
    return (Quad){load_words(AT(2 + 4 * quad)), load_f16(AT(0))};
}

// Byte j holds value j in its low half and value j + 16 in its high half.
INLINE Quad unpack_Q4_0(const uint8_t *block, int quad) {
    return (Quad){load_words(AT(2 + 4 * (quad % 4))) >> 4 * (quad / 4) & 0x0f0f0f0f, load_f16(AT(0))};
}

// name, bytes per value
#define DENSE_FORMATS(X) X(F32, 4) X(F16, 2) X(BF16, 2)
// name, bytes per block, zero point
#define QUANTIZED_FORMATS(X) X(Q8_0, 34, SIGNED) X(Q4_0, 18, 8)
