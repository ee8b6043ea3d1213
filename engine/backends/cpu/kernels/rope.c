// RoPE, and the write to the KV cache.
#include "attention.h"

static void run_angles(const void *untyped, const StepData *step, int item, int items) {
    const AnglesOp *op = untyped;
    FOR_SHARE(row, step->rows) {
        float *out = op->cos_sin + (size_t)row * op->pairs * 2;
        for (int pair = 0; pair < op->pairs; pair++) {
            const int place = op->axes && step->places ? step->places[row * AXES + op->axes[pair]] : step->row_positions[row];
            double angle = smaller(place, op->last_place) * op->frequencies[pair];
            out[2 * pair] = (float)cos(angle) * op->magnitude;
            out[2 * pair + 1] = (float)sin(angle) * op->magnitude;
        }
    }
}

EXPORT const Kernel kernel_angles = {row_items, run_angles};

INLINE void rotate_pairs(float *restrict x, const float *restrict cos_sin, int pairs, const int stride, int gap) {
    for (int pair = 0; pair < pairs; pair++) {
        float a = x[pair * stride], b = x[pair * stride + gap], c = cos_sin[2 * pair], s = cos_sin[2 * pair + 1];
        x[pair * stride] = a * c - b * s;
        x[pair * stride + gap] = a * s + b * c;
    }
}

static void norm_and_rotate(const RopeOp *op, const float *cos_sin, int row, float *head, const float *norm) {
    cos_sin += (size_t)row * op->pairs * 2;
    if (norm) normalize(head, norm, op->heads.head_size, op->epsilon, false, head);
    if (op->half_split) rotate_pairs(head, cos_sin, op->pairs, 1, op->pairs);
    else rotate_pairs(head, cos_sin, op->pairs, 2, 1);
}

// An item is one KV head of a page's worth of rows, since neighbouring rows' keys share cache lines.
static int rope_items(const void *op, const StepData *step) {
    return step->rows < ITEM_ROWS ? 1 : ((const RopeOp *)op)->heads.kv_heads * ceil_div(step->rows, PAGE_TOKENS);
}

static void run_rope(const void *untyped, const StepData *step, int item, int items) {
    const RopeOp *op = untyped;
    const Heads *heads = &op->heads;
    const int size = heads->head_size, group = heads->heads / heads->kv_heads;
    FOR_SHARE(part, heads->kv_heads * ceil_div(step->rows, PAGE_TOKENS)) {
        const int kv_head = part % heads->kv_heads, first = part / heads->kv_heads * PAGE_TOKENS;
        for (int row = first; row < smaller(first + PAGE_TOKENS, step->rows); row++) {
            const float warmth = op->temperature ? 1 + op->temperature * log1pf(step->row_positions[row] / op->original_context) : 1;
            for (int head = kv_head * group; head < (kv_head + 1) * group; head++) {
                if (heads->sink_queries) {
                    float *copy = heads->sink_queries + ((size_t)row * heads->heads + head) * size;
                    memcpy(copy, head_of(heads, row, head), size * sizeof(float));
                    norm_and_rotate(op, op->sink_cos_sin, row, copy, op->query_norm);
                }
                norm_and_rotate(op, op->cos_sin, row, head_of(heads, row, head), op->query_norm);
                for (int at = 0; warmth != 1 && at < size; at++) head_of(heads, row, head)[at] *= warmth;
            }
            if (heads->qkv_width == heads->heads * size) continue;  // another layer fills the cache
            float *key = head_of(heads, row, heads->heads + kv_head), *value = key + heads->kv_heads * size;
            norm_and_rotate(op, op->cos_sin, row, key, op->key_norm);
            if (op->norms_values) normalize(value, NULL, size, op->epsilon, false, value);
            int position = step->row_positions[row], slot = position % PAGE_TOKENS;
            uint16_t *keys = keys_of(heads, step, step->row_sequences[row], position, kv_head);
            if (heads->codings->bits) {
                store_coded(heads, (uint8_t *)keys, slot, key, value);
                continue;
            }
            uint16_t *values = keys + PAGE_TOKENS * size;
            for (int at = 0; at < size; at += LANES) {
                const vhalf of_key = to_halves(load_floats(key + at)), of_value = to_halves(load_floats(value + at));
                UNROLL for (int lane = 0; lane < LANES; lane++) keys[(at + lane) * PAGE_TOKENS + slot] = of_key[lane];
                memcpy(values + slot * size + at, &of_value, sizeof of_value);
            }
        }
    }
}

EXPORT const Kernel kernel_rope = {rope_items, run_rope};

// A latent value must stay finite, since the page's next owner multiplies what is left in it by zero. So one that F16
// cannot hold spoils the part of the key that is no value, and is reported from there.
static void keep_finite(float *value, float *turned) {
    if (!(fabsf(*value) < F16_OVERFLOW)) *value = 0, *turned = NAN;
}

static void run_latent(const void *untyped, const StepData *step, int item, int items) {
    const LatentOp *op = untyped;
    const Heads *heads = &op->heads;
    const int size = heads->head_size, latent = heads->latent, turned = size - latent, plain = op->plain_size;
    FOR_SHARE(row, step->rows) {
        const float *cos_sin = op->cos_sin + (size_t)row * turned;
        for (size_t head = 0, at = (size_t)row * heads->heads; head < (size_t)heads->heads; head++, at++) {
            const float *query = op->queries + at * (plain + turned);
            memcpy(op->plain + at * plain, query, plain * sizeof(float));
            rotate_pairs(memcpy(head_of(heads, row, head) + latent, query + plain, turned * sizeof(float)), cos_sin, turned / 2, 2, 1);
        }
        float key[MAX_HEAD_SIZE];
        memcpy(key, op->compressed + (size_t)row * size, size * sizeof(float));
        normalize(key, op->norm, latent, op->epsilon, false, key);
        rotate_pairs(key + latent, cos_sin, turned / 2, 2, 1);
        for (int at = 0; at < latent; at++) keep_finite(key + at, key + latent);
        const int position = step->row_positions[row];
        uint16_t *keys = keys_of(heads, step, step->row_sequences[row], position, 0) + position % PAGE_TOKENS;
        for (int at = 0; at < size; at++) keys[at * PAGE_TOKENS] = to_f16(key[at]);
    }
}

EXPORT const Kernel kernel_latent = {row_items, run_latent};
