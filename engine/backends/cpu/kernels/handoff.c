// Computes the experts that a GPU leaves to the CPU, while the GPU runs the rest of the same step.
// The two take turns through flags in memory that both can reach: see handoff.py.
#include <stdatomic.h>
#include <time.h>

#include "kernels.h"
#include "threading.h"

enum { SPINS_BEFORE_YIELD = 1 << 14 };

typedef struct Pool Pool;
EXPORT void pool_run(Pool *pool, StepData *step, int32_t first_phase, int32_t end_phase);

typedef struct {
    atomic_int *done, *arrived;
    const float *x, *routes;
    float *sums;
} Exchange;

// One layer's phases, and the buffers that they read and write.
typedef struct {
    float *x, *routes;
    const float *sums;
    int32_t width, routes_width, first_phase, end_phase;
} Turn;

// Whether every row's flag reached `turn` in time.
EXPORT int32_t await_rows(const Exchange *exchange, int32_t rows, int32_t turn, int32_t seconds) {
    const time_t deadline = time(NULL) + seconds;
    for (int row = 0; row < rows; row++)
        for (unsigned spins = 0; atomic_load_explicit(exchange->arrived + row, memory_order_acquire) < turn; spins++) {
            if (spins < SPINS_BEFORE_YIELD) continue;
            if (time(NULL) > deadline) return false;
            yield_thread();
        }
    return true;
}

EXPORT void end_turn(const Exchange *exchange, int32_t turn) { atomic_store_explicit(exchange->done, turn, memory_order_release); }

// Turns count from 1. Returns whether all of them came in time.
EXPORT int32_t serve_turns(Pool *pool, StepData *step, const Exchange *exchange, const Turn *turns, int32_t count, int32_t seconds) {
    const size_t column_bytes = step->rows * sizeof(float);
    for (const Turn *turn = turns; turn < turns + count; turn++) {
        if (!await_rows(exchange, step->rows, turn - turns + 1, seconds)) return false;
        memcpy(turn->x, exchange->x, turn->width * column_bytes);
        memcpy(turn->routes, exchange->routes, turn->routes_width * column_bytes);
        pool_run(pool, step, turn->first_phase, turn->end_phase);
        memcpy(exchange->sums, turn->sums, turn->width * column_bytes);
        end_turn(exchange, turn - turns + 1);
    }
    return true;
}
