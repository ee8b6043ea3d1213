// RoPE with the cache write, and causal attention on tensor cores. Compiled for each HEAD_SIZE and WINDOW (or 0).
//
// A page is [kv_head][keys, then values] in F16, each in the order that mma wants its `b`, so that a warp reads
// them straight from memory, 512 contiguous bytes at a time:
//   keys    [16 dimensions][16 tokens][lane][token < 8 or not][4 dimensions]   lane = 4 * (token % 8) + quarter
//   values  [8 dimensions][lane][8 tokens]                                     lane = 4 * (dimension % 8) + quarter
// A quarter holds dimensions 4q to 4q + 3 of the keys, and tokens 8n + 2q and the next of the values, as scores fall.

constexpr int HEAD_HALVES = PAGE_TOKENS * HEAD_SIZE, STEPS = HEAD_SIZE / 16;
#define MINUS_INFINITY __int_as_float(0xff800000)

struct Heads {
    u16 *pages;
    float *qkv;
    int heads, kv_heads;

    MEMBER float *head(int row, int index) const { return qkv + ((u64)row * (heads + 2 * kv_heads) + index) * HEAD_SIZE; }
    MEMBER u16 *keys(int page, int kv_head) const { return pages + ((u64)page * kv_heads + kv_head) * 2 * HEAD_HALVES; }
};

DEVICE int key_index(int token, int dimension) {
    return ((dimension / 16 * 2 + token / 16) * 32 + token % 8 * 4 + dimension % 16 / 4) * 8 + token % 16 / 8 * 4 +
           dimension % 4;
}
DEVICE int value_index(int token, int dimension) {
    return (dimension / 8 * 32 + dimension % 8 * 4 + token % 8 / 2) * 8 + token / 8 * 2 + token % 2;
}

// Grid: (heads of Q, K and V in fours, rows). A warp does a head. `turns` is each pair's revolutions per position.
KERNEL(128) rope(Heads heads, Step step, const double *turns, int pairs, int half_split, float magnitude,
                 const float *query_norm, const float *key_norm, float epsilon) {
    let_next_kernel_start();
    constexpr int PARTS = (HEAD_SIZE / 2 + 31) / 32;
    const int row = blockIdx.y, index = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool is_query = index < heads.heads, is_value = index >= heads.heads + heads.kv_heads;
    const float *norm = is_value ? nullptr : is_query ? query_norm : key_norm;
    if (row >= step.sizes->rows || index >= heads.heads + 2 * heads.kv_heads) return wait_for_inputs();
    const int position = step.row_positions[row];
    const int page = step.page_table[step.row_sequences[row] * step.sizes->table_width + position / PAGE_TOKENS];

    // A lane takes pairs; those past the rotated ones turn by nothing.
    int at[PARTS][2];
    float cosines[PARTS], sines[PARTS], weights[PARTS][2], x[PARTS][2], squares = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int pair = min(part * 32 + lane, HEAD_SIZE / 2 - 1);
        const bool is_split = half_split && pair < pairs;
        at[part][0] = is_split ? pair : 2 * pair, at[part][1] = at[part][0] + (is_split ? pairs : 1);
        cosines[part] = 1, sines[part] = 0;
        if (pair < pairs && !is_value) {
            const double revolutions = position * turns[pair];  // a float would lose the phase at long contexts
            sincospif(2 * (float)(revolutions - floor(revolutions)), sines + part, cosines + part);
            cosines[part] *= magnitude, sines[part] *= magnitude;
        }
        UNROLL for (int side = 0; side < 2; side++) weights[part][side] = norm ? norm[at[part][side]] : 1;
    }
    wait_for_inputs();

    float *head = heads.head(row, index);
    UNROLL for (int part = 0; part < PARTS; part++)
        UNROLL for (int side = 0; side < 2; side++) {
            x[part][side] = part * 32 + lane < HEAD_SIZE / 2 ? head[at[part][side]] : 0;
            squares += x[part][side] * x[part][side];
        }
    const float scale = norm ? rsqrtf(warp_sum(squares) / HEAD_SIZE + epsilon) : 1;
    u16 *keys = heads.keys(page, is_query ? 0 : (index - heads.heads) % heads.kv_heads);
    UNROLL for (int part = 0; part < PARTS; part++) {
        if (part * 32 + lane >= HEAD_SIZE / 2) break;
        const float a = x[part][0] * scale * weights[part][0], b = x[part][1] * scale * weights[part][1];
        const float turned[2] = {a * cosines[part] - b * sines[part], a * sines[part] + b * cosines[part]};
        UNROLL for (int side = 0; side < 2; side++) {
            // Never NaN: the page's next owner multiplies what is left in it by zero.
            const u16 half = to_half(fminf(fmaxf(turned[side], -65504.0f), 65504.0f));
            const int token = position % PAGE_TOKENS, dimension = at[part][side];
            if (is_query) head[dimension] = turned[side];
            else keys[is_value ? HEAD_HALVES + value_index(token, dimension) : key_index(token, dimension)] = half;
        }
    }
}

