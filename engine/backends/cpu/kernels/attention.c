// Causal attention over the paged cache, with a running softmax.
//
// A tile is a few queries of one sequence that share a KV head. Keys are taken in spans that start at fixed
// positions, and a masked key adds exactly zero, so a query's result does not depend on the tile it is in.
#include <float.h>

#include "kernels.h"

enum {
    TILE_QUERIES = REGISTERS == 32 ? 6 : 3,
    SPAN_TOKENS = 8 * PAGE_TOKENS,
    PAGE_VECTORS = PAGE_TOKENS / LANES,
    STRIP = 4,  // vectors of sums per query that are kept in registers
};

typedef struct {
    const Heads *heads;
    const Step *step;
    int sequence, kv_head, window;
    float queries[TILE_QUERIES][MAX_HEAD_SIZE], sums[TILE_QUERIES][MAX_HEAD_SIZE];
    float scores[TILE_QUERIES][SPAN_TOKENS];
} Tile;

INLINE const uint16_t *page_at(const Tile *tile, int position) {
    return keys_of(tile->heads, tile->step, tile->sequence, position, tile->kv_head);
}

// Scores `vectors` * LANES keys, from `offset` into the span that begins at `start`.
INLINE void score_strip(Tile *tile, const int queries, const int vectors, int start, int offset) {
    const uint16_t *keys[STRIP];
    UNROLL for (int part = 0; part < vectors; part++)
        keys[part] = page_at(tile, start + offset + part * LANES) + (offset + part * LANES) % PAGE_TOKENS;
    const int size = tile->heads->head_size;
    vfloat sums[TILE_QUERIES][STRIP] = {0};
    for (int at = 0; at < size; at++)
        UNROLL for (int part = 0; part < vectors; part++) {
            // The page's values are needed next, and lie as far on as its keys are long.
            if (part % PAGE_VECTORS == 0) __builtin_prefetch(keys[part] + (size + at) * PAGE_TOKENS, 0, 2);
            vfloat key = load_f16(keys[part] + at * PAGE_TOKENS);
            UNROLL for (int query = 0; query < queries; query++)
                sums[query][part] = fused(key, splat(tile->queries[query][at]), sums[query][part]);
        }
    UNROLL for (int query = 0; query < queries; query++)
        UNROLL for (int part = 0; part < vectors; part++)
            store_floats(tile->scores[query] + offset + part * LANES, sums[query][part]);
}

// Adds the span's weighted values to `vectors` * LANES of each query's sums, from `at` on.
INLINE void weigh_strip(Tile *tile, const int queries, const int vectors, int start, int length, int at) {
    const int size = tile->heads->head_size;
    vfloat sums[TILE_QUERIES][STRIP];
    UNROLL for (int query = 0; query < queries; query++)
        UNROLL for (int part = 0; part < vectors; part++)
            sums[query][part] = load_floats(tile->sums[query] + at + part * LANES);
    for (int offset = 0; offset < length; offset += PAGE_TOKENS) {
        const uint16_t *values = page_at(tile, start + offset) + PAGE_TOKENS * size + at;
        for (int key = offset; key < smaller(length, offset + PAGE_TOKENS); key++, values += size)
            UNROLL for (int part = 0; part < vectors; part++) {
                vfloat value = load_f16(values + part * LANES);
                UNROLL for (int query = 0; query < queries; query++)
                    sums[query][part] = fused(value, splat(tile->scores[query][key]), sums[query][part]);
            }
    }
    UNROLL for (int query = 0; query < queries; query++)
        UNROLL for (int part = 0; part < vectors; part++)
            store_floats(tile->sums[query] + at + part * LANES, sums[query][part]);
}

// Turns a span's scores into weights, masking all but [first, end), and rescales what came before.
static void soften(float *scores, int length, int first, int end, float *peak, vfloat *total, float *sums, int size) {
    vfloat peaks = splat(*peak);
    for (int at = 0; at < length; at += LANES) {
        vint keys = lane_numbers() + at;
        vfloat masked = choose((keys >= first) & (keys < end), load_floats(scores + at), splat(-INFINITY));
        store_floats(scores + at, masked);
        peaks = larger(peaks, masked);
    }
    float new_peak = max_lanes(peaks);
    vfloat shrink = exponential(splat(*peak - new_peak)), sum = *total * shrink;
    for (int at = 0; at < size; at += LANES) store_floats(sums + at, load_floats(sums + at) * shrink);
    for (int at = 0; at < length; at += LANES) {
        vfloat weights = exponential(load_floats(scores + at) - new_peak);
        store_floats(scores + at, weights);
        sum += weights;
    }
    *peak = new_peak, *total = sum;
}

