// Attention over the paged cache, with a running softmax.
//
// A tile is a few queries of one sequence that share a KV head. Keys are taken in spans that start at fixed
// positions, and a masked key adds exactly zero, so a query's result does not depend on the tile it is in.
#include <float.h>

#include "attention.h"

enum { PAGE_VECTORS = PAGE_TOKENS / LANES, THREAD_ITEMS = 64 };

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

// As `weigh_strip`, for STRIP of each query's sums, from a latent cache. It is laid out as keys, so a lane is a token.
INLINE void weigh_latent_strip(Tile *tile, const int queries, const uint16_t *const *pages, int length, int at) {
    vfloat sums[TILE_QUERIES][STRIP] = {0};
    for (int key = 0; key < length; key += LANES)
        UNROLL for (int part = 0; part < STRIP; part++) {
            const vfloat values = load_f16(pages[key / PAGE_TOKENS] + (at + part) * PAGE_TOKENS + key % PAGE_TOKENS);
            UNROLL for (int query = 0; query < queries; query++)
                sums[query][part] = fused(values, load_floats(tile->scores[query] + key), sums[query][part]);
        }
    UNROLL for (int query = 0; query < queries; query++)
        UNROLL for (int part = 0; part < STRIP; part++) tile->sums[query][at + part] += sum_lanes(sums[query][part]);
}

