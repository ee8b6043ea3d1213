// RoPE with the cache write, and causal attention on tensor cores. Compiled for each shape: see sources.py.
//
// Unless it is compressed, a page is [kv_head][keys, then values] in F16, each in the order that mma wants
// its `b`, so that a warp reads them straight from memory, 512 contiguous bytes at a time:
//   keys    [16 dimensions][16 tokens][lane][token < 8 or not][4 dimensions]   lane = 4 * (token % 8) + quarter
//   values  [8 dimensions][lane][8 tokens]                                     lane = 4 * (dimension % 8) + quarter
// A quarter holds dimensions 4q to 4q + 3 of the keys, and tokens 8n + 2q and the next of the values, as scores fall.

constexpr int HEAD_HALVES = PAGE_TOKENS * HEAD_SIZE, STEPS = HEAD_SIZE / 16;
constexpr int LINE_HALVES = 64;  // of the GPU's caches
#define MINUS_INFINITY __int_as_float(0xff800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)

struct Heads {
    u16 *pages;
    float *qkv;
    int heads, kv_heads;
    float *sink_queries, *sketches;  // [rows, heads, HEAD_SIZE]; [rows, heads, usual or for sinks, HEAD_SIZE]

    MEMBER float *head(int row, int index) const { return qkv + ((u64)row * (heads + 2 * kv_heads) + index) * HEAD_SIZE; }
    MEMBER u16 *keys(int page, int kv_head) const { return pages + ((u64)page * kv_heads + kv_head) * HEAD_PAGE_HALVES; }
    MEMBER float *query(int row, int index, bool for_sinks) const {
        return for_sinks ? sink_queries + ((u64)row * heads + index) * HEAD_SIZE : head(row, index);
    }
    MEMBER float *sketch(int row, int index, bool for_sinks) const {
        return sketches + (((u64)row * heads + index) * 2 + for_sinks) * HEAD_SIZE;
    }
};

// Where a sequence's block table has its index-th page. With sinks it is a ring buffer: see kv_cache/streaming.py.
DEVICE int table_column(int index) {
#if RING_PAGES
    if (index >= SINK_PAGES) index = SINK_PAGES + (index - SINK_PAGES) % RING_PAGES;
#endif
    return index * CACHE_GROUPS;
}

DEVICE int key_index(int token, int dimension) {
    return ((dimension / 16 * 2 + token / 16) * 32 + token % 8 * 4 + dimension % 16 / 4) * 8 + token % 16 / 8 * 4 +
           dimension % 4;
}
DEVICE int value_index(int token, int dimension) {
    return (dimension / 8 * 32 + dimension % 8 * 4 + token % 8 / 2) * 8 + token / 8 * 2 + token % 2;
}