// `positions` ascend. Leaves each query's result in `tile->sums`.
INLINE void attend(Tile *tile, const int queries, const int *positions) {
    const int size = tile->heads->head_size, end = positions[queries - 1] + 1;
    float peaks[TILE_QUERIES];
    vfloat totals[TILE_QUERIES] = {0};
    for (int query = 0; query < queries; query++) {
        peaks[query] = -FLT_MAX;  // finite, since a window may mask a whole span
        memset(tile->sums[query], 0, size * sizeof(float));
    }
    const int oldest = positions[0] < tile->window ? 0 : positions[0] + 1 - tile->window;
    for (int start = oldest / SPAN_TOKENS * SPAN_TOKENS; start < end; start += SPAN_TOKENS) {
        const int length = smaller(SPAN_TOKENS, end - start);
        int at = 0;
        for (; at + (STRIP - 1) * LANES < length; at += STRIP * LANES) score_strip(tile, queries, STRIP, start, at);
        for (; at < length; at += 2 * LANES) score_strip(tile, queries, 2, start, at);
        for (int query = 0; query < queries; query++) {
            const int after = positions[query] + 1 - start, first = after < tile->window ? 0 : after - tile->window;
            soften(tile->scores[query], length, first, after, peaks + query, totals + query, tile->sums[query], size);
        }
        for (at = 0; at + STRIP * LANES <= size; at += STRIP * LANES)
            weigh_strip(tile, queries, STRIP, start, length, at);
        for (; at < size; at += LANES) weigh_strip(tile, queries, 1, start, length, at);
    }
    for (int query = 0; query < queries; query++) {
        float inverse = 1 / sum_lanes(totals[query]);
        for (int at = 0; at < size; at++) tile->sums[query][at] *= inverse;
    }
}

// A sequence's queries for one KV head are numbered token by token, then head by head within the group.
static int tiles_of(const Heads *heads, const Step *step, int sequence) {
    return ceil_div(step->counts[sequence] * (heads->heads / heads->kv_heads), TILE_QUERIES);
}

static int attention_items(const void *untyped, const Step *step) {
    const Heads *heads = &((const AttentionOp *)untyped)->heads;
    int tiles = 0;
    for (int sequence = 0; sequence < step->sequences; sequence++) tiles += tiles_of(heads, step, sequence);
    return tiles * heads->kv_heads;
}

static void run_attention(const void *untyped, const Step *step, int item, int items) {
    const AttentionOp *op = untyped;
    const Heads *heads = &op->heads;
    const int size = heads->head_size, group = heads->heads / heads->kv_heads, tiles = items / heads->kv_heads;
    Tile tile;
    tile.heads = heads, tile.step = step, tile.kv_head = item / tiles, tile.sequence = 0;
    tile.window = op->window ? op->window : INT32_MAX;
    int index = item % tiles;
    while (index >= tiles_of(heads, step, tile.sequence)) index -= tiles_of(heads, step, tile.sequence++);

    const int first = index * TILE_QUERIES, queries = smaller(TILE_QUERIES, step->counts[tile.sequence] * group - first);
    int positions[TILE_QUERIES];
    float *outs[TILE_QUERIES];
    for (int query = 0; query < queries; query++) {
        int row = step->first_rows[tile.sequence] + (first + query) / group;
        int head = tile.kv_head * group + (first + query) % group;
        const float *values = head_of(heads, row, head);
        for (int at = 0; at < size; at++) tile.queries[query][at] = values[at] * op->scale;
        positions[query] = step->row_positions[row];
        outs[query] = op->out + ((size_t)row * heads->heads + head) * size;
    }
    UNROLL for (int count = 1; count <= TILE_QUERIES; count++)
        if (count == queries) attend(&tile, count, positions);
    for (int query = 0; query < queries; query++) memcpy(outs[query], tile.sums[query], size * sizeof(float));
}

EXPORT const Kernel kernel_attention = {attention_items, run_attention};
