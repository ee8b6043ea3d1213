// Mamba-2, in two kernels. See recurrent.cuh, and Mamba2 in ops.py.

// A thread does a channel of a row. The first threads also work out a value head's gates. Grid: (channels, rows).
KERNEL(128) convolve(const float *x, const float *slots, StepData step, const float4 *taps, const float *taps_bias,
                     const float *decay, const float *bias, float *convolved, float2 *gates) {
    let_next_kernel_start();
    wait_for_inputs();
    const int row = blockIdx.y, channel = blockIdx.x * 128 + threadIdx.x;
    if (row >= step.sizes->rows || channel >= CHANNELS) return;
    const float sum = convolution(x + OUT_WIDTH, slots, sequence_of(step, row), row, channel, taps[channel]);
    convolved[(u64)row * CHANNELS + channel] = silu(sum + (taps_bias ? taps_bias[channel] : 0));
    if (channel >= VALUE_HEADS) return;
    const float rate = softplus(x[(u64)row * X_WIDTH + OUT_WIDTH + CHANNELS + channel] + bias[channel]);
    gates[row * VALUE_HEADS + channel] = make_float2(expf(decay[channel] * rate), rate);
}

// Grid: (OUT_WIDTH / COLUMNS in fours, sequences).
KERNEL(128) selective_scan(const float *x, const float *convolved, const float2 *gates, float *slots, StepData step,
                           const float *skip, float *out) {
    let_next_kernel_start();
    if (blockIdx.y >= step.sizes->sequences) return wait_for_inputs();
    const int4 sequence = sequence_of(step, step.first_rows[blockIdx.y]);
    const int first = (blockIdx.x * 4 + threadIdx.x / 32) * COLUMNS, head = first / VALUE_SIZE, lane = threadIdx.x % 32;
    const float skipped = skip[head];
    wait_for_inputs();
    for (int channel = blockIdx.x * 128 + threadIdx.x; channel < CHANNELS; channel += gridDim.x * 128)
        keep_inputs(x + OUT_WIDTH, slots, sequence, channel);
    struct GatedToken : Token {
        float z;  // of the column that this lane writes
    };
    auto fetch = [&](int row) {
        const float *values = convolved + (u64)row * CHANNELS, *k = values + OUT_WIDTH + head / (VALUE_HEADS / KEY_HEADS) * KEY_SIZE;
        GatedToken token = {};
        FOR_HEAD(part, at) token.k[part] = k[at], token.q[part] = k[KEY_HEADS * KEY_SIZE + at];
        token.v = *(const float4 *)(values + first), token.gates = gates[row * VALUE_HEADS + head];
        token.z = x[(u64)row * X_WIDTH + first + lane % COLUMNS];
        return token;
    };
    scan(slots, sequence, first, fetch, [&](const GatedToken &token, int row, float (&held)[COLUMNS][PARTS]) {
        const float v[COLUMNS] = {token.v.x, token.v.y, token.v.z, token.v.w};
        float own = 0;
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            float sum = 0;
            UNROLL for (int part = 0; part < PARTS; part++) {
                held[column][part] = token.gates.x * held[column][part] + token.gates.y * v[column] * token.k[part];
                sum += held[column][part] * token.q[part];
            }
            sum = warp_sum(sum) + skipped * v[column];
            if (lane == column) own = sum;
        }
        if (lane < COLUMNS) out[(u64)row * OUT_WIDTH + first + lane] = own * silu(token.z);
    });
}
