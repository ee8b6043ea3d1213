// Enough of CUDA to run our kernels as host C++. Blocks run one after another; a block's threads are coroutines that
// take turns at each barrier or warp-wide instruction. That checks indexing and arithmetic, but not races or speed.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

#define VECTORS(T, name)                                                      \
    struct alignas(8) name##2 { T x, y; };                                    \
    struct alignas(16) name##4 { T x, y, z, w; };                             \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(unsigned, uint)
VECTORS(int, int)
VECTORS(float, float)

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stacks(void **save, void *resume);
asm(R"(.text
.local switch_stacks
switch_stacks:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
)");

namespace emulator {
enum State { RUNNING, AT_WARP_OP, AT_BARRIER, DONE };
constexpr int STACK_WORDS = 4096;
struct Thread {
    void *stack_pointer;
    State state;
    unsigned turn;  // warp ops so far: their values alternate between two buffers
};
static Thread threads[1024];
alignas(16) static void *stacks[1024][STACK_WORDS + 8];
static void *scheduler, **arguments;
static void (*kernel)(void **);
static uint32_t exchanged[2][32][6];
alignas(128) static uint8_t dynamic[100 << 10];  // shared memory. What a launch has not asked for must stay as it is

static void pause(State state) {
    threads[threadIdx.x].state = state;
    switch_stacks(&threads[threadIdx.x].stack_pointer, scheduler);
}

static void enter() {
    kernel(arguments);
    pause(DONE);
}

// Gives every lane's words.
template <int N> static auto &exchange(const uint32_t (&words)[N]) {
    auto &lanes = exchanged[threads[threadIdx.x].turn++ % 2];
    memcpy(lanes[threadIdx.x % 32], words, sizeof words);
    pause(AT_WARP_OP);
    return lanes;
}

// Runs a warp up to the next barrier. False if only some of its lanes reach a warp op, which a GPU does not allow.
static bool run_warp(unsigned first) {
    for (;;) {
        int waiting = 0;
        for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) {
            Thread &thread = threads[threadIdx.x];
            if (thread.state != DONE) switch_stacks(&scheduler, thread.stack_pointer);
            waiting += thread.state == AT_WARP_OP;
        }
        if (waiting < 32) return !waiting;
    }
}

static bool run_block() {
    for (unsigned index = 0; index < blockDim.x; index++) {
        stacks[index][STACK_WORDS - 2] = (void *)enter;
        threads[index] = {stacks[index] + STACK_WORDS - 8, RUNNING, 0};
    }
    for (bool is_done = false; !is_done;) {
        is_done = true;
        for (unsigned first = 0; first < blockDim.x; first += 32)
            if (!run_warp(first)) return false;
        for (unsigned index = 0; index < blockDim.x; index++) is_done &= threads[index].state == DONE;
    }
    return true;
}

template <class... A> static void call(void (*function)(A...), void **values) {
    [&](int at = 0) {
        struct Ordered {  // braces evaluate left to right
            Ordered(void (*function)(A...), A... values) { function(values...); }
        } ordered{function, *(A *)values[at++]...};
    }();
}

template <class... A> static bool has_sizes(void (*)(A...), const int *sizes) {
    return ((*sizes++ == sizeof(A)) && ...) && !*sizes;
}

// Returns what went wrong, if anything. `shape` is the grid's x, y and z, then the threads and the shared bytes;
// `sizes` ends with 0.
template <auto function> static const char *launch(const unsigned *shape, void **values, const int *sizes) {
    if (!has_sizes(function, sizes)) return "the arguments do not match the kernel's";
    if (!shape[0] || shape[1] - 1 >= 65535 || shape[2] - 1 >= 65535 || shape[3] > 1024 || shape[3] % 32) return "a bad grid or block";
    gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1}, arguments = values;
    memset(dynamic, 0xff, sizeof dynamic);
    kernel = [](void **values) { call(function, values); };
    for (unsigned line = 0; blockIdx.y = line % gridDim.y, blockIdx.z = line / gridDim.y, blockIdx.z < gridDim.z; line++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
            if (!run_block()) return "a warp diverged at a shuffle or mma";
    for (unsigned at = shape[4]; at < sizeof dynamic; at++)
        if (dynamic[at] != 0xff) return "a block wrote past its shared memory";
    return nullptr;
}

template <class To, class From> static To bits(From value) { return __builtin_bit_cast(To, value); }
static float half(uint32_t word, int which = 0) { return bits<_Float16>(uint16_t(word >> 16 * which)); }
static uint32_t rounded(float x) { return bits<uint16_t>((_Float16)x); }
template <class F> static uint32_t both(F f) { return rounded(f(0)) | rounded(f(1)) << 16; }

