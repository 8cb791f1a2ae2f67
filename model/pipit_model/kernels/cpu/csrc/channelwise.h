// Pooling and depthwise convolution. A window's taps are taken in order, row by row.
#pragma once

#include "windows.h"

INLINE int64_t count_taps(const axis *along, int64_t output, bool with_padding) {
    const int64_t first = tap(along, output, 0), end = first + along->kernel;
    if (with_padding) return smaller(end, along->size + along->after) - first;
    return smaller(end, along->size) - (first > 0 ? first : 0);
}

// Up to GROUP channels of one window.
INLINE void reduce_window(const channelwise_job *job, const reduction reduce, place at, int64_t first,
                          const int64_t count, float *out) {
    const windows *from = &job->from;
    vec y[GROUP / LANES];
#define EACH UNROLLED for (int v = 0, c = 0; v < GROUP / LANES; v++, c += LANES) if (c < count)
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) y[v] = splat(reduce == LARGEST ? -INFINITY : 0);
    for (int64_t i = 0; i < from->down.kernel; i++) {
        for (int64_t j = 0; j < from->across.kernel; j++) {
            const float *pixel = pixel_at(from, at.picture, tap(&from->down, at.row, i),
                                          tap(&from->across, at.column, j));
            if (!pixel) continue;
            const int64_t weights = (i * from->across.kernel + j) * from->channels + first;
            EACH {
                const vec x = load_upto(pixel + first + c, count - c, 0);
                if (reduce == WEIGHTED_SUM)
                    y[v] = fused(x, load_upto(job->weights + weights + c, count - c, 0), y[v]);
                else if (reduce == LARGEST) y[v] = choose((uvec)(x == x), larger(x, y[v]), x);
                else y[v] += x;
            }
        }
    }
    if (reduce == WEIGHTED_SUM) { EACH y[v] += load_upto(job->bias + first + c, count - c, 0); }
    if (reduce == MEAN) {
        const bool padded = job->reduce == MEAN_WITH_PADDING;
        const int64_t taps = count_taps(&from->down, at.row, padded) * count_taps(&from->across, at.column, padded);
        EACH y[v] /= (float)taps;
    }
    EACH put_upto(out + first + c, count - c, y[v]);
#undef EACH
}

INLINE void reduce_row(const channelwise_job *job, const reduction reduce, int64_t row) {
    const int64_t channels = job->from.channels, columns = job->from.across.outputs;
    for (place at = find_place(row * columns, job->from.down.outputs, columns); at.column < columns; at.column++) {
        float *out = job->out + (row * columns + at.column) * channels;
        int64_t first = 0;
        for (; first + GROUP <= channels; first += GROUP) reduce_window(job, reduce, at, first, GROUP, out);
        if (first < channels) reduce_window(job, reduce, at, first, channels - first, out);
    }
}

static bool channelwise_task(const void *context, int64_t row) {
    const channelwise_job *job = context;
    if (job->reduce == WEIGHTED_SUM) reduce_row(job, WEIGHTED_SUM, row);
    else if (job->reduce == LARGEST) reduce_row(job, LARGEST, row);
    else reduce_row(job, MEAN, row);
    return true;
}

static bool channelwise(const channelwise_job *job, int threads) {
    return run_tasks(channelwise_task, job, job->from.pictures * job->from.down.outputs, threads);
}
