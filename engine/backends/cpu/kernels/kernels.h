// What Python and the kernels share. abi.py mirrors every struct here.
//
// A token's result must not depend on the batch, the chunking or the thread count. So a lane is always one
// output value, and every sum runs in one fixed order, whatever tile it is computed in.
#pragma once

#include <math.h>
#include <stddef.h>

#include "simd.h"

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { PAGE_TOKENS = 32, MAX_HEAD_SIZE = 576, MAX_PROJECTIONS = 4, CONVOLUTION_TAPS = 4, AXES = 3 };
enum { MAX_EXPERTS = 4096, MAX_USED_EXPERTS = 32, MAX_EXPERT_GROUPS = 32 };
enum { SILU, GELU, SQUARED_RELU, CLAMPED_SWIGLU, CLAMPED_SILU };

// Weights are repacked into panels of PANEL_ROWS rows: [panel][block][half][field][unit][lane].
// One vector load then gives the same unit of a block for LANES rows.
enum { PANEL_ROWS = 2 * LANES };

// Activations as the integer kernels read them: value = scale * code.
enum { BLOCK_VALUES = 32, SIX_BIT_ZERO = 32 };
typedef struct {
    int8_t codes[BLOCK_VALUES];
    float scale, negated_float_sum;         // the sum again, so that one load broadcasts it
    int16_t negated_sum, negated_half_sum;  // of all the codes, and of the first half
#ifdef PAIR_SUMS
    uint16_t zero_pairs[2][2];  // for each half: -SIX_BIT_ZERO times the sums of the codes that each 16-bit sum takes
#endif
} InputBlock;

typedef struct {
    int32_t rows, sequences, outputs, table_width, threads;
    const int32_t *tokens, *row_positions, *row_sequences;  // [rows]
    const int32_t *first_rows, *counts;                     // [sequences]
    const int32_t *output_rows;                             // [outputs]
    const int32_t *block_table;                             // [sequences, table_width, cache groups]
    const int32_t *states;                                  // [sequences], if the model has any
    const int32_t *adapters;                                // [sequences]
    const int32_t *token_types, *places;                    // [rows] and [rows, AXES], if any differ from the usual
} StepData;

// A kernel cuts its op into items, which threads run in any order.
typedef struct {
    int (*count_items)(const void *op, const StepData *step);
    void (*run_item)(const void *op, const StepData *step, int item, int items);
} Kernel;

typedef struct {
    const Kernel *kernel;
    const void *op;
} Phase;

typedef struct Format Format;

typedef struct {
    const Format *format;
    const uint8_t *panels;
    const float *bias;
    const uint32_t *grid;  // see grid_formats.h
    int32_t rows, columns;
    float scale;
} Matrix;

typedef struct {
    Matrix table;
    float *out;
    int32_t index;
} EmbedOp;

typedef struct {
    const float *x, *weight;  // with no weight, x is only quantized
    float *out;
    InputBlock *quantized;  // optional
    int32_t width, per_output;
    float epsilon;
    int32_t accumulate;
    float scale;  // of the accumulated sum
} NormOp;

typedef struct {
    float *out;  // from the first group on
    const float *weight, *bias;
    int32_t width, size, groups, weight_step;
    float epsilon;
} NormGroupsOp;

typedef struct {
    const float *x;  // both from their starts on
    float *out;
    int32_t x_width, out_width, width, function, heads;  // the widths are a head's
    int32_t only_images;
    float least, most;
} PointwiseOp;

typedef struct {
    const float *x;
    const InputBlock *quantized;
    float *out;
    int32_t x_width, out_width, per_output, accumulate, gated, activation, count;
    int32_t activates;  // with no gate
    Matrix matrices[MAX_PROJECTIONS];  // if gated: gate, then up
} MatmulOp;

typedef struct {
    const float *scores;  // [rows, experts + gates_shared]
    float *routes;        // [rows, 2 * used + gates_shared]: see Route in ops.py
    const float *bias, *table;
    int32_t experts, used, gates_shared, score, normalizes, groups, used_groups;
    float scale;
} RouteOp;

// A job is one row on one of its experts. Jobs are sorted by expert, so that each expert's weights are read once.
typedef struct {
    int32_t experts, used, active_count;
    int32_t *active;      // [active_count] the experts that have jobs
    int32_t *first_jobs;  // [experts + 1]
    int32_t *jobs;        // [rows, used], the best expert's first
    int32_t *in_layer;    // [experts] whose biases and scales each has: its own, unless it is an expert cache's slot
} Routing;

typedef struct {
    Routing *routing;
    const float *routes, *layer_routes, *shared;
    const float *results;  // [jobs, width]
    float *out;
    int32_t width, accumulate;
} ExpertsOp;

// Copies each row to its jobs.
typedef struct {
    const Routing *routing;
    const uint8_t *x;
    uint8_t *out;
    int32_t row_bytes;
} DealOp;

// From a matrix of the first expert or head to the next one's.
typedef struct {
    int64_t panel_bytes, biases;
    const float *scales;  // of each
} Stride;

typedef struct {
    MatmulOp first;  // of expert 0, with a token per job
    const Routing *routing;
    Stride strides[2];
} ExpertMatmulOp;

typedef struct {
    MatmulOp first;  // of head 0
    Stride stride;
    int32_t heads;
} HeadMatmulOp;

typedef struct {
    const double *frequencies;
    float *cos_sin;  // [rows, pairs, 2]
    int32_t pairs;
    float magnitude;
    int32_t last_place;  // later positions turn as this one does
    const int32_t *axes;  // [pairs], with M-RoPE
} AnglesOp;

