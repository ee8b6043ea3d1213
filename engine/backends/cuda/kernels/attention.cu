// Attention on tensor cores. Compiled for each shape: see sources.py.

#if KEY_BITS
// Turns attention's result back out of the rotated space, unless `merge` does. A warp does a head. Grid: (heads in fours, rows).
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
    float sums[VALUE_SIZE], peak, total;
};

// A team is one warp or, for a head too wide for its registers, the block's four. Each member scores its own steps of
// 16 dimensions, and sums the same dimensions of the values. The steps that follow a latent are shared out too.
constexpr int OWN_STEPS = STEPS / TEAM, VALUE_STEPS = VALUE_SIZE / 16 / TEAM;
DEVICE int step_of(int k) {
    const int member = threadIdx.x / 32 % TEAM, own = k % OWN_STEPS, of_sketch = k / OWN_STEPS * STEPS;
    if (own < VALUE_STEPS) return of_sketch + member * VALUE_STEPS + own;
    return VALUE_SIZE / 16 + member * (OWN_STEPS - VALUE_STEPS) + own - VALUE_STEPS;
}

// Adds up the members' scores. Even and odd turns have their own memory, which saves a barrier.
DEVICE void join_scores(float (&scores)[4][4], int turn) {
    __shared__ float4 shares[2][TEAM][4][TEAM > 1 ? 32 : 1];
    const int lane = threadIdx.x % 32;
    UNROLL for (int n = 0; n < 4; n++)
        shares[turn % 2][threadIdx.x / 32][n][lane] = make_float4(scores[n][0], scores[n][1], scores[n][2], scores[n][3]);
    __syncthreads();
    UNROLL for (int n = 0; n < 4; n++) {
        float4 sum = {};
        UNROLL for (int member = 0; member < TEAM; member++) {
            const float4 v = shares[turn % 2][member][n][lane];
            sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
        }
        scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
    }
}

// A latent's values, from the two fragments of one step of its keys. Column c is dimension 4 * (c / 2) + 2 * odd + c % 2.
DEVICE uint4 latent_fragment(uint4 early, uint4 late, int odd) {
    const uint4 pairs = odd ? make_uint4(early.y, early.w, late.y, late.w) : make_uint4(early.x, early.z, late.x, late.z);
    return make_uint4(transposed(pairs.x), transposed(pairs.y), transposed(pairs.z), transposed(pairs.w));
}

// Registers hold a whole page only if heads are small, and leave the queries of large heads to shared memory.
constexpr int QUERY_STEPS = OWN_STEPS * (1 + HAS_SKETCH), SPARE_STEPS = QUERY_STEPS > 8 ? OWN_STEPS : 0;
constexpr bool IS_HELD = (OWN_STEPS <= 8 || LATENT) && KEY_BITS % 8 == 0;

