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

// What a lane loads of a page for one fragment, which is what it gives mma. A sketch's parts follow those of the keys.
#if KEY_BITS == 8
DEVICE uint4 scaled_bytes(uint2 codes, uint4 scales) {
    auto two = [](u32 word, int which, u32 scale) {  // the half with bits 0x64cc is exactly 1024 + cc
        return multiply_halves(subtract_halves(__byte_perm(word, 0x64646464, which ? 0x4342 : 0x4140), 0x64806480), scale);
    };
    return make_uint4(two(codes.x, 0, scales.x), two(codes.x, 1, scales.y), two(codes.y, 0, scales.z), two(codes.y, 1, scales.w));
}
struct KeyPiece {
    uint2 codes;
    u32 scales;
    MEMBER void load(const u16 *page, int part) {
        codes = ((const uint2 *)page)[part * 32 + threadIdx.x % 32];
        scales = ((const u32 *)page)[Keys::SCALES / 4 + (part / 4 * 2 + part % 2) * 8 + threadIdx.x % 32 / 4];
    }
    MEMBER uint4 fragment() const { return scaled_bytes(codes, make_uint4(twice(scales, 0), twice(scales, 0), twice(scales, 1), twice(scales, 1))); }
};
struct ValuePiece {
    uint2 codes;
    uint4 scales;
    MEMBER void load(const u16 *page, int part) {
        codes = ((const uint2 *)page)[Keys::END / 8 + part * 32 + threadIdx.x % 32];
        scales = ((const uint4 *)page)[Values::SCALES / 16 + part / 4 * 4 + threadIdx.x % 4];
    }
    MEMBER uint4 fragment() const { return scaled_bytes(codes, scales); }
};
#else
template <bool IS_VALUE> struct Piece {
    uint4 halves;
    MEMBER void load(const u16 *page, int part) {
#if KEY_BITS
        halves = IS_VALUE ? Values::value_fragment(page, part) : part < 2 * STEPS ? Keys::key_fragment(page, part) : Sketch::key_fragment(page, part - 2 * STEPS);
#else
        halves = ((const uint4 *)(page + IS_VALUE * HEAD_HALVES))[part * 32 + threadIdx.x % 32];
#endif
    }
    MEMBER uint4 fragment() const { return halves; }
};
typedef Piece<false> KeyPiece;
typedef Piece<true> ValuePiece;
#endif

// How many later keys the query `later` rows after this one sees.
DEVICE int keys_ahead(const Row &row, int later) {
    return !AHEAD || (AHEAD_ONLY_IN_IMAGES && !row.token_type) ? 0 : min(AHEAD, row.after - later);
}
