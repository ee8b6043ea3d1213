// RoPE with the cache write. Compiled for each shape: see sources.py.

struct Rope {
    const double *turns;  // each pair's revolutions per position
    const int *axes;      // each pair's, with M-RoPE
    int pairs, half_split, original_context;
    float magnitude, temperature;

    // (cosine, sine), times the magnitude.
    MEMBER float2 turn(int pair, int position) const {
        const double revolutions = position * turns[pair];  // a float would lose the phase at long contexts
        float sine, cosine;
        sincospif(2 * (float)(revolutions - floor(revolutions)), &sine, &cosine);
        return make_float2(cosine * magnitude, sine * magnitude);
    }
};
DEVICE float2 turned(float a, float b, float2 turn) { return make_float2(a * turn.x - b * turn.y, a * turn.y + b * turn.x); }

#if KEY_BITS
// For a warp. Rotates a head. Queries stay where they are; keys and values go into the cache.
DEVICE void encode(Heads heads, StepData step, int row, int index) {
    const int lane = threadIdx.x % 32;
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
    const int token = step.rows[row].position % PAGE_TOKENS;
    u16 *page = heads.keys(page_of(step, row), (index - heads.heads) % heads.kv_heads);
    rotate_from(heads.head(row, index));
    if (index >= heads.heads + heads.kv_heads) return Values::store(page, token, x);
    Keys::store(page, token, x);
    if (HAS_SKETCH) rotate(x, 1), Sketch::store(page, token, x);
}
#endif

