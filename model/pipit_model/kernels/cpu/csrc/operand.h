// The rows of a product, laid out for its tiles: as they are, or for int8 weights as int16.
//
// 16 bits keep the outliers of a language model's activations, and cost no more multiplications
// than 8 would. Each row has scales of its own, so its neighbours cannot change it.
#pragma once

#include "tile.h"

typedef uint16_t short_vec __attribute__((vector_size(sizeof(vec) / 2)));

typedef struct {
    const linear_job *job;
    int64_t blocks;
    float *items;   // [blocks, rows, TILE_DEPTH]; for int8, an item is a pair of int16
    float *scales;  // for int8, [rows, blocks + 1]; the last is the row's product with the centre
} operand;

INLINE float *items_at(const operand *x, int64_t row, int64_t k) {
    return x->items + (k / TILE_DEPTH * x->job->rows + row) * TILE_DEPTH + k % TILE_DEPTH;
}

static bool copy_row(const void *context, int64_t row) {
    const operand *x = context;
    const int64_t inputs = x->job->layer.inputs;
    for (int64_t k = 0; k < inputs; k += TILE_DEPTH)
        memcpy(items_at(x, row, k), x->job->x + row * inputs + k,
               smaller(TILE_DEPTH, inputs - k) * sizeof(float));
    return true;
}

static bool quantise_row(const void *context, int64_t row) {
    const operand *x = context;
    const matrix *layer = &x->job->layer;
    const float *inputs = x->job->x + row * layer->inputs;
    float *scales = x->scales + row * (x->blocks + 1);
    lane_sums centred = {0};  // NaN if any input is not finite, which then reaches every output

    for (int64_t block = 0; block < x->blocks; block++) {
        const int64_t first = block * BLOCK, count = smaller(BLOCK, layer->inputs - first);
        float spread[BLOCK], size[BLOCK];
        FOR_EACH_VEC(at, v, count) {
            const int64_t k = smaller(first + at, layer->inputs), left = count - at;
            vec value = load_upto(inputs + k, left, 0);
            centred.part[v] = fused(value, load_upto(layer->centre + k, left, 0), centred.part[v]);
            value *= load_upto(layer->spread + k, left, 0);
            put(spread + at, value);
            put(size + at, larger(value, -value));
        }
        const float largest = row_max(size, count), factor = largest > 0 ? INT16_MAX / largest : 0;
        scales[block] = largest / INT16_MAX;
        FOR_EACH_VEC(at, v, count) {
            const uvec rounded = (uvec)fused(load(spread + at), splat(factor), splat(ROUNDER));
            const short_vec low_bits = __builtin_convertvector(rounded, short_vec);
            memcpy(items_at(x, row, first / 2) + at / 2, &low_bits, sizeof low_bits);
        }
    }
    scales[x->blocks] = fold(centred);
    return true;
}

// The memory is the calling thread's scratch. False if there is none.
static bool lay_out(operand *x, const linear_job *job, int threads) {
    const bool is_int8 = job->layer.type == INT8_PAIRS;
    *x = (operand){job, pieces(depth_of(&job->layer), TILE_DEPTH), (float *)job->x, NULL};
    if (job->rows <= (is_int8 ? 0 : 1)) return true;  // one row of floats is laid out already
    const int64_t items = x->blocks * job->rows * TILE_DEPTH;
    x->items = thread_scratch((items + job->rows * (x->blocks + 1)) * sizeof(float));
    if (!x->items) return false;
    x->scales = x->items + items;
    return run_tasks(is_int8 ? quantise_row : copy_row, x, job->rows, threads);
}
