// The gated delta rule for training, in the sweeps that cpu/kernels/train_delta_rule.c explains.
// Grid: (sequences, heads). A thread holds one column or row of a SIZE x SIZE matrix in its registers.

constexpr int THREADS = (SIZE + 31) / 32 * 32;

struct DeltaRuleOp {
    View q, k, v, b, a, out, errors, dy, dq, dk, dv, db, da;
    const float *decay, *bias;
    const int *first_rows, *counts;

    MEMBER float rate(int row) const { return sigmoid(b.cell(row)[blockIdx.y]); }
    MEMBER float kept(int row) const { return expf(decay[blockIdx.y] * softplus(a.cell(row)[blockIdx.y] + bias[blockIdx.y])); }
};

DEVICE float own(View view, int row) { return threadIdx.x < SIZE ? view.cell(row, blockIdx.y)[threadIdx.x] : 0; }
DEVICE void set(View view, int row, float x) {
    if (threadIdx.x < SIZE) view.cell(row, blockIdx.y)[threadIdx.x] = x;
}

struct Strip {
    float values[SIZE] = {};

    // values = kept * values + along * across; gives probe . values.
    MEMBER float update(float kept, const float *along, float across, const float *probe) {
        float sums[4] = {};
        UNROLL for (int at = 0; at < SIZE; at++) {
            values[at] = values[at] * kept + along[at] * across;
            sums[at % 4] += probe[at] * values[at];
        }
        return sums[0] + sums[1] + sums[2] + sums[3];
    }
};

// Shows every thread a row of up to three views.
struct Shown {
    float rows[3][THREADS];

    MEMBER void take(int row, View first, View second, View third) {
        const float values[3] = {own(first, row), own(second, row), own(third, row)};
        __syncthreads();
        UNROLL for (int at = 0; at < 3; at++) rows[at][threadIdx.x] = values[at];
        __syncthreads();
    }
};

KERNEL(THREADS) delta_rule(DeltaRuleOp op) {
    __shared__ Shown shown;
    const float *q = shown.rows[0], *k = shown.rows[1];
    Strip column;
    for (int row = op.first_rows[blockIdx.x], end = row + op.counts[blockIdx.x]; row < end; row++) {
        shown.take(row, op.q, op.k, op.v);
        const float error = shown.rows[2][threadIdx.x] - column.update(op.kept(row), k, 0, k);
        set(op.errors, row, error), set(op.out, row, column.update(1, k, op.rate(row) * error, q));
    }
}

KERNEL(THREADS) delta_rule_backward(DeltaRuleOp op) {
    __shared__ Shown shown;
    const int head = blockIdx.y, first = op.first_rows[blockIdx.x], last = first + op.counts[blockIdx.x] - 1;
    Strip strip;
    for (int row = last; row >= first; row--) {  // G's columns
        shown.take(row, op.q, op.k, op.dy);
        const float *q = shown.rows[0], *k = shown.rows[1], kept = row < last ? op.kept(row + 1) : 0;
        const float dv = op.rate(row) * strip.update(kept, q, shown.rows[2][threadIdx.x], k);
        set(op.dv, row, dv), strip.update(1, k, -dv, k);
        const float along = block_sum(dv * own(op.errors, row));
        if (threadIdx.x == 0) op.db.cell(row)[head] = (1 - op.rate(row)) * along;
    }
    const float *dy = shown.rows[0], *errors = shown.rows[1], *dv = shown.rows[2];
    strip = {};
    for (int row = last; row >= first; row--) {  // G's rows
        shown.take(row, op.dy, op.errors, op.dv);
        set(op.dk, row, op.rate(row) * strip.update(row < last ? op.kept(row + 1) : 0, dy, own(op.q, row), errors));
        strip.update(1, dv, -own(op.k, row), dv);
    }
    strip = {};
    double d_log_kept = 0;
    for (int row = first; row <= last; row++) {  // M's rows
        shown.take(row, op.dy, op.errors, op.dv);
        const float k = own(op.k, row), dk = own(op.dk, row), more = -strip.update(op.kept(row), dv, 0, dv);
        const float dq = strip.update(1, errors, op.rate(row) * k, dy);
        set(op.dq, row, dq), set(op.dk, row, dk + more);
        if (threadIdx.x == 0) op.da.cell(row)[head] = d_log_kept * op.decay[head] * sigmoid(op.a.cell(row)[head] + op.bias[head]);
        d_log_kept += block_sum(k * (dk - more) - own(op.q, row) * dq);
    }
}
