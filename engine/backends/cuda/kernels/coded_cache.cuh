// Compressed keys and values, laid out as kv_cache/quantization.py says. Part of rope.cu and attention.cu.
// Codes of 8 bits are the exception: they lie as an F16 page's values do (see pages.cuh), and so do their scales.
// KEY_BITS is 0 for an F16 cache. The LEVELS of a part are 16 bytes, as two 64-bit numbers.

DEVICE int key_index(int token, int dimension) {
    return ((dimension / 16 * 2 + token / 16) * 32 + token % 8 * 4 + dimension % 16 / 4) * 8 + token % 16 / 8 * 4 +
           dimension % 4;
}
DEVICE int value_index(int token, int dimension) {
    return (dimension / 8 * 32 + dimension % 8 * 4 + token % 8 / 2) * 8 + token / 8 * 2 + token % 2;
}

#if KEY_BITS
constexpr int RUNS = HEAD_SIZE / 32;  // a lane holds one value of each run of 32
constexpr int HADAMARD_RUN = HEAD_SIZE & -HEAD_SIZE;

// For a warp. `number` picks the signs.
DEVICE void flip_signs(float (&x)[RUNS], int number) {
    UNROLL for (int run = 0; run < RUNS; run++) {
        const u32 seed = 256 * number + 32 * run + threadIdx.x % 32;
        x[run] *= (seed * seed * 0x9E3779B1u >> 31 ? -1 : 1) * rsqrtf(HADAMARD_RUN);
    }
}
DEVICE void hadamard(float (&x)[RUNS]) {
    UNROLL for (int gap = 1; gap < 32; gap *= 2)
        UNROLL for (int run = 0; run < RUNS; run++)
            x[run] = __shfl_xor_sync(WHOLE_WARP, x[run], gap) + (threadIdx.x & gap ? -x[run] : x[run]);
    UNROLL for (int gap = 1; gap < HADAMARD_RUN / 32; gap *= 2)
        UNROLL for (int run = 0; run < RUNS; run++)
            if (!(run & gap)) {
                const float a = x[run], b = x[run | gap];
                x[run] = a + b, x[run | gap] = a - b;
            }
}
DEVICE void rotate(float (&x)[RUNS], int number) { flip_signs(x, number), hadamard(x); }