// Grid: (heads of Q, K and V in fours, rows). A warp does a head. `turns` is each pair's revolutions per position.
// With `for_sinks`, it only writes the sinks' queries. A compressed cache is left to `encode`.
KERNEL(128) rope(Heads heads, StepData step, const double *turns, int pairs, int half_split, float magnitude,
                 const float *query_norm, const float *key_norm, float epsilon, int for_sinks) {
    let_next_kernel_start();
    constexpr int PARTS = (HEAD_SIZE / 2 + 31) / 32;
    const int row = blockIdx.y, index = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool is_query = index < heads.heads, is_value = index >= heads.heads + heads.kv_heads;
    const float *norm = is_value ? nullptr : is_query ? query_norm : key_norm;
    if (row >= step.sizes->rows || index >= heads.heads + (for_sinks ? 0 : 2 * heads.kv_heads)) return wait_for_inputs();
    const int position = for_sinks ? min(step.rows[row].position, LAST_PLACE) : step.rows[row].position;
    const int *block_table = step.block_table + step.rows[row].table;
    const int page = block_table[table_column(position / PAGE_TOKENS)];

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
    // A key or a value beyond F16 makes the key NaN, which is reported. The value must stay finite, since the page's
    // next owner multiplies what is left in it by zero.
    float poison = 0;
    if (!is_query && !is_value) {
        const float *value = heads.head(row, index + heads.kv_heads);
        UNROLL for (int at = 0; at < HEAD_SIZE; at += 32)
            if (at + lane < HEAD_SIZE && !(fabsf(value[at + lane]) < F16_OVERFLOW)) poison = NOT_A_NUMBER;
    }
    u16 *keys = heads.keys(page, is_query ? 0 : (index - heads.heads) % heads.kv_heads);
    UNROLL for (int part = 0; part < PARTS; part++) {
        if (part * 32 + lane >= HEAD_SIZE / 2) break;
        const float a = x[part][0] * scale * weights[part][0], b = x[part][1] * scale * weights[part][1];
        const float turned[2] = {a * cosines[part] - b * sines[part], a * sines[part] + b * cosines[part]};
        UNROLL for (int side = 0; side < 2; side++) {
            const float checked = fabsf(turned[side]) < F16_OVERFLOW ? turned[side] + poison : NOT_A_NUMBER;
            const u16 half = to_half(is_value && checked != checked ? 0 : checked);
            const int token = position % PAGE_TOKENS, dimension = at[part][side];
            if (is_query || KEY_BITS) heads.query(row, index, SINKS && for_sinks)[dimension] = checked;
            else keys[is_value ? HEAD_HALVES + value_index(token, dimension) : key_index(token, dimension)] = half;
        }
    }
}

#if KEY_BITS
// Rotates each head. Queries stay where they are; keys and values go into the cache. Grid: as for `rope`.
KERNEL(128) encode(Heads heads, StepData step) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, index = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= step.sizes->rows || index >= heads.heads + 2 * heads.kv_heads) return;
    float x[RUNS];
    auto rotate_from = [&](const float *from) {
        UNROLL for (int run = 0; run < RUNS; run++) x[run] = from[run * 32 + lane];
        rotate(x, 0);
    };
    auto put = [&](float *to) { UNROLL for (int run = 0; run < RUNS; run++) to[run * 32 + lane] = x[run]; };
    if (index < heads.heads) {
        for (int for_sinks = 0; for_sinks <= (SINKS > 0); for_sinks++) {
            rotate_from(heads.query(row, index, for_sinks)), put(heads.query(row, index, for_sinks));
            if (HAS_SKETCH) rotate(x, 1), put(heads.sketch(row, index, for_sinks));
        }
        return;
    }
    const int position = step.rows[row].position, token = position % PAGE_TOKENS;
    const int *block_table = step.block_table + step.rows[row].table;
    u16 *page = heads.keys(block_table[table_column(position / PAGE_TOKENS)], (index - heads.heads) % heads.kv_heads);
    rotate_from(heads.head(row, index));
    if (index >= heads.heads + heads.kv_heads) return Values::store(page, token, x);
    Keys::store(page, token, x);
    if (HAS_SKETCH) rotate(x, 1), Sketch::store(page, token, x);
}

// Turns attention's result back out of the rotated space. A warp does a head. Grid: (heads in fours, rows).
KERNEL(128) rotate_back(const float *rotated, BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    const int start = (blockIdx.x * 4 + threadIdx.x / 32) * HEAD_SIZE + threadIdx.x % 32;
    if (start >= out.width) return;
    float x[RUNS];
    UNROLL for (int run = 0; run < RUNS; run++) x[run] = rotated[(u64)blockIdx.y * out.width + start + run * 32];
    hadamard(x), flip_signs(x, 0);
    UNROLL for (int run = 0; run < RUNS; run++) out.store(blockIdx.y, start + run * 32, x[run]);
}
#endif

// What one split of the pages gives for one head of one row. Scores are in units of log2.
struct Partial {
    float sums[HEAD_SIZE], peak, total;
};