// A team takes a query tile, a KV head, and every `splits`-th page. A sequence's queries for one KV head are numbered
// token by token, then head by head within the group; a tile is 16 of them (see gpu/step_buffer.py).
// With one split the result goes to `out`, otherwise to `merge`.
// Grid: (tiles * splits in blocks, KV heads).
KERNEL(128) attend(Heads heads, StepData step, float scale, const float *sink_logits, int splits, Partial *partials,
                   BufferView out) {
    let_next_kernel_start();
    const int item = (blockIdx.x * 4 + threadIdx.x / 32) / TEAM, lane = threadIdx.x % 32, quarter = lane % 4;
    const int split = item % splits, kv_head = blockIdx.y, group = heads.heads / heads.kv_heads;
    const int tile_index = step.query_tiles->x - item / splits;  // from 1; the longest first
    if (tile_index < 1) return;  // at once, which makes room for the next kernels
    const int4 tile = step.query_tiles[tile_index];
    const int first_position = step.rows[tile.x].position;
    const int last_row = min(tile.y + 15, tile.z - 1) / group;
    const int last_page = (first_position + last_row + keys_ahead(step.rows[tile.x], last_row)) / PAGE_TOKENS;
    if (split > last_page) return;
    const int *block_table = step.block_table + step.rows[tile.x].table;
    // A split may have no page inside the window. It still leaves an empty part for `merge`.
    const int oldest_page = WINDOW ? max(0, first_position + tile.y / group - WINDOW + 1) / PAGE_TOKENS : 0;
    const int first_page = WINDOW ? split + (oldest_page - split + splits - 1) / splits * splits : split;
    int page = block_table[table_column(min(first_page, last_page))];
    auto prefetch_own = [&] {
        UNROLL for (int first = 0; first < HEAD_PAGE_HALVES; first += 32 * TEAM * LINE_HALVES)
            if (const int at = first + threadIdx.x % (32 * TEAM) * LINE_HALVES; at < HEAD_PAGE_HALVES) prefetch(heads.keys(page, kv_head) + at);
    };
    auto prefetch_shared = [&] {  // with one split, a block's warps mostly read the same page
        UNROLL for (int first = 0; first < HEAD_PAGE_HALVES; first += 128 * LINE_HALVES)
            if (const int at = first + threadIdx.x * LINE_HALVES; at < HEAD_PAGE_HALVES) prefetch_nearby(heads.keys(page, kv_head) + at);
    };
    if (splits > 1) prefetch_own();
    wait_for_inputs();

    int rows[2], head_indices[2], positions[2], aheads[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int query = min(tile.y + half * 8 + lane / 4, tile.z - 1);
        rows[half] = tile.x + query / group, positions[half] = first_position + query / group;
        head_indices[half] = kv_head * group + query % group, aheads[half] = keys_ahead(step.rows[tile.x], query / group);
    }
    // Each lane's own: (upper, lower) of each step.
    __shared__ uint4 spare_queries[SPARE_STEPS + !SPARE_STEPS][128];
    uint4 held_queries[QUERY_STEPS - SPARE_STEPS + (QUERY_STEPS == SPARE_STEPS)];
    auto query = [&](int k) -> uint4 & { return k < SPARE_STEPS ? spare_queries[k][threadIdx.x] : held_queries[k - SPARE_STEPS]; };
    auto load_queries = [&](bool for_sinks) {
        UNROLL for (int k = 0; k < QUERY_STEPS; k++) {
            float4 v[2];
            UNROLL for (int half = 0; half < 2; half++) {
                const float *from = k < OWN_STEPS ? heads.query(rows[half], head_indices[half], for_sinks)
                                                  : heads.sketch(rows[half], head_indices[half], for_sinks);
                v[half] = ((const float4 *)from)[step_of(k % OWN_STEPS) * 4 + quarter];
            }
            query(k) = make_uint4(to_halves(v[0].x, v[0].y), to_halves(v[0].z, v[0].w), to_halves(v[1].x, v[1].y),
                                  to_halves(v[1].z, v[1].w));
        }
    };

    scale *= 1.44269504f;
    float sums[2 * VALUE_STEPS][4] = {}, peaks[2] = {-1e30f, -1e30f}, totals[2] = {};
    if (sink_logits && split == 0)
        UNROLL for (int half = 0; half < 2; half++) peaks[half] = sink_logits[head_indices[half]] * 1.44269504f, totals[half] = quarter == 0;
    int turn = 0;
    auto add_page = [&](const u16 *stored, int index, bool for_sinks) {
        // If they fit, all loads are issued before the first use: a page costs one trip to memory, not one per step.
        KeyPiece keys[2 * OWN_STEPS];
        ValuePiece values[2 * VALUE_STEPS];
        UNROLL for (int part = 0; part < 2 * OWN_STEPS * IS_HELD; part++) keys[part].load(stored, 2 * step_of(part / 2) + part % 2);
        UNROLL for (int part = 0; part < 2 * VALUE_STEPS * IS_HELD * !LATENT; part++) values[part].load(stored, 2 * step_of(0) + part);
        auto own_keys = [&](int part) {
            if (!IS_HELD) keys[0].load(stored, 2 * step_of(part / 2) + part % 2);
            return keys[IS_HELD * part].fragment();
        };
        auto own_values = [&](int part) {
            if (LATENT) return latent_fragment(own_keys(part & ~1), own_keys(part | 1), part % 2);
            if (!IS_HELD) values[part].load(stored, 2 * step_of(0) + part);
            return values[part].fragment();
        };

        float scores[4][4] = {};
        UNROLL for (int k = 0; k < QUERY_STEPS; k++) {
            const uint4 a = query(k);
            UNROLL for (int side = 0; side < 2; side++) {
                const uint4 b = own_keys(2 * k + side);
                mma(scores[2 * side], half_of(a, 0), half_of(a, 1), half_of(b, 0));
                mma(scores[2 * side + 1], half_of(a, 0), half_of(a, 1), half_of(b, 1));
            }
        }
        if (TEAM > 1) join_scores(scores, turn++);
        u32 weights[2][4];
        UNROLL for (int half = 0; half < 2; half++) {
            const int visible = positions[half] - index * PAGE_TOKENS - 2 * quarter;
            float peak = peaks[half];
            UNROLL for (int at = 0; at < 8; at++) {
                float &score = scores[at / 2][2 * half + at % 2];
                const int age = visible - (at / 2 * 8 + at % 2);
                const bool is_sink = SINKS && positions[half] - age < SINKS;
                const bool is_seen = for_sinks ? is_sink : !is_sink && (!WINDOW || age < WINDOW);
                score = age >= -aheads[half] && is_seen ? score * scale : MINUS_INFINITY;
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
            UNROLL for (int part = 0; part < 2 * VALUE_STEPS; part++)
                sums[part][2 * half] *= shrink, sums[part][2 * half + 1] *= shrink;
        }
        UNROLL for (int part = 0; part < 2 * VALUE_STEPS; part++)
            mma_twice(sums[part], make_uint4(weights[0][0], weights[0][1], weights[0][2], weights[0][3]),
                      make_uint4(weights[1][0], weights[1][1], weights[1][2], weights[1][3]), own_values(part));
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
            if (splits == 1) prefetch_shared();
            else if (KEY_BITS || !IS_HELD || TEAM > 1) prefetch_own();  // beside whole F16 pages in flight, it only costs
        }
        add_page(stored, index, false);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float total = quad_sum(totals[half]), inverse = 1 / total;
        if (tile.y + half * 8 + lane / 4 >= tile.z) continue;
        Partial *partial = partials + ((u64)rows[half] * heads.heads + head_indices[half]) * splits + split;
        if (splits > 1 && quarter == 0 && step_of(0) == 0) partial->peak = peaks[half], partial->total = total;
        UNROLL for (int part = 0; part < 2 * VALUE_STEPS; part++) {
            const int dimension = 16 * step_of(0) + (LATENT ? part / 2 * 16 + 4 * quarter + part % 2 * 2 : part * 8 + 2 * quarter);
            const float first = sums[part][2 * half], second = sums[part][2 * half + 1];
            if (splits > 1) *(float2 *)(partial->sums + dimension) = make_float2(first, second);
            else out.store_two(rows[half], head_indices[half] * VALUE_SIZE + dimension, first * inverse, second * inverse);
        }
    }
}