// What one split of the pages gives for one head of one row. Scores are in units of log2.
struct Partial {
    float sums[HEAD_SIZE], peak, total;
};

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}
DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

// A warp takes a query tile, a KV head, and every `splits`-th page. A sequence's queries for one KV head are numbered
// token by token, then head by head within the group; a tile is 16 of them: (sequence, its first row, the tile's
// first query, the sequence's queries in all). With one split the result goes to `out`, otherwise to `merge`.
// Grid: (tiles * splits in fours, KV heads).
KERNEL(128) attend(Heads heads, Step step, float scale, int splits, Partial *partials, Sink out) {
    let_next_kernel_start();
    const int item = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32, quarter = lane % 4;
    const int split = item % splits, kv_head = blockIdx.y, group = heads.heads / heads.kv_heads;
    const int tile_index = step.sizes->query_tiles - 1 - item / splits;  // the longest first
    if (tile_index < 0) return wait_for_inputs();
    const int4 tile = step.query_tiles[tile_index];
    const int first_position = step.row_positions[tile.y];
    const int last_page = (first_position + min(tile.z + 15, tile.w - 1) / group) / PAGE_TOKENS;
    if (split > last_page) return wait_for_inputs();
    const int *page_table = step.page_table + tile.x * step.sizes->table_width;
    // A split may have no page inside the window. It still leaves an empty part for `merge`.
    const int oldest_page = WINDOW ? max(0, first_position + tile.z / group - WINDOW + 1) / PAGE_TOKENS : 0;
    const int first_page = WINDOW ? split + (oldest_page - split + splits - 1) / splits * splits : split;
    int page = page_table[min(first_page, last_page)];
    wait_for_inputs();

    int rows[2], head_indices[2], positions[2];
    uint2 queries[2][STEPS];
    UNROLL for (int half = 0; half < 2; half++) {
        const int query = min(tile.z + half * 8 + lane / 4, tile.w - 1);
        rows[half] = tile.y + query / group, positions[half] = first_position + query / group;
        head_indices[half] = kv_head * group + query % group;
        const float4 *values = (const float4 *)heads.head(rows[half], head_indices[half]) + quarter;
        UNROLL for (int k = 0; k < STEPS; k++) {
            const float4 v = values[4 * k];
            queries[half][k] = make_uint2(to_halves(v.x, v.y), to_halves(v.z, v.w));
        }
    }

    scale *= 1.44269504f;
    float sums[HEAD_SIZE / 8][4] = {}, peaks[2] = {-1e30f, -1e30f}, totals[2] = {};
    for (int index = first_page; index <= last_page; index += splits) {
        const uint4 *keys = (const uint4 *)heads.keys(page, kv_head) + lane, *values = keys + HEAD_HALVES / 8;
        if (index + splits <= last_page) page = page_table[index + splits];
        // All loads are issued before the first use: a page costs one trip to memory, not one per step.
        uint4 key_fragments[2 * STEPS], value_fragments[HEAD_SIZE / 8];
        UNROLL for (int part = 0; part < 2 * STEPS; part++) key_fragments[part] = keys[part * 32];
        UNROLL for (int part = 0; part < HEAD_SIZE / 8; part++) value_fragments[part] = values[part * 32];

        float scores[4][4] = {};
        UNROLL for (int part = 0; part < 2 * STEPS; part++) {
            const uint4 b = key_fragments[part];
            mma(scores[part % 2 * 2], queries[0][part / 2], queries[1][part / 2], make_uint2(b.x, b.y));
            mma(scores[part % 2 * 2 + 1], queries[0][part / 2], queries[1][part / 2], make_uint2(b.z, b.w));
        }
        u32 weights[2][4];
        UNROLL for (int half = 0; half < 2; half++) {
            const int visible = positions[half] - index * PAGE_TOKENS - 2 * quarter;
            float peak = peaks[half];
            UNROLL for (int at = 0; at < 8; at++) {
                float &score = scores[at / 2][2 * half + at % 2];
                const int age = visible - (at / 2 * 8 + at % 2);
                score = age >= 0 && (!WINDOW || age < WINDOW) ? score * scale : MINUS_INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = quad_max(peak);
            const float shrink = exp2f(peaks[half] - peak);
            peaks[half] = peak, totals[half] *= shrink;
            UNROLL for (int n = 0; n < 4; n++) {
                const float first = exp2f(scores[n][2 * half] - peak), second = exp2f(scores[n][2 * half + 1] - peak);
                totals[half] += first + second;
                weights[half][n] = to_halves(first, second);
            }
            UNROLL for (int part = 0; part < HEAD_SIZE / 8; part++)
                sums[part][2 * half] *= shrink, sums[part][2 * half + 1] *= shrink;
        }
        UNROLL for (int part = 0; part < HEAD_SIZE / 8; part++)
            mma_twice(sums[part], make_uint4(weights[0][0], weights[0][1], weights[0][2], weights[0][3]),
                      make_uint4(weights[1][0], weights[1][1], weights[1][2], weights[1][3]), value_fragments[part]);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float total = quad_sum(totals[half]), inverse = 1 / total;
        if (tile.z + half * 8 + lane / 4 >= tile.w) continue;
        Partial *partial = partials + ((u64)rows[half] * heads.heads + head_indices[half]) * splits + split;
        if (splits > 1 && quarter == 0) partial->peak = peaks[half], partial->total = total;
        UNROLL for (int part = 0; part < HEAD_SIZE / 8; part++) {
            const int dimension = part * 8 + 2 * quarter;
            const float first = sums[part][2 * half], second = sums[part][2 * half + 1];
            if (splits > 1) *(float2 *)(partial->sums + dimension) = make_float2(first, second);
            else out.store_two(rows[half], head_indices[half] * HEAD_SIZE + dimension, first * inverse, second * inverse);
        }
    }
}

// Joins the splits of one head of one row. Each warp joins its share, then the first joins theirs. Grid: (heads, rows).
constexpr int MERGE_WARPS = 8;
KERNEL(MERGE_WARPS * 32) merge(const Partial *partials, int splits, Step step, Sink out) {
    let_next_kernel_start();
    constexpr int PARTS = (HEAD_SIZE + 31) / 32;
    const int row = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int used = row < step.sizes->rows ? min(splits, step.row_positions[row] / PAGE_TOKENS + 1) : 0;
    wait_for_inputs();
    if (!used) return;
    partials += ((u64)row * gridDim.x + blockIdx.x) * splits;

    float sums[PARTS] = {}, peak = -1e30f, total = 0;
    auto join = [&](const Partial &other) {
        const float joint = fmaxf(peak, other.peak), mine = exp2f(peak - joint), theirs = exp2f(other.peak - joint);
        peak = joint, total = total * mine + other.total * theirs;
        UNROLL for (int part = 0; part < PARTS; part++)
            sums[part] = sums[part] * mine + other.sums[min(part * 32 + lane, HEAD_SIZE - 1)] * theirs;
    };
    _Pragma("unroll 4") for (int split = warp; split < used; split += MERGE_WARPS) join(partials[split]);

    __shared__ Partial shares[MERGE_WARPS];
    if (lane == 0) shares[warp].peak = peak, shares[warp].total = total;
    UNROLL for (int part = 0; part < PARTS; part++)
        if (part * 32 + lane < HEAD_SIZE) shares[warp].sums[part * 32 + lane] = sums[part];
    __syncthreads();
    if (warp) return;
    UNROLL for (int other = 1; other < MERGE_WARPS; other++) join(shares[other]);
    UNROLL for (int part = 0; part < PARTS; part++)
        if (part * 32 + lane < HEAD_SIZE) out.store(row, blockIdx.x * HEAD_SIZE + part * 32 + lane, sums[part] / total);
}
