// Chooses a row's experts. Compiled for each Route: see sources.py.

constexpr int ROUTES_WIDTH = 2 * USED + GATES_SHARED;  // see Route in ops.py
enum { SOFTMAX, SIGMOID, ROOT_OF_SOFTPLUS };  // values of SCORE
constexpr int HELD_SCORES = (EXPERTS + 31) / 32;

struct Router {
    const float *scores, *bias, *table;
    float scale;
};

// For a warp, with a lane for each group of experts. Whether this lane's group is among the USED_GROUPS best.
template <typename Merit> DEVICE bool is_among_best_groups(Merit merit_of) {
    const int lane = threadIdx.x % 32, first = min(lane, GROUPS - 1) * (EXPERTS / GROUPS);
    float best = -3e38f, second = best;
    for (int expert = first; expert < first + EXPERTS / GROUPS; expert++) {
        const float merit = merit_of(expert);
        second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
    }
    const float own = HAS_BIAS ? best + second : best;
    int rank = 0;
    for (int group = 0; group < GROUPS; group++) {
        const float other = __shfl_sync(WHOLE_WARP, own, group);
        rank += other > own || (other == own && group < lane);
    }
    return rank < USED_GROUPS;
}

// For a warp. Gives every lane the highest peak, with its expert. The lower wins a tie.
DEVICE void keep_best(float &peak, int &expert) {
#if __CUDA_ARCH__ >= 800
    auto flipped = [](int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };  // orders floats as integers, and back
    const int own = flipped(__float_as_uint(peak + 0.0f)), best = __reduce_max_sync(WHOLE_WARP, own);
    expert = -__reduce_max_sync(WHOLE_WARP, own == best ? -expert : -EXPERTS), peak = __int_as_float(flipped(best));
#else
    UNROLL for (int distance = 16; distance; distance /= 2) {
        const float other_peak = __shfl_xor_sync(WHOLE_WARP, peak, distance);
        const int other = __shfl_xor_sync(WHOLE_WARP, expert, distance);
        if (other_peak > peak || (other_peak == peak && other < expert)) peak = other_peak, expert = other;
    }
#endif
}

// For a warp. Gives USED different experts whatever the scores are. A NaN spoils the shares, and so is reported.
// `routes` is the row's own.
DEVICE void route_row(Router router, StepData step, u64 row, float *routes) {
    // Past the L1 cache, for a kernel that does not wait for the one before it.
    auto score_of = [&](int expert) { return __ldcg(router.scores + row * (EXPERTS + GATES_SHARED) + expert); };
    const int lane = threadIdx.x % 32;
    const float taken = __int_as_float(0xff800000), lowest = -3e38f;
    float scores[HELD_SCORES], poison = 0, top = lowest, total = 0;
    UNROLL for (int part = 0; part < HELD_SCORES; part++) {
        scores[part] = part * 32 + lane < EXPERTS ? score_of(part * 32 + lane) : taken;
        if (scores[part] != scores[part]) poison = scores[part];
        top = fmaxf(top, scores[part]);
    }
    constexpr bool NEEDS_TOTAL = SCORE == SOFTMAX && (HAS_BIAS || HAS_TABLE || !NORMALIZES);  // otherwise it cancels
    if (NEEDS_TOTAL) {
        top = warp_max(top);
        UNROLL for (int part = 0; part < HELD_SCORES; part++) total += __expf(scores[part] - top);
        total = warp_sum(total);
    }
    auto p_of = [&](float score) {
        return SCORE == SOFTMAX ? __expf(score - top) / (NEEDS_TOTAL ? total : 1) : SCORE == SIGMOID ? sigmoid(score) : sqrtf(softplus(score));
    };
    auto merit = [&](float score, int expert) {
        float times = 0;
        UNROLL for (int rank = 0; HAS_TABLE && rank < USED; rank++) times += router.table[(u64)step.rows[row].token * USED + rank] == expert;
        return HAS_TABLE ? times : fmaxf(HAS_BIAS ? p_of(score) + router.bias[expert] : score, lowest);
    };
    const int is_used = GROUPS == 1 || is_among_best_groups([&](int expert) { return merit(score_of(expert), expert); });
    UNROLL for (int part = 0; part < HELD_SCORES; part++) {
        const int expert = part * 32 + lane;
        const bool competes = GROUPS == 1 || __shfl_sync(WHOLE_WARP, is_used, min(expert, EXPERTS - 1) / (EXPERTS / GROUPS));
        scores[part] = expert < EXPERTS && competes ? merit(scores[part], expert) : taken;
    }
    float own_score = 0, times = 1;
    for (int rank = 0; rank < USED; rank++) {
        float peak = scores[0];
        int expert = lane;
        UNROLL for (int part = 1; part < HELD_SCORES; part++)
            if (scores[part] > peak) peak = scores[part], expert = part * 32 + lane;
        keep_best(peak, expert);
        UNROLL for (int part = 0; part < HELD_SCORES; part++)
            if (part * 32 + lane == expert) scores[part] = taken;
        if (rank == 0 && !NEEDS_TOTAL) top = peak;
        if (lane == rank) routes[2 * rank] = expert, own_score = HAS_BIAS || HAS_TABLE ? score_of(expert) : peak;
        if (HAS_TABLE && lane == rank) times = peak;
    }
    const float share = lane < USED ? times * p_of(own_score) : 0, sum = warp_sum(share + poison);
    if (lane < USED) routes[2 * lane + 1] = router.scale * share / (NORMALIZES ? sum + 1e-20f : 1 + 0 * sum);
    if (GATES_SHARED && lane == 0) routes[2 * USED] = sigmoid(score_of(EXPERTS));
}
