// Each row's best logits, in the layout of sampling/top_k.py, or the token that is drawn from them. Compiled with its LEAST and MOST.
//
// Each thread finds the maximum of its share. The LEAST-th best of those bounds the list from below: at least LEAST
// logits reach it, and seldom many more.

constexpr int THREADS = 1024;

// How many of the values beat the one at `index`. The lower id wins a tie.
DEVICE int rank_of(const float *values, const int *ids, int count, int index) {
    int rank = 0;
    _Pragma("unroll 16") for (int other = 0; other < count; other++)
        rank += values[other] > values[index] | (values[other] == values[index] & (ids ? ids[other] < ids[index] : other < index));
    return rank;
}

struct List {
    float values[MOST];
    int tokens[MOST], count;  // above MOST, there is no list
    bool is_sound;            // no logit is NaN or infinitely large
};

// For a block. The best come first.
DEVICE void list_best(const float *logits, int width, List &list) {
    __shared__ float peaks[THREADS / 4], bound;
    __shared__ int owners[THREADS], owner_count;
    if (threadIdx.x == 0) list.count = owner_count = 0, list.is_sound = true;
    float peak = -3e38f;
    bool is_sound = true;
    for (int first = threadIdx.x; first < width; first += 40 * THREADS) {
        float values[40];  // all are asked for before the first is used
        UNROLL for (int at = 0; at < 40; at++) values[at] = first + at * THREADS < width ? logits[first + at * THREADS] : -3e38f;
        UNROLL for (const float value : values) peak = fmaxf(peak, value), is_sound &= value < 3e38f;
    }
    const float shared_peak = quad_max(peak);  // fewer, larger shares are quicker to rank
    if (threadIdx.x % 4 == 0) peaks[threadIdx.x / 4] = shared_peak;
    __syncthreads();
    if (threadIdx.x < THREADS / 4 && rank_of(peaks, nullptr, THREADS / 4, threadIdx.x) == LEAST - 1) bound = peaks[threadIdx.x];
    if (!is_sound) list.is_sound = false;
    __syncthreads();
    if (peak >= bound) owners[atomicAdd(&owner_count, 1)] = threadIdx.x;
    __syncthreads();
    const int share = (width + THREADS - 1) / THREADS;  // all threads search the shares that reach the bound
    for (int first = threadIdx.x; first < owner_count * share; first += 16 * THREADS) {
        auto token_of = [&](int at) { return (first + at * THREADS) % share * THREADS + owners[(first + at * THREADS) / share]; };
        u32 found = 0;
        UNROLL for (int at = 0; at < 16; at++) {
            const int token = first + at * THREADS < owner_count * share ? token_of(at) : width;
            found |= (u32)(logits[min(token, width - 1)] >= bound & token < width) << at;
        }
        for (; found; found &= found - 1) {
            const int token = token_of(__popc((found & -found) - 1)), at = atomicAdd(&list.count, 1);
            if (at < MOST) list.tokens[at] = token, list.values[at] = logits[token];
        }
    }
    __syncthreads();
    const bool is_listed = list.count <= MOST && threadIdx.x < list.count;
    const int own = is_listed ? threadIdx.x : 0, token = list.tokens[own], rank = is_listed ? rank_of(list.values, list.tokens, list.count, own) : 0;
    const float value = list.values[own];
    __syncthreads();
    if (is_listed) list.tokens[rank] = token, list.values[rank] = value;
    __syncthreads();
}

// A block does a row.
KERNEL(THREADS, 1) top_k(const float *logits, int width, int *table) {
    let_next_kernel_start();
    wait_for_inputs();
    __shared__ List list;
    list_best(logits + (u64)blockIdx.x * width, width, list);
    table += blockIdx.x * 2 * (1 + MOST);
    const int listed = list.count <= MOST && list.is_sound ? list.count : 0;  // the host must see a NaN
    if (threadIdx.x == 0) table[0] = listed;
    if (threadIdx.x < listed) table[1 + threadIdx.x] = list.tokens[threadIdx.x], ((float *)table)[2 + MOST + threadIdx.x] = list.values[threadIdx.x];
}

