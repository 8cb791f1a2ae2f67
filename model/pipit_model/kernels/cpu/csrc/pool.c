// Unlike an OpenMP barrier, the caller waits only for tasks that a helper has claimed. So when
// the front end takes a helper's core, the caller just does more of the work itself.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum {
    SPINS_PER_YIELD = 64,
    // Long enough to bridge the Python between two steps, and short enough to leave the cores
    // to torch's own threads when they have work.
    PATIENCE_NANOSECONDS = 500 * 1000,
    FETCHED_WHILE_WAITING = 256 << 10,  // bytes, which fit the second-level cache of any core
    LINES_PER_SPIN = 4,
    FOLLOWER_BITS = 12,
};

// A run of tasks that nobody has claimed: the first in the low half, and the end in the high one.
typedef struct {
    _Alignas(64) atomic_uint_fast64_t bounds;
} share;

static struct {
    // One for each thread. A claim keeps the loop open, so the fields below are stable for
    // whoever holds one.
    share shares[MAX_THREADS];
    _Alignas(64) atomic_int_fast64_t unfinished;
    _Alignas(64) task_function function;
    const void *context;
    atomic_bool failed;
    atomic_int threads, sleepers;
    _Alignas(64) _Atomic(const char *) next_start;  // a guess, which may be stale or torn
    atomic_int_fast64_t next_bytes;
    _Alignas(64) extent followers[1 << FOLLOWER_BITS], *last_follower;  // by a hash of a matrix
    int helpers;
    pthread_mutex_t in_use, sleep_lock;
    pthread_cond_t wake;
} pool = {.in_use = PTHREAD_MUTEX_INITIALIZER,
          .sleep_lock = PTHREAD_MUTEX_INITIALIZER,
          .wake = PTHREAD_COND_INITIALIZER};

static pthread_once_t prepared = PTHREAD_ONCE_INIT;
static pthread_key_t scratch_keys[2];

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static bool is_empty(uint64_t bounds) { return (uint32_t)bounds == bounds >> 32; }

// The first task of a share or its last, or -1 if there is none.
static int64_t claim(int owner, bool from_end) {
    uint_fast64_t bounds = atomic_load(&pool.shares[owner].bounds);
    while (!is_empty(bounds)) {
        const uint64_t rest = from_end ? bounds - (1ULL << 32) : bounds + 1;
        if (atomic_compare_exchange_weak(&pool.shares[owner].bounds, &bounds, rest))
            return from_end ? rest >> 32 : (uint32_t)bounds;
    }
    return -1;
}

// A thread goes through its own share in order, so that what one task prefetches is what the next
// reads. Then it takes from the ends of the others, so that all finish together.
static void work(int self) {
    const int threads = atomic_load(&pool.threads);
    int64_t done = 0;
    for (int step = 0; step < threads; step++) {
        for (int64_t task; (task = claim((self + step) % threads, step > 0)) >= 0; done++)
            if (!pool.function(pool.context, task)) atomic_store(&pool.failed, true);
    }
    atomic_fetch_sub(&pool.unfinished, done);
}

static bool has_work(int helper) { return !is_empty(atomic_load(&pool.shares[helper].bounds)); }

// Goes on where it left off, since shorter loops come between two matrices.
static void fetch_next_weights(int helper) {
    static _Thread_local const char *matrix;
    static _Thread_local int64_t at, end;
    const int threads = atomic_load(&pool.threads);
    const char *next = atomic_load(&pool.next_start);
    if (next != matrix && helper < threads) {
        const int64_t share_bytes = atomic_load(&pool.next_bytes) / threads;
        matrix = next, at = helper * share_bytes;
        end = at + (share_bytes < FETCHED_WHILE_WAITING ? share_bytes : FETCHED_WHILE_WAITING);
    }
    while (at < end && !has_work(helper))
        for (int line = 0; line < LINES_PER_SPIN; line++, at += 64)
            __builtin_prefetch((const void *)((uintptr_t)matrix + at), 0, 2);
}

