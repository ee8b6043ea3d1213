// One token times quantized weights: what matvec.cu and one_row_experts.cu share.
// With NORMS, x is F32 and gets its RMS norm here, which saves a launch. MAY_OVERFLOW is for an x that has `peaks`.
//
// Each multiprocessor gets two blocks, whose warps take their tiles in turn, each with the next few in registers or on
// their way there. Leaving room for the next kernel's blocks shares the work out unevenly, and prefetching is slower too.

// Dense weights need more registers than two blocks leave.
constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCKS = sizeof(FORMAT) < sizeof(F16) ? 2 : 1;
constexpr int HELD_BYTES = 320;  // of weights, in a thread

struct RmsNorm {
    const float *weight;
    float epsilon;
};

// A block's shared memory: its inputs, cut into spans, and the sums of each tile that it multiplies.
struct Staged {
    uint4 *halves;  // [spans][eighth][quarter]
    float *units;   // [spans], by which the halves have been divided
    float *squares;  // [spans], with NORMS
    float (*sums)[TILE_ROWS];

    MEMBER Staged(int spans) {
        extern __shared__ __align__(128) u8 shared[];
        halves = (uint4 *)shared, units = (float *)(halves + 32 * spans), squares = units + spans;
        sums = (float(*)[TILE_ROWS])(squares + spans);
    }

    // The row's whole size is not known yet, so each span is brought within F16 by its own. The width is a multiple of 8.
    MEMBER void take_normed(BufferView x, int spans, RmsNorm norm) {
        constexpr int AT_ONCE = 2;
        const int lane = threadIdx.x % 32;
        for (int first = threadIdx.x / 32; first < spans; first += AT_ONCE * WARPS) {
            float4 values[AT_ONCE][2] = {};
            auto column_of = [&](int part) { return (first + part * WARPS) * SPAN + lane % 4 * 64 + lane / 4 * 8; };
            UNROLL for (int at = 0; at < 2 * AT_ONCE; at++)
                if (column_of(at / 2) < x.width) values[at / 2][at % 2] = ((const float4 *)x.data)[column_of(at / 2) / 4 + at % 2];
            UNROLL for (int part = 0; part < AT_ONCE; part++) {
                const int span = first + part * WARPS;
                if (span >= spans) break;
                float own = 0;
                UNROLL for (const float4 v : values[part]) own += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
                own = warp_sum(own);
                const float mean = own / SPAN + 1e-30f, inverse = rsqrtf(mean);
                UNROLL for (int half = 0; half < 2; half++) {
                    const float4 v = values[part][half], w = ((const float4 *)norm.weight)[min(column_of(part), x.width - 8) / 4 + half];
                    ((uint2 *)(halves + 32 * span + lane))[half] =
                        make_uint2(to_halves(v.x * inverse * w.x, v.y * inverse * w.y), to_halves(v.z * inverse * w.z, v.w * inverse * w.w));
                }
                if (lane == 0) units[span] = mean * inverse, squares[span] = own;
            }
        }
    }

    // Each row has `spans` spans.
    template <int ROWS> MEMBER void take_halves(BufferView x, int spans) {
        constexpr int AT_ONCE = 3;
        for (int first = threadIdx.x; first < 32 * ROWS * spans; first += AT_ONCE * THREADS) {
            uint4 eights[AT_ONCE] = {};
            u32 peaks[AT_ONCE] = {};
            auto row_of = [&](int at) { return ROWS > 1 ? at / 32 / spans : 0; };
            auto column_of = [&](int at) { return (at / 32 - row_of(at) * spans) * SPAN + at % 4 * 64 + at % 32 / 4 * 8; };
            UNROLL for (int part = 0; part < AT_ONCE; part++)
                if (const int at = first + part * THREADS; at < 32 * ROWS * spans && column_of(at) < x.width) {
                    eights[part] = ((const uint4 *)x.data)[x.index(row_of(at), column_of(at)) / 8];
                    if (MAY_OVERFLOW) peaks[part] = x.peaks[row_of(at)];
                }
            u32 any = 0;
            UNROLL for (int part = 0; part < AT_ONCE; part++)
                if (const int at = first + part * THREADS; at < 32 * ROWS * spans) {
                    halves[at] = eights[part], any |= peaks[part];
                    if (at % 32 == 0) units[at / 32] = 1;
                }
            _Pragma("unroll 1") for (int at = first; any && at < min(first + AT_ONCE * THREADS, 32 * ROWS * spans); at += THREADS) {
                halves[at] = x.rescaled(halves[at], row_of(at), column_of(at));
                if (at % 32 == 0) units[at / 32] = x.unit(row_of(at));
            }
        }
    }

    MEMBER void take(BufferView x, int spans, RmsNorm norm) { NORMS ? take_normed(x, spans, norm) : take_halves<1>(x, spans); }

    // Of one row, over `spans` tiles `step` apart. With NORMS, the norm is finished here.
    MEMBER float total(int first_tile, int step, int spans, int row, int width, RmsNorm norm) const {
        float sum = 0, all = 0;
        _Pragma("unroll 8") for (int span = 0; span < spans; span++) {
            sum += sums[first_tile + span * step][row];
            if (NORMS) all += squares[span];
        }
        return NORMS ? sum * rsqrtf(all / width + norm.epsilon) : sum;
    }
};

// tile % spans, for the few hundred tiles of a block.
struct Remainder {
    int divisor, inverse;

    MEMBER Remainder(int spans) : divisor(spans), inverse((1 << 20) / spans + 1) {}
    MEMBER int operator()(int value) const { return value - (value * inverse >> 20) * divisor; }
};

// `prepare` stages the inputs. It is called once the first tiles have been asked for.
template <typename Format, typename Address, typename Span, typename Prepare>
DEVICE void multiply_tiles(const Staged &staged, int count, Address address_of, Span span_of, Prepare prepare) {
    constexpr int DEPTH = HELD_BYTES < 2 * sizeof(Format) ? 1 : HELD_BYTES / (2 * sizeof(Format));
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Format held[DEPTH][2];
    auto load = [&](int slot, int tile) {
        if (tile < count) UNROLL for (int half = 0; half < 2; half++) held[slot][half].load(address_of(tile), half * 32 + lane);
    };
    UNROLL for (int slot = 0; slot < DEPTH; slot++) load(slot, warp + slot * WARPS);
    prepare();
    __syncthreads();
    for (int first = warp; first < count; first += DEPTH * WARPS)
        UNROLL for (int slot = 0; slot < DEPTH; slot++) {
            const int tile = first + slot * WARPS, span = span_of(tile);
            if (tile >= count) break;
            float sums[2][4] = {};  // the token takes all eight columns of mma's `b`
            UNROLL for (int j = 0; j < 8; j++)
                mma_twice(sums[j % 2], held[slot][0].eight(j), held[slot][1].eight(j), staged.halves[32 * span + 4 * j + lane % 4]);
            load(slot, tile + DEPTH * WARPS);
            const float sum = lane % 2 ? sums[0][2] + sums[1][2] : sums[0][0] + sums[1][0];
            if (lane % 4 < 2) staged.sums[tile][lane % 2 * 8 + lane / 4] = sum * staged.units[span];
        }
    __syncthreads();
}

// Calls `visit` with (a strip of TILE_ROWS rows, a row of it, whether the strip exists), in whole warps.
template <typename Visit> DEVICE void for_each_row(int strips, Visit visit) {
    for (int at = threadIdx.x; at / 32 * 2 < strips; at += THREADS) visit(min(at / TILE_ROWS, strips - 1), at % TILE_ROWS, at / TILE_ROWS < strips);
}
