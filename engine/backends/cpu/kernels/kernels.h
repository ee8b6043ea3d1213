// What Python and the kernels share. abi.py mirrors every struct here.
//
// A token's result must not depend on the batch, the chunking or the thread count. So a lane is always one
// output value, and every sum runs in one fixed order, whatever tile it is computed in.
#pragma once

#include <stddef.h>

#include "simd.h"

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { PAGE_TOKENS = 32, MAX_HEAD_SIZE = 256, MAX_PROJECTIONS = 4 };

// Weights are repacked into panels of PANEL_ROWS rows: [panel][block][half][field][unit][lane].
// One vector load then gives the same unit of a block for LANES rows.
enum { PANEL_ROWS = 2 * LANES };

// Activations as the integer kernels read them: value = scale * code.
enum { BLOCK_VALUES = 32 };
typedef struct {
    int8_t codes[BLOCK_VALUES];
    float scale;
    int16_t negated_sum, negated_half_sum;  // of all the codes, and of the first half
} InputBlock;

typedef struct {
    int32_t rows, sequences, outputs, table_width, threads;
    const int32_t *tokens, *row_positions, *row_sequences;  // [rows]
    const int32_t *first_rows, *counts;                     // [sequences]
    const int32_t *output_rows;                             // [outputs]
    const int32_t *page_table;                              // [sequences, table_width]
} Step;

// A kernel cuts its op into items, which threads run in any order.
typedef struct {
    int (*count_items)(const void *op, const Step *step);
    void (*run_item)(const void *op, const Step *step, int item, int items);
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
    int32_t rows, columns;
} Matrix;

typedef struct {
    Matrix table;
    float *out;
} EmbedOp;

typedef struct {
    const float *x, *weight;  // with no weight, x is only quantized
    float *out;
    InputBlock *quantized;  // optional
    int32_t width, per_output;
    float epsilon;
} NormOp;

typedef struct {
    const float *x;
    const InputBlock *quantized;
    float *out;
    int32_t out_width, per_output, accumulate, gated, count;
    Matrix matrices[MAX_PROJECTIONS];  // if gated: gate, then up
} MatmulOp;

typedef struct {
    const double *frequencies;
    float *cos_sin;  // [rows, pairs, 2]
    int32_t pairs;
    float magnitude;
} AnglesOp;

// A page is [kv_head][keys, then values] in F16. Keys are [head_size][token], so that a lane is one key's score;
// values are [token][head_size].
typedef struct {
    uint16_t *pages;
    float *qkv;
    int32_t heads, kv_heads, head_size;
} Heads;

typedef struct {
    Heads heads;
    const float *cos_sin, *query_norm, *key_norm;
    int32_t pairs, half_split;
    float epsilon;
} RopeOp;

typedef struct {
    Heads heads;
    float *out;
    float scale;
} AttentionOp;

typedef struct {
    const float *x;
    float *out;
    int32_t width;
} SelectOp;

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE int ceil_div(int value, int step) { return (value + step - 1) / step; }

// Where the item-th of `items` even shares of `total` begins.
INLINE int share_start(int total, int item, int items) { return (int)((int64_t)total * item / items); }

INLINE float *head_of(const Heads *heads, int row, int head) {
    return heads->qkv + ((size_t)row * (heads->heads + 2 * heads->kv_heads) + head) * heads->head_size;
}

INLINE uint16_t *keys_of(const Heads *heads, const Step *step, int sequence, int position, int kv_head) {
    size_t page = step->page_table[(size_t)sequence * step->table_width + position / PAGE_TOKENS];
    return heads->pages + (page * heads->kv_heads + kv_head) * 2 * PAGE_TOKENS * heads->head_size;
}