// One part of a compressed page (see kv_cache/quantization.py). With no bits, there is no such part.
typedef struct {
    int32_t bits, is_turbo, offset;
    int8_t levels[16];
} Coding;

// Unless it is compressed, a page is [kv_head][keys, then values] in F16. Keys are [head_size][token], so that a lane
// is one key's score; values are [token][head_size]. A latent cache has the keys alone.
typedef struct {
    uint16_t *pages;
    float *qkv;
    int32_t qkv_width, heads, kv_heads, head_size, head_halves, latent;
    int32_t cache_group, cache_groups;
    int32_t sink_pages, ring_pages;  // see kv_cache/streaming.py
    float *sink_queries;
    Coding codings[3];  // keys, values, sketch
} Heads;

typedef struct {
    Heads heads;
    const float *cos_sin, *sink_cos_sin, *query_norm, *key_norm;
    int32_t pairs, half_split, norms_values, original_context;
    float epsilon, temperature;
} RopeOp;

typedef struct {
    Heads heads;
    const float *cos_sin, *queries, *compressed, *norm;
    float *plain;
    int32_t plain_size;
    float epsilon;
} LatentOp;

typedef struct {
    Heads heads;
    float *out;
    const float *sink_logits;
    float scale;
    int32_t window, sinks, ahead, ahead_only_in_images;
} AttentionOp;

typedef struct {
    const float *x;  // rows start with `heads` pairs of a query and its gate
    float *out;
    int32_t x_width, heads, head_size;
} GatesOp;

// A slot is [CONVOLUTION_TAPS - 1][channels] of past inputs, then a matrix per value head (see delta_net.c).
typedef struct {
    const float *x;
    float *slots, *convolved, *out;
    const float *taps;  // [CONVOLUTION_TAPS][channels]
    const float *decay, *bias, *norm, *kept;
    int32_t key_heads, value_heads, head_size, is_grouped, gates_by_sigmoid;
    float epsilon;
} DeltaNetOp;

typedef struct {
    float *out;
    const float *decay, *bias;
    int32_t width, head_size;
    float least;
} KeyDecayOp;

// A slot is as for DeltaNet, with each matrix as [value][key].
typedef struct {
    const float *x;
    float *slots, *convolved, *out;
    const float *taps, *taps_bias, *decay, *bias, *skip;
    int32_t key_heads, value_heads, key_size, value_size;
} MambaOp;

typedef struct {
    float *out;
    int32_t width, per_output;
    float limit;
} SoftCapOp;

typedef struct {
    const float *x;  // for `gate`, [rows, 2 * width]; for `keep_own_ranks`, the owners
    float *out;
    int32_t width, per_output, activation;
} AdapterOp;

typedef struct {
    const float *x;
    float *out;
    int32_t width, pooling;
} SelectOp;

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int ceil_div(int value, int step) { return (value + step - 1) / step; }

// Where the item-th of `items` even shares of `total` begins.
INLINE int share_start(int total, int item, int items) { return (int)((int64_t)total * item / items); }

// Loops over the running item's share of `total`.
#define FOR_SHARE(index, total) \
    for (int index = share_start(total, item, items); index < share_start(total, item + 1, items); index++)

enum { ITEM_ROWS = 4 };

INLINE int row_items(const void *op, const StepData *step) {
    (void)op;
    return ceil_div(step->rows, ITEM_ROWS);
}

INLINE int token_type(const StepData *step, int row) { return step->token_types ? step->token_types[row] : 0; }

INLINE vfloat sigmoid(vfloat x) { return 1.0f / (1.0f + exponential(-x)); }
INLINE vfloat silu(vfloat x) { return x / (1.0f + exponential(-x)); }

INLINE vfloat activate(vfloat x, int activation) {
    if (activation == SILU) return silu(x);
    if (activation == GELU) return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));  // 2 * sqrt(2 / pi)
    if (activation == SQUARED_RELU) return x * larger(splat(0), x);
    if (activation == CLAMPED_SILU) return silu(-larger(splat(-10), -x));
    x = -larger(splat(-7), -x);
    return x * sigmoid(1.702f * x);
}

INLINE vfloat gated(vfloat gate, vfloat up, int activation) {
    if (activation == CLAMPED_SWIGLU) up = larger(splat(-7), -larger(splat(-7), -up)) + 1.0f;
    if (activation == CLAMPED_SILU) up = larger(splat(-10), -larger(splat(-10), -up));
    return activate(gate, activation) * up;
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

float sum_of_squares(const float *x, int width);
void normalize(const float *x, const float *weight, int width, float epsilon, bool accumulate, float *out);
void quantize_row(const float *x, int width, InputBlock *out);
void convolve(const float *x, size_t x_width, int rows, const float *taps, const float *bias, size_t channels,
              size_t at, float *history, bool is_new, float *out);
int count_panels(const MatmulOp *op);
void multiply_panels(const MatmulOp *op, int begin, int end, int first_token, int tokens);

INLINE float *head_of(const Heads *heads, int row, int head) {
    return heads->qkv + (size_t)row * heads->qkv_width + head * heads->head_size;
}

INLINE uint16_t *keys_of(const Heads *heads, const StepData *step, int sequence, int position, int kv_head) {
    int column = position / PAGE_TOKENS;
    if (heads->ring_pages && column >= heads->sink_pages)
        column = heads->sink_pages + (column - heads->sink_pages) % heads->ring_pages;
    size_t page = step->block_table[((size_t)sequence * step->table_width + column) * heads->cache_groups + heads->cache_group];
    return heads->pages + (page * heads->kv_heads + kv_head) * heads->head_halves;
}
