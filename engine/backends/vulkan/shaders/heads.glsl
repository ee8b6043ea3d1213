// A page is [kv_head][keys, then values] in F16. Keys are [8 dimensions][token], since a thread scores one token.
// Values are [token][dimension], since a thread sums four dimensions. A latent cache has the keys alone.
layout(constant_id = 2) const uint HEAD_SIZE = 128;
layout(constant_id = 17) const uint LATENT = 0;  // if set, so many of a key's first dimensions are its value
const uint HEAD_QUADS = HEAD_SIZE / 4, VALUE_QUADS = (LATENT > 0 ? LATENT : HEAD_SIZE) / 4;
layout(constant_id = 10) const uint SINK_PAGES = 0;  // see kv_cache/streaming.py
layout(constant_id = 11) const uint RING_PAGES = 0;
layout(constant_id = 16) const uint CACHE_GROUPS = 1;  // their block tables are interleaved

struct Heads {
    Rows rows;
    Words block_table;  // of this layer's cache group
    Words2 pages;  // each one's address
    OutFloats4 qkv;
    uint count, kv_count, row_quads;
};

uvec2 page_of(Heads heads, Row row, uint position) {
    uint column = position / PAGE_TOKENS;
    if (RING_PAGES > 0 && column >= SINK_PAGES) column = SINK_PAGES + (column - SINK_PAGES) % max(RING_PAGES, 1);
    return heads.pages.at[heads.block_table.at[row.table + column * CACHE_GROUPS]];
}

// These count quads.
uint head_start(Heads heads, uint row, uint head) { return row * heads.row_quads + head * HEAD_QUADS; }
uint sink_query_start(Heads heads, uint row, uint head) { return row * quads_in_row(heads.count * HEAD_SIZE) + head * HEAD_QUADS; }
uint key_index(uint kv_head, uint position, uint quad) {
    return 2 * kv_head * PAGE_TOKENS * HEAD_QUADS + (quad / 2 * PAGE_TOKENS + position % PAGE_TOKENS) * 2 + quad % 2;
}
uint value_index(uint kv_head, uint position, uint quad) {
    if (LATENT > 0) return key_index(kv_head, position, quad);
    return ((2 * kv_head + 1) * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_QUADS + quad;
}

layout(constant_id = 19) const uint AHEAD = 0;  // see Attention in ops.py
layout(constant_id = 22) const bool AHEAD_ONLY_IN_IMAGES = false;

// How many later keys the query `later` rows after this one sees.
uint keys_ahead(Row row, uint later) { return AHEAD_ONLY_IN_IMAGES && row.token_type == 0 ? 0 : min(AHEAD, row.after - later); }
