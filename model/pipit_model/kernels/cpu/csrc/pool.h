// A small thread pool for loops that take microseconds.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_THREADS = 256 };

typedef bool (*task_function)(const void *context, int64_t task);

// Runs tasks 0 to count - 1 on the caller and up to threads - 1 helpers; true if all succeeded.
bool run_tasks(task_function function, const void *context, int64_t count, int threads);

typedef struct {
    const char *start;
    int64_t bytes;
} extent;

// The same, for tasks that read `weights` in order. A model reads its matrices in the same order in
// every step, so helpers spend the wait for the next loop on fetching their part of the next one.
bool stream_tasks(task_function function, const void *context, int64_t count, int threads, extent weights);

// Memory that belongs to the calling thread until it asks again, aligned to 64 bytes; or NULL.
void *thread_scratch(size_t bytes);
// The same, for a kernel that calls others while it holds the memory.
void *outer_scratch(size_t bytes);
