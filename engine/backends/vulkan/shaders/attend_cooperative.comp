#version 450
// Attention on matrix cores, a page of keys at a time. Each subgroup has one fragment's worth of the queries.
// The softmax works in shared memory, with LANES threads to a query.
#include "common.glsl"
#include "cooperative.glsl"
#include "queries.glsl"

const uint LANES = THREADS / QUERIES, KEY_QUADS = PAGE_TOKENS / 4;
const uint QUERY_PARTS = HEAD_SIZE / K, SUM_PARTS = HEAD_SIZE / N;  // fragments along a head
const uint VECTORS = HEAD_SIZE / 8;  // of 8 halves, in a head
// The padding spreads rows over the banks.
const uint STRIDE = VECTORS + 1, SCORE_STRIDE = KEY_QUADS + 1, WEIGHT_STRIDE = PAGE_TOKENS / 8 + 1;

shared uvec4 halves[PAGE_TOKENS * STRIDE];  // queries at first, then keys and values in turn
shared vec4 scores[QUERIES * SCORE_STRIDE];  // in the end, results
shared uvec4 weights[QUERIES * WEIGHT_STRIDE];
shared vec4 kept[QUERIES * N / 4];  // by how much a query's sums shrink, repeated along a fragment's row

// Tokens that none of the queries sees become zero: they may be another sequence's NaN.
void share_page(Queries own, uint first_key, bool is_values) {
    const uvec2 page = page_of(heads, own.first, first_key);
    UNROLL for (uint first = 0; first < PAGE_TOKENS * VECTORS; first += THREADS) {
        const uint index = min(first + THREAD, PAGE_TOKENS * VECTORS - 1);
        const bool is_by_token = is_values && KEY_BITS == 0;  // neighbours in memory are one token's
        const uint token = is_by_token ? index / VECTORS : index % PAGE_TOKENS;
        const uint vector = is_by_token ? index % VECTORS : index / PAGE_TOKENS;
        uvec4 loaded;
        if (is_by_token) loaded = Words4(page).at[value_index(own.kv_head, token, 2 * vector) / 2];
        else if (!is_values) loaded = key_halves(page, own.kv_head, token, vector);
        else loaded = uvec4(value_halves(page, own.kv_head, token, 2 * vector), value_halves(page, own.kv_head, token, 2 * vector + 1));
        const bool is_seen = first_key + token >= own.first_key && first_key + token < own.end_key;
        if (first + THREAD < PAGE_TOKENS * VECTORS) halves[token * STRIDE + vector] = is_seen ? loaded : uvec4(0);
    }
}

vec4 seen_scores(Queries own, uint query, uint quad, uint position, uint first_key) {
    vec4 four = scores[query * SCORE_STRIDE + quad];
    UNROLL for (uint lane = 0; lane < 4; lane++)
        if (!sees(own, position, first_key + 4 * quad + lane)) four[lane] = 2 * NO_SCORE;
    return four;
}

// Turns a page's scores into weights. `total` counts only this thread's.
void weigh(Queries own, uint position, uint first_key, inout float best, inout float total) {
    const uint query = THREAD / LANES, lane = THREAD % LANES;
    vec4 most = vec4(best);
    UNROLL for (uint quad = 0; quad < KEY_QUADS; quad++) most = max(most, seen_scores(own, query, quad, position, first_key));
    const float better = max(max(most.x, most.y), max(most.z, most.w)), shrunk = exp(best - better);
    best = better, total *= shrunk;
    for (uint vector = lane; vector < PAGE_TOKENS / 8; vector += LANES) {
        const vec4 first = exp(seen_scores(own, query, 2 * vector, position, first_key) - best);
        const vec4 second = exp(seen_scores(own, query, 2 * vector + 1, position, first_key) - best);
        weights[query * WEIGHT_STRIDE + vector] = uvec4(to_halves(first), to_halves(second));
        total += dot(first + second, vec4(1));
    }
    for (uint quad = lane; quad < N / 4; quad += LANES) kept[query * N / 4 + quad] = vec4(shrunk);
}

