// Any processor: the compiler makes what it can of these.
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
#include "simd_software_f16.h"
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
