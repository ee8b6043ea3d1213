// Compressed keys and values, laid out as cache_codec.py says. A workgroup has a thread for each value of a head.
layout(constant_id = 12) const uint KEY_BITS = 0;  // 0 for an F16 cache
layout(constant_id = 13) const uint VALUE_BITS = 0;
layout(constant_id = 14) const uint IS_TURBO = 0;
layout(constant_id = 15) const uint HAS_SKETCH = 0;
const uint KEYS = 0, VALUES = 1, SKETCH = 2;
const uint BLOCKS = IS_TURBO == 1 ? 1 : HEAD_SIZE / GROUP;

shared float exchanged[THREADS];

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

float decoded(Words page, Floats levels, uint kv_head, uint part, uint token, uint dimension) {
    const uint start = part_start(kv_head, part), bits = bits_of(part), shift = dimension * bits % 32;
    const uint index = start + dimension * bits / 32 * PAGE_TOKENS + token;
    uint code = page.at[index] >> shift;
    if (shift + bits > 32) code |= page.at[index + PAGE_TOKENS] << (32 - shift);
    const uint scale = (IS_TURBO == 1 ? 0 : dimension / GROUP) * PAGE_TOKENS + token;
    const vec2 scales = unpackHalf2x16(page.at[start + code_words(part) + scale / 2]);
    return level_of(levels, part, code & ((1u << bits) - 1)) * scales[scale % 2];
}

// Every thread calls these. Those past the head's end hold nothing.
void share(float x) {
    barrier();
    exchanged[THREAD] = x;
    barrier();
}

float flip_sign(float x, uint number) {
    const uint seed = 256 * number + THREAD;
    return (seed * seed * 0x9E3779B1u >> 31 == 1 ? -x : x) * inversesqrt(float(HEAD_SIZE & (~HEAD_SIZE + 1)));
}

float hadamard(float x) {
    for (uint gap = 1; (HEAD_SIZE & gap) == 0; gap *= 2) {
        share(x);
        x = exchanged[THREAD ^ gap] + ((THREAD & gap) != 0 ? -x : x);
    }
    return x;
}

float rotate(float x, uint number) { return hadamard(flip_sign(x, number)); }
