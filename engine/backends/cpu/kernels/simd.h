// The only file that knows instruction sets. Kernels use GCC/Clang vector types of LANES 32-bit lanes.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#else
#define LANES 4
#define REGISTERS 16
#endif

#if defined(__AVX2__)
#include <immintrin.h>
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
//   load_f16(p), to_f16(x), sum_lanes(v), max_lanes(v), store_int8(p, v)
//   dot_unsigned(sum, codes, x), dot_signed(sum, codes, x)
//       add to each lane the dot product of its four code bytes with the four signed bytes of x.
//       Unsigned codes are below 128. dot_signed adds SIGNED_BIAS to every code, which the caller takes off again.
#if defined(__AVX512VNNI__)

#define SIGNED_BIAS 128
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat larger(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vword load_halves(const void *from) { return (vword)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vword load_bytes(const void *from) { return (vword)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vword look_up(const void *table, vword v) {
    return (vword)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)v);
}
INLINE vfloat load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float sum_lanes(vfloat v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vfloat v) { return _mm512_reduce_max_ps(v); }
INLINE void store_int8(int8_t *to, vint v) { _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) {
    // The intrinsic makes GCC copy every accumulator to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(splat_int(x)));
    return sum;
}
INLINE vint dot_signed(vint sum, vword codes, int32_t x) { return dot_unsigned(sum, codes ^ 0x80808080u, x); }

#elif defined(__AVX2__)

#define SIGNED_BIAS 0
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat larger(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vword load_halves(const void *from) { return (vword)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vword load_bytes(const void *from) { return (vword)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vword look_up(const void *table, vword v) {
    return (vword)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)v);
}
INLINE vfloat load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE float sum_lanes(vfloat v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
INLINE float max_lanes(vfloat v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}
INLINE void store_int8(int8_t *to, vint v) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}
INLINE vint add_products(vint sum, __m256i unsigned_bytes, __m256i signed_bytes) {
    sum += (vint)_mm256_madd_epi16(_mm256_maddubs_epi16(unsigned_bytes, signed_bytes), _mm256_set1_epi16(1));
    __asm__("" : "+x"(sum));  // or GCC regroups a block's additions, and spills every product
    return sum;
}
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) {
    return add_products(sum, (__m256i)codes, _mm256_set1_epi32(x));
}
INLINE vint dot_signed(vint sum, vword codes, int32_t x) {
    // Biased codes would saturate the 16-bit pair sums, so move each code's sign over to x instead.
    return add_products(sum, _mm256_abs_epi8((__m256i)codes), _mm256_sign_epi8(_mm256_set1_epi32(x), (__m256i)codes));
}

#else

#define SIGNED_BIAS 0
typedef int16_t vshort __attribute__((vector_size(4 * LANES)));

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return a * b + c; }
INLINE vfloat larger(vfloat a, vfloat b) { return choose(a > b, a, b); }
INLINE vword load_halves(const void *from) {
    vhalf v;
    memcpy(&v, from, sizeof v);
    return __builtin_convertvector(v, vword);
}
INLINE vword load_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (vword){bytes[0], bytes[1], bytes[2], bytes[3]};
}
static __attribute__((noinline, unused, pure)) vword look_up(const void *table, vword v) {
    const uint8_t *entries = table;
    vword found = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++)
        UNROLL for (int shift = 0; shift < 32; shift += 8)
            found[lane] |= (uint32_t)entries[v[lane] >> shift & 15] << shift;
    return found;
}
INLINE vfloat load_f16(const void *from) {
    vword bits = load_halves(from), magnitude = bits & 0x7fff;
    vfloat normal = (vfloat)((magnitude << 13) + (112u << 23)), subnormal = to_floats((vint)magnitude) * 0x1p-24f;
    vword value = (vword)choose((vint)magnitude < 0x400, subnormal, normal);
    return (vfloat)(value | ((vword)((vint)magnitude >= 0x7c00) & 0x7f800000u) | (bits & 0x8000) << 16);
}
INLINE uint16_t to_f16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
    if (magnitude < 0x38800000) return sign | (uint32_t)__builtin_rintf(__builtin_fabsf(x) * 0x1p24f);
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;  // round to nearest even
}
INLINE float sum_lanes(vfloat v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vfloat v) {
    float peak = v[0];
    for (int lane = 1; lane < LANES; lane++) peak = v[lane] > peak ? v[lane] : peak;
    return peak;
}
INLINE void store_int8(int8_t *to, vint v) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = (int8_t)v[lane];
}
INLINE vshort low_bytes(vshort v) { return (vshort)((vushort)v << 8) >> 8; }
INLINE vint dot_signed(vint sum, vword codes, int32_t x) {
    vshort a = (vshort)codes, b = (vshort)splat_int(x);
    vint pairs = (vint)(low_bytes(a) * low_bytes(b) + (a >> 8) * (b >> 8));  // at most 2 * 128 * 127
    return sum + ((vint)((vword)pairs << 16) >> 16) + (pairs >> 16);
}
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) { return dot_signed(sum, codes, x); }

#endif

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
