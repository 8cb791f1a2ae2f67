// Products with a matrix of floats.
#pragma once

#include "float_tile.h"
#include "linear.h"

enum { BLOCK_BYTES = 16 << 10 };  // of weights, which every tile of a patch reads in turn

typedef struct {
    const linear_job *job;
    int64_t row_blocks;
    float *items;  // [pieces(inputs, TILE_DEPTH), rows, TILE_DEPTH]
} float_rows;

INLINE float *items_at(const float_rows *x, int64_t row, int64_t k) {
    return x->items + (k / TILE_DEPTH * x->job->rows + row) * TILE_DEPTH + k % TILE_DEPTH;
}

static bool copy_row(const void *context, int64_t row) {
    const float_rows *x = context;
    const int64_t inputs = x->job->layer.inputs;
    for (int64_t k = 0; k < inputs; k += TILE_DEPTH)
        memcpy(items_at(x, row, k), x->job->x + row * inputs + k,
               smaller(TILE_DEPTH, inputs - k) * sizeof(float));
    return true;
}

static bool float_patch(const void *context, int64_t task) {
    const float_rows *x = context;
    const matrix *layer = &x->job->layer;
    const patch p = find_patch(x->job, x->row_blocks, task);
    const int64_t stride = GROUP * item_bytes(layer->type), block_depth = BLOCK_BYTES / stride;
    float_tile t = {.ahead_bytes = pieces(stride, p.tiles)};
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP];
    for (int64_t k = 0; k < layer->inputs; k += block_depth) {
        const bool is_last = k + block_depth >= layer->inputs;
        t.depth = smaller(block_depth, layer->inputs - k);
        t.resume = k > 0;
        t.weights = layer->weights + (p.group * layer->inputs + k) * stride;
        t.ahead = (uintptr_t)t.weights + (p.rows == 1 ? STREAM_AHEAD : t.depth * stride);
        for (int64_t next = 1, row = 0, end; row < p.rows; next++, row = end) {
            end = even_cut(p.rows, p.tiles, next);
            t.x = items_at(x, p.first_row + row, k);
            t.sums = sums + row * GROUP;
            if (is_last) expect_rows(x->job, p.group, p.first_row + row, end - row);
            multiply_floats(&t, layer->type, (int)(end - row));
            if (is_last) finish_rows(x->job, p.group, p.first_row + row, end - row, t.sums);
            t.ahead += t.ahead_bytes * t.depth;
        }
    }
    return true;
}

static bool float_linear(const linear_job *job, int threads) {
    float_rows x = {job, count_row_blocks(job->rows, threads), (float *)job->x};
    narrow_rows(job, threads);
    if (job->rows > 1) {  // one row is laid out already
        x.items = thread_scratch(job->rows * round_up(job->layer.inputs, TILE_DEPTH) * sizeof(float));
        if (!x.items) return false;
        run_tasks(copy_row, &x, job->rows, threads);
    }
    return run_patches(float_patch, &x, job, x.row_blocks, threads);
}
