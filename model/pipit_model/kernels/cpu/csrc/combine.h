// What a classifier does value by value: sums, products and activations.
#pragma once

#include "vec.h"

enum { COMBINED_AT_ONCE = 8192 };

INLINE vec up_to_six(vec x) { return -larger(splat(-6), -activate(RELU, x)); }

INLINE vec activate_any(activation_kind kind, float slope, vec x) {
    const vec zero = splat(0), one = splat(1);
    switch (kind) {
    case RELU6: return up_to_six(x);
    case LEAKY_RELU: return choose((uvec)(x > zero), x, x * slope);
    case HARDSIGMOID: return up_to_six(x + 3.f) / 6.f;
    case HARDSWISH: return x * up_to_six(x + 3.f) / 6.f;
    case STEP: return choose((uvec)(x > zero), one, zero);
    case STEP_INCLUSIVE: return choose((uvec)(x >= zero), one, zero);
    default: return activate(kind, x);
    }
}

INLINE const float *operand_at(operand from, int64_t item, int64_t at) {
    return from.values ? from.values + item * from.item_stride + at * from.place_stride : NULL;
}

static bool combine_task(const void *context, int64_t task) {
    const combine_job job = *(const combine_job *)context;  // a copy, which the stores cannot change
    const int64_t rows = pieces(COMBINED_AT_ONCE, job.channels);
    for (int64_t row = task * rows; row < smaller((task + 1) * rows, job.items * job.places); row++) {
        const float *factor = operand_at(job.factor, row / job.places, row % job.places);
        const float *addend = operand_at(job.addend, row / job.places, row % job.places);
        for (int64_t c = 0, at = row * job.channels; c < job.channels; c += LANES, at += LANES) {
            const int64_t left = job.channels - c;
            vec y = load_upto(job.x + at, left, 0);
            if (factor) y *= load_upto(factor + c, left, 0);
            if (addend) y += load_upto(addend + c, left, 0);
            put_upto(job.out + at, left, activate_any(job.activation, job.slope, y));
        }
    }
    return true;
}

static bool combine(const combine_job *job, int threads) {
    const int64_t rows = pieces(COMBINED_AT_ONCE, job->channels);
    return run_tasks(combine_task, job, pieces(job->items * job->places, rows), threads);
}