// PTX instructions, with their operands in the order of an asm statement's lists.
static void cvt_rn_f16_f32(uint16_t &out, float x) { out = rounded(x); }
static void cvt_f32_f16(float &out, uint16_t x) { out = half(x); }
static void cvt_rn_f16x2_f32(uint32_t &out, float high, float low) { out = rounded(low) | rounded(high) << 16; }
static void sub_rn_f16x2(uint32_t &a, uint32_t b) { a = both([&](int i) { return half(a, i) - half(b, i); }); }
static void mul_rn_f16x2(uint32_t &a, uint32_t b) { a = both([&](int i) { return half(a, i) * half(b, i); }); }
static void fma_rn_f16x2(uint32_t &a, uint32_t b, uint32_t c) {
    a = both([&](int i) { return half(a, i) * half(b, i) + half(c, i); });
}
static void lop3_b32(uint32_t &out, uint32_t a, uint32_t b) { out |= a & b; }  // the only table in use, 0xea
static void ld_global_nc_u16(uint32_t &out, const void *from) { out = *(const uint16_t *)from; }
static void ld_global_nc_u32(uint32_t &out, const void *from) { out = *(const uint32_t *)from; }
static void ld_global_nc_v2_u32(uint32_t &x, uint32_t &y, const void *from) {
    const uint2 v = *(const uint2 *)from;
    x = v.x, y = v.y;
}
static void ld_global_nc_L1__no_allocate_v4_u32(uint32_t &x, uint32_t &y, uint32_t &z, uint32_t &w, const void *from) {
    const uint4 v = *(const uint4 *)from;
    x = v.x, y = v.y, z = v.z, w = v.w;
}
static void cp_async_cg_shared_global(uint64_t to, const uint4 *from) { *(uint4 *)to = *from; }
static void cp_async_wait_all() {}
static void prefetch_global_L1(const void *at) { *(const volatile char *)at; }
static void prefetch_global_L2(const void *at) { *(const volatile char *)at; }
static void movmatrix_sync_aligned_m8n8_trans_b16(uint32_t &halves) {
    const auto &lanes = exchange({halves});
    const int group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    auto cell = [&](int row, int column) { return lanes[4 * row + column / 2][0] >> column % 2 * 16 & 0xffff; };
    halves = cell(2 * quarter, group) | cell(2 * quarter + 1, group) << 16;
}
static void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(float &c0, float &c1, float &c2, float &c3, uint32_t a0,
                                                              uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                                              uint32_t b1) {
    const auto &lanes = exchange({a0, a1, a2, a3, b0, b1});
    const int lane = threadIdx.x % 32;
    float *sums[4] = {&c0, &c1, &c2, &c3};
    for (int out = 0; out < 4; out++) {
        float sum = 0;
        for (int quarter = 0; quarter < 4; quarter++)
            for (int k = 0; k < 4; k++)
                sum += half(lanes[lane / 4 * 4 + quarter][k / 2 * 2 + out / 2], k % 2) *
                       half(lanes[(lane % 4 * 2 + out % 2) * 4 + quarter][4 + k / 2], k % 2);
        *sums[out] += sum;
    }
}
}  // namespace emulator

static void __syncthreads() { emulator::pause(emulator::AT_BARRIER); }
template <class T> static T __shfl_xor_sync(unsigned, T x, int distance) {
    return emulator::bits<T>(emulator::exchange({emulator::bits<uint32_t>(x)})[threadIdx.x % 32 ^ distance][0]);
}
template <class T> static T __shfl_sync(unsigned, T x, int lane) {
    return emulator::bits<T>(emulator::exchange({emulator::bits<uint32_t>(x)})[lane][0]);
}
static bool __any_sync(unsigned, uint32_t x) {
    for (int distance = 16; distance; distance /= 2) x |= __shfl_xor_sync(0, x, distance);
    return x;
}
static int __reduce_max_sync(unsigned, int x) {
    for (const auto &lane : emulator::exchange({(uint32_t)x})) x = x > (int)lane[0] ? x : lane[0];
    return x;
}
static void __syncwarp() { emulator::exchange({0u}); }
static void __threadfence() {}
static void __threadfence_system() { __sync_synchronize(); }
static uint64_t __cvta_generic_to_shared(const void *at) { return (uint64_t)at; }
template <class T> static T __ldcg(const T *from) { return *from; }
static void atomicAdd(float *at, float value) { *at += value; }
static void atomicMax(uint32_t *at, uint32_t value) { *at = *at > value ? *at : value; }
static uint32_t __float_as_uint(float x) { return emulator::bits<uint32_t>(x); }
static int atomicAdd(int *at, int value) { return (*at += value) - value; }
static uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t out = 0;
    for (int at = 0; at < 4; at++) out |= (uint8_t)((a | (uint64_t)b << 32) >> 8 * (selector >> 4 * at & 7)) << 8 * at;
    return out;
}
static float __int_as_float(uint32_t x) { return emulator::bits<float>(x); }
static float __uint_as_float(uint32_t x) { return emulator::bits<float>(x); }
#define __expf expf
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static void sincospif(float x, float *sine, float *cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }
template <class A, class B> static auto min(A a, B b) { return a < b ? +a : +b; }
template <class A, class B> static auto max(A a, B b) { return a > b ? +a : +b; }
template <class T> static T __ldg(const T *from) { return *from; }
static int __popc(uint32_t x) { return __builtin_popcount(x); }
