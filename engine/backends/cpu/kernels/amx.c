// Products of an expanded chunk on AMX.
//
// A step is the 32 values that share a scale, for AMX_TOKENS tokens and one panel. AMX gives its integer dot
// products, which are exact, and vector instructions scale and add them as in any other tile.
#define _GNU_SOURCE
#include "amx.h"

#ifdef WITH_AMX
#include <cpuid.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int32_t uses_amx;

__attribute__((constructor)) static void detect_amx(void) {
    enum { TILE_AND_INT8 = 3 << 24, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    const char *setting = getenv("LAYERLINE_AMX");
    uint32_t a, b, c, d;
    uses_amx = !(setting && !strcmp(setting, "0")) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
               (d & TILE_AND_INT8) == TILE_AND_INT8 && !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}

// GCC's intrinsics do not tell it which memory they read, so it may drop or delay the stores before them.
#define TILE_CONFIGURE(config) __asm__ volatile("ldtilecfg %0" ::"m"(config))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm%c0" ::"i"(tile))
#define TILE_DOT(sums, x, codes) __asm__ volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(x), "i"(codes))
#define TILE_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(tile), "r"(from), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(tile), "r"(to), "r"((size_t)(stride)) : "memory")

// Tile registers are not renamed, so even and odd steps have their own where there are enough.
enum {
    DOTS = 0,    // [step % 2][half], each [token][row] of int32
    INPUTS = 4,  // [step % 2], each [token][value]
    CODES = 6,   // [half], each [quad][row][4], which is how a panel holds them
    TILE_REGISTERS = 8,
};

// A step is multiplied LEAD steps before it is scaled, and stored one step later, since both take long.
enum { LEAD = 3, STORED_STEPS = 4 };

typedef vint Dots[AMX_TOKENS][2];

void amx_configure(void) {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int tile = 0; tile < TILE_REGISTERS; tile++) {
        config.rows[tile] = tile >= CODES ? BLOCK_VALUES / 4 : AMX_TOKENS;
        config.row_bytes[tile] = tile >= INPUTS && tile < CODES ? BLOCK_VALUES : 4 * LANES;
    }
    TILE_CONFIGURE(config);
}

void amx_release(void) { TILE_RELEASE(); }

#define MULTIPLY_STEP(parity, x, x_stride, halves)            \
    do {                                                      \
        TILE_LOAD(INPUTS + parity, x->codes, x_stride);       \
        TILE_LOAD(CODES, halves[0].codes, sizeof(vword));     \
        TILE_ZERO(DOTS + 2 * parity);                         \
        TILE_DOT(DOTS + 2 * parity, INPUTS + parity, CODES);  \
        TILE_LOAD(CODES + 1, halves[1].codes, sizeof(vword)); \
        TILE_ZERO(DOTS + 2 * parity + 1);                     \
        TILE_DOT(DOTS + 2 * parity + 1, INPUTS + parity, CODES + 1); \
    } while (0)

// The steps of all of a chunk's tiles are numbered in one sequence, so that the lead carries over from tile to tile.
typedef struct {
    const Expanded *chunk;
    const InputBlock *x, *last_x;  // of the tile that is being multiplied, and of the last one
    size_t inputs;                 // InputBlocks from token to token
    unsigned step, steps;          // within that tile
} Cursor;

INLINE void multiply_step(Cursor *cursor, unsigned number) {
    const InputBlock *x = cursor->x + cursor->step;
    const Expanded *halves = cursor->chunk + 2 * cursor->step;
    if (number % 2) MULTIPLY_STEP(1, x, cursor->inputs * sizeof *x, halves);
    else MULTIPLY_STEP(0, x, cursor->inputs * sizeof *x, halves);
    if (++cursor->step < cursor->steps) return;
    const InputBlock *next = cursor->x + AMX_TOKENS * cursor->inputs;
    cursor->step = 0, cursor->x = next < cursor->last_x ? next : cursor->last_x;
}

