// From one float type to another. numpy does that without the processor's instructions for it.
#pragma once

#include "pool.h"
#include "vec.h"

enum { CONVERTED_AT_ONCE = 1 << 16 };

static bool convert_task(const void *context, int64_t task) {
    const convert_job job = *(const convert_job *)context;
    const int64_t from = item_bytes(job.from), to = item_bytes(job.to);
    const int64_t end = smaller((task + 1) * CONVERTED_AT_ONCE, job.count);
    int64_t at = task * CONVERTED_AT_ONCE;
    for (; at + LANES <= end; at += LANES)
        narrow(job.to, job.out + at * to, widen(job.from, job.source + at * from) * job.factor);
    _Alignas(vec) char rest[sizeof(vec)] = {0};
    memcpy(rest, job.source + at * from, (end - at) * from);
    narrow(job.to, rest, widen(job.from, rest) * job.factor);
    memcpy(job.out + at * to, rest, (end - at) * to);
    return true;
}

static bool convert(const convert_job *job, int threads) {
    return run_tasks(convert_task, job, pieces(job->count, CONVERTED_AT_ONCE), threads);
}