void main() {
    Queries own;
    if (!find_queries(own)) return;
    const uint first_page = own.first_key / PAGE_TOKENS, pages = ceil_div(own.end_key, PAGE_TOKENS) - first_page;
    if (gl_WorkGroupID.y >= pages) return;
    const uint first_query = gl_SubgroupID * M, query = THREAD / LANES;

    Left queries[QUERY_PARTS];
    for (uint first = 0; first < QUERIES; first += PAGE_TOKENS) {
        for (uint index = THREAD; index < PAGE_TOKENS * VECTORS; index += THREADS) {
            const uint row = index / VECTORS, vector = index % VECTORS;
            halves[row * STRIDE + vector] =
                uvec4(to_halves(query_quad(own, first + row, 2 * vector)), to_halves(query_quad(own, first + row, 2 * vector + 1)));
        }
        barrier();
        if (first_query / PAGE_TOKENS == first / PAGE_TOKENS) {
            UNROLL for (uint part = 0; part < QUERY_PARTS; part++)
                coopMatLoad(queries[part], halves, first_query % PAGE_TOKENS * STRIDE + part * K / 8, STRIDE, BY_ROWS);
        }
        barrier();
    }

    Sums sums[SUM_PARTS];
    UNROLL for (uint part = 0; part < SUM_PARTS; part++) sums[part] = Sums(0);
    float best = NO_SCORE, total = 0;
    for (uint page = gl_WorkGroupID.y; page < pages; page += gl_NumWorkGroups.y) {
        const uint first_key = (first_page + page) * PAGE_TOKENS;
        share_page(own, first_key, false);
        barrier();
        UNROLL for (uint key = 0; key < PAGE_TOKENS; key += N) {
            Sums products = Sums(0);
            UNROLL for (uint part = 0; part < QUERY_PARTS; part++) {
                Right keys;
                coopMatLoad(keys, halves, key * STRIDE + part * K / 8, STRIDE, BY_COLUMNS);
                products = coopMatMulAdd(queries[part], keys, products);
            }
            coopMatStore(products, scores, first_query * SCORE_STRIDE + key / 4, SCORE_STRIDE, BY_ROWS);
        }
        barrier();
        share_page(own, first_key, true);
        weigh(own, position_of(own, query), first_key, best, total);
        barrier();
        Sums shrunk;
        coopMatLoad(shrunk, kept, first_query * N / 4, N / 4, BY_ROWS);
        UNROLL for (uint part = 0; part < SUM_PARTS; part++) sums[part] *= shrunk;
        UNROLL for (uint key = 0; key < PAGE_TOKENS; key += K) {
            Left weight;
            coopMatLoad(weight, weights, first_query * WEIGHT_STRIDE + key / 8, WEIGHT_STRIDE, BY_ROWS);
            UNROLL for (uint part = 0; part < SUM_PARTS; part++) {
                Right values;
                coopMatLoad(values, halves, key * STRIDE + part * N / 8, STRIDE, BY_ROWS);
                sums[part] = coopMatMulAdd(weight, values, sums[part]);
            }
        }
        barrier();
    }

    const uint start = part_start(own, query), lane = THREAD % LANES;
    UNROLL for (uint part = 0; part < SUM_PARTS; part++) {
        coopMatStore(sums[part], scores, first_query * SCORE_STRIDE, SCORE_STRIDE, BY_ROWS);
        barrier();
        for (uint quad = lane; quad < N / 4 && is_real(own, query); quad += LANES)
            parts.at[start + part * N / 4 + quad] = scores[query * SCORE_STRIDE + quad];
        barrier();
    }
    scores[query * SCORE_STRIDE + lane] = vec4(total);
    barrier();
    if (lane == 0 && is_real(own, query)) {
        for (uint other = 1; other < LANES; other++) total += scores[query * SCORE_STRIDE + other].x;
        parts.at[start + HEAD_QUADS] = vec4(best, total, min(pages, gl_NumWorkGroups.y), 0);
    }
}
