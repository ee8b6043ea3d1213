// The indexer's choice of blocks, and attention over them.
#include "row_cache.h"

enum { MAX_INDEX_HEADS = 64, MAX_INDEX_SIZE = 256 };

static int own_rows(const ChooseOp *op, const StepData *step) {
    return step->rows > op->first_row ? smaller(op->rows, step->rows - op->first_row) : 0;
}

static int choose_items(const void *op, const StepData *step) { return own_rows(op, step); }

static int score_items(const void *op, const StepData *step) {
    const int rows = own_rows(op, step);
    return rows ? rows * ceil_div(2 * step->threads, rows) : 0;
}

static int finished_blocks(const ChooseOp *op, const StepData *step, int row) { return (step->row_positions[row] + 1) / op->cache.block; }

// A lane is a head. KEYS blocks at once share each load of the queries.
static void run_score_blocks(const void *untyped, const StepData *step, int item, int items) {
    enum { KEYS = 8 };
    const ChooseOp *op = untyped;
    items /= own_rows(op, step);
    const int row = op->first_row + item / items, blocks = finished_blocks(op, step, row), size = op->cache.width;
    if (blocks <= op->count) return;
    float *scores = op->scores + (size_t)(item / items) * op->most_blocks;
    item %= items;
    const int vectors = ceil_div(op->heads, LANES);
    float queries[MAX_INDEX_HEADS / LANES][MAX_INDEX_SIZE][LANES], weights[MAX_INDEX_HEADS], keys[KEYS][MAX_INDEX_SIZE];
    for (int head = 0; head < vectors * LANES; head++) {
        const size_t own = (size_t)row * op->heads + head;
        weights[head] = head >= op->heads ? 0 : op->weights ? op->weights[own] : 1;
        for (int at = 0; at < size; at++) queries[head / LANES][at][head % LANES] = head < op->heads ? op->queries[own * size + at] : 0;
    }
    FOR_SHARE(tile, ceil_div(blocks, KEYS)) {
        for (int key = 0; key < KEYS; key++) {
            const uint16_t *cached = cached_row(&op->cache, step, row, smaller(tile * KEYS + key, blocks - 1));
            for (int at = 0; at < size; at += LANES) store_floats(keys[key] + at, load_f16(cached + at));
        }
        vfloat sums[KEYS] = {0};
        for (int part = 0; part < vectors; part++) {
            vfloat dots[KEYS] = {0};
            for (int at = 0; at < size; at++)
                UNROLL for (int key = 0; key < KEYS; key++) dots[key] = fused(load_floats(queries[part][at]), splat(keys[key][at]), dots[key]);
            UNROLL for (int key = 0; key < KEYS; key++)
                sums[key] = fused(larger(splat(0), dots[key]), load_floats(weights + part * LANES), sums[key]);
        }
        for (int key = 0; key < smaller(KEYS, blocks - tile * KEYS); key++) scores[tile * KEYS + key] = sum_lanes(sums[key]);
    }
}

EXPORT const Kernel kernel_score_blocks = {score_items, run_score_blocks};

