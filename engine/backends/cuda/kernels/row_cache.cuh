// The caches of sparse attention: see graph/sparse_ops.py. A page is [page_rows][width] in F16.

struct RowCache {
    u16 *pages;
    const int *block_table;  // of its cache group
    int width, block, page_rows, cache_groups;

    // The cached row with this number, in the sequence of a row of the step.
    MEMBER u16 *row(const Row &own, int number) const {
        const u64 page = block_table[own.table + ((number + 1) * block - 1) / PAGE_TOKENS * cache_groups];
        return pages + (page * page_rows + (number & (page_rows - 1))) * width;
    }
};

DEVICE float4 from_halves(u32 first, u32 second) {
    return make_float4(from_half((u16)first), from_half((u16)(first >> 16)), from_half((u16)second), from_half((u16)(second >> 16)));
}

DEVICE float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
