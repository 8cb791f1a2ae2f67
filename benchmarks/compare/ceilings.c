/* Prints the fp32 multiply-add rate in GFLOP/s and the memory read rate in GB/s, over all of the
 * threads named in the first argument. Each is the best of several rounds, as befits a ceiling. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#if defined(__aarch64__)
#define CHAINS 24 /* independent sums: enough to hide the latency, few enough for the registers */
#else
#define CHAINS 12
#endif
#define STEPS 20000000L
#define BYTES (1L << 30) /* far more than any cache holds */
#define MAX_STREAMS 8
#define ROUNDS 7

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef struct {
    const vec *data;
    long count, streams;
    float result;
} task;

/* Inputs that the compiler cannot know, and an output that it cannot drop. */
static volatile float factor = 0.5f, addend = 1.0f, sink;

static float total(const vec *sums, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++)
        for (int lane = 0; lane < LANES; lane++) sum += sums[i][lane];
    return sum;
}

static vec unknown_lanes(void) {
    vec v = {0};
    for (int lane = 0; lane < LANES; lane++) v[lane] = addend;
    return v;
}

static void *multiply_add(void *argument) {
    vec sums[CHAINS], b = unknown_lanes(), a = unknown_lanes() * factor;
    for (int i = 0; i < CHAINS; i++) sums[i] = unknown_lanes();
    for (long step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * a + b;
    }
    ((task *)argument)->result = total(sums, CHAINS);
    return NULL;
}

/* Some processors reach their bandwidth only when they read several places at once. */
static void *read_memory(void *argument) {
    task *work = argument;
    long length = work->count / work->streams;
    vec sums[4] = {{0}};
    for (long at = 0; at < length; at += 4)
        for (long stream = 0; stream < work->streams; stream++)
            for (int i = 0; i < 4; i++) sums[i] += work->data[stream * length + at + i];
    work->result = total(sums, 4);
    return NULL;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

static double best_seconds(void *(*run)(void *), task *tasks, int threads) {
    double best = 1e9;
    pthread_t ids[threads];
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int t = 0; t < threads; t++)
            if (pthread_create(&ids[t], NULL, run, &tasks[t])) {
                fputs("cannot start a thread\n", stderr);
                exit(1);
            }
        for (int t = 0; t < threads; t++) pthread_join(ids[t], NULL);
        double seconds = now() - start;
        for (int t = 0; t < threads; t++) sink += tasks[t].result;
        if (seconds < best) best = seconds;
    }
    return best;
}

int main(int argc, char **argv) {
    int threads = argc == 2 ? atoi(argv[1]) : 0;
    vec *data = aligned_alloc(4096, BYTES);
    if (threads < 1 || !data) {
        fputs("usage: ceilings THREADS, with 1 GiB of free memory\n", stderr);
        return 1;
    }
    long count = BYTES / sizeof(vec) / threads / (4 * MAX_STREAMS) * (4 * MAX_STREAMS);
    vec fill = unknown_lanes();
    for (long i = 0; i < count * threads; i++) data[i] = fill; /* untouched pages cost no reads */

    task tasks[threads];
    double reading = 1e9;
    for (long streams = 1; streams <= MAX_STREAMS; streams *= 2) {
        for (int t = 0; t < threads; t++) tasks[t] = (task){data + t * count, count, streams, 0};
        double seconds = best_seconds(read_memory, tasks, threads);
        if (seconds < reading) reading = seconds;
    }
    double arithmetic = best_seconds(multiply_add, tasks, threads);
    printf("%.1f %.1f\n", 2e-9 * LANES * CHAINS * STEPS * threads / arithmetic,
           1e-9 * sizeof(vec) * count * threads / reading);
    return 0;
}
