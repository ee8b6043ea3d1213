// What the kernels of training share. training_abi.py mirrors these structs, and graph/training_ops.py has the ops.
//
// As in inference, a row's result depends on its own sequence alone. Gradients of parameters add up token by token, so
// they do not depend on how a step is cut into micro-batches either.
#pragma once

#include "kernels.h"

enum { TOKENS, JOBS, PIECE };

typedef struct {
    StepData base;  // first, as the pool and the kernels of inference see only this. Its outputs are the piece
    int32_t jobs;
    const int32_t *token_jobs, *job_tokens, *targets;
} TrainingStep;

typedef struct {
    float *data;  // null for a view that is left out
    int32_t stride, size, groups, step, adds, kind;
} View;

INLINE float *cell(const View *view, int row, int group) {
    return view->data + (size_t)row * view->stride + group * view->step;
}

INLINE int rows_of(const View *view, const StepData *step) {
    return view->kind == TOKENS ? step->rows : view->kind == PIECE ? step->outputs : ((const TrainingStep *)step)->jobs;
}

// The values of a group from `at` on, with zeros past its end.
INLINE vfloat get(const View *view, int row, int group, int at) {
    return load_some(cell(view, row, group) + at, view->size - at);
}

INLINE void put(const View *view, int row, int group, int at, vfloat values) {
    store_some(cell(view, row, group) + at, view->adds ? values + get(view, row, group, at) : values, view->size - at);
}

INLINE float dot(const float *x, const float *y, int count) {
    vfloat sums = {0};
    for (int at = 0; at < count; at += LANES) sums = fused(load_some(x + at, count - at), load_some(y + at, count - at), sums);
    return sum_lanes(sums);
}

// A product's tiles are this wide.
enum { TILE_VECTORS = 3, TILE_COLUMNS = TILE_VECTORS * LANES };

typedef struct {
    const float *data;
    ptrdiff_t row_step, column_step;
} Strided;

// c[m, n] = a[m, k] @ b[k, n], or that is added to c. Each sum runs over k in order, from what c held.
void multiply_floats(int m, int n, int k, Strided a, const float *b, ptrdiff_t b_stride, float *c, ptrdiff_t c_stride,
                     bool adds);
