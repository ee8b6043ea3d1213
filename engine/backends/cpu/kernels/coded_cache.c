// Compressed keys and values, laid out as kv_cache/quantization.py says. A lane is a token, for values as well as keys.
#include "attention.h"

enum { RUN = 32, LEVEL_UNIT = 46 };  // RUN codes fill whole words
enum { KEYS, VALUES, SKETCH };

static void flip_signs(float *x, int size, int number) {
    const float norm = 1 / sqrtf(size & -size);
    for (uint32_t at = 0, seed = 256 * number; at < (uint32_t)size; at++, seed++)
        x[at] *= seed * seed * 0x9E3779B1u >> 31 ? -norm : norm;
}

static void hadamard(float *x, int size) {
    for (int gap = 1; gap < (size & -size); gap *= 2)
        for (int start = 0; start < size; start += 2 * gap)
            for (int at = start; at < start + gap; at++) {
                const float a = x[at], b = x[at + gap];
                x[at] = a + b, x[at + gap] = a - b;
            }
}

void rotate(float *x, int size, int number) { flip_signs(x, size, number), hadamard(x, size); }

void rotate_back(float *x, int size) { hadamard(x, size), flip_signs(x, size, 0); }

// These two choose a block's codes, and return its scale.
static float code_by_peak(const Coding *coding, const float *x, int32_t *codes) {
    const int zero = 1 << (coding->bits - 1);
    float peak = 0;
    for (int at = 0; at < RUN; at++) peak = fabsf(x[at]) > fabsf(peak) ? x[at] : peak;
    const float scale = peak / -zero;
    for (int at = 0; at < RUN; at++) {
        const float level = x[at] / scale;
        codes[at] = zero + (fabsf(level) <= 2 * zero ? smaller(zero - 1, (int)rintf(level)) : 0);
    }
    return scale;
}

static float code_by_fit(const Coding *coding, const float *x, int size, int32_t *codes) {
    static const float trials[] = {1, 0.8f, 0.85f, 0.9f, 0.95f, 1.05f, 1.1f, 1.2f};
    const float squares = sum_of_squares(x, size), step = sqrtf(squares / size) / LEVEL_UNIT;
    float best_fit = 0, scale = 0;
    memset(codes, 0, size * sizeof(int32_t));
    for (size_t trial = 0; trial < sizeof trials / sizeof(float); trial++) {
        vint tried[MAX_HEAD_SIZE / LANES];
        vfloat products = {0}, level_squares = {0};
        for (int part = 0; part < size / LANES; part++) {
            const vfloat values = load_floats(x + part * LANES), steps = values / (step * trials[trial]);
            vfloat levels = splat(coding->levels[0]);
            tried[part] = splat_int(0);
            for (int code = 1; code < 1 << coding->bits; code++) {
                const vint is_above = steps > (coding->levels[code - 1] + coding->levels[code]) / 2.0f;
                tried[part] -= is_above, levels = choose(is_above, splat(coding->levels[code]), levels);
            }
            products = fused(levels, values, products), level_squares = fused(levels, levels, level_squares);
        }
        const float product = sum_lanes(products), fit = product * product / sum_lanes(level_squares);
        if (fit > best_fit) best_fit = fit, scale = squares / product, memcpy(codes, tried, size * sizeof(int32_t));
    }
    return scale;
}

static size_t scales_offset(const Coding *coding, int size) { return coding->offset + PAGE_TOKENS * size * coding->bits / 8; }

// Leaves in x what the codes miss.
static void store_part(const Coding *coding, int size, uint8_t *page, int slot, float *x) {
    int32_t codes[MAX_HEAD_SIZE];
    const int block = coding->is_turbo ? size : RUN;
    for (int start = 0; start < size; start += block) {
        float scale = coding->is_turbo ? code_by_fit(coding, x, size, codes) : code_by_peak(coding, x + start, codes + start);
        // A key passes its NaN on, which the rotation has spread. A value must not: see `store_coded`.
        if (coding->offset == 0) scale = isnan(x[start]) ? NAN : scale;
        else scale = fabsf(scale) < F16_OVERFLOW ? scale : 0;
        uint16_t halves[LANES] = {to_f16(scale)};
        ((uint16_t *)(page + scales_offset(coding, size)))[start / block * PAGE_TOKENS + slot] = halves[0];
        scale = load_f16(halves)[0];
        for (int at = 0; coding->is_turbo && at < size; at++) x[at] -= scale * coding->levels[codes[at]];
    }
    uint32_t *word = (uint32_t *)(page + coding->offset) + slot;
    uint64_t pending = 0;
    for (int at = 0, filled = 0; at < size; at++) {
        pending |= (uint64_t)codes[at] << filled;
        if ((filled += coding->bits) >= 32) *word = pending, word += PAGE_TOKENS, pending >>= 32, filled -= 32;
    }
}

void store_coded(const Heads *heads, uint8_t *page, int slot, float *key, float *value) {
    const int size = heads->head_size;
    // A key or a value beyond F16 makes the key NaN, which is reported. The value must stay finite, since the page's
    // next owner multiplies what is left in it by zero.
    int fits = 1;
    for (int at = 0; at < size; at++) fits &= (fabsf(key[at]) < F16_OVERFLOW) & (fabsf(value[at]) < F16_OVERFLOW);
    if (!fits) key[0] = NAN;
    rotate(key, size, 0), store_part(heads->codings + KEYS, size, page, slot, key);
    rotate(value, size, 0), store_part(heads->codings + VALUES, size, page, slot, value);
    if (heads->codings[SKETCH].bits) rotate(key, size, 1), store_part(heads->codings + SKETCH, size, page, slot, key);
}

