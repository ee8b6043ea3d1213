// AVX without AVX2, FMA or F16C: Sandy Bridge, Bulldozer. Its integer vectors have only 128 bits, so all do.
#include <immintrin.h>

#define SIGNED_BIAS 0
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return a * b + c; }
INLINE vfloat larger(vfloat a, vfloat b) { return _mm_max_ps(a, b); }
INLINE vword load_halves(const void *from) { return (vword)_mm_cvtepu16_epi32(_mm_loadl_epi64(from)); }
INLINE vword load_bytes(const void *from) {
    int32_t four;
    memcpy(&four, from, 4);
    return (vword)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(four));
}
INLINE vword look_up(const void *table, vword v) { return (vword)_mm_shuffle_epi8(_mm_loadu_si128(table), (__m128i)v); }
#include "simd_software_f16.h"
INLINE float sum_lanes(vfloat v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vfloat v) {
    __m128 two = _mm_max_ps(v, _mm_movehl_ps(v, v));
    return two[0] > two[1] ? two[0] : two[1];
}
INLINE void store_int8(int8_t *to, vint v) {
    __m128i shorts = _mm_packs_epi32((__m128i)v, (__m128i)v);
    int32_t four = _mm_cvtsi128_si32(_mm_packs_epi16(shorts, shorts));
    memcpy(to, &four, 4);
}
INLINE vint add_products(vint sum, __m128i unsigned_bytes, __m128i signed_bytes) {
    sum += (vint)_mm_madd_epi16(_mm_maddubs_epi16(unsigned_bytes, signed_bytes), _mm_set1_epi16(1));
    __asm__("" : "+x"(sum));  // as in simd_avx2.h
    return sum;
}
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) { return add_products(sum, (__m128i)codes, _mm_set1_epi32(x)); }
#define PAIR_SUMS
INLINE vushort add_pairs(vushort pairs, vword codes, int32_t x) {
    pairs += (vushort)_mm_maddubs_epi16((__m128i)codes, _mm_set1_epi32(x));
    __asm__("" : "+x"(pairs));
    return pairs;
}
INLINE vint widen(vushort pairs) { return (vint)_mm_madd_epi16((__m128i)pairs, _mm_set1_epi16(1)); }
INLINE vint dot_signed(vint sum, vword codes, int32_t x) {
    return add_products(sum, _mm_abs_epi8((__m128i)codes), _mm_sign_epi8(_mm_set1_epi32(x), (__m128i)codes));
}
