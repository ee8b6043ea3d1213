// Gated DeltaNet, in three kernels. See recurrent.cuh. Also compiled with IS_GROUPED, GATES_BY_SIGMOID and HAS_KEPT:
// see DeltaNet in ops.py.

constexpr int HEAD_SIZE = KEY_SIZE, CONV_HEADS = 2 * KEY_HEADS + VALUE_HEADS;
constexpr int RUN = IS_GROUPED ? VALUE_HEADS / KEY_HEADS : VALUE_HEADS;  // value heads whose b and a lie together

// A warp does a head of a row, and works out a value head's (share kept, rate of change). Grid: (heads in fours, rows).
KERNEL(128) convolve(const float *x, const float *slots, StepData step, const float4 *taps, const float *decay,
                     const float *bias, float epsilon, float *convolved, float2 *gates) {
    let_next_kernel_start();
    const int row = blockIdx.y, head = blockIdx.x * 4 + threadIdx.x / 32, value_head = head - 2 * KEY_HEADS;
    if (row >= step.sizes->rows || head >= CONV_HEADS) return wait_for_inputs();
    const int4 sequence = sequence_of(step, row);
    float4 weights[PARTS];
    FOR_HEAD(part, at) weights[part] = taps[head * HEAD_SIZE + at];
    wait_for_inputs();

    float values[PARTS], squares = 0;
    FOR_HEAD(part, at) {
        values[part] = silu(convolution(x, slots, sequence, row, head * HEAD_SIZE + at, weights[part]));
        squares += values[part] * values[part];
    }
    const float scale = value_head < 0 ? rsqrtf(warp_sum(squares) + epsilon) : 1;
    FOR_HEAD(part, at) convolved[(u64)row * CHANNELS + head * HEAD_SIZE + at] = values[part] * scale;
    if (value_head >= 0 && threadIdx.x % 32 == 0) {
        const float *b = x + (u64)row * X_WIDTH + CHANNELS + OUT_WIDTH + value_head / RUN * RUN + value_head;
        const float kept = HAS_KEPT ? 1 : expf(decay[value_head] * softplus(b[RUN] + bias[value_head]));
        gates[row * VALUE_HEADS + value_head] = make_float2(kept, sigmoid(*b));
    }
}

// Grid: (OUT_WIDTH / COLUMNS in fours, sequences).
KERNEL(128) delta_rule(const float *convolved, const float2 *gates, const float *kept_of_keys, float *slots, StepData step,
                       float *recalled) {
    let_next_kernel_start();
    if (blockIdx.y >= step.sizes->sequences) return wait_for_inputs();
    const int4 sequence = sequence_of(step, step.first_rows[blockIdx.y]);
    const int first = (blockIdx.x * 4 + threadIdx.x / 32) * COLUMNS, head = first / HEAD_SIZE;
    wait_for_inputs();
    struct DeltaToken : Token {
        float kept[HAS_KEPT ? PARTS : 1];
    };
    auto fetch = [&](int row) {
        const float *values = convolved + (u64)row * CHANNELS, *q = values + (IS_GROUPED ? head / RUN : head % KEY_HEADS) * HEAD_SIZE;
        DeltaToken token = {};
        if (HAS_KEPT) FOR_HEAD(part, at) token.kept[HAS_KEPT ? part : 0] = kept_of_keys[(u64)row * OUT_WIDTH + head * HEAD_SIZE + at];
        FOR_HEAD(part, at) token.q[part] = q[at], token.k[part] = q[KEY_HEADS * HEAD_SIZE + at];
        token.v = *(const float4 *)(values + 2 * KEY_HEADS * HEAD_SIZE + first);
        token.gates = gates[row * VALUE_HEADS + head];
        return token;
    };
    scan(slots, sequence, first, fetch, [&](const DeltaToken &token, int row, float (&held)[COLUMNS][PARTS]) {
        const float v[COLUMNS] = {token.v.x, token.v.y, token.v.z, token.v.w}, kept = token.gates.x;
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            float known = 0, out = 0;
            UNROLL for (int part = 0; HAS_KEPT && part < PARTS; part++) held[column][part] *= token.kept[part];
            UNROLL for (int part = 0; part < PARTS; part++) known += held[column][part] * token.k[part];
            const float change = token.gates.y * (v[column] - kept * warp_sum(known));
            UNROLL for (int part = 0; part < PARTS; part++) {
                held[column][part] = kept * held[column][part] + change * token.k[part];
                out += held[column][part] * token.q[part];
            }
            out = warp_sum(out) * rsqrtf(HEAD_SIZE);
            if (threadIdx.x % 32 == 0) recalled[(u64)row * OUT_WIDTH + first + column] = out;
        }
    });
}

// Norms and gates the result, and keeps the convolution's inputs. Grid: as for `convolve`.
KERNEL(128) finish(const float *x, const float *recalled, float *slots, StepData step, const float *norm, float epsilon,
                   BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, head = blockIdx.x * 4 + threadIdx.x / 32;
    if (row >= step.sizes->rows || head >= CONV_HEADS) return;
    const int4 sequence = sequence_of(step, row);
    if (row == sequence.x + sequence.y - 1)
        FOR_HEAD(part, at) keep_inputs(x, slots, sequence, head * HEAD_SIZE + at);
    if (head >= VALUE_HEADS) return;
    const float *z = x + (u64)row * X_WIDTH + CHANNELS + head * HEAD_SIZE;
    recalled += (u64)row * OUT_WIDTH + head * HEAD_SIZE;
    float squares = 0;
    FOR_HEAD(part, at) squares += recalled[at] * recalled[at];
    const float scale = rsqrtf(warp_sum(squares) / HEAD_SIZE + epsilon);
    FOR_HEAD(part, at) out.store(row, head * HEAD_SIZE + at, recalled[at] * scale * norm[at] * (GATES_BY_SIGMOID ? sigmoid(z[at]) : silu(z[at])));
}
