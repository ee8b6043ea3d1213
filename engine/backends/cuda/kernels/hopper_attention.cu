// A prompt's attention on Hopper's warpgroup instructions, for heads of 64 or 128: see prompt_tiles.cuh.
// Two warpgroups take 64 queries each. A third fills a ring of STAGES stages in shared memory, two pages to a stage.
//
// The instructions read atoms of 8 rows by 32 halves, whose 16-byte chunks are swizzled. A stage has
//   keys    [32 dimensions][page][8 keys]   a chunk holds what a lane has of two steps: dimensions 4q to 4q + 3 of each
//   values  [page][8 dimensions]            a chunk holds a lane's eight tokens, 8n + 2q and the next
// So place 8q + 2n + e of a page stands for its token 8n + 2q + e, and the keys are put in that order too.

constexpr int STAGES = 6, STAGE_PAGES = 2;
constexpr int ATOM_BYTES = 512, KEY_BYTES = STAGE_PAGES * HEAD_HALVES * 2, STAGE_BYTES = 2 * KEY_BYTES;
constexpr int CONSUMER_WARPS = 8, PRODUCER_WARPS = 2 * STAGE_PAGES;

DEVICE void put_chunk(u8 *atoms, int atom, int row, uint4 chunk) {
    *(uint4 *)(atoms + atom * ATOM_BYTES + row * 64 + (threadIdx.x % 4 ^ row / 2) * 16) = chunk;
}

#define FOUR_SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])

// As eight of `mma` side by side, for four warps, but it only starts the work. `b` is the address of eight atoms, or
// of their second halves. Unless it `adds`, it overwrites the sums.
DEVICE void start_mma(float (*c)[4], uint4 a, u32 b, int adds) {
    constexpr u64 LAYOUT = 2ull << 62 | (u64)(ATOM_BYTES / 16) << 32 | 1 << 16;  // swizzled by 64 bytes
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, 0; }"
                 : FOUR_SUMS(0), FOUR_SUMS(1), FOUR_SUMS(2), FOUR_SUMS(3), FOUR_SUMS(4), FOUR_SUMS(5), FOUR_SUMS(6), FOUR_SUMS(7)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(LAYOUT | b / 16), "r"(adds));
}

// Keeps the compiler from moving a use of these registers across the products that write them.
template <int N> DEVICE void hold(float (&sums)[N][4]) {
    UNROLL for (int at = 0; at < 4 * N; at++) asm volatile("" : "+f"(sums[at / 4][at % 4])::"memory");
}

// A warp's part: the keys or the values of one page of each stage. It loads them while it waits for room.
template <typename Piece, typename Put>
DEVICE void produce(Heads heads, const PromptTile &tile, int count, Barrier *filled, Barrier *emptied, Put put) {
    const int first_page = tile.first_page + threadIdx.x / 32 % STAGE_PAGES;
    int page = tile.page(first_page), next_page = tile.page(first_page + STAGE_PAGES);
    for (int turn = 0; turn < count; turn++) {
        Piece held[2 * STEPS];
        UNROLL for (int part = 0; part < 2 * STEPS; part++) held[part].load(heads.keys(page, blockIdx.x), part);
        prefetch_all<HEAD_PAGE_HALVES>(heads.keys(next_page, blockIdx.x) + threadIdx.x / 32 / STAGE_PAGES % 2 * HEAD_PAGE_HALVES / 2);
        page = next_page, next_page = tile.page(first_page + (turn + 2) * STAGE_PAGES);
        if (turn >= STAGES) emptied[turn % STAGES].wait(turn / STAGES - 1);
        put(turn % STAGES, held);
        publish_shared();
        __syncwarp();
        if (threadIdx.x % 32 == 0) filled[turn % STAGES].arrive();
    }
}