static void await_work(int helper) {
    fetch_next_weights(helper);
    int64_t deadline = nanoseconds() + PATIENCE_NANOSECONDS;
    for (unsigned spins = 1; !has_work(helper); spins++) {
        relax(spins);
        if (spins % SPINS_PER_YIELD || nanoseconds() < deadline) continue;
        pthread_mutex_lock(&pool.sleep_lock);
        atomic_fetch_add(&pool.sleepers, 1);
        if (!has_work(helper)) pthread_cond_wait(&pool.wake, &pool.sleep_lock);
        atomic_fetch_sub(&pool.sleepers, 1);
        pthread_mutex_unlock(&pool.sleep_lock);
        // Even if that loop is already over, the next one is near.
        if (helper < atomic_load(&pool.threads)) deadline = nanoseconds() + PATIENCE_NANOSECONDS;
    }
}

static void *help(void *number) {
    for (;;) {
        await_work((int)(intptr_t)number);
        work((int)(intptr_t)number);
    }
    return NULL;
}

// If a thread cannot be started, the others do its share.
static void hire(int helpers) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);  // signals are for the program's own threads
    pthread_t thread;
    while (pool.helpers < helpers &&
           pthread_create(&thread, NULL, help, (void *)(intptr_t)(pool.helpers + 1)) == 0) {
        pthread_detach(thread);
        pool.helpers++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void forget_helpers_after_fork(void) {
    pool.helpers = 0;
    atomic_store(&pool.sleepers, 0);
    for (int owner = 0; owner < MAX_THREADS; owner++) atomic_store(&pool.shares[owner].bounds, 0);
    pthread_mutex_init(&pool.in_use, NULL);
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
}

static void prepare(void) {
    for (int level = 0; level < 2; level++) pthread_key_create(&scratch_keys[level], free);
    pthread_atfork(NULL, NULL, forget_helpers_after_fork);
}

static void expect_follower(extent weights) {
    if (pool.last_follower) *pool.last_follower = weights;
    const uint64_t hash = (uintptr_t)weights.start * 0x9E3779B97F4A7C15ULL;
    pool.last_follower = &pool.followers[hash >> (64 - FOLLOWER_BITS)];
    atomic_store(&pool.next_bytes, pool.last_follower->bytes);
    atomic_store(&pool.next_start, pool.last_follower->start);
}

bool run_tasks(task_function function, const void *context, int64_t count, int threads) {
    return stream_tasks(function, context, count, threads, (extent){0});
}

bool stream_tasks(task_function function, const void *context, int64_t count, int threads, extent weights) {
    pthread_once(&prepared, prepare);
    // A second caller, such as a model that is loading, works alone instead of waiting.
    if (threads < 2 || count < 2 || pthread_mutex_trylock(&pool.in_use) != 0) {
        for (int64_t task = 0; task < count; task++)
            if (!function(context, task)) return false;
        return true;
    }
    if (weights.bytes) expect_follower(weights);
    pool.function = function;
    pool.context = context;
    atomic_store(&pool.threads, threads);
    atomic_store(&pool.failed, false);
    atomic_store(&pool.unfinished, count);
    for (int owner = 0; owner < threads; owner++) {
        const uint64_t first = (count * owner + threads - 1) / threads;
        const uint64_t end = (count * (owner + 1) + threads - 1) / threads;
        atomic_store(&pool.shares[owner].bounds, first | end << 32);
    }
    if (pool.helpers < threads - 1) hire(threads - 1);
    if (atomic_load(&pool.sleepers)) {
        pthread_mutex_lock(&pool.sleep_lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep_lock);
    }
    work(0);
    for (unsigned spins = 1; atomic_load(&pool.unfinished); spins++) relax(spins);
    const bool succeeded = !atomic_load(&pool.failed);
    pthread_mutex_unlock(&pool.in_use);
    return succeeded;
}

static void *scratch(int level, size_t bytes) {
    static _Thread_local size_t capacities[2];
    pthread_once(&prepared, prepare);
    void *memory = pthread_getspecific(scratch_keys[level]);
    if (bytes > capacities[level]) {
        free(memory);
        if (posix_memalign(&memory, 64, bytes) != 0) memory = NULL;
        capacities[level] = memory ? bytes : 0;
        pthread_setspecific(scratch_keys[level], memory);
    }
    return memory;
}

void *thread_scratch(size_t bytes) { return scratch(0, bytes); }
void *outer_scratch(size_t bytes) { return scratch(1, bytes); }