INLINE void store_step(Dots *stored, unsigned number, const int half) {
    vint *to = &stored[number % STORED_STEPS][0][half];
    if (number % 2 && half) TILE_STORE(DOTS + 3, to, 2 * sizeof *to);
    else if (number % 2) TILE_STORE(DOTS + 2, to, 2 * sizeof *to);
    else if (half) TILE_STORE(DOTS + 1, to, 2 * sizeof *to);
    else TILE_STORE(DOTS, to, 2 * sizeof *to);
}

// The last tile ends at the last token, so it may repeat some of the tile before, and then drops their sums. The lead
// runs on past the end, over the last tile again.
INLINE void add_chunk(const Tile *tile, int tokens, Sums *out, const bool has_offset) {
    const Expanded *chunk = (const Expanded *)tile->panel;
    const InputBlock *first_x = tile->x;
    const size_t inputs = tile->x_width / BLOCK_VALUES;
    const unsigned steps = tile->columns / BLOCK_VALUES, ahead_step = tile->ahead_step;
    const uint8_t *ahead = tile->ahead;
    Cursor cursor = {chunk, first_x, first_x + (tokens - AMX_TOKENS) * inputs, inputs, 0, steps};
    Dots stored[STORED_STEPS];
    for (unsigned number = 0; number < LEAD; number++) {
        multiply_step(&cursor, number);
        if (number) store_step(stored, number - 1, 0), store_step(stored, number - 1, 1);
    }
    for (int done = 0, number = 0; done < tokens; done += AMX_TOKENS) {
        const int first = smaller(done, tokens - AMX_TOKENS);
        const ptrdiff_t next_inputs =
            done + AMX_TOKENS < tokens ? AMX_TOKENS * inputs : tile->columns / BLOCK_VALUES - first * inputs;
        Sums sums[AMX_TOKENS];
        UNROLL for (int token = 0; token < AMX_TOKENS; token++)
            sums[token][0] = out[first + token][0], sums[token][1] = out[first + token][1];
        for (unsigned step = 0; step < steps; step++, number++, ahead += ahead_step) {
            for (unsigned offset = 0; offset < ahead_step; offset += CACHE_LINE) __builtin_prefetch(ahead + offset, 0, 2);
            multiply_step(&cursor, number + LEAD);
            const Expanded *halves = chunk + 2 * step;
            const vfloat scales[2] = {halves[0].factors[0], halves[1].factors[0]};
            const vfloat negated_offsets[2] = {halves[0].factors[1], halves[1].factors[1]};
            const InputBlock *x = first_x + first * inputs + step;
            vint(*dots)[2] = stored[(unsigned)number % STORED_STEPS];
            UNROLL for (int token = 0; token < AMX_TOKENS; token++, x += inputs) {
                __asm__("" : "+r"(x), "+r"(dots));  // or GCC keeps a pointer for each token, and spills them
                if (token % (AMX_TOKENS / 2) == AMX_TOKENS / 4)  // spread among the vector work
                    store_step(stored, number + LEAD - 1, token / (AMX_TOKENS / 2));
                __builtin_prefetch(x + next_inputs);
                UNROLL for (int half = 0; half < 2; half++) {
                    sums[token][half] = add_scaled(sums[token][half], dots[token][half], scales[half], negated_offsets[half],
                                                   x->scale, splat(x->negated_float_sum), has_offset);
                    __asm__ volatile("" : "+v"(sums[token][half]));  // or it puts off the arithmetic, and spills the loads
                }
            }
        }
        UNROLL for (int token = 0; token < AMX_TOKENS; token++)
            if (first + token >= done) out[first + token][0] = sums[token][0], out[first + token][1] = sums[token][1];
    }
}

void amx_add_expanded(const Blocks *format, Expanded *chunk, const Tile *tile, int tokens, Sums *out) {
    typedef uint8_t vbyte __attribute__((vector_size(sizeof(vword))));
    const uint8_t zero = format->zero == SIGNED ? 0 : format->zero;
    for (int index = 0, count = 2 * tile->columns / BLOCK_VALUES; zero && index < count; index++)
        UNROLL for (int quad = 0; quad < BLOCK_VALUES / 4; quad++)
            chunk[index].codes[quad] = (vword)((vbyte)chunk[index].codes[quad] - zero);
    if (format->has_offset) add_chunk(tile, tokens, out, true);
    else add_chunk(tile, tokens, out, false);
}
#endif
