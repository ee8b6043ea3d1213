// Where the KV cache keeps things, in quads of F16. The shader's Sizes have the fields that are used here.
// A page has its keys as [head][quad][token], and then its values as [head][token][quad]. A latent cache has only keys,
// as [token][quad].
% include "batch.wgsl"

const PAGE_TOKENS = 32u;

// Where the page with this position of a row's sequence starts, or UNUSED if it is not among those that are bound.
fn page_of(row: u32, position: u32) -> u32 {
    let page = batch[sizes.block_table + row_word(row, TABLE) + position / PAGE_TOKENS * sizes.tables] - sizes.first_page;
    return select(UNUSED, page * sizes.page_quads, page < sizes.pages);
}

fn key_at(head: u32, position: u32, quad: u32) -> u32 {
    return (head * sizes.head_quads + quad) * PAGE_TOKENS + position % PAGE_TOKENS;
}

fn latent_at(position: u32) -> u32 { return position % PAGE_TOKENS * sizes.head_quads; }

fn value_at(head: u32, position: u32) -> u32 {
    return (sizes.kv_heads + head) * PAGE_TOKENS * sizes.head_quads + latent_at(position);
}
