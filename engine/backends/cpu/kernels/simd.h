// Chooses the instruction set that CMake names. Kernels use GCC/Clang vector types of LANES 32-bit lanes.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(ISA_avx512)
#define LANES 16
#define REGISTERS 32
#define ISA_HEADER "simd_avx512.h"
#elif defined(ISA_avx2)
#define LANES 8
#define REGISTERS 16
#define ISA_HEADER "simd_avx2.h"
#elif defined(ISA_avx)
#define LANES 4
#define REGISTERS 16
#define ISA_HEADER "simd_avx.h"
#elif defined(ISA_neon) || defined(ISA_neondot)
#define LANES 4
#define REGISTERS 32
#define ISA_HEADER "simd_neon.h"
#else
#define LANES 4
#define REGISTERS 16
#define ISA_HEADER "simd_generic.h"
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vfloat __attribute__((vector_size(4 * LANES)));
typedef int32_t vint __attribute__((vector_size(4 * LANES)));
typedef uint32_t vword __attribute__((vector_size(4 * LANES)));  // four bytes in each lane
typedef uint16_t vushort __attribute__((vector_size(4 * LANES)));
typedef uint16_t vhalf __attribute__((vector_size(2 * LANES)));

INLINE vfloat load_floats(const void *from) { vfloat v; memcpy(&v, from, sizeof v); return v; }
INLINE vword load_words(const void *from) { vword v; memcpy(&v, from, sizeof v); return v; }
INLINE int32_t load_int(const void *from) { int32_t v; memcpy(&v, from, sizeof v); return v; }
INLINE void store_floats(float *to, vfloat v) { memcpy(to, &v, sizeof v); }
INLINE vfloat splat(float x) { return x - (vfloat){0}; }
INLINE vint splat_int(int32_t x) { return x + (vint){0}; }
INLINE vfloat to_floats(vint v) { return __builtin_convertvector(v, vfloat); }
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) { return (vfloat)((mask & (vint)yes) | (~mask & (vint)no)); }

INLINE vint lane_numbers(void) {
    vint numbers;
    for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// The first `count` floats, with zeros in any lanes left over.
INLINE vfloat load_some(const float *from, int count) {
    if (count >= LANES) return load_floats(from);
    vfloat v = {0};
    for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
    return v;
}

INLINE void store_some(float *to, vfloat v, int count) {
    if (count >= LANES) store_floats(to, v);
    else for (int lane = 0; lane < count; lane++) to[lane] = v[lane];
}

// Each instruction set gives:
//   fused(a, b, c)      a * b + c
//   larger(a, b)        the maximum; b if either is NaN
//   load_halves(p)      LANES 16-bit values, zero-extended; load_bytes(p) likewise
//   look_up(table, v)   table[byte] for each byte of v, which is below 16
//   load_f16(p), to_f16(x), to_halves(v), sum_lanes(v), max_lanes(v), store_int8(p, v)
//   dot_unsigned(sum, codes, x), dot_signed(sum, codes, x)
//       add to each lane the dot product of its four code bytes with the four signed bytes of x.
//       Unsigned codes are below 128. dot_signed adds SIGNED_BIAS to every code, which the caller takes off again.
// One that has no such instruction may define PAIR_SUMS, and give its two steps, so that small codes can skip many
// of the second:
//   add_pairs(pairs, codes, x)   adds to each signed 16 bits the products of two unsigned codes with x's bytes
//   widen(pairs)                 the sum of each lane's two
// One that can take x from a lane of a register may define LANE_DOTS, so that one load serves four steps:
//   dot_lane(sum, codes, x, lane)   as dot_signed, with x[lane]
#include ISA_HEADER

// Adding this leaves a float's nearest integer in the low bits of the sum.
#define ROUNDING_MAGIC 0x1.8p23f

// e^x to about one unit in the last place. Exactly 1 at 0, exactly 0 below -87, and NaN stays NaN.
INLINE vfloat exponential(vfloat x) {
    vfloat bounded = -larger(splat(-88.0f), -larger(splat(-87.0f), x));
    vfloat shifted = fused(bounded, splat(1.44269504f), splat(ROUNDING_MAGIC)), n = shifted - ROUNDING_MAGIC;
    vfloat r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), bounded));  // x - n ln 2, in two parts
    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vfloat series = splat(1.0f / 5040);
    UNROLL for (int term = 0; term < 7; term++) series = fused(series, r, splat(taylor[term]));
    vfloat power_of_two = (vfloat)(((vword)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), series * power_of_two);
}
