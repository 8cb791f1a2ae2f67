// Layer norm, RMS norm, and plain scaling.
#pragma once

#include "vec.h"

// `out` may be `x`.
static void normalise(const norm_params *norm, const float *x, int64_t width, float *out) {
    float mean = 0;
    if (norm->centred) {
        lane_sums sums = {0};
        FOR_EACH_VEC(at, v, width) {
            if (at < width) sums.part[v] += load_upto(x + at, width - at, 0);
        }
        mean = fold(sums) / (float)width;
    }
    lane_sums squares = {0};
    FOR_EACH_VEC(at, v, width) {
        if (at >= width) continue;
        vec deviation = load_upto(x + at, width - at, mean) - mean;
        squares.part[v] = fused(deviation, deviation, squares.part[v]);
    }
    const float scale = 1 / sqrtf(fold(squares) / (float)width + norm->epsilon);
    for (int64_t at = 0; at < width; at += LANES) {
        const int64_t left = width - at;
        vec y = (load_upto(x + at, left, 0) - mean) * scale * load_upto(norm->weight + at, left, 0);
        if (norm->bias) y += load_upto(norm->bias + at, left, 0);
        put_upto(out + at, left, y);
    }
}

static bool norm_task(const void *context, int64_t row) {
    const norm_job *job = context;
    normalise(&job->norm, job->x + row * job->width, job->width, job->out + row * job->width);
    return true;
}

static bool norm(const norm_job *job, int threads) {
    return run_tasks(norm_task, job, job->rows, threads);
}

static bool scale_task(const void *context, int64_t row) {
    const scale_job *job = context;
    for (int64_t at = row * job->width; at < (row + 1) * job->width; at++)
        job->out[at] = job->x[at] * job->factor + (job->residual ? job->residual[at] : 0);
    return true;
}

static bool scale_rows(const scale_job *job, int threads) {
    return run_tasks(scale_task, job, job->rows, threads);
}
