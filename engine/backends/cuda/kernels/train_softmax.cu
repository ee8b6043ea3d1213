// Attention's softmax for training, between cuBLAS's products. A warp takes one query of one head.
// Grid: (queries over 8, heads). Scores and all else are [heads, queries, stride].

struct Scores {
    const float *scores;
    const int *positions;
    View log_totals;
    int first_query, queries, first_key, keys, stride, window;  // the firsts are rows of the micro-batch
    float scale;
};

#define FIND_QUERY                                                                              \
    const int query = blockIdx.x * 8 + threadIdx.x / 32, row = op.first_query + query;         \
    if (query >= op.queries) return;                                                            \
    const u64 start = ((u64)blockIdx.y * op.queries + query) * op.stride;                       \
    const int newest = row - op.first_key;                                                      \
    const int oldest = newest - (op.window ? min(op.positions[row], op.window - 1) : op.positions[row]); \
    float *log_total = op.log_totals.cell(row) + blockIdx.y

#define FOR_KEYS(from, end) _Pragma("unroll 2") for (int at = (from) / VECTOR * VECTOR + threadIdx.x % 32 * VECTOR; at < (end); at += 32 * VECTOR)
#define IS_SEEN(i) (oldest <= at + i && at + i <= newest)
#define LOAD(array) (*(const Floats *)(array + start + at))

KERNEL(256) softmax(Scores op, Operand *shares) {
    FIND_QUERY;
    float peak = -1e30f, total = 0;
    FOR_KEYS(oldest, newest + 1) {
        const Floats scores = LOAD(op.scores);
        float top = peak;
        EACH(i) if (IS_SEEN(i)) top = fmaxf(top, op.scale * scores.v[i]);
        total *= __expf(peak - top), peak = top;
        EACH(i) if (IS_SEEN(i)) total += __expf(op.scale * scores.v[i] - peak);
    }
    const float top = warp_max(peak), whole = top + logf(warp_sum(total * __expf(peak - top)));
    if (threadIdx.x % 32 == 0) *log_total = whole;
    FOR_KEYS(0, op.keys) {
        const Floats scores = LOAD(op.scores);
        Operands<VECTOR> out;
        EACH(i) out.v[i] = to_operand(IS_SEEN(i) ? __expf(op.scale * scores.v[i] - whole) : 0);
        *(Operands<VECTOR> *)(shares + start + at) = out;
    }
}

// Gives the shares again, and the gradients of q . k.
KERNEL(256) softmax_backward(Scores op, const float *d_shares, Operand *shares, Operand *d_scores) {
    FIND_QUERY;
    const float whole = *log_total;
    float along = 0;
    FOR_KEYS(oldest, newest + 1) {
        const Floats scores = LOAD(op.scores), slopes = LOAD(d_shares);
        EACH(i) if (IS_SEEN(i)) along += __expf(op.scale * scores.v[i] - whole) * slopes.v[i];
    }
    along = warp_sum(along);
    FOR_KEYS(0, op.keys) {
        const Floats scores = LOAD(op.scores), slopes = LOAD(d_shares);
        Operands<VECTOR> out, gradient;
        EACH(i) {
            const float share = __expf(op.scale * scores.v[i] - whole);
            out.v[i] = to_operand(IS_SEEN(i) ? share : 0);
            gradient.v[i] = to_operand(IS_SEEN(i) ? op.scale * share * (slopes.v[i] - along) : 0);
        }
        *(Operands<VECTOR> *)(shares + start + at) = out, *(Operands<VECTOR> *)(d_scores + start + at) = gradient;
    }
}
