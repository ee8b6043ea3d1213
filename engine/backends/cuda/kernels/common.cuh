// Shared by all kernels. Nothing is #included: pip's NVRTC comes without a toolkit's headers, so halves are PTX.
// sources.py puts this file in front of each .cu file.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
#define MEMBER __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")

constexpr int PAGE_TOKENS = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;

// The step buffer: see gpu/step_buffer.py.
struct StepSizes {
    int rows, outputs, sequences;
};
struct Row {
    int token, position, table, state, before, after, adapter, token_type, places[3];
};
struct StepData {
    const StepSizes *sizes;
    const Row *rows;
    const int *output_rows, *first_rows;
    const int4 *query_tiles;  // these two are those of the layer's own heads and cache group
    const int *block_table;
};

// On Hopper and later, a kernel starts while the one before it is still running, and can fetch weights meanwhile.
// A thread must call wait_for_inputs before it touches anything that kernels write, and in every kernel one must.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Into the L2 cache, which is coherent: so this may come before wait_for_inputs.
DEVICE void prefetch(const void *address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Into the L1 cache, which is not.
DEVICE void prefetch_nearby(const void *address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// From global memory to shared memory, without registers. `finish_copies` waits for this thread's own.
#if __CUDA_ARCH__ >= 800
DEVICE void start_copy(uint4 *to, const uint4 *from) {
    const u64 address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"l"(address), "l"(from) : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
DEVICE void start_copy(uint4 *to, const uint4 *from) { *to = *from; }
DEVICE void finish_copies() {}
#endif

// For a warp.
template <int BYTES> DEVICE void prefetch_all(const void *from) {
    UNROLL for (int first = 0; first < BYTES; first += 32 * 128)
        if (const int at = first + threadIdx.x % 32 * 128; at < BYTES) prefetch((const u8 *)from + at);
}

// A u32 holds two halves, the first in its low bits.
DEVICE u16 to_half(float x) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}
DEVICE float from_half(u16 half) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
    return x;
}
DEVICE u32 to_halves(float first, float second) {
#if __CUDA_ARCH__ >= 800
    u32 halves;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(second), "f"(first));
    return halves;
#else
    return to_half(first) | (u32)to_half(second) << 16;
#endif
}
DEVICE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

constexpr float F16_OVERFLOW = 65520;  // from here on, a value rounds to infinity

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }
DEVICE float silu(float x) { return x / (1.0f + __expf(-x)); }

DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// These compare where fminf would do, since that drops a NaN.
enum Activation { SILU, GELU, SQUARED_RELU, CLAMPED_SWIGLU, CLAMPED_SILU };
DEVICE float activate(float x, int activation) {
    if (activation == SILU) return silu(x);
    if (activation == GELU) return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));  // 2 * sqrt(2 / pi)
    if (activation == SQUARED_RELU) return x < 0 ? 0 : x * x;
    if (activation == CLAMPED_SILU) return silu(x > 10 ? 10 : x);
    x = x > 7 ? 7 : x;
    return x * sigmoid(1.702f * x);
}
DEVICE float gated(float gate, float up, int activation) {
    if (activation == CLAMPED_SWIGLU) up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
    if (activation == CLAMPED_SILU) up = up > 10 ? 10 : up < -10 ? -10 : up;
    return activate(gate, activation) * up;
}

DEVICE float warp_sum(float x) {
    UNROLL for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
    return x;
}
DEVICE float warp_max(float x) {
    UNROLL for (int distance = 16; distance; distance /= 2) x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    return x;
}

// The block must meet at a barrier between two calls.
DEVICE float block_sum(float x) {
    __shared__ float partial[32];
    x = warp_sum(x);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0);
}

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}
DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(WHOLE_WARP, x, 1);
    return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