// What a lane gives mma, of a page. The fragments of a sketch follow those of the keys.
#if KEY_BITS
DEVICE uint4 key_fragment(const u16 *page, int part) {
    return part < 2 * STEPS ? Keys::key_fragment(page, part) : Sketch::key_fragment(page, part - 2 * STEPS);
}
DEVICE uint4 value_fragment(const u16 *page, int part) { return Values::value_fragment(page, part); }
#else
DEVICE uint4 key_fragment(const u16 *page, int part) { return ((const uint4 *)page)[part * 32 + threadIdx.x % 32]; }
DEVICE uint4 value_fragment(const u16 *page, int part) { return key_fragment(page + HEAD_HALVES, part); }
#endif

// Registers hold a whole page only if heads are small, and leave the queries of large heads to shared memory.
constexpr int QUERY_STEPS = STEPS * (1 + HAS_SKETCH), SPARE_STEPS = QUERY_STEPS > 8 ? STEPS : 0;
constexpr bool IS_HELD = HEAD_SIZE <= 128 && !KEY_BITS;

// A warp takes a query tile, a KV head, and every `splits`-th page. A sequence's queries for one KV head are numbered
// token by token, then head by head within the group; a tile is 16 of them (see gpu/step_buffer.py).
// With one split the result goes to `out`, otherwise to `merge`.
// Grid: (tiles * splits in fours, KV heads).
KERNEL(128) attend(Heads heads, StepData step, float scale, int splits, Partial *partials, BufferView out) {
    let_next_kernel_start();
    const int item = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32, quarter = lane % 4;
    const int split = item % splits, kv_head = blockIdx.y, group = heads.heads / heads.kv_heads;
    const int tile_index = step.query_tiles->x - item / splits;  // from 1; the longest first
    if (tile_index < 1) return wait_for_inputs();
    const int4 tile = step.query_tiles[tile_index];
    const int first_position = step.rows[tile.x].position;
    const int last_page = (first_position + min(tile.y + 15, tile.z - 1) / group) / PAGE_TOKENS;
    if (split > last_page) return wait_for_inputs();
    const int *block_table = step.block_table + step.rows[tile.x].table;
    // A split may have no page inside the window. It still leaves an empty part for `merge`.
    const int oldest_page = WINDOW ? max(0, first_position + tile.y / group - WINDOW + 1) / PAGE_TOKENS : 0;
    const int first_page = WINDOW ? split + (oldest_page - split + splits - 1) / splits * splits : split;
    int page = block_table[table_column(min(first_page, last_page))];
    auto prefetch_own = [&] {
        UNROLL for (int at = 0; at < HEAD_PAGE_HALVES; at += 32 * LINE_HALVES)
            if (at + lane * LINE_HALVES < HEAD_PAGE_HALVES) prefetch(heads.keys(page, kv_head) + at + lane * LINE_HALVES);
    };
    auto prefetch_shared = [&] {  // with one split, a block's warps mostly read the same page
        UNROLL for (int first = 0; first < HEAD_PAGE_HALVES; first += 128 * LINE_HALVES)
            if (const int at = first + threadIdx.x * LINE_HALVES; at < HEAD_PAGE_HALVES) prefetch_nearby(heads.keys(page, kv_head) + at);
    };
    if (splits > 1) prefetch_own();
    wait_for_inputs();

    int rows[2], head_indices[2], positions[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int query = min(tile.y + half * 8 + lane / 4, tile.z - 1);
        rows[half] = tile.x + query / group, positions[half] = first_position + query / group;
        head_indices[half] = kv_head * group + query % group;
    }
    // Each lane's own: (upper, lower) of each step.
    __shared__ uint4 spare_queries[SPARE_STEPS + !SPARE_STEPS][128];
    uint4 held_queries[QUERY_STEPS - SPARE_STEPS + (QUERY_STEPS == SPARE_STEPS)];
    auto query = [&](int k) -> uint4 & { return k < SPARE_STEPS ? spare_queries[k][threadIdx.x] : held_queries[k - SPARE_STEPS]; };
    auto load_queries = [&](bool for_sinks) {
        UNROLL for (int k = 0; k < QUERY_STEPS; k++) {
            float4 v[2];
            UNROLL for (int half = 0; half < 2; half++) {
                const float *from = k < STEPS ? heads.query(rows[half], head_indices[half], for_sinks)
                                              : heads.sketch(rows[half], head_indices[half], for_sinks);
                v[half] = ((const float4 *)from)[k % STEPS * 4 + quarter];
            }
            query(k) = make_uint4(to_halves(v[0].x, v[0].y), to_halves(v[0].z, v[0].w), to_halves(v[1].x, v[1].y),
                                  to_halves(v[1].z, v[1].w));
        }
    };

    scale *= 1.44269504f;
    float sums[HEAD_SIZE / 8][4] = {}, peaks[2] = {-1e30f, -1e30f}, totals[2] = {};
    auto add_page = [&](const u16 *stored, int index, bool for_sinks) {
        // If they fit, all loads are issued before the first use: a page costs one trip to memory, not one per step.
        uint4 keys[IS_HELD ? 2 * STEPS : 1], values[IS_HELD ? 2 * STEPS : 1];
        UNROLL for (int part = 0; part < 2 * STEPS * IS_HELD; part++) keys[part] = key_fragment(stored, part);
        UNROLL for (int part = 0; part < 2 * STEPS * IS_HELD; part++) values[part] = value_fragment(stored, part);

        float scores[4][4] = {};
        UNROLL for (int k = 0; k < QUERY_STEPS; k++) {
            const uint4 a = query(k);
            UNROLL for (int side = 0; side < 2; side++) {
                const uint4 b = IS_HELD ? keys[2 * k + side] : key_fragment(stored, 2 * k + side);
                mma(scores[2 * side], half_of(a, 0), half_of(a, 1), half_of(b, 0));
                mma(scores[2 * side + 1], half_of(a, 0), half_of(a, 1), half_of(b, 1));
            }
        }
        u32 weights[2][4];
        UNROLL for (int half = 0; half < 2; half++) {
            const int visible = positions[half] - index * PAGE_TOKENS - 2 * quarter;
            float peak = peaks[half];
            UNROLL for (int at = 0; at < 8; at++) {
                float &score = scores[at / 2][2 * half + at % 2];
                const int age = visible - (at / 2 * 8 + at % 2);
                const bool is_sink = SINKS && positions[half] - age < SINKS;
                const bool is_seen = for_sinks ? is_sink : !is_sink && (!WINDOW || age < WINDOW);
                score = age >= 0 && is_seen ? score * scale : MINUS_INFINITY;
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
                      make_uint4(weights[1][0], weights[1][1], weights[1][2], weights[1][3]),
                      IS_HELD ? values[part] : value_fragment(stored, part));
    };
    if (SINKS && split == 0) {
        load_queries(true);
        for (int index = 0; index <= min(SINK_PAGES - 1, last_page); index++)
            add_page(heads.keys(block_table[table_column(index)], kv_head), index, true);
    }
    load_queries(false);
    for (int index = first_page; index <= last_page; index += splits) {
        const u16 *stored = heads.keys(page, kv_head);
        if (index + splits <= last_page) {
            page = block_table[table_column(index + splits)];
            splits > 1 ? prefetch_own() : prefetch_shared();
        }
        add_page(stored, index, false);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float total = quad_sum(totals[half]), inverse = 1 / total;
        if (tile.y + half * 8 + lane / 4 >= tile.z) continue;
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
KERNEL(MERGE_WARPS * 32) merge(const Partial *partials, int splits, StepData step, BufferView out) {
    let_next_kernel_start();
    constexpr int PARTS = (HEAD_SIZE + 31) / 32;
    const int row = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int used = row < step.sizes->rows ? min(splits, step.rows[row].position / PAGE_TOKENS + 1) : 0;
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
