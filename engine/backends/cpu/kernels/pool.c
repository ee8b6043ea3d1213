// Runs a program's phases on a pool of threads, in one call.
//
// There are no barriers. Threads claim items, and a phase ends when its items are done, whoever did them.
// So a helper that wakes late, or has lost its core, holds nobody up unless it holds an item.
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"
#include "threading.h"

enum {
    SPINS_BEFORE_YIELD = 256,
    SPINS_BEFORE_SLEEP = 1024,  // a few hundred microseconds: bridges the gap between two decode steps
};

typedef struct {
    atomic_int claimed, done;
    int items;
    char padding[128 - 3 * sizeof(int)];  // a phase's counters get cache lines of their own
} Progress;

typedef struct {
    const Phase *phases;
    Progress *progress;
    int helper_count;
    int first_phase, end_phase;  // of the open step
    const StepData *step;
    Thread *helpers;
    Monitor news;
    atomic_uint generation;  // odd while a step is open
    atomic_int inside;       // helpers that may be reading the step
    atomic_bool stopping;
} Pool;

static void relax(unsigned spins) {
    if (spins >= SPINS_BEFORE_YIELD) yield_thread();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work(Pool *pool, bool is_caller) {
    for (int index = pool->first_phase; index < pool->end_phase; index++) {
        const Phase *phase = pool->phases + index;
        Progress *progress = pool->progress + index;
        const int items = progress->items;
        int finished = 0;
        if (is_caller || items > 1)
            for (int item; (item = atomic_fetch_add_explicit(&progress->claimed, 1, memory_order_relaxed)) < items;
                 finished++)
                phase->kernel->run_item(phase->op, pool->step, item, items);
        if (finished) atomic_fetch_add_explicit(&progress->done, finished, memory_order_release);
        for (unsigned spins = 0; atomic_load_explicit(&progress->done, memory_order_acquire) < items; spins++)
            relax(spins);
    }
}

static bool has_news(Pool *pool, unsigned served) {
    unsigned generation = pool->generation;
    return pool->stopping || (generation % 2 && generation != served);
}

static ThreadResult help(void *untyped) {
    Pool *pool = untyped;
    for (unsigned served = 0;;) {
        for (unsigned spins = 0; spins < SPINS_BEFORE_SLEEP && !has_news(pool, served); spins++) relax(spins);
        if (!has_news(pool, served)) {
            monitor_enter(&pool->news);
            while (!has_news(pool, served)) monitor_wait(&pool->news);
            monitor_leave(&pool->news);
        }
        if (pool->stopping) return 0;
        pool->inside++;
        served = pool->generation;
        if (served % 2) work(pool, false);
        pool->inside--;
    }
}

static void wake_helpers(Pool *pool) {
    monitor_enter(&pool->news);
    monitor_wake_all(&pool->news);
    monitor_leave(&pool->news);
}

// The caller of pool_run is one of the `threads`. If the system refuses some, the pool makes do with fewer.
EXPORT Pool *pool_create(const Phase *phases, int32_t phase_count, int32_t threads) {
    Pool *pool = calloc(1, sizeof(Pool));
    Progress *progress = calloc(phase_count + 1, sizeof(Progress));
    Thread *helpers = calloc(threads, sizeof(Thread));
    if (!pool || !progress || !helpers) {
        free(pool), free(progress), free(helpers);
        return NULL;
    }
    pool->phases = phases, pool->progress = progress, pool->helpers = helpers;
    monitor_create(&pool->news);
    while (pool->helper_count < threads - 1 && start_thread(helpers + pool->helper_count, help, pool))
        pool->helper_count++;
    return pool;
}

EXPORT void pool_run(Pool *pool, StepData *step, int32_t first_phase, int32_t end_phase) {
    step->threads = pool->helper_count + 1;
    pool->step = step, pool->first_phase = first_phase, pool->end_phase = end_phase;
    for (int index = pool->first_phase; index < pool->end_phase; index++) {
        Progress *progress = pool->progress + index;
        atomic_store_explicit(&progress->claimed, 0, memory_order_relaxed);
        atomic_store_explicit(&progress->done, 0, memory_order_relaxed);
        progress->items = pool->phases[index].kernel->count_items(pool->phases[index].op, step);
    }
    pool->generation++;
    wake_helpers(pool);
    work(pool, true);
    pool->generation++;
    for (unsigned spins = 0; pool->inside; spins++) relax(spins);
}

EXPORT void pool_destroy(Pool *pool) {
    pool->stopping = true;
    wake_helpers(pool);
    for (int index = 0; index < pool->helper_count; index++) join_thread(pool->helpers[index]);
    monitor_destroy(&pool->news);
    free(pool->helpers), free(pool->progress), free(pool);
}