// c += a * b, for a warp: a is 16 x 16, b is 16 x 8. With group = lane / 4 and quarter = lane % 4, a thread holds
//   four k of rows `group` (upper) and `group + 8` (lower) of a, and the same four k of column `group` of b;
//   c[0], c[1] = row `group`, columns 2 * quarter and the next; c[2], c[3] = the same of row `group + 8`.
// Which four k a quarter holds is free, as long as a and b agree. Every layout here uses that.
DEVICE void mma(float (&c)[4], uint2 upper, uint2 lower, uint2 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
#else
    const u32 uppers[2] = {upper.x, upper.y}, lowers[2] = {lower.x, lower.y}, bs[2] = {b.x, b.y};
    UNROLL for (int part = 0; part < 2; part++) {
#if __CUDA_ARCH__ >= 750
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(uppers[part]), "r"(lowers[part]), "r"(bs[part]));
#else
        const int lane = threadIdx.x % 32;
        _Pragma("unroll 1") for (int quarter = 0; quarter < 4; quarter++)
            UNROLL for (int out = 0; out < 4; out++) {
                u32 row = __shfl_sync(WHOLE_WARP, out < 2 ? uppers[part] : lowers[part], lane / 4 * 4 + quarter);
                u32 column = __shfl_sync(WHOLE_WARP, bs[part], (lane % 4 * 2 + out % 2) * 4 + quarter);
                c[out] += from_half(row) * from_half(column) + from_half(row >> 16) * from_half(column >> 16);
            }
#endif
    }
#endif
}

// Two mma steps, over the eight k that each thread holds.
DEVICE void mma_twice(float (&c)[4], uint4 upper, uint4 lower, uint4 b) {
    mma(c, make_uint2(upper.x, upper.y), make_uint2(lower.x, lower.y), make_uint2(b.x, b.y));
    mma(c, make_uint2(upper.z, upper.w), make_uint2(lower.z, lower.w), make_uint2(b.z, b.w));
}

// Transposes an 8 x 8 matrix of halves, for a warp. A thread holds columns 2 * quarter and the next of row `group`.
DEVICE u32 transposed(u32 halves) {
#if __CUDA_ARCH__ >= 750
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
    return halves;
#else
    const int group = threadIdx.x % 32 / 4, from = threadIdx.x % 4 * 8 + group / 2;
    return __byte_perm(__shfl_sync(WHOLE_WARP, halves, from), __shfl_sync(WHOLE_WARP, halves, from + 4), group % 2 ? 0x7632 : 0x5410);
#endif
}

// Weights are cut into tiles of TILE_ROWS x SPAN values. A thread holds 64 consecutive values of two rows.
constexpr int TILE_ROWS = 16, SPAN = 256;

// hopper_matmul.cu reads activations as slabs of half a span: [slab][8 tokens][pair][token][quarter][2 halves].
// The pairs are those of the 32 values that a thread has there.
constexpr int SLAB_PAIRS = 16;

// What a matmul does with its sums. GATED tiles hold 8 rows of the gate above the same 8 of `up`.
enum Epilogue { STORE, ACCUMULATE, ACTIVATED, GATED };  // GATED + an Activation. ACTIVATED is for experts with no gate

// Each expert's scales and biases. Either may be null.
struct Affine {
    const float2 *scales;  // [experts], for the upper 8 rows of a tile and for the lower
    const float *biases;   // [experts, rows], in the order of the tiles

    // (scale, scale, bias, bias) of a thread's two rows. An expert has `tiles` tiles.
    MEMBER float4 of(int expert, int tile, int tiles) const {
        const float2 scale = scales ? scales[expert] : make_float2(1, 1);
        const u64 row = ((u64)expert * tiles + tile) * TILE_ROWS + threadIdx.x % 32 / 4;
        return make_float4(scale.x, scale.y, biases ? biases[row] : 0, biases ? biases[row + 8] : 0);
    }
};

// Where activations go. Matmuls read F16: as plain rows for cuBLAS, or for our own kernel as FRAGMENTS,
// [8 rows][span][eighth of a thread's 64 values][lane][8], so that a warp's load is contiguous.
enum Layout { FLOATS, HALVES, FRAGMENTS };
// An F16 operand whose values may pass F16's range has `peaks`. Its writer notes the rows that overflow. A product
// divides those by a power of two, their `unit`, and multiplies its sums by that again.
struct BufferView {
    void *data;
    int width, layout;
    u32 *peaks;        // [rows]: the bits of the largest size that has overflowed, or zero
    float *originals;  // [rows, width]: the values that have overflowed. Null once `data` itself has been divided
    uint4 *spare;      // as large as `data`: see `rescale_own`

    MEMBER u64 index(int row, int column) const {
        if (layout != FRAGMENTS) return (u64)row * width + column;
        int span = row / 8 * ((width + SPAN - 1) / SPAN) + column / SPAN;
        return ((span * 8 + column % 64 / 8) * 32 + row % 8 * 4 + column % SPAN / 64) * 8 + column % 8;
    }

