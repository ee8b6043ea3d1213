// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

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
INLINE vhalf to_halves(vfloat v) { return (vhalf)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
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
#define PAIR_SUMS
INLINE vushort add_pairs(vushort pairs, vword codes, int32_t x) {
    pairs += (vushort)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(x));
    __asm__("" : "+x"(pairs));
    return pairs;
}
INLINE vint widen(vushort pairs) { return (vint)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }
INLINE vint dot_signed(vint sum, vword codes, int32_t x) {
    // Biased codes would saturate the 16-bit pair sums, so move each code's sign over to x instead.
    return add_products(sum, _mm256_abs_epi8((__m256i)codes), _mm256_sign_epi8(_mm256_set1_epi32(x), (__m256i)codes));
}
