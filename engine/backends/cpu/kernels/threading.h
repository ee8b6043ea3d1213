// The little that the pool needs of an operating system's threads.
#pragma once

#include <stdbool.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE Thread;
typedef DWORD ThreadResult;
typedef struct {
    SRWLOCK lock;
    CONDITION_VARIABLE changed;
} Monitor;

static inline bool start_thread(Thread *thread, ThreadResult run(void *), void *argument) {
    return (*thread = CreateThread(NULL, 0, run, argument, 0, NULL)) != NULL;
}
static inline void join_thread(Thread thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
static inline void yield_thread(void) { SwitchToThread(); }
static inline void monitor_create(Monitor *m) { InitializeSRWLock(&m->lock), InitializeConditionVariable(&m->changed); }
static inline void monitor_destroy(Monitor *m) { (void)m; }
static inline void monitor_enter(Monitor *m) { AcquireSRWLockExclusive(&m->lock); }
static inline void monitor_leave(Monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
static inline void monitor_wait(Monitor *m) { SleepConditionVariableSRW(&m->changed, &m->lock, INFINITE, 0); }
static inline void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->changed); }

#else
#include <pthread.h>
#include <sched.h>

typedef pthread_t Thread;
typedef void *ThreadResult;
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Monitor;

static inline bool start_thread(Thread *thread, ThreadResult run(void *), void *argument) {
    return !pthread_create(thread, NULL, run, argument);
}
static inline void join_thread(Thread thread) { pthread_join(thread, NULL); }
static inline void yield_thread(void) { sched_yield(); }
static inline void monitor_create(Monitor *m) { pthread_mutex_init(&m->lock, NULL), pthread_cond_init(&m->changed, NULL); }
static inline void monitor_destroy(Monitor *m) { pthread_cond_destroy(&m->changed), pthread_mutex_destroy(&m->lock); }
static inline void monitor_enter(Monitor *m) { pthread_mutex_lock(&m->lock); }
static inline void monitor_leave(Monitor *m) { pthread_mutex_unlock(&m->lock); }
static inline void monitor_wait(Monitor *m) { pthread_cond_wait(&m->changed, &m->lock); }
static inline void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->changed); }

#endif