    // A copy with a layout that the compiler knows, which makes for less code.
    MEMBER BufferView as(int known_layout) const { return {data, width, known_layout, peaks, originals, spare}; }

    // Stores what `each` gives to its argument as (row, column, value). Testing once for all keeps branches out of the way.
    template <typename Each> MEMBER void store_all(Each each) const {
        float peak = 0;
        each([&](int row, int column, float x) {
            if (layout == FLOATS) ((float *)data)[index(row, column)] = x;
            else ((u16 *)data)[index(row, column)] = to_half(x);
            peak = fmaxf(peak, fabsf(x));
        });
        if (peak < F16_OVERFLOW || !peaks) return;
        each([&](int row, int column, float x) {
            if (!(fabsf(x) >= F16_OVERFLOW)) return;
            originals[(u64)row * width + column] = x;
            atomicMax(peaks + row, __float_as_uint(fabsf(x)));
        });
    }
    MEMBER void store(int row, int column, float x) const {
        store_all([&](auto put) { put(row, column, x); });
    }

    // For values within F16's range. `column` and the width are even.
    MEMBER void store_two(int row, int column, float x, float y) const {
        if (layout == FLOATS) ((float2 *)data)[index(row, column) / 2] = make_float2(x, y);
        else ((u32 *)data)[index(row, column) / 2] = to_halves(x, y);
    }

    // It brings the row's peak to between 2^14 and 2^15.
    MEMBER float unit(int row) const {
        const u32 peak = peaks ? peaks[row] : 0;
        return peak ? __uint_as_float(((peak >> 23) - 14) << 23) : 1;
    }

    // Whether any of `count` rows has overflowed. For a whole warp; `row_of` gives -1 for a gap.
    template <int MAX_ROWS, typename Rows> MEMBER bool has_overflowed(int count, Rows row_of) const {
        if (!peaks) return false;
        u32 any = 0;
        UNROLL for (int first = 0; first < MAX_ROWS; first += 32)
            if (const int at = first + threadIdx.x % 32; at < count && row_of(at) >= 0) any |= peaks[row_of(at)];
        return __any_sync(WHOLE_WARP, any);
    }

    // The value at `row` and `column`, which was stored as `half`, divided by its unit.
    MEMBER u16 rescaled(u16 half, int row, int column) const {
        const float inverse = __uint_as_float((254u << 23) - __float_as_uint(unit(row)));
        return to_half(inverse * ((half & 0x7fff) == 0x7c00 ? originals[(u64)row * width + column] : from_half(half)));
    }

    MEMBER uint4 rescaled(uint4 eight, int row, int column) const {
        auto two = [&](u32 halves, int at) {
            return rescaled((u16)halves, row, column + at) | (u32)rescaled((u16)(halves >> 16), row, column + at + 1) << 16;
        };
        return make_uint4(two(eight.x, 0), two(eight.y, 2), two(eight.z, 4), two(eight.w, 6));
    }

    // What was stored, with no more than F16's rounding.
    MEMBER float value(int row, int column) const {
        const u16 half = ((const u16 *)data)[index(row, column)];
        if (!originals) return unit(row) * from_half(half);
        return (half & 0x7fff) == 0x7c00 ? originals[(u64)row * width + column] : from_half(half);
    }

    // Divides a block's rows by their units, which spares a launch, and gives what to read in place of `data`.
    // Any number of blocks may do the same row at once, as they all write the same. This is rare, so its code is short.
    template <typename Rows> MEMBER const uint4 *rescale_own(int count, Rows row_of) const {
        if (!originals) return (const uint4 *)data;
        _Pragma("unroll 1") for (int at = 0; at < count; at++) {
            const int row = row_of(at);
            if (row >= 0 && !peaks[row]) {
                _Pragma("unroll 1") for (int column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x)
                    spare[index(row, column) / 8] = ((const uint4 *)data)[index(row, column) / 8];
            } else if (row >= 0) {
                _Pragma("unroll 1") for (int column = threadIdx.x; column < width; column += blockDim.x)
                    ((u16 *)spare)[index(row, column)] = rescaled(((const u16 *)data)[index(row, column)], row, column);
            }
        }
        __syncthreads();
        return spare;
    }
};
