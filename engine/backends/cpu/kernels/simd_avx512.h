// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#include <immintrin.h>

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
INLINE vhalf to_halves(vfloat v) { return (vhalf)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
INLINE float sum_lanes(vfloat v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vfloat v) { return _mm512_reduce_max_ps(v); }
INLINE void store_int8(int8_t *to, vint v) { _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) {
    // The intrinsic makes GCC copy every accumulator to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(splat_int(x)));
    return sum;
}
INLINE vint dot_signed(vint sum, vword codes, int32_t x) { return dot_unsigned(sum, codes ^ 0x80808080u, x); }