// For a block, when too many logits are equal for `list_best`. It reads the whole row for each, but is seldom needed.
DEVICE void list_one_by_one(const float *logits, int width, int wanted, List &list) {
    __shared__ float values[THREADS];
    __shared__ int tokens[THREADS];
    auto is_before = [](float value, int token, float other_value, int other) { return value > other_value || (value == other_value && token < other); };
    for (int rank = 0; rank < wanted; rank++) {
        float best = -3e38f;
        int own = width;
        for (int token = threadIdx.x; token < width; token += THREADS)
            if (logits[token] > best && (!rank || is_before(list.values[rank - 1], list.tokens[rank - 1], logits[token], token))) best = logits[token], own = token;
        values[threadIdx.x] = best, tokens[threadIdx.x] = own;
        __syncthreads();
        if (threadIdx.x == 0) {
            for (int other = 1; other < THREADS; other++)
                if (is_before(values[other], tokens[other], best, own)) best = values[other], own = tokens[other];
            list.values[rank] = best, list.tokens[rank] = own;
            if (!rank || own < width) list.count = rank + (own < width);
        }
        __syncthreads();
    }
}

// See sampling/on_device.py.
struct Draw {
    u64 seed;
    double temperature, top_p, least_gap;
    long long top_k;
};

// As `uniform` in sampling/sampler.py.
DEVICE double uniform(u64 seed, int position) {
    auto mix = [](u64 state) {
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9ull;
        state = (state ^ state >> 27) * 0x94D049BB133111EBull;
        return state ^ state >> 31;
    };
    return (mix(mix(seed) + (position + 1) * 0x9E3779B97F4A7C15ull) >> 11) * 0x1p-53;
}

// Draws as `Sampler` does, and moves the row on to its next token. So it must be a step's last kernel. A block does a row.
KERNEL(THREADS, 1) draw(const float *logits, int width, const Draw *draws, const StepSizes *sizes, Row *rows, int *drawn) {
    wait_for_inputs();
    if (blockIdx.x >= sizes->outputs) return;
    __shared__ List list;
    __shared__ double plain[LEAST], tempered[LEAST];
    const Draw own = draws[blockIdx.x];
    Row &row = rows[blockIdx.x];
    const double point = uniform(own.seed, row.position + 1);
    logits += (u64)blockIdx.x * width;
    list_best(logits, width, list);
    if (list.is_sound && list.count > MOST) list_one_by_one(logits, width, own.top_k, list);
    int count = list.is_sound ? min(list.count, (int)own.top_k) : 0, chosen = 0;
    auto gap = [&](int rank) { return (double)list.values[rank] - list.values[0]; };
    if (const int rank = threadIdx.x % (THREADS / 2); count > 1 && rank < count) {
        if (threadIdx.x == rank) plain[rank] = exp(gap(rank));
        else tempered[rank] = gap(rank) >= own.least_gap ? exp(gap(rank) / own.temperature) : 0;
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;
    // Each lane adds up its own first ranks, in the host's order. Counting the sums below a bound then finds a rank.
    auto count_below = [&](const double *weights, double share, bool or_equal) {
        double sums[(LEAST + 31) / 32] = {}, total = 0;
        _Pragma("unroll 8") for (int rank = 0; rank < count; rank++) {
            total += weights[rank];
            UNROLL for (int part = 0; part < (LEAST + 31) / 32; part++)
                if (rank <= part * 32 + threadIdx.x) sums[part] = total;
        }
        float below = 0;
        UNROLL for (const double sum : sums) below += or_equal ? sum <= share * total : sum < share * total;
        return min((int)warp_sum(below), count - 1);
    };
    if (count > 1 && own.top_p < 1) count = count_below(plain, own.top_p, false) + 1;
    if (count > 1) chosen = count_below(tempered, point, true);
    if (threadIdx.x) return;
    drawn[blockIdx.x] = count ? list.tokens[chosen] : -1;
    row.token = count ? list.tokens[chosen] : 0, row.position++;
    UNROLL for (int &place : row.places) place++;
}