// Words that sort as the floats do.
INLINE uint32_t ordered(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

// Finds the lowest score that is chosen, a byte at a time.
static void run_choose_blocks(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const ChooseOp *op = untyped;
    const int row = op->first_row + item, blocks = finished_blocks(op, step, row);
    const float *scores = op->scores + (size_t)item * op->most_blocks;
    float *out = op->out + (size_t)row * (op->count + 1);
    for (int at = 0; at <= op->count; at++) out[at] = at < blocks && at < op->count ? at : 0;
    if (blocks <= op->count) return;
    uint32_t least = 0;
    int equals = op->count;  // still to be chosen among those that start as `least` does
    for (int shift = 24; shift >= 0; shift -= 8) {
        int counts[256] = {0}, byte = 255;
        for (int block = 0; block < blocks; block++) {
            const uint32_t own = ordered(scores[block]);
            counts[own >> shift & 255] += (own ^ least) >> shift >> 8 == 0;
        }
        while (counts[byte] < equals) equals -= counts[byte--];
        least |= (uint32_t)byte << shift;
    }
    for (int block = 0, chosen = 0; block < blocks; block++) {
        const uint32_t own = ordered(scores[block]);
        if (own > least || (own == least && equals-- > 0)) out[chosen++] = block;
        if (!isfinite(scores[block])) out[op->count] = NAN;
    }
}

EXPORT const Kernel kernel_choose_blocks = {choose_items, run_choose_blocks};

enum { ITEM_HEADS = 4, TILE_KEYS = 32 };

static int items_of_kv_head(const SparseAttentionOp *op) { return ceil_div(op->heads / op->kv_heads, ITEM_HEADS); }

static int attention_items(const void *untyped, const StepData *step) {
    const SparseAttentionOp *op = untyped;
    return step->rows * op->kv_heads * items_of_kv_head(op);
}

// The keys that a row sees are numbered from 0: so many `far` ones, then the latest tokens from `first_latest` on.
INLINE const uint16_t *seen_row(const SparseAttentionOp *op, const StepData *step, int row, int far, int first_latest, int key) {
    if (key >= far) return cached_row(&op->cache, step, row, first_latest + key - far);
    const int span = op->pooled.pages ? 1 : op->block;
    const int block = op->chosen ? (int)op->chosen[(size_t)row * (op->count + 1) + key / span] : key / span;
    return cached_row(op->pooled.pages ? &op->pooled : &op->cache, step, row, block * span + key % span);
}

static void run_sparse_attention(const void *untyped, const StepData *step, int item, int items) {
    (void)items;
    const SparseAttentionOp *op = untyped;
    const int per_kv_head = items_of_kv_head(op), group = op->heads / op->kv_heads, size = op->head_size;
    const int row = item / per_kv_head / op->kv_heads, kv_head = item / per_kv_head % op->kv_heads;
    const int first_head = kv_head * group + item % per_kv_head * ITEM_HEADS;
    const int heads = smaller(ITEM_HEADS, (kv_head + 1) * group - first_head), length = step->row_positions[row] + 1;
    const int finished = op->block ? length / op->block : 0;
    const int far = (op->chosen ? smaller(finished, op->count) : finished) * (op->pooled.pages ? 1 : op->block);
    const int latest = op->window ? smaller(op->window, length) : length % op->block, keys = far + latest;

    const float *queries[ITEM_HEADS];
    float sums[ITEM_HEADS][MAX_HEAD_SIZE], peaks[ITEM_HEADS], totals[ITEM_HEADS];
    for (int head = 0; head < ITEM_HEADS; head++) {
        const int own = first_head + smaller(head, heads - 1);
        queries[head] = op->queries + (size_t)row * op->queries_width + own * size;
        peaks[head] = op->sink_logits ? op->sink_logits[own] : -1e30f, totals[head] = op->sink_logits != NULL;
        memset(sums[head], 0, op->value_size * sizeof(float));
    }
    for (int first = 0; first < keys; first += TILE_KEYS) {
        const int count = smaller(TILE_KEYS, keys - first);
        const uint16_t *cached[TILE_KEYS];
        float weights[ITEM_HEADS][TILE_KEYS], kept[ITEM_HEADS];
        for (int key = 0; key < count; key++) cached[key] = seen_row(op, step, row, far, length - latest, first + key) + kv_head * size;
        for (int key = 0; key < TILE_KEYS; key += 2) {
            vfloat dots[2][ITEM_HEADS] = {0};
            for (int at = 0; key < count && at < size; at += LANES)
                UNROLL for (int next = 0; next < 2; next++) {
                    const vfloat k = load_f16(cached[smaller(key + next, count - 1)] + at);
                    UNROLL for (int head = 0; head < ITEM_HEADS; head++) dots[next][head] = fused(k, load_floats(queries[head] + at), dots[next][head]);
                }
            UNROLL for (int at = 0; at < 2 * ITEM_HEADS; at++)
                weights[at / 2][key + at % 2] = key + at % 2 < count ? sum_lanes(dots[at % 2][at / 2]) * op->scale : -INFINITY;
        }
        for (int head = 0; head < ITEM_HEADS; head++) {
            vfloat higher = splat(peaks[head]), total = {0};
            for (int at = 0; at < TILE_KEYS; at += LANES) higher = larger(load_floats(weights[head] + at), higher);
            const float peak = max_lanes(higher);
            for (int at = 0; at < TILE_KEYS; at += LANES) {
                const vfloat weight = exponential(load_floats(weights[head] + at) - peak);
                store_floats(weights[head] + at, weight), total += weight;
            }
            kept[head] = exponential(splat(peaks[head] - peak))[0];
            peaks[head] = peak, totals[head] = totals[head] * kept[head] + sum_lanes(total);
        }
        for (int at = 0; at < op->value_size; at += LANES) {
            vfloat own[ITEM_HEADS];
            UNROLL for (int head = 0; head < ITEM_HEADS; head++) own[head] = load_floats(sums[head] + at) * kept[head];
            for (int key = 0; key < count; key++) {
                const vfloat v = load_f16(cached[key] + op->value_start + at);
                UNROLL for (int head = 0; head < ITEM_HEADS; head++) own[head] = fused(v, splat(weights[head][key]), own[head]);
            }
            UNROLL for (int head = 0; head < ITEM_HEADS; head++) store_floats(sums[head] + at, own[head]);
        }
    }
    const float poison = op->chosen ? op->chosen[(size_t)row * (op->count + 1) + op->count] : 0;
    for (int head = 0; head < heads; head++)
        for (int at = 0; at < op->value_size; at += LANES)
            store_floats(op->out + ((size_t)row * op->heads + first_head + head) * op->value_size + at,
                         load_floats(sums[head] + at) / (totals[head] + poison));
}

EXPORT const Kernel kernel_sparse_attention = {attention_items, run_sparse_attention};
