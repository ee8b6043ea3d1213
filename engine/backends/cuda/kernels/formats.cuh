// One struct per weight format. It holds a thread's 64 values of one row, as they are stored.
//   load(tile, slot)   slot = 4 * row + quarter
//   eight(j)           values 8j to 8j + 7, as halves
// A tile keeps each field of the format in planes of its own (tiling.py), so that a warp's load is contiguous:
// first [64 slots][16 bytes] planes for a long field, or one [16 rows][bytes] plane for a short one.

constexpr int PLANE = 64 * 16;

// Weights are read once per step: keep them from pushing activations out of the L1 cache.
DEVICE uint4 stream(const u8 *from) {
#if __CUDA_ARCH__ >= 700
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
    return v;
#else
    return __ldg((const uint4 *)from);
#endif
}

DEVICE u32 stream_word(const u8 *from) {
    u32 word;
    asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}

template <int COUNT> DEVICE void stream_planes(uint4 (&into)[COUNT], const u8 *planes, int slot) {
    UNROLL for (int plane = 0; plane < COUNT; plane++) into[plane] = stream(planes + plane * PLANE + slot * 16);
}

DEVICE uint2 half_of(uint4 v, int which) { return which ? make_uint2(v.z, v.w) : make_uint2(v.x, v.y); }
DEVICE u32 twice(u32 halves, int which) { return __byte_perm(halves, 0, which ? 0x3232 : 0x1010); }

// scale * (code - zero) for eight unsigned bytes. The half with bits 0x64cc is exactly 1024 + cc.
DEVICE uint4 scale_codes(uint2 codes, u32 zero, u32 scales) {
    const u32 words[2] = {codes.x, codes.y};
    u32 out[4];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        u32 biased = __byte_perm(words[pair / 2], 0x64646464, pair % 2 ? 0x4342 : 0x4140);
        out[pair] = multiply_halves(subtract_halves(biased, 0x64006400 + zero * 0x10001), scales);
    }
    return make_uint4(out[0], out[1], out[2], out[3]);
}

struct F16 {
    static constexpr int TILE_BYTES = 8 * PLANE;
    uint4 values[8];
    MEMBER void load(const u8 *tile, int slot) { stream_planes(values, tile, slot); }
    MEMBER uint4 eight(int j) const { return values[j]; }
};

struct BF16 : F16 {
    DEVICE u32 convert(u32 two) { return to_halves(__uint_as_float(two << 16), __uint_as_float(two & 0xffff0000)); }
    MEMBER uint4 eight(int j) const {
        return make_uint4(convert(values[j].x), convert(values[j].y), convert(values[j].z), convert(values[j].w));
    }
};

struct F32 : F16 {
    static constexpr int TILE_BYTES = 16 * PLANE;
    DEVICE u32 convert(u32 first, u32 second) { return to_halves(__uint_as_float(first), __uint_as_float(second)); }
    MEMBER void load(const u8 *tile, int slot) {
        UNROLL for (int j = 0; j < 8; j++) {
            uint4 v[2];
            stream_planes(v, tile + 2 * j * PLANE, slot);
            values[j] = make_uint4(convert(v[0].x, v[0].y), convert(v[0].z, v[0].w), convert(v[1].x, v[1].y),
                                   convert(v[1].z, v[1].w));
        }
    }
};

struct Q8_0 {
    static constexpr int TILE_BYTES = 256 + 4 * PLANE;
    u32 scales;
    uint4 codes[4];
    MEMBER void load(const u8 *tile, int slot) {
        scales = stream_word(tile + slot * 4);
        stream_planes(codes, tile + 256, slot);
    }
    MEMBER uint4 eight(int j) const {
        uint2 bytes = half_of(codes[j / 2], j % 2);
        return scale_codes(make_uint2(bytes.x ^ 0x80808080, bytes.y ^ 0x80808080), 128, twice(scales, j / 4));
    }
};

// Byte i of a block holds value i in its low half and value i + 16 in its high half.
struct Q4_0 {
    static constexpr int TILE_BYTES = 256 + 2 * PLANE;
    u32 scales;
    uint4 codes[2];
    MEMBER void load(const u8 *tile, int slot) {
        scales = stream_word(tile + slot * 4);
        stream_planes(codes, tile + 256, slot);
    }
    MEMBER uint4 eight(int j) const {
        uint2 bytes = half_of(codes[j / 4], j % 2);
        int shift = j % 4 / 2 * 4;
        return scale_codes(make_uint2(bytes.x >> shift & 0x0f0f0f0f, bytes.y >> shift & 0x0f0f0f0f), 8,
                           twice(scales, j / 4));
    }
};
