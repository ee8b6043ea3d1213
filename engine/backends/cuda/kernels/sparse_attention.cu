// SparseAttention in F32, a tile of keys at a time. First each thread scores one key for all of a block's query heads.
// Then each sums four dimensions of the values. Compiled for each of the op's sizes: see sources.py.
//
// Splits share out the tiles. A part is [the weighted values][the best score, the sum of weights, padding].

constexpr int THREADS = 128, QUERIES = 8, GROUP = HEADS / KV_HEADS, VALUE_QUADS = VALUE_SIZE / 4;
constexpr int SPAN_TOKENS = IS_POOLED ? 1 : BLOCK;  // keys that a finished block gives
constexpr float NO_SCORE = -1e30f;

// Grid: (KV heads x their query heads in QUERIES, splits, rows).
KERNEL(THREADS) attend_sparse(StepData step, RowCache cache, RowCache pooled, const float *queries, int queries_width,
                              const float *chosen, float scale, const float *sink_logits, float4 *parts, float4 *out) {
    let_next_kernel_start();
    wait_for_inputs();
    const u64 row = blockIdx.z;
    if (row >= step.sizes->rows) return;
    const Row own = step.rows[row];
    const int thread = threadIdx.x, kv_head = blockIdx.x % KV_HEADS, first_head = kv_head * GROUP + blockIdx.x / KV_HEADS * QUERIES;
    const int heads = min(QUERIES, (kv_head + 1) * GROUP - first_head), length = own.position + 1;
    // The keys that it sees are numbered from 0: the far ones, then the latest tokens.
    const int finished = BLOCK ? length / max(BLOCK, 1) : 0, far = (CHOSEN ? min(finished, CHOSEN) : finished) * SPAN_TOKENS;
    const int keys = far + (WINDOW ? min(WINDOW, length) : length % max(BLOCK, 1));
    const float4 *own_queries = (const float4 *)(queries + row * queries_width + first_head * HEAD_SIZE);
    chosen += row * (CHOSEN + 1);

    __shared__ float weights[THREADS][QUERIES], peaks[THREADS / 32][QUERIES];
    __shared__ const u16 *rows[THREADS];
    float best[QUERIES], totals[QUERIES];
    float4 sums[QUERIES] = {};
    UNROLL for (int query = 0; query < QUERIES; query++) {
        const bool has_sink = sink_logits && blockIdx.y == 0 && query < heads;
        best[query] = has_sink ? sink_logits[first_head + query] : NO_SCORE, totals[query] = has_sink + (CHOSEN ? chosen[CHOSEN] : 0);
    }
    for (int first = blockIdx.y * THREADS; first < keys; first += gridDim.y * THREADS) {
        const int key = min(first + thread, keys - 1), index = key / max(SPAN_TOKENS, 1);
        const u16 *cached = key >= far ? cache.row(own, length - keys + key)
            : (IS_POOLED ? pooled : cache).row(own, (CHOSEN ? (int)chosen[index] : index) * SPAN_TOKENS + key % max(SPAN_TOKENS, 1));
        cached += kv_head * HEAD_SIZE;
        float scores[QUERIES] = {};
        _Pragma("unroll 4") for (int vector = 0; vector < HEAD_SIZE / 8; vector++) {
            const uint4 halves = ((const uint4 *)cached)[vector];
            const float4 low = from_halves(halves.x, halves.y), high = from_halves(halves.z, halves.w);
            UNROLL for (int query = 0; query < QUERIES; query++) {
                const float4 *two = own_queries + min(query, heads - 1) * (HEAD_SIZE / 4) + 2 * vector;
                scores[query] = dot(low, two[0], dot(high, two[1], scores[query]));
            }
        }
        UNROLL for (int query = 0; query < QUERIES; query++) {
            const float peak = warp_max(scores[query] *= scale);
            if (thread % 32 == 0) peaks[thread / 32][query] = peak;
        }
        __syncthreads();
        rows[thread] = cached + VALUE_START;
        UNROLL for (int query = 0; query < QUERIES; query++) {
            float higher = best[query];
            UNROLL for (int warp = 0; warp < THREADS / 32; warp++) higher = fmaxf(higher, peaks[warp][query]);
            const float kept = __expf(best[query] - higher);
            weights[thread][query] = __expf(scores[query] - higher), best[query] = higher, totals[query] *= kept;
            sums[query].x *= kept, sums[query].y *= kept, sums[query].z *= kept, sums[query].w *= kept;
        }
        __syncthreads();
        _Pragma("unroll 8") for (int at = 0; at < min(THREADS, keys - first); at++) {
            const uint2 halves = ((const uint2 *)rows[at])[min(thread, VALUE_QUADS - 1)];
            const float4 v = from_halves(halves.x, halves.y);
            UNROLL for (int query = 0; query < QUERIES; query++) {
                const float weight = weights[at][query];
                sums[query].x += weight * v.x, sums[query].y += weight * v.y, sums[query].z += weight * v.z, sums[query].w += weight * v.w;
                totals[query] += weight;
            }
        }
    }
    UNROLL for (int query = 0; query < QUERIES; query++) {
        if (query >= heads || thread >= VALUE_QUADS) break;
        const u64 head = row * HEADS + first_head + query;
        const float4 sum = sums[query];
        if (const float share = 1 / totals[query]; gridDim.y == 1) {
            out[head * VALUE_QUADS + thread] = make_float4(sum.x * share, sum.y * share, sum.z * share, sum.w * share);
            continue;
        }
        float4 *part = parts + (head * gridDim.y + blockIdx.y) * (VALUE_QUADS + 1);
        part[thread] = sum;
        if (thread == 0) part[VALUE_QUADS] = make_float4(best[query], totals[query], 0, 0);
    }
}

// Grid: (heads, rows).
KERNEL(THREADS) merge_sparse(StepData step, const float4 *parts, int splits, float4 *out) {
    let_next_kernel_start();
    wait_for_inputs();
    if (blockIdx.y >= step.sizes->rows || threadIdx.x >= VALUE_QUADS) return;
    const u64 head = (u64)blockIdx.y * HEADS + blockIdx.x;
    parts += head * splits * (VALUE_QUADS + 1);
    float best = NO_SCORE, total = 0;
    float4 sum = {};
    for (int split = 0; split < splits; split++) best = fmaxf(best, parts[split * (VALUE_QUADS + 1) + VALUE_QUADS].x);
    for (int split = 0; split < splits; split++, parts += VALUE_QUADS + 1) {
        const float4 v = parts[threadIdx.x], summary = parts[VALUE_QUADS];
        const float weight = __expf(summary.x - best);
        sum.x += weight * v.x, sum.y += weight * v.y, sum.z += weight * v.z, sum.w += weight * v.w, total += weight * summary.y;
    }
    out[head * VALUE_QUADS + threadIdx.x] = make_float4(sum.x / total, sum.y / total, sum.z / total, sum.w / total);
}