INLINE void weigh_latent(Tile *tile, const int queries, int start, int length) {
    const uint16_t *pages[SPAN_TOKENS / PAGE_TOKENS];
    for (int offset = 0; offset < length; offset += PAGE_TOKENS) pages[offset / PAGE_TOKENS] = page_at(tile, start + offset);
    for (int at = 0; at < tile->heads->latent; at += STRIP) weigh_latent_strip(tile, queries, pages, length, at);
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

// Adds to each query's running result its keys from `firsts` up to `ends`, both of which ascend.
INLINE void attend(Tile *tile, const int queries, const int *firsts, const int *ends) {
    const int size = tile->heads->head_size, end = ends[queries - 1];
    const bool is_coded = tile->heads->codings->bits;
    for (int start = firsts[0] / SPAN_TOKENS * SPAN_TOKENS; start < end; start += SPAN_TOKENS) {
        const int length = smaller(SPAN_TOKENS, end - start);
        int at = is_coded ? length : 0;
        if (is_coded) score_coded(tile, queries, start, length);
        for (; at + (STRIP - 1) * LANES < length; at += STRIP * LANES) score_strip(tile, queries, STRIP, start, at);
        for (; at < length; at += 2 * LANES) score_strip(tile, queries, 2, start, at);
        for (int query = 0; query < queries; query++)
            soften(tile->scores[query], length, firsts[query] - start, ends[query] - start, tile->peaks + query,
                   tile->totals + query, tile->sums[query], size);
        if (is_coded) weigh_coded(tile, queries, start, length);
        if (tile->heads->latent) weigh_latent(tile, queries, start, length);
        for (at = is_coded || tile->heads->latent ? size : 0; at + STRIP * LANES <= size; at += STRIP * LANES)
            weigh_strip(tile, queries, STRIP, start, length, at);
        for (; at < size; at += LANES) weigh_strip(tile, queries, 1, start, length, at);
    }
}

static void set_query(Tile *tile, int query, const float *values, float scale) {
    const Heads *heads = tile->heads;
    const int size = heads->head_size;
    for (int at = 0; at < size; at++) tile->queries[query][at] = values[at] * scale;
    if (heads->codings->bits) rotate(tile->queries[query], size, 0);
    if (heads->codings[2].bits) rotate(memcpy(tile->sketches[query], tile->queries[query], size * sizeof(float)), size, 1);
}

// A sequence's queries for one KV head are numbered token by token, then head by head within the group.
static int tiles_of(const Heads *heads, const StepData *step, int sequence) {
    return ceil_div(step->counts[sequence] * (heads->heads / heads->kv_heads), TILE_QUERIES);
}

// For each KV head.
static int count_tiles(const Heads *heads, const StepData *step) {
    int tiles = 0;
    for (int sequence = 0; sequence < step->sequences; sequence++) tiles += tiles_of(heads, step, sequence);
    return tiles;
}

// A short prompt has thousands of small tiles, and many threads would queue to claim them one by one.
static int attention_items(const void *untyped, const StepData *step) {
    const Heads *heads = &((const AttentionOp *)untyped)->heads;
    return smaller(count_tiles(heads, step) * heads->kv_heads, THREAD_ITEMS * step->threads);
}

static void run_tile(const AttentionOp *op, const StepData *step, int kv_head, int index) {
    const Heads *heads = &op->heads;
    const int size = heads->head_size, group = heads->heads / heads->kv_heads;
    const int value_size = heads->latent ? heads->latent : size;
    Tile tile;
    tile.heads = heads, tile.step = step, tile.kv_head = kv_head, tile.sequence = 0;
    while (index >= tiles_of(heads, step, tile.sequence)) index -= tiles_of(heads, step, tile.sequence++);

    const int first = index * TILE_QUERIES, queries = smaller(TILE_QUERIES, step->counts[tile.sequence] * group - first);
    int rows[TILE_QUERIES], query_heads[TILE_QUERIES], firsts[TILE_QUERIES], ends[TILE_QUERIES];
    size_t places[TILE_QUERIES];  // in the result, and among the sinks' queries
    for (int query = 0; query < queries; query++) {
        rows[query] = step->first_rows[tile.sequence] + (first + query) / group;
        query_heads[query] = tile.kv_head * group + (first + query) % group;
        places[query] = ((size_t)rows[query] * heads->heads + query_heads[query]) * value_size;
        tile.peaks[query] = -FLT_MAX, tile.totals[query] = splat(0);  // finite, since a window may mask a whole span
        if (op->sink_logits) tile.peaks[query] = op->sink_logits[query_heads[query]], tile.totals[query][0] = 1;
        memset(tile.sums[query], 0, size * sizeof(float));
    }
    const int first_row = step->first_rows[tile.sequence], length = step->row_positions[first_row] + step->counts[tile.sequence];
    const int ahead = op->ahead_only_in_images && !token_type(step, first_row) ? 0 : op->ahead;
    for (int is_sinks = op->sinks > 0; is_sinks >= 0; is_sinks--) {
        for (int query = 0; query < queries; query++) {
            const int end = step->row_positions[rows[query]] + 1, oldest = op->window ? end - op->window : 0;
            firsts[query] = is_sinks ? 0 : oldest > op->sinks ? oldest : op->sinks;
            ends[query] = is_sinks ? smaller(end, op->sinks) : end + smaller(ahead, length - end);
            const float *usual = head_of(heads, rows[query], query_heads[query]);
            set_query(&tile, query, is_sinks ? heads->sink_queries + places[query] : usual, op->scale);
        }
        UNROLL for (int count = 1; count <= TILE_QUERIES; count++)
            if (count == queries) attend(&tile, count, firsts, ends);
    }
    for (int query = 0; query < queries; query++) {
        float *out = op->out + places[query], inverse = 1 / sum_lanes(tile.totals[query]);
        for (int at = 0; at < value_size; at++) out[at] = tile.sums[query][at] * inverse;
        if (heads->codings->bits) rotate_back(out, size);
    }
}

static void run_attention(const void *untyped, const StepData *step, int item, int items) {
    const AttentionOp *op = untyped;
    const int tiles = count_tiles(&op->heads, step);
    FOR_SHARE(tile, tiles * op->heads.kv_heads) run_tile(op, step, tile / tiles, tile % tiles);
}

EXPORT const Kernel kernel_attention = {attention_items, run_attention};
