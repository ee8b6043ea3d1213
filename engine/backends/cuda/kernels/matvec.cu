// One token times quantized weights. A block does 16 rows, and its warps share out the spans.
// Compiled for each FORMAT, and with NORMS for an x that is F32 and gets its RMS norm here, which saves a launch.
// MAY_OVERFLOW is for an x that has `peaks`.
//
// The token takes all eight columns of mma's `b`: column j holds the j-th eight of each thread's 64 values. So a lane
// loads just eight values of a span, and of step j only column j counts.

// Decoding is 15% slower if registers keep a second block off a multiprocessor. Dense weights need them, though.
constexpr int MOST_WARPS = 16, MIN_BLOCKS = sizeof(FORMAT) < sizeof(F16) ? 2 : 0;

struct Eight {
    float4 first, last;
};

// A lane's share of a span of a vector. The width is a multiple of 8.
DEVICE Eight own_eight(const float *vector, int width, int span) {
    const int at = span * SPAN + threadIdx.x % 4 * 64 + threadIdx.x % 32 / 4 * 8;
    return at < width ? *(const Eight *)(vector + at) : Eight{};
}
DEVICE float squares_of(float4 x) { return x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w; }
DEVICE uint2 weighted(float4 x, float4 weight, float scale) {
    return make_uint2(to_halves(x.x * scale * weight.x, x.y * scale * weight.y),
                      to_halves(x.z * scale * weight.z, x.w * scale * weight.w));
}

KERNEL(MOST_WARPS * 32, MIN_BLOCKS) matvec(const u8 *weights, const float *bias, int rows, int spans, BufferView x, BufferView out,
                                           int first_column, int epilogue, float scale, const float *norm,
                                           float epsilon) {
    let_next_kernel_start();
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
    weights += (u64)blockIdx.x * spans * FORMAT::TILE_BYTES;

    FORMAT held[2];
    auto load = [&](int span) {
        UNROLL for (int half = 0; half < 2; half++) held[half].load(weights + span * FORMAT::TILE_BYTES, half * 32 + lane);
    };
    load(warp);
    if (NORMS && lane < 8 && warp * SPAN + lane * 32 < x.width) prefetch(norm + warp * SPAN + lane * 32);
    wait_for_inputs();
    const uint4 *fragments = (const uint4 *)x.data;
    const bool has_overflowed = MAY_OVERFLOW && x.peaks[0];
    if (has_overflowed) {
        fragments = x.as(FRAGMENTS).rescale_own(1, [](int) { return 0; });
        load(warp);  // again, so that the above needs no registers beside these
    }

    float sums[2] = {}, squares = 0;  // of the upper row and the lower
    for (int span = warp; span < spans; span += warps) {
        uint4 inputs;
        float unit = 1;
        if (NORMS) {  // the whole row's size is not known yet, so each span is brought within F16 by its own
            const Eight values = own_eight((const float *)x.data, x.width, span), factors = own_eight(norm, x.width, span);
            const float own = warp_sum(squares_of(values.first) + squares_of(values.last));
            const float mean = own / SPAN + 1e-30f, inverse = rsqrtf(mean);
            const uint2 first = weighted(values.first, factors.first, inverse), last = weighted(values.last, factors.last, inverse);
            inputs = make_uint4(first.x, first.y, last.x, last.y), unit = mean * inverse, squares += own;
        } else {
            inputs = fragments[(span * 8 + lane / 4) * 32 + lane % 4];
        }
        UNROLL for (int j = 0; j < 8; j++) {
            float products[4] = {};
            mma_twice(products, held[0].eight(j), held[1].eight(j), inputs);
            if (lane % 4 == j / 2) sums[0] += unit * products[j % 2], sums[1] += unit * products[2 + j % 2];
        }
        if (span + warps < spans) load(span + warps);
    }

    __shared__ float partial[MOST_WARPS][TILE_ROWS + 1];  // the last is the squares
    UNROLL for (int half = 0; half < 2; half++) {
        const float sum = quad_sum(sums[half]);
        if (lane % 4 == 0) partial[warp][8 * half + lane / 4] = sum;
    }
    if (NORMS && lane == 0) partial[warp][TILE_ROWS] = squares;
    __syncthreads();
    if (warp) return;
    const int row = blockIdx.x * TILE_ROWS + lane % TILE_ROWS;
    float value = 0;
    UNROLL for (int from = 0; from < MOST_WARPS; from++)
        if (from < warps) value += partial[from][min(lane, TILE_ROWS - !NORMS)];
    if (NORMS) scale *= rsqrtf(__shfl_sync(WHOLE_WARP, value, TILE_ROWS) / x.width + epsilon);
    if (has_overflowed) scale *= x.unit(0);
    value = value * scale + (bias ? bias[row] : 0);
    if (epilogue >= GATED) {
        const float up = __shfl_xor_sync(WHOLE_WARP, value, 8);
        if (lane < 8 && blockIdx.x * 8 + lane < out.width)
            out.store(0, blockIdx.x * 8 + lane, gated(value, up, epilogue - GATED));
    } else if (lane < TILE_ROWS && row < rows) {
        float *result = (float *)out.data + first_column + row;
        if (epilogue == ACCUMULATE) atomicAdd(result, value);  // nobody else adds, but this need not wait for a load
        else *result = value;
    }
}