#if LATENT
// See RopeAndCacheLatent. `heads.qkv` is its `out`. A warp does a head, and one more does the key.
// Grid: (heads and the key in fours, rows).
KERNEL(128) rope(Heads heads, StepData step, Rope rope, const float *queries, int plain_size, const float *compressed,
                 const float *norm, float epsilon, float *plain) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, index = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (row >= step.sizes->rows || index > heads.heads) return;
    const int position = step.rows[row].position, token = position % PAGE_TOKENS;
    auto turned_pair = [&](const float *from, int pair) { return turned(from[2 * pair], from[2 * pair + 1], rope.turn(pair, position)); };
    if (index < heads.heads) {
        const u64 head = (u64)row * heads.heads + index;
        queries += head * (plain_size + HEAD_SIZE - LATENT);
        for (int at = lane; at < plain_size; at += 32) plain[head * plain_size + at] = queries[at];
        for (int pair = lane; pair < rope.pairs; pair += 32)
            ((float2 *)(heads.head(row, index) + LATENT))[pair] = turned_pair(queries + plain_size, pair);
        return;
    }
    compressed += (u64)row * HEAD_SIZE;
    u16 *keys = heads.keys(page_of(step, row), 0);
    float x[LATENT / 32], squares = 0;
    UNROLL for (int run = 0; run < LATENT / 32; run++) x[run] = compressed[run * 32 + lane], squares += x[run] * x[run];
    const float scale = rsqrtf(warp_sum(squares) / LATENT + epsilon);
    // What is beyond F16 makes the turned part NaN, which is reported. The latent is a value too, and must stay finite.
    float poison = 0;
    UNROLL for (int run = 0; run < LATENT / 32; run++) {
        const float normed = x[run] * scale * norm[run * 32 + lane];
        const bool fits = fabsf(normed) < F16_OVERFLOW;
        keys[key_index(token, run * 32 + lane)] = to_half(fits ? normed : 0);
        if (!fits) poison = NOT_A_NUMBER;
    }
    poison = warp_sum(poison);
    for (int pair = lane; pair < rope.pairs; pair += 32) {
        const float2 two = turned_pair(compressed + LATENT, pair);
        const bool fits = fabsf(two.x) < F16_OVERFLOW && fabsf(two.y) < F16_OVERFLOW;
        *(u32 *)(keys + key_index(token, LATENT + 2 * pair)) = to_halves(fits ? two.x + poison : NOT_A_NUMBER, two.y);
    }
}
#else
// Grid: (heads of Q, K and V in fours, rows). A warp does a head.
// With `for_sinks`, it only writes the sinks' queries.
KERNEL(128) rope(Heads heads, StepData step, Rope rope, const float *query_norm, const float *key_norm, float epsilon,
                 int norms_values, int for_sinks) {
    let_next_kernel_start();
    constexpr int PARTS = (HEAD_SIZE / 2 + 31) / 32;
    const int row = blockIdx.y, index = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
    const bool is_query = index < heads.heads, is_value = index >= heads.heads + heads.kv_heads;
    const float *norm = is_value ? nullptr : is_query ? query_norm : key_norm;
    if (row >= step.sizes->rows || index >= (for_sinks ? heads.heads : heads.row_heads)) return wait_for_inputs();
    const int position = for_sinks ? min(step.rows[row].position, LAST_PLACE) : step.rows[row].position;
    const int page = page_of(step, row), pairs = rope.pairs;
    const float warmth = is_query && rope.temperature ? 1 + rope.temperature * log1pf(step.rows[row].position / rope.original_context) : 1;

    // A lane takes pairs; those past the rotated ones turn by nothing.
    int at[PARTS][2];
    float2 turns[PARTS];
    float weights[PARTS][2], x[PARTS][2], squares = 0;
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int pair = min(part * 32 + lane, HEAD_SIZE / 2 - 1);
        const bool is_split = rope.half_split && pair < pairs;
        at[part][0] = is_split ? pair : 2 * pair, at[part][1] = at[part][0] + (is_split ? pairs : 1);
        const int place = HAS_AXES && pair < pairs ? step.rows[row].places[rope.axes[pair]] : position;
        turns[part] = pair < pairs && !is_value ? rope.turn(pair, place) : make_float2(1, 0);
        UNROLL for (int side = 0; side < 2; side++) weights[part][side] = norm ? norm[at[part][side]] : 1;
    }
    wait_for_inputs();

    float *head = heads.head(row, index);
    UNROLL for (int part = 0; part < PARTS; part++)
        UNROLL for (int side = 0; side < 2; side++) {
            x[part][side] = part * 32 + lane < HEAD_SIZE / 2 ? head[at[part][side]] : 0;
            squares += x[part][side] * x[part][side];
        }
    const float scale = norm || (is_value && norms_values) ? warmth * rsqrtf(warp_sum(squares) / HEAD_SIZE + epsilon) : warmth;
    // A key or a value beyond F16 makes the key NaN, which is reported. The value must stay finite, since the page's
    // next owner multiplies what is left in it by zero.
    float poison = 0;
    if (!is_query && !is_value) {
        const float *value = heads.head(row, index + heads.kv_heads);
        const float limit = norms_values ? 1e17f : F16_OVERFLOW;  // the norm's sum of squares must not overflow
        UNROLL for (int at = 0; at < HEAD_SIZE; at += 32)
            if (at + lane < HEAD_SIZE && !(fabsf(value[at + lane]) < limit)) poison = NOT_A_NUMBER;
    }
    u16 *keys = heads.keys(page, is_query ? 0 : (index - heads.heads) % heads.kv_heads);
    UNROLL for (int part = 0; part < PARTS; part++) {
        if (part * 32 + lane >= HEAD_SIZE / 2) break;
        const float a = x[part][0] * scale * weights[part][0], b = x[part][1] * scale * weights[part][1];
        const float2 two = turned(a, b, turns[part]);
        UNROLL for (int side = 0; side < 2; side++) {
            const float one = side ? two.y : two.x, checked = fabsf(one) < F16_OVERFLOW ? one + poison : NOT_A_NUMBER;
            const u16 half = to_half(is_value && checked != checked ? 0 : checked);
            const int token = position % PAGE_TOKENS, dimension = at[part][side];
            if (is_query || KEY_BITS) heads.query(row, index, SINKS && for_sinks)[dimension] = checked;
            else keys[is_value ? HEAD_HALVES + value_index(token, dimension) : key_index(token, dimension)] = half;
        }
    }
#if KEY_BITS
    __syncwarp();
    if (!for_sinks) encode(heads, step, row, index);
#endif
}
#endif
