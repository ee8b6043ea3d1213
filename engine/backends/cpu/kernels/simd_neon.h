// 64-bit ARM, with the dot product instructions (Cortex-A55, A75, Apple silicon and later) or without.
// The two give the same bits.
#include <arm_neon.h>

#define SIGNED_BIAS 0
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return (vfloat)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vfloat larger(vfloat a, vfloat b) { return choose(a > b, a, b); }  // FMAX would let a's NaN through
INLINE uint16x4_t load_four_shorts(const void *from) { return vreinterpret_u16_u8(vld1_u8(from)); }
INLINE vword load_halves(const void *from) { return (vword)vmovl_u16(load_four_shorts(from)); }
INLINE vword load_bytes(const void *from) {
    uint32_t four;
    memcpy(&four, from, 4);
    return (vword)vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
}
INLINE vword look_up(const void *table, vword v) { return (vword)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)v); }
INLINE vfloat load_f16(const void *from) { return (vfloat)vcvt_f32_f16(vreinterpret_f16_u16(load_four_shorts(from))); }
INLINE uint16_t to_f16(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }
INLINE vhalf to_halves(vfloat v) { return (vhalf)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v)); }
INLINE float sum_lanes(vfloat v) { return vaddvq_f32((float32x4_t)v); }
INLINE float max_lanes(vfloat v) { return vmaxvq_f32((float32x4_t)v); }
INLINE void store_int8(int8_t *to, vint v) {
    int16x4_t shorts = vqmovn_s32((int32x4_t)v);
    int32_t four = vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(to, &four, 4);
}
INLINE vint dot_signed(vint sum, vword codes, int32_t x) {
    const int8x16_t a = (int8x16_t)codes, b = vreinterpretq_s8_s32(vdupq_n_s32(x));
#if defined(ISA_neondot)
    return (vint)vdotq_s32((int32x4_t)sum, a, b);
#else
    // A pair of products is at most 2 * 128 * 127.
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (vint)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
#if defined(ISA_neondot)
#define LANE_DOTS
INLINE vint dot_lane(vint sum, vword codes, vword x, int lane) {
    // Volatile, or GCC starts all of a tile's loads first, and spills them.
#define SDOT(lane) __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[" #lane "]" : "+w"(sum) : "w"(codes), "w"(x))
    if (lane == 0) SDOT(0);
    else if (lane == 1) SDOT(1);
    else if (lane == 2) SDOT(2);
    else SDOT(3);
#undef SDOT
    return sum;
}
#endif
INLINE vint dot_unsigned(vint sum, vword codes, int32_t x) { return dot_signed(sum, codes, x); }