INLINE void expand(const Coding *coding, const uint32_t *words, vfloat scales, const int bits, vfloat *out) {
    _Pragma("GCC unroll 32") for (int at = 0; at < RUN; at++) {
        const int word = at * bits / 32, shift = at * bits % 32;
        vword codes = load_words(words + word * PAGE_TOKENS) >> shift;
        if (shift + bits > 32) codes |= load_words(words + (word + 1) * PAGE_TOKENS) << (32 - shift) % 32;
        codes &= (1 << bits) - 1;
        const vint levels = bits == 8 ? (vint)codes - 128 : (vint)(look_up(coding->levels, codes) << 24) >> 24;
        out[at] = to_floats(levels) * scales;
    }
}

// RUN values, from `first` on, of the LANES tokens from `position` on.
static void decode(const Tile *tile, int part, int position, int first, vfloat *out) {
    const Coding *coding = tile->heads->codings + part;
    const uint8_t *page = (const uint8_t *)page_at(tile, position);
    const int slot = position % PAGE_TOKENS, block = coding->is_turbo ? 0 : first / RUN;
    const uint32_t *words = (const uint32_t *)(page + coding->offset) + first / RUN * coding->bits * PAGE_TOKENS + slot;
    const vfloat scales = load_f16(page + scales_offset(coding, tile->heads->head_size) + 2 * (block * PAGE_TOKENS + slot));
    if (coding->bits == 8) expand(coding, words, scales, 8, out);
    UNROLL for (int bits = 1; bits <= 4; bits++)
        if (coding->bits == bits) expand(coding, words, scales, bits, out);
}

// Pages lie far apart. This asks for the share of one that `position` is of its tokens.
static void prefetch_part(const Tile *tile, int part, int position) {
    const Coding *coding = tile->heads->codings + part;
    const int size = tile->heads->head_size, share = LANES * (size * coding->bits / 8 + size / RUN * 2);
    const uint8_t *from = (const uint8_t *)page_at(tile, position) + coding->offset + position % PAGE_TOKENS / LANES * share;
    for (int at = 0; at < share; at += 64) __builtin_prefetch(from + at, 0, 2);
}

INLINE void score_queries(Tile *tile, const int queries, int start, int length) {
    for (int offset = 0; offset < length; offset += LANES) {
        vfloat sums[TILE_QUERIES] = {0}, keys[RUN];
        if (offset + PAGE_TOKENS < length) prefetch_part(tile, KEYS, start + offset + PAGE_TOKENS);
        prefetch_part(tile, VALUES, start + offset);
        for (int part = KEYS; part <= SKETCH && tile->heads->codings[part].bits; part += SKETCH - KEYS)
            for (int first = 0; first < tile->heads->head_size; first += RUN) {
                float(*factors)[MAX_HEAD_SIZE] = part == KEYS ? tile->queries : tile->sketches;
                decode(tile, part, start + offset, first, keys);
                for (int at = 0; at < RUN; at++)
                    UNROLL for (int query = 0; query < queries; query++)
                        sums[query] = fused(keys[at], splat(factors[query][first + at]), sums[query]);
            }
        UNROLL for (int query = 0; query < queries; query++) store_floats(tile->scores[query] + offset, sums[query]);
    }
}

// Adds the span's weighted values to STRIP of each query's sums, from `at` on.
INLINE void weigh_strip(Tile *tile, const int queries, vfloat values[][RUN], int vectors, int first, int at) {
    vfloat sums[TILE_QUERIES][STRIP] = {0};
    for (int vector = 0; vector < vectors; vector++)
        UNROLL for (int query = 0; query < queries; query++) {
            const vfloat weights = load_floats(tile->scores[query] + vector * LANES);
            UNROLL for (int next = 0; next < STRIP; next++)
                sums[query][next] = fused(values[vector][at + next], weights, sums[query][next]);
        }
    UNROLL for (int query = 0; query < queries; query++)
        UNROLL for (int next = 0; next < STRIP; next++) tile->sums[query][first + at + next] += sum_lanes(sums[query][next]);
}

void score_coded(Tile *tile, int queries, int start, int length) {
    UNROLL for (int count = 1; count <= TILE_QUERIES; count++)
        if (count == queries) score_queries(tile, count, start, length);
}

void weigh_coded(Tile *tile, int queries, int start, int length) {
    const int vectors = ceil_div(length, LANES);
    vfloat values[SPAN_TOKENS / LANES][RUN];
    for (int first = 0; first < tile->heads->head_size; first += RUN) {
        for (int vector = 0; vector < vectors; vector++) decode(tile, VALUES, start + vector * LANES, first, values[vector]);
        for (int at = 0; at < RUN; at += STRIP)
            UNROLL for (int count = 1; count <= TILE_QUERIES; count++)
                if (count == queries) weigh_strip(tile, count, values, vectors, first, at);
    }
}
