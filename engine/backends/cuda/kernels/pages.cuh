// The KV cache, as rope.cu writes it and attention.cu reads it.
//
// Unless it is compressed, a page is [kv_head][keys, then values] in F16, each in the order that mma wants
// its `b`, so that a warp reads them straight from memory, 512 contiguous bytes at a time:
//   keys    [16 dimensions][16 tokens][lane][token < 8 or not][4 dimensions]   lane = 4 * (token % 8) + quarter
//   values  [8 dimensions][lane][8 tokens]                                     lane = 4 * (dimension % 8) + quarter
// A quarter holds dimensions 4q to 4q + 3 of the keys, and tokens 8n + 2q and the next of the values, as scores fall.
// A latent cache has the keys alone, and the first LATENT dimensions of each are its value.

constexpr int HEAD_HALVES = PAGE_TOKENS * HEAD_SIZE, STEPS = HEAD_SIZE / 16, VALUE_SIZE = LATENT ? LATENT : HEAD_SIZE;
constexpr int LINE_HALVES = 64;  // of the GPU's caches
#define MINUS_INFINITY __int_as_float(0xff800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

struct Heads {
    u16 *pages;
    float *qkv;
    int heads, kv_heads, row_heads;  // the last counts all that a row of `qkv` has
    float *sink_queries, *sketches;  // [rows, heads, HEAD_SIZE]; [rows, heads, usual or for sinks, HEAD_SIZE]

    MEMBER float *head(int row, int index) const { return qkv + ((u64)row * row_heads + index) * HEAD_SIZE; }
    MEMBER u16 *keys(int page, int kv_head) const { return pages + ((u64)page * kv_heads + kv_head) * HEAD_PAGE_HALVES; }
    MEMBER float *query(int row, int index, bool for_sinks) const {
        return for_sinks ? sink_queries + ((u64)row * heads + index) * HEAD_SIZE : head(row, index);
    }
    MEMBER float *sketch(int row, int index, bool for_sinks) const {
        return sketches + (((u64)row * heads + index) * 2 + for_sinks) * HEAD_SIZE;
    }
};

// Where a sequence's block table has its index-th page. With sinks it is a ring buffer: see kv_cache/streaming.py.
DEVICE int table_column(int index) {
#if RING_PAGES
    if (index >= SINK_PAGES) index = SINK_PAGES + (index - SINK_PAGES) % RING_PAGES;
#endif
    return index * CACHE_GROUPS;
}

DEVICE int page_of(StepData step, int row) {
    return step.block_table[step.rows[row].table + table_column(step.rows[row].position / PAGE_TOKENS)];
}

DEVICE int key_index(int token, int dimension) {
    return ((dimension / 16 * 2 + token / 16) * 32 + token % 8 * 4 + dimension % 16 / 4) * 8 + token % 16 / 8 * 4 +
           dimension % 4;
}
DEVICE int value_index(int token, int dimension) {
    return (dimension / 8 * 32 + dimension % 8 * 4 + token % 8 / 2) * 8 + token / 8 * 2 + token % 2;
}
