// The caches of sparse attention: see graph/sparse_ops.py. A page is [its rows][quads] in F16.
struct RowCache {
    Words2 pages;       // each one's address
    Words block_table;  // of its cache group
    uint quads, block, cache_groups;
};

// Where a cached row lies.
struct Place {
    uvec2 page;
    uint start;  // in quads
};

Place place_of(RowCache cache, Row row, uint number) {
    const uint position = (number + 1) * cache.block - 1;
    const uint page = cache.block_table.at[row.table + position / PAGE_TOKENS * cache.cache_groups];
    return Place(cache.pages.at[page], position % PAGE_TOKENS / cache.block * cache.quads);
}

vec4 cached_quad(Place place, uint quad) { return from_halves(Words2(place.page).at[place.start + quad]); }