template <int OFFSET, int BITS, u64 LOW_LEVELS, u64 HIGH_LEVELS> struct Part {
    static constexpr int SCALES = OFFSET + PAGE_TOKENS * HEAD_SIZE * BITS / 8;
    static constexpr int END = SCALES + PAGE_TOKENS * (IS_TURBO ? 1 : RUNS) * 2;

    DEVICE float level(int code) {
        if (!IS_TURBO) return code - (1 << (BITS - 1));
        return (signed char)((code < 8 ? LOW_LEVELS : HIGH_LEVELS) >> code % 8 * 8);
    }

    DEVICE float value(const u16 *page, int token, int dimension) {
        const u32 *words = (const u32 *)(page + OFFSET / 2) + dimension * BITS / 32 * PAGE_TOKENS + token;
        const int shift = dimension * BITS % 32;
        u32 code = words[0] >> shift;
        if (32 % BITS && shift + BITS > 32) code |= words[PAGE_TOKENS] << (32 - shift);
        const u16 scale = page[SCALES / 2 + (IS_TURBO ? 0 : dimension / 32) * PAGE_TOKENS + token];
        return level(code & ((1 << BITS) - 1)) * from_half(scale);
    }

    // What `attend` would load from an F16 page.
    DEVICE uint4 key_fragment(const u16 *page, int part) {
        const int token = part % 2 * 16 + threadIdx.x % 32 / 4, at = part / 2 * 16 + threadIdx.x % 4 * 4;
        auto two = [&](int token, int at) { return to_halves(value(page, token, at), value(page, token, at + 1)); };
        return make_uint4(two(token, at), two(token, at + 2), two(token + 8, at), two(token + 8, at + 2));
    }
    DEVICE uint4 value_fragment(const u16 *page, int part) {
        const int token = threadIdx.x % 4 * 2, at = part * 8 + threadIdx.x % 32 / 4;
        auto two = [&](int token) { return to_halves(value(page, token, at), value(page, token + 1, at)); };
        return make_uint4(two(token), two(token + 8), two(token + 16), two(token + 24));
    }

    DEVICE float code_by_peak(float x, int &code) {
        constexpr int ZERO = 1 << (BITS - 1);
        const float highest = warp_max(x), lowest = -warp_max(-x), scale = (highest > -lowest ? highest : lowest) / -ZERO;
        code = ZERO + (fabsf(x / scale) <= 2 * ZERO ? min(ZERO - 1, (int)rintf(x / scale)) : 0);
        return scale;
    }

    DEVICE float code_by_fit(const float (&x)[RUNS], int (&codes)[RUNS]) {
        const float trials[] = {1, 0.8f, 0.85f, 0.9f, 0.95f, 1.05f, 1.1f, 1.2f};
        float squares = 0, best_fit = 0, scale = 0;
        UNROLL for (int run = 0; run < RUNS; run++) squares += x[run] * x[run], codes[run] = 0;
        squares = warp_sum(squares);
        for (const float trial : trials) {
            const float step = sqrtf(squares / HEAD_SIZE) / 46 * trial;
            int tried[RUNS] = {};
            float product = 0, level_squares = 0;
            UNROLL for (int run = 0; run < RUNS; run++) {
                UNROLL for (int code = 1; code < 1 << BITS; code++)
                    tried[run] += x[run] > (level(code - 1) + level(code)) / 2 * step;
                product += level(tried[run]) * x[run], level_squares += level(tried[run]) * level(tried[run]);
            }
            product = warp_sum(product);
            const float fit = product * product / warp_sum(level_squares);
            if (!(fit > best_fit)) continue;
            best_fit = fit, scale = squares / product;
            UNROLL for (int run = 0; run < RUNS; run++) codes[run] = tried[run];
        }
        return scale;
    }

    // For a warp. Leaves in x what the codes miss.
    DEVICE void store(u16 *page, int token, float (&x)[RUNS]) {
        const int lane = threadIdx.x % 32;
        int codes[RUNS];
        float scale = 0;
        if constexpr (IS_TURBO) scale = code_by_fit(x, codes);
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (!IS_TURBO) scale = code_by_peak(x[run], codes[run]);
            // A key passes its NaN on, which the rotation has spread. A value must not: see `rope`.
            const u16 half = to_half(OFFSET == 0 ? scale + 0 * warp_sum(x[run]) : fabsf(scale) < F16_OVERFLOW ? scale : 0);
            if constexpr (BITS == 8) {
                const int place = OFFSET ? value_index(token, 0) : token / 16 * 16 + token % 8 * 2 + token % 16 / 8;
                if (lane == 0) page[SCALES / 2 + run * PAGE_TOKENS + place] = half;
                ((u8 *)page)[OFFSET + (OFFSET ? value_index(token, run * 32 + lane) : key_index(token, run * 32 + lane))] = codes[run];
                continue;
            }
            if (lane == 0) page[SCALES / 2 + (IS_TURBO ? 0 : run) * PAGE_TOKENS + token] = half;
            x[run] -= from_half(half) * level(codes[run]);
            UNROLL for (int index = 0; index < BITS; index++) {
                const int shift = lane * BITS - 32 * index;
                u32 word = shift >= 32 || shift <= -32 ? 0 : shift >= 0 ? (u32)codes[run] << shift : codes[run] >> -shift;
                UNROLL for (int gap = 16; gap; gap /= 2) word |= __shfl_xor_sync(WHOLE_WARP, word, gap);
                if (lane == 0) ((u32 *)(page + OFFSET / 2))[(run * BITS + index) * PAGE_TOKENS + token] = word;
            }
        }
    }
};

typedef Part<0, KEY_BITS, KEY_LEVELS_0, KEY_LEVELS_1> Keys;
typedef Part<Keys::END, VALUE_BITS, VALUE_LEVELS_0, VALUE_LEVELS_1> Values;
typedef Part<Values::END, 1, SKETCH_LEVELS_0, 0> Sketch;
constexpr int HEAD_PAGE_HALVES = (HAS_SKETCH ? Sketch::END : Values::END) / 2;
#else
constexpr int HEAD_PAGE_HALVES = (LATENT ? 1 : 2) * PAGE_TOKENS * HEAD_SIZE;
#endif
