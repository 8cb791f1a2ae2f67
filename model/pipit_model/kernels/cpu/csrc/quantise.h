// Rounds a matrix of floats to integers, with the results that quantise.py defines.
#pragma once

#include "bundles.h"

enum { SQUARE = GROUP };

// Reads up to SQUARE outputs and SQUARE inputs, with zeros past the matrix's edges. A line of the
// result is one output's weights, or `by_input` one input's.
static void read_square(const quantise_job *job, int64_t output, int64_t input, bool by_input,
                        float out[SQUARE][SQUARE]) {
    const matrix *m = &job->out;
    const int64_t item = item_bytes(job->type);
    const int64_t height = job->transposed ? m->inputs : m->outputs;
    const int64_t width = job->transposed ? m->outputs : m->inputs;
    const int64_t top = job->transposed ? input : output, left = job->transposed ? output : input;
    for (int64_t i = 0; i < SQUARE; i++) {
        float items[SQUARE], line[SQUARE];
        const char *from = (const char *)items;
        const int64_t count = top + i < height ? smaller(SQUARE, width - left) : 0;
        if (count < SQUARE) memset(items, 0, sizeof items);
        if (count == SQUARE) from = job->source + ((top + i) * width + left) * item;
        else if (count) memcpy(items, job->source + ((top + i) * width + left) * item, count * item);
        float *to = by_input == job->transposed ? out[i] : line;
        for (int j = 0; j < SQUARE; j += LANES) put(to + j, widen(job->type, from + j * item));
        if (to == line)
            for (int j = 0; j < SQUARE; j++) out[j][i] = line[j];
    }
}

INLINE vec finite_or_zero(vec x) { return choose((uvec)(x - x == splat(0)), x, splat(0)); }

// The mean and deviation of SQUARE inputs. They go into the centre and the spread.
static bool measure_inputs(const void *context, int64_t task) {
    const quantise_job *job = context;
    const matrix *m = &job->out;
    const int64_t input = task * SQUARE;
    float square[SQUARE][SQUARE], origin[SQUARE];  // near the centre, so that no digits cancel
    double sums[SQUARE] = {0}, squares[SQUARE] = {0};
    for (int64_t output = 0; output < m->outputs; output += SQUARE) {
        read_square(job, output, input, false, square);
        for (int k = 0; k < SQUARE && !output; k += LANES)
            put(origin + k, finite_or_zero(load(square[0] + k)));
        for (int64_t o = 0; o < smaller(SQUARE, m->outputs - output); o++) {
            for (int k = 0; k < SQUARE; k += LANES)
                put(square[o] + k, finite_or_zero(load(square[o] + k) - load(origin + k)));
            for (int k = 0; k < SQUARE; k++) {
                sums[k] += square[o][k];
                squares[k] += (double)square[o][k] * square[o][k];
            }
        }
    }
    for (int64_t k = 0; k < smaller(SQUARE, m->inputs - input); k++) {
        const double mean = sums[k] / m->outputs;
        m->centre[input + k] = origin[k] + (float)mean;
        m->spread[input + k] = (float)sqrt(fmax(squares[k] / m->outputs - mean * mean, 0));
    }
    return true;
}

static void raise_small_spreads(const matrix *m) {
    double total = 0;
    for (int64_t k = 0; k < m->inputs; k++) total += m->spread[k];
    const float floor = (float)(total / m->inputs / 100);
    for (int64_t k = 0; k < m->inputs; k++) m->spread[k] = fmaxf(m->spread[k], floor ? floor : 1);
}

// The nearest integer, in the low bits.
INLINE uvec round_to_grid(vec x, vec scale, float most) {
    x = finite_or_zero(x / scale);
    x = -larger(-larger(x, splat(-most)), splat(-most));  // a subnormal scale is itself rough
    return (uvec)(x + ROUNDER);
}

// One task is one block of one group.
static bool round_block(const void *context, int64_t task) {
    const quantise_job *job = context;
    const matrix *m = &job->out;
    const int64_t blocks = pieces(m->inputs, BLOCK), group = task / blocks;
    const int64_t first = task % blocks * BLOCK, count = smaller(BLOCK, m->inputs - first);
    const float most = (float)largest_weight(m->bits);
    float(*block)[GROUP] = thread_scratch(BLOCK * sizeof *block);
    if (!block) return false;
    for (int64_t k = 0; k < count; k += SQUARE)
        read_square(job, group * GROUP, first + k, true, block + k);

    for (int column = 0; column < GROUP; column += LANES) {
        vec largest = splat(0), zero = splat(0);  // x * 0 is NaN unless x is finite
        for (int64_t k = 0; k < count; k++) {
            const vec x = (load(block[k] + column) - m->centre[first + k]) / m->spread[first + k];
            largest = larger(larger(x, -x), largest);
            zero = fused(x, splat(0), zero);
            put(block[k] + column, x);
        }
        const vec scale = largest / most + zero;
        put(scales_at(m, group, first) + column, scale);
        for (int64_t k = 0; k < count; k += BUNDLE) {
            vec pairs[PAIRS];
            for (int pair = 0; pair < PAIRS; pair++) {
                const uvec low = round_to_grid(load(block[k + 2 * pair] + column), scale, most);
                const uvec high = round_to_grid(load(block[k + 2 * pair + 1] + column), scale, most);
                pairs[pair] = (vec)((low & 0xffff) | high << 16);
            }
            write_pairs(m->bits, bundle_at(m, group, first + k), column, pairs);
        }
    }
    return true;
}

static bool quantise(const quantise_job *job, int threads) {
    const matrix *m = &job->out;
    run_tasks(measure_inputs, job, pieces(m->inputs, SQUARE), threads);
    raise_small_spreads(m);
    return run_tasks(round_block, job, pieces(m->outputs, GROUP) * pieces(m->inputs, BLOCK), threads);
}
