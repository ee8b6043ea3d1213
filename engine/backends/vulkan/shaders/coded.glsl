// Compressed keys and values, laid out as kv_cache/quantization.py says.
layout(constant_id = 12) const uint KEY_BITS = 0;  // 0 for an F16 cache
layout(constant_id = 13) const uint VALUE_BITS = 0;
layout(constant_id = 14) const uint IS_TURBO = 0;
layout(constant_id = 15) const uint HAS_SKETCH = 0;
const uint KEYS = 0, VALUES = 1, SKETCH = 2;
const uint BLOCKS = IS_TURBO == 1 ? 1 : HEAD_SIZE / GROUP;

uint bits_of(uint part) { return part == KEYS ? KEY_BITS : part == VALUES ? VALUE_BITS : HAS_SKETCH; }
uint code_words(uint part) { return HEAD_SIZE * bits_of(part); }  // of all a page's tokens
uint part_words(uint part) { return bits_of(part) == 0 ? 0 : code_words(part) + BLOCKS * PAGE_TOKENS / 2; }
uint part_start(uint kv_head, uint part) {
    const uint before = (part > KEYS ? part_words(KEYS) : 0) + (part > VALUES ? part_words(VALUES) : 0);
    return kv_head * (part_words(KEYS) + part_words(VALUES) + part_words(SKETCH)) + before;
}

// `levels` has 16 for each part.
float level_of(Floats levels, uint part, uint code) {
    return IS_TURBO == 1 ? levels.at[16 * part + code] : float(code) - float(1u << (bits_of(part) - 1));
}

vec4 decoded_quad(Words page, Floats levels, uint kv_head, uint part, uint position, uint quad) {
    const uint start = part_start(kv_head, part), token = position % PAGE_TOKENS, bits = bits_of(part);
    const uint index = start + 4 * quad * bits / 32 * PAGE_TOKENS + token, shift = 4 * quad * bits % 32;
    uint word = page.at[index] >> shift;
    if (bits == 3 && shift > 20) word |= page.at[index + PAGE_TOKENS] << (32 - shift);
    const uvec4 codes = uvec4(word) >> uvec4(0, 1, 2, 3) * bits & (1u << bits) - 1;
    const uint scale = (IS_TURBO == 1 ? 0 : 4 * quad / GROUP) * PAGE_TOKENS + token;
    const vec2 scales = unpackHalf2x16(page.at[start + code_words(part) + scale / 2]);
    vec4 values;
    UNROLL for (uint lane = 0; lane < 4; lane++) values[lane] = level_of(levels, part, codes[lane]);
    return values * (scale % 2 == 0 ? scales.x : scales.y);
}