KERNEL(32 * (CONSUMER_WARPS + PRODUCER_WARPS), 1) attend_prompt(Heads heads, StepData step, float scale, const float *sink_logits,
                                                                BufferView out) {
    let_next_kernel_start();
    wait_for_inputs();
    PromptTile tile;
    if (!tile.find(heads, step)) return;
    extern __shared__ __align__(1024) u8 stages[];
    __shared__ Barrier filled[STAGES], emptied[STAGES];
    if (threadIdx.x < STAGES) filled[threadIdx.x].prepare(PRODUCER_WARPS), emptied[threadIdx.x].prepare(CONSUMER_WARPS);
    __syncthreads();
    const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = lane / 4, quarter = lane % 4;
    const int count = (tile.last_page - tile.first_page) / STAGE_PAGES + 1, page = warp % STAGE_PAGES;

    if (warp >= CONSUMER_WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");  // the others need more than their share of the registers
        if (warp >= CONSUMER_WARPS + STAGE_PAGES) return produce<ValuePiece>(heads, tile, count, filled, emptied, [&](int stage, const ValuePiece *values) {
            UNROLL for (int part = 0; part < 2 * STEPS; part++)
                put_chunk(stages + stage * STAGE_BYTES + KEY_BYTES, page * 2 * STEPS + part, group, values[part].fragment());
        });
        return produce<KeyPiece>(heads, tile, count, filled, emptied, [&](int stage, const KeyPiece *keys) {
            UNROLL for (int at = 0; at < STEPS; at++) {
                const int run = at / 2, side = at % 2, atom = (run * STAGE_PAGES + page) * 4 + group / 2, row = 4 * side + group % 2;
                const uint4 early = keys[4 * run + side].fragment(), late = keys[4 * run + 2 + side].fragment();
                put_chunk(stages + stage * STAGE_BYTES, atom, row, make_uint4(early.x, early.y, late.x, late.y));
                put_chunk(stages + stage * STAGE_BYTES, atom, row + 2, make_uint4(early.z, early.w, late.z, late.w));
            }
        });
    }

    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    Softmax softmax;
    softmax.begin(tile, 16 * warp, sink_logits);
    uint4 queries[STEPS];
    UNROLL for (int k = 0; k < STEPS; k++) {
        auto two = [&](int half, int chunk) {
            const float *head = heads.head(tile.first_row + tile.later(16 * warp, half), tile.head(16 * warp, half));
            const float2 v = *(const float2 *)(head + k / 2 * 32 + quarter / 2 * 16 + 4 * (k % 2 * 2 + chunk) + quarter % 2 * 2);
            return to_halves(v.x, v.y);
        };
        queries[k] = make_uint4(two(0, 0), two(1, 0), two(0, 1), two(1, 1));
    }

    scale *= LOG2_E;
    const u32 first_stage = __cvta_generic_to_shared(stages);
    float sums[2 * STEPS][4] = {}, scores[4 * STAGE_PAGES][4] = {};
    auto start_scores = [&](int turn) {
        const u32 keys = first_stage + turn % STAGES * STAGE_BYTES;
        UNROLL for (int k = 0; k < STEPS; k++) start_mma(scores, queries[k], keys + k / 2 * 4 * STAGE_PAGES * ATOM_BYTES + k % 2 * 32, k > 0);
    };
    auto add_stage = [&](int turn, bool has_next) {
        u32 weights[4 * STAGE_PAGES][2];
        const int first_key = (tile.first_page + turn * STAGE_PAGES) * PAGE_TOKENS;
        softmax.weigh(scores, first_key, [&](int n) { return n / 4 * PAGE_TOKENS + 8 * quarter + n % 4 * 2; }, scale, weights, sums);
        if (has_next) filled[(turn + 1) % STAGES].wait((turn + 1) / STAGES);
        const u32 values = first_stage + turn % STAGES * STAGE_BYTES + KEY_BYTES;
        hold(sums), hold(scores), begin_products();
        UNROLL for (int k = 0; k < 2 * STAGE_PAGES; k++)
            UNROLL for (int part = 0; part < 2 * STEPS; part += 8)
                start_mma(sums + part, make_uint4(weights[2 * k][0], weights[2 * k][1], weights[2 * k + 1][0], weights[2 * k + 1][1]),
                          values + (k / 2 * 2 * STEPS + part) * ATOM_BYTES + k % 2 * 32, 1);
        if (has_next) start_scores(turn + 1);
        end_products(), finish_all_but<0>(), hold(sums), hold(scores);
        if (lane == 0) emptied[turn % STAGES].arrive();
    };
    filled[0].wait(0);
    hold(scores), begin_products(), start_scores(0), end_products(), finish_all_but<0>(), hold(scores);
    for (int turn = 0; turn < count - 1; turn++) add_stage(turn, true);
    add_stage(count - 1, false);
    softmax.finish(tile, 16 * warp, sums, out);
}
