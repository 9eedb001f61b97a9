// Starting threads and waiting for them. With OpenMP they are torch's own; without, they last for one call.
#pragma once
#include <sched.h>

#include "plan.h"

#if defined(_OPENMP) && defined(__clang__)
#error "clang's OpenMP is not the one that torch has loaded, and their threads would fight for the cores"
#elif defined(_OPENMP)
#include <omp.h>
#else
#include <pthread.h>
#endif

#define SPINS_BEFORE_YIELDING 400

static void wait_for_all(Barrier *barrier, int64_t count) {
    if (count == 1) return;
    const int64_t generation = __atomic_load_n(&barrier->generation, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&barrier->arrived, 1, __ATOMIC_ACQ_REL) == count) {
        __atomic_store_n(&barrier->arrived, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&barrier->generation, generation + 1, __ATOMIC_RELEASE);
        return;
    }
    for (int64_t spins = 0; __atomic_load_n(&barrier->generation, __ATOMIC_ACQUIRE) == generation; spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();  // on a busy machine the others may need this core
#ifdef __x86_64__
        else __builtin_ia32_pause();
#endif
    }
}

typedef void Task(void *shared, int64_t thread, int64_t threads);

// Subnormal results, which fading gradients produce, are many times slower; they become 0 while the task runs.
static void run_flushing_to_zero(Task *task, void *shared, int64_t thread, int64_t threads) {
#ifdef __x86_64__
    const unsigned control = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(control | 0x8000);
    task(shared, thread, threads);
    __builtin_ia32_ldmxcsr(control);
#else
    task(shared, thread, threads);
#endif
}

#ifdef _OPENMP
// Runs the task on `threads` threads at once, or returns 0 having run nothing. `pool` is torch's thread count:
// asking OpenMP for fewer would make it end the others and start them again for torch.
static int run_together(Task *task, void *shared, int64_t threads, int64_t pool) {
    int enough = 1;
#pragma omp parallel num_threads(pool)
    {
        const int thread = omp_get_thread_num();
        if (omp_get_num_threads() < threads) {
            if (thread == 0) enough = 0;
        } else if (thread < threads) run_flushing_to_zero(task, shared, thread, threads);
    }
    return enough;
}
#else
typedef struct {
    Task *task;
    void *shared;
    int64_t threads, next, signal;  // the signal is 1 to start and -1 to give up
} Launch;

static void *run_when_signalled(void *argument) {
    Launch *launch = argument;
    const int64_t thread = __atomic_add_fetch(&launch->next, 1, __ATOMIC_RELAXED);
    while (!__atomic_load_n(&launch->signal, __ATOMIC_ACQUIRE)) sched_yield();
    if (launch->signal > 0) run_flushing_to_zero(launch->task, launch->shared, thread, launch->threads);
    return 0;
}

static int run_together(Task *task, void *shared, int64_t threads, int64_t pool) {
    (void)pool;
    Launch launch = {task, shared, threads, 0, 0};
    pthread_t others[threads];
    int64_t started = 0;
    while (started < threads - 1 && !pthread_create(&others[started], 0, run_when_signalled, &launch)) started++;
    const int enough = started == threads - 1;
    __atomic_store_n(&launch.signal, enough ? 1 : -1, __ATOMIC_RELEASE);
    if (enough) run_flushing_to_zero(task, shared, 0, threads);
    while (started) pthread_join(others[--started], 0);
    return enough;
}
#endif
