#version 450
// Attention in F32, a block of keys at a time. First each thread scores one key for all the queries. Then the
// threads form TEAMS, which share out the block's pages, and in which each thread sums four dimensions of the values.
#include "common.glsl"
#include "queries.glsl"

const uint PAGES = THREADS / PAGE_TOKENS;
const uint TEAMS = THREADS / VALUE_QUADS < PAGES ? THREADS / VALUE_QUADS : PAGES;
const uint FOURS = QUERIES / 4;
// Loads that a thread makes before it uses the first. Few queries leave registers for many, and hide no latency.
layout(constant_id = 4) const uint IN_FLIGHT = 4;
const uint KEY_LOADS = HEAD_QUADS % (2 * IN_FLIGHT) == 0 ? IN_FLIGHT : HEAD_QUADS % 16 == 0 && IN_FLIGHT > 8 ? 8 : 2;

shared vec4 queries[QUERIES * HEAD_QUADS];  // in the end, their results
shared vec4 weights[THREADS * FOURS];       // [key][query]
const uint SUMMERS = 8;
shared vec4 summed[SUMMERS * FOURS];        // the totals of all threads, in parts
shared uint best_scores[QUERIES];           // so far, ordered

void main() {
    Queries own;
    if (!find_queries(own)) return;
    const uint start = own.first_key / PAGE_TOKENS * PAGE_TOKENS, blocks = ceil_div(own.end_key - start, THREADS);
    if (gl_WorkGroupID.y >= blocks) return;
    const uint team = THREAD / VALUE_QUADS, own_quad = THREAD % VALUE_QUADS;

    for (uint index = THREAD; index < QUERIES * HEAD_QUADS; index += THREADS)
        queries[index] = query_quad(own, index / HEAD_QUADS, index % HEAD_QUADS);
    if (THREAD < QUERIES) best_scores[THREAD] = to_ordered(NO_SCORE);
    barrier();

    float best[QUERIES];
    vec4 totals[FOURS], sums[QUERIES];
    UNROLL for (uint query = 0; query < QUERIES; query++) best[query] = NO_SCORE, totals[query / 4] = vec4(0), sums[query] = vec4(0);

    for (uint block = gl_WorkGroupID.y; block < blocks; block += gl_NumWorkGroups.y) {
        const uint first_key = start + block * THREADS, key = first_key + THREAD;
        float scores[QUERIES];
        UNROLL for (uint query = 0; query < QUERIES; query++) scores[query] = 0;
        if (key < own.end_key) {
            const uvec2 page = page_of(heads, own.first, key);
            for (uint quad = 0; quad < HEAD_QUADS; quad += 2 * KEY_LOADS) {
                uvec4 halves[KEY_LOADS];
                UNROLL for (uint load = 0; load < KEY_LOADS; load++) halves[load] = key_halves(page, own.kv_head, key, quad / 2 + load);
                UNROLL for (uint load = 0; load < KEY_LOADS; load++) {
                    const vec4 first = from_halves(halves[load].xy), second = from_halves(halves[load].zw);
                    UNROLL for (uint query = 0; query < QUERIES; query++) {
                        const uint index = query * HEAD_QUADS + quad + 2 * load;
                        scores[query] += dot(first, queries[index]) + dot(second, queries[index + 1]);
                    }
                }
            }
        }
        UNROLL for (uint query = 0; query < QUERIES; query++) {
            if (key >= own.end_key || !sees(own, position_of(own, query), key)) scores[query] = 2 * NO_SCORE;
#ifdef SUBGROUPS
            const uint ordered = subgroupMax(to_ordered(scores[query]));
            if (subgroupElect()) atomicMax(best_scores[query], ordered, IN_WORKGROUP);
#else
            if (scores[query] > best[query]) atomicMax(best_scores[query], to_ordered(scores[query]), IN_WORKGROUP);
#endif
        }
        barrier();

        UNROLL for (uint four = 0; four < FOURS; four++) {
            vec4 weight, kept;
            UNROLL for (uint lane = 0; lane < 4; lane++) {
                const uint query = 4 * four + lane;
                const float better = from_ordered(best_scores[query]);
                weight[lane] = exp(scores[query] - better), kept[lane] = exp(best[query] - better);
                best[query] = better, sums[query] *= kept[lane];
            }
            totals[four] = totals[four] * kept + weight;
            weights[THREAD * FOURS + four] = weight;
        }
        barrier();

        // Keys that none of the queries sees are left alone: they may be another sequence's NaN.
        for (uint page_start = first_key + team * PAGE_TOKENS; team < TEAMS && page_start < min(first_key + THREADS, own.end_key);
             page_start += TEAMS * PAGE_TOKENS) {
            const uvec2 page = page_of(heads, own.first, page_start);
            const uint end = min(page_start + PAGE_TOKENS, own.end_key);
            for (uint first = max(page_start, own.first_key); first < end; first += IN_FLIGHT) {
                uvec2 halves[IN_FLIGHT];
                UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++)
                    halves[ahead] = value_halves(page, own.kv_head, min(first + ahead, end - 1), own_quad);
                UNROLL for (uint ahead = 0; ahead < IN_FLIGHT; ahead++) {
                    const vec4 values = first + ahead < end ? from_halves(halves[ahead]) : vec4(0);
                    UNROLL for (uint four = 0; four < FOURS; four++) {
                        const vec4 weight = weights[(min(first + ahead, end - 1) - first_key) * FOURS + four];
                        UNROLL for (uint lane = 0; lane < 4; lane++) sums[4 * four + lane] += weight[lane] * values;
                    }
                }
            }
        }
    }

    barrier();
    UNROLL for (uint four = 0; four < FOURS; four++) weights[THREAD * FOURS + four] = totals[four];
    barrier();
    if (THREAD < SUMMERS * FOURS) {
        vec4 total = vec4(0);
        UNROLL for (uint part = 0; part < THREADS / SUMMERS; part++) total += weights[part * SUMMERS * FOURS + THREAD];
        summed[THREAD] = total;
    }
    for (uint turn = 0; turn < TEAMS; turn++) {
        if (team == turn) {
            UNROLL for (uint query = 0; query < QUERIES; query++) {
                const uint index = query * VALUE_QUADS + own_quad;
                queries[index] = turn == 0 ? sums[query] : queries[index] + sums[query];
            }
        }
        barrier();
    }
    for (uint index = THREAD; index < QUERIES * VALUE_QUADS; index += THREADS)
        if (is_real(own, index / VALUE_QUADS)) parts.at[part_start(own, index / VALUE_QUADS) + index % VALUE_QUADS] = queries[index];
    if (THREAD < QUERIES && is_real(own, THREAD)) {
        vec4 total = vec4(0);
        UNROLL for (uint part = 0; part < SUMMERS; part++) total += summed[part * FOURS + THREAD / 4];
        parts.at[part_start(own, THREAD) + VALUE_QUADS] =
            vec4(from_ordered(best_scores[THREAD]), total[THREAD % 4], min(blocks, gl_NumWorkGroups.y), 0);
    }
}