// Joins the splits of one head of one row. Each warp joins its share, then the first joins theirs. Grid: (heads, rows).
constexpr int MERGE_WARPS = 8;
KERNEL(MERGE_WARPS * 32) merge(const Partial *partials, int splits, StepData step, BufferView out) {
    let_next_kernel_start();
    constexpr int PARTS = (VALUE_SIZE + 31) / 32;
    const int row = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Row &own = step.rows[row];
    const int used = row < step.sizes->rows ? min(splits, (own.position + keys_ahead(own, 0)) / PAGE_TOKENS + 1) : 0;
    wait_for_inputs();
    if (!used) return;
    partials += ((u64)row * gridDim.x + blockIdx.x) * splits;

    float sums[PARTS] = {}, peak = -1e30f, total = 0;
    auto join = [&](const Partial &other) {
        const float joint = fmaxf(peak, other.peak), mine = exp2f(peak - joint), theirs = exp2f(other.peak - joint);
        peak = joint, total = total * mine + other.total * theirs;
        UNROLL for (int part = 0; part < PARTS; part++)
            sums[part] = sums[part] * mine + other.sums[min(part * 32 + lane, VALUE_SIZE - 1)] * theirs;
    };
    _Pragma("unroll 4") for (int split = warp; split < used; split += MERGE_WARPS) join(partials[split]);

    __shared__ Partial shares[MERGE_WARPS];
    if (lane == 0) shares[warp].peak = peak, shares[warp].total = total;
    UNROLL for (int part = 0; part < PARTS; part++)
        if (part * 32 + lane < VALUE_SIZE) shares[warp].sums[part * 32 + lane] = sums[part];
    __syncthreads();
    if (warp) return;
    UNROLL for (int other = 1; other < MERGE_WARPS; other++) join(shares[other]);
#if KEY_BITS
    hadamard(sums), flip_signs(sums, 0);
#endif
    UNROLL for (int part = 0; part < PARTS; part++)
        if (part * 32 + lane < VALUE_SIZE) out.store(row, blockIdx.x * VALUE_SIZE + part * 32 + lane, sums[part] / total);
}
