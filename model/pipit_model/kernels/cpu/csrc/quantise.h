// Packs a matrix of floats: as floats, or as the integers that torch_quantise.py defines.
//
// For 8 bits or fewer, each block is rotated first, so that it looks like normal noise. Then one
// scale serves 256 weights, and in 4 bits one table of levels serves every matrix:
//     weight[o] = centre + spread * rotate(scales[o, k / BLOCK] * levels[o, k])
#pragma once

#include "bundles.h"
#include "nibbles.h"
#include "rotation.h"

enum { SQUARE = GROUP, FITS = 2 };

// Reads up to SQUARE outputs and SQUARE inputs, with zeros past the matrix's edges. A line of the
// result is one output's weights, or `by_input` one input's.
static void read_square(const quantise_job *job, int64_t output, int64_t input, bool by_input,
                        float out[SQUARE][SQUARE]) {
    const matrix *m = &job->out;
    const int64_t item = item_bytes(job->type);
    const int64_t height = job->transposed ? m->inputs : m->outputs;
    const int64_t width = job->transposed ? m->outputs : m->inputs;
    const int64_t top = job->transposed ? input : output, left = job->transposed ? output : input;
    const bool is_whole = top + SQUARE <= height && left + SQUARE <= width;
    const char *from = job->source + (top * width + left) * item;
    int64_t stride = width * item;
    _Alignas(vec) char padded[SQUARE * SQUARE * sizeof(float)];
    if (!is_whole) {
        memset(padded, 0, sizeof padded);
        for (int64_t i = 0; i < smaller(SQUARE, height - top); i++)
            memcpy(padded + i * SQUARE * item, from + i * stride, smaller(SQUARE, width - left) * item);
        from = padded, stride = SQUARE * item;
    }
    // The lines are too short and too far apart for the processor to foresee them.
    for (int i = 0; i < SQUARE && is_whole; i++) fetch(from + i * stride, SQUARE * item, false);
    const item_type type = job->type;
    const bool transposes = by_input != job->transposed;
    for (int i = 0; i < SQUARE; i += LANES) {
        for (int j = 0; j < SQUARE; j += LANES) {
            vec x[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) x[k] = widen(type, from + (i + k) * stride + j * item);
            if (transposes) transpose(x);
            UNROLLED for (int k = 0; k < LANES; k++) put(transposes ? out[j + k] + i : out[i + k] + j, x[k]);
        }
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

// Balances the weights against the activations, whose errors multiply. The signs are scattered, so
// that inputs which are all alike do not turn into one large value.
static void balance_spreads(const matrix *m, const float *input_sizes) {
    for (uint32_t k = 0; k < m->inputs; k++) {
        const float size = sqrtf(m->spread[k] / (input_sizes ? input_sizes[k] : 1));
        m->spread[k] = k * k * 0x9E3779B1u >> 31 ? -size : size;
    }
}

// The nearest integer, in the low bits.
INLINE uvec round_to_grid(vec x, vec scale, float most) {
    x = finite_or_zero(x / scale);
    x = -larger(-larger(x, splat(-most)), splat(-most));  // a subnormal scale is itself rough
    return (uvec)(x + ROUNDER);
}

// Both ways of rounding take LANES columns of a block, write their bundles, and give their scales.
INLINE vec round_evenly(int bits, const vec *x, int64_t count, char *bundles, int column) {
    const float most = (float)largest_weight(bits);
    vec largest = splat(0), zero = splat(0);  // x * 0 is NaN unless x is finite
    for (int64_t k = 0; k < count; k++) {
        largest = larger(larger(x[k], -x[k]), largest);
        zero = fused(x[k], splat(0), zero);
    }
    const vec scale = largest / most + zero;
    for (int64_t k = 0; bits == 8 && k < count; k += QUAD) {
        uvec words = {0};
        UNROLLED for (int i = 0; i < QUAD; i++)
            words |= ((round_to_grid(x[k + i], scale, most) + BYTE_OFFSET) & 0xff) << 8 * i;
        put(bundles + k * GROUP + column * QUAD, (vec)words);
    }
    for (int64_t k = 0; bits == 12 && k < count; k += BUNDLE) {
        vec pairs[PAIRS];
        for (int pair = 0; pair < PAIRS; pair++) {
            const uvec low = round_to_grid(x[k + 2 * pair], scale, most);
            const uvec high = round_to_grid(x[k + 2 * pair + 1], scale, most);
            pairs[pair] = (vec)((low & 0xffff) | high << 16);
        }
        write_pairs(bits, bundles + k / BUNDLE * bundle_bytes(bits), column, pairs);
    }
    return scale;
}

INLINE vec round_to_levels(vec *x, int64_t count, char *bundles, int column) {
    vec energy = splat(0), scale = splat(0);
    for (int64_t k = 0; k < count; k++) energy += x[k] * x[k];
    for (int i = 0; i < LANES; i++) scale[i] = sqrtf(energy[i] / (float)count) / 7.4f;
    for (int fit = 0; fit < FITS; fit++) {
        vec midpoints[SIZES - 1], overlap = splat(0);
        UNROLLED for (int i = 0; i < SIZES - 1; i++) midpoints[i] = (level(i) + level(i + 1)) / 2 * scale;
        for (int64_t b = 0; b < count / BUNDLE; b++) {
            uvec words = {0};
            UNROLLED for (int k = 0; k < BUNDLE; k++) {
                const vec value = x[b * BUNDLE + k], size = larger(value, -value);
                uvec index = {0};
                UNROLLED for (int i = 0; i < SIZES - 1; i++) index -= (uvec)(size > midpoints[i]);
                const ivec nearest = ((ivec)look_up_bytes(LEVELS, (vec)index) & 0xff) - OFFSET;
                overlap += __builtin_convertvector(nearest, vec) * size;
                words |= (index | (~(uvec)(value > splat(0)) & SIZES)) << shift_of(k);
            }
            put(bundles + b * bundle_bytes(4) + column * QUAD, (vec)words);
        }
        scale = choose((uvec)(energy == splat(0)), splat(0), energy / overlap);
    }
    return scale;
}

// One task is one block of one group.
static bool round_block(const void *context, int64_t task) {
    const quantise_job *job = context;
    const matrix *m = &job->out;
    const int64_t blocks = pieces(m->inputs, BLOCK), group = task / blocks;
    const int64_t first = task % blocks * BLOCK, count = smaller(BLOCK, m->inputs - first);
    const int64_t stored = stored_inputs(m, first);
    float(*block)[GROUP] = thread_scratch(BLOCK * sizeof *block);
    if (!block) return false;
    for (int64_t k = 0; k < count; k += SQUARE)
        read_square(job, group * GROUP, first + k, true, block + k);

    for (int column = 0; column < GROUP; column += LANES) {
        vec x[BLOCK];
        for (int64_t k = 0; k < count; k++)
            x[k] = (load(block[k] + column) - m->centre[first + k]) / m->spread[first + k];
        for (int64_t k = count; k < stored; k++) x[k] = splat(0);
        char *bundles = bundle_at(m, group, first);
        if (is_rotated(m)) rotate_columns(x, stored);
        const vec scale = m->bits == 4 ? round_to_levels(x, stored, bundles, column)
                                       : round_evenly(m->bits, x, stored, bundles, column);
        put(scales_at(m, group, first) + column,
            scale / (float)(is_rotated(m) ? rotation_size(stored) : 1));
    }
    return true;
}

// One task is one group.
static bool pack_floats(const void *context, int64_t group) {
    const quantise_job *job = context;
    const matrix m = job->out;
    const int64_t item = item_bytes(m.type);
    float square[SQUARE][SQUARE];
    for (int64_t first = 0; first < m.inputs; first += SQUARE) {
        read_square(job, group * GROUP, first, true, square);
        char *out = m.weights + (group * m.inputs + first) * GROUP * item;
        for (int64_t k = 0; k < smaller(SQUARE, m.inputs - first); k++)
            for (int column = 0; column < GROUP; column += LANES)
                narrow(m.type, out + (k * GROUP + column) * item, load(square[k] + column));
    }
    return true;
}

static bool quantise(const quantise_job *job, int threads) {
    const matrix *m = &job->out;
    if (!m->bits) return run_tasks(pack_floats, job, pieces(m->outputs, GROUP), threads);
    run_tasks(measure_inputs, job, pieces(m->inputs, SQUARE), threads);
    raise_small_spreads(m);
    if (is_rotated(m)) balance_spreads(m, job->input_sizes);
    return run_tasks(round_block, job, pieces(m->outputs, GROUP) * pieces(m->inputs, BLOCK), threads);
}
