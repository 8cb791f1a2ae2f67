// What a product with int8 weights adds: activations as int16, and scaling each block's sums.
//
// 16 bits keep the outliers of a language model's activations, and cost no more multiplications
// than 8 would. Each row has scales of its own, so its neighbours cannot change it.
#pragma once

#include "vec.h"

typedef int32_t ivec __attribute__((vector_size(sizeof(vec))));
typedef uint16_t short_vec __attribute__((vector_size(sizeof(vec) / 2)));

// A row as the tile takes it: `blocks` scales, its product with the centre, then the int16 pairs.
typedef struct {
    const linear_job *job;
    int64_t blocks, stride;
    float *rows;
} quantised_rows;

INLINE int64_t pairs_start(int64_t blocks) { return round_up(blocks + 1, PANEL); }

static bool quantise_row(const void *context, int64_t row) {
    const quantised_rows *q = context;
    const matrix *layer = &q->job->layer;
    const float *x = q->job->x + row * layer->inputs;
    float *scales = q->rows + row * q->stride;
    char *values = (char *)(scales + pairs_start(q->blocks));
    lane_sums centred = {0};  // NaN if any input is not finite, which then reaches every output

    for (int64_t block = 0; block < q->blocks; block++) {
        const int64_t first = block * BLOCK, count = smaller(BLOCK, layer->inputs - first);
        float spread[BLOCK], size[BLOCK];
        FOR_EACH_VEC(at, v, count) {
            const int64_t k = smaller(first + at, layer->inputs), left = count - at;
            vec value = load_upto(x + k, left, 0);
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
            memcpy(values + (first + at) * sizeof(int16_t), &low_bits, sizeof low_bits);
        }
    }
    scales[q->blocks] = fold(centred);
    return true;
}

// Adds one block's exact integer sums [rows, GROUP] to the float sums.
static void add_block(const quantised_rows *q, int64_t first_row, int64_t rows, int64_t group,
                      int64_t block, const float *integers, float *sums) {
    const float *column_scales = q->job->layer.scales + (group * q->blocks + block) * GROUP;
    for (int64_t r = 0; r < rows; r++) {
        const float *row = q->rows + (first_row + r) * q->stride;
        const vec scale = splat(row[block]), centred = splat(row[q->blocks]);
        for (int c = 0; c < GROUP; c += LANES) {
            const vec sum = __builtin_convertvector((ivec)load(integers + r * GROUP + c), vec);
            const vec before = block ? load(sums + r * GROUP + c) : centred;
            put(sums + r * GROUP + c, fused(sum, load(column_scales + c) * scale, before));
        }
    }
}

static void restore_row(const matrix *table, int64_t id, float *out) {
    const int64_t group = id / GROUP, column = id % GROUP;
    const int8_t *pairs = (const int8_t *)table->weights + group * depth_of(table) * GROUP * 2;
    const float *scales = table->scales + group * pieces(table->inputs, BLOCK) * GROUP + column;
    for (int64_t k = 0; k < table->inputs; k++) {
        const float value = scales[k / BLOCK * GROUP] * pairs[(k / 2 * GROUP + column) * 2 + k % 2];
        out[k] = table->centre[k] + table->spread[k] * value;
    }
}
