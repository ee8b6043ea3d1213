#version 450
// Stores a key or a value in a compressed page. Grid: (heads of K and V, rows).
#include "common.glsl"
#include "heads.glsl"
#include "coded.glsl"
#include "rotation.glsl"

layout(push_constant) uniform Arguments {
    Heads heads;
    Floats levels;
};

const float TRIALS[8] = {1, 0.8, 0.85, 0.9, 0.95, 1.05, 1.1, 1.2};
const float LEVEL_UNIT = 46;

float sum_over_head(float x) {
    share(THREAD < HEAD_SIZE ? x : 0);
    for (uint gap = THREADS / 2; gap > 0; gap /= 2) share(exchanged[THREAD] + exchanged[THREAD ^ gap]);
    return exchanged[0];
}

// These two choose this thread's code, and return its scale.
float code_by_peak(uint part, float x, out uint code) {
    const float zero = float(1u << (bits_of(part) - 1));
    float peak = 0;
    share(x);
    for (uint at = THREAD / GROUP * GROUP; at < (THREAD / GROUP + 1) * GROUP; at++)
        peak = abs(exchanged[at]) > abs(peak) ? exchanged[at] : peak;
    const float scale = peak / -zero;
    code = uint(zero + (abs(x) <= 2 * zero * abs(scale) && scale != 0 ? clamp(roundEven(x / scale), -zero, zero - 1) : 0));
    return scale;
}

float code_by_fit(uint part, float x, out uint code) {
    const float squares = sum_over_head(x * x);
    float best_fit = 0, scale = 0;
    code = 0;
    for (uint trial = 0; trial < 8; trial++) {
        const float step = sqrt(squares / HEAD_SIZE) / LEVEL_UNIT * TRIALS[trial];
        uint tried = 0;
        for (uint above = 1; above < 1u << bits_of(part); above++)
            tried += uint(x > (level_of(levels, part, above - 1) + level_of(levels, part, above)) / 2 * step);
        const float level = level_of(levels, part, tried), product = sum_over_head(level * x);
        const float fit = product * product / sum_over_head(level * level);
        if (fit > best_fit) best_fit = fit, scale = squares / product, code = tried;
    }
    return scale;
}

// Returns what the code misses.
float store(OutWords page, uint kv_head, uint part, uint token, float x) {
    uint code;
    float scale = IS_TURBO == 1 ? code_by_fit(part, x, code) : code_by_peak(part, x, code);
    // A key passes its NaN on, which the rotation has spread. A value must not: see rope.comp.
    if (part == KEYS ? largest_size(vec4(x)) > 0x7f800000u : !fits_f16(vec4(scale))) scale = part == KEYS ? x : 0;
    const uint half_bits = to_halves(vec4(scale)).x & 0xffffu;
    const uint start = part_start(kv_head, part), bits = bits_of(part);
    if (THREAD < HEAD_SIZE && THREAD % (HEAD_SIZE / BLOCKS) == 0) {  // the word is shared with the next token's scale
        const uint index = THREAD / (HEAD_SIZE / BLOCKS) * PAGE_TOKENS + token, shift = index % 2 * 16;
        atomicAnd(page.at[start + code_words(part) + index / 2], ~(0xffffu << shift), ON_DEVICE);
        atomicOr(page.at[start + code_words(part) + index / 2], half_bits << shift, ON_DEVICE);
    }
    share(float(code));
    if (THREAD < HEAD_SIZE * bits / 32) {
        uint word = 0;
        for (uint at = 32 * THREAD / bits; at * bits < 32 * (THREAD + 1); at++) {
            const int shift = int(at * bits) - int(32 * THREAD);
            word |= shift < 0 ? uint(exchanged[at]) >> -shift : uint(exchanged[at]) << shift;
        }
        page.at[start + THREAD * PAGE_TOKENS + token] = word;
    }
    return x - unpackHalf2x16(half_bits).x * level_of(levels, part, code);
}

void main() {
    const Row row = heads.rows.at[gl_WorkGroupID.y];
    if (row.position == UNUSED) return;
    const uint kv_head = gl_WorkGroupID.x % heads.kv_count, part = gl_WorkGroupID.x / heads.kv_count;
    const uint start = head_start(heads, gl_WorkGroupID.y, heads.count + gl_WorkGroupID.x), token = row.position % PAGE_TOKENS;
    OutWords page = OutWords(page_of(heads, row, row.position));
    const float x = THREAD < HEAD_SIZE ? heads.qkv.at[start + THREAD / 4][THREAD % 4] : 0;
    const float missed = store(page, kv_head, part, token, rotate(x, 0));
    if (HAS_SKETCH == 1 && part == KEYS) store(page, kv_head, SKETCH, token, rotate(missed, 1));
}
