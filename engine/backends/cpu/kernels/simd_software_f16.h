// F16 conversions for processors that have none.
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

INLINE vhalf to_halves(vfloat v) { return (vhalf){to_f16(v[0]), to_f16(v[1]), to_f16(v[2]), to_f16(v[3])}; }
