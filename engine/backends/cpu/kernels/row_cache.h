// The caches of sparse attention, and the structs of its ops: see graph/sparse_ops.py. abi.py mirrors them.
#pragma once

#include "kernels.h"

// A page is [page_rows][width] in F16.
typedef struct {
    uint16_t *pages;
    int32_t width, block, page_rows, cache_group, cache_groups;
} RowCache;

typedef struct {
    float *out;  // from the first value that turns
    const double *frequencies;
    int32_t width, heads, head_size, pairs, half_split, block, is_back;
    float magnitude;
} RotateOp;

// Of StoreRows, PoolBlock and ConvolveRows.
typedef struct {
    RowCache cache;
    float *values;         // the op's one buffer
    const float *weights;  // the bias, or the taps as [tap][column]
    int32_t width, span;   // the latter is a block's tokens, or the dilation
} CachedRowsOp;

typedef struct {
    RowCache cache;
    const float *queries, *weights;
    float *scores;  // [rows, most_blocks]
    float *out;
    int32_t heads, count, most_blocks, first_row, rows;  // a step's rows take turns at `scores`
} ChooseOp;

typedef struct {
    RowCache cache, pooled;
    const float *queries, *chosen, *sink_logits;
    float *out;
    int32_t queries_width, heads, kv_heads, head_size, value_start, value_size, block, count, window;
    float scale;
} SparseAttentionOp;

// The cached row with this number, in the sequence that a row of the step belongs to.
INLINE uint16_t *cached_row(const RowCache *cache, const StepData *step, int row, int number) {
    const unsigned position = (number + 1) * cache->block - 1;
    const size_t column = (size_t)step->row_sequences[row] * step->table_width + position / PAGE_TOKENS;
    const size_t page = step->block_table[column * cache->cache_groups + cache->cache_group];
    return cache->pages + (page * cache->page_rows + (number & (cache->page_rows - 1))) * cache->width;
}
