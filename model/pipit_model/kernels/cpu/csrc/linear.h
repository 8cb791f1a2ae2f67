// Products with a packed matrix, and look-ups in one.
#pragma once

#include "tile.h"

enum {
    BLOCK_ROWS = 16 * TILE_ROWS,  // rows that reuse a block of weights while it is in the cache
    BLOCK_BYTES = 16 * 1024,      // of weights
    STREAM_AHEAD = 1024,          // how far to prefetch when weights are used only once
};

static void finish_rows(const linear_job *job, const float *sums, int64_t first_row, int64_t rows,
                        int64_t column) {
    const int64_t outputs = job->layer.outputs, columns = smaller(GROUP, outputs - column);
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t c = 0; c < columns; c += LANES) {
            const int64_t at = (first_row + r) * outputs + column + c, left = columns - c;
            vec y = load(sums + r * GROUP + c);
            if (job->layer.bias) y += load_upto(job->layer.bias + column + c, left, 0);
            y = activate(job->activation, y);
            if (job->factor) y *= load_upto(job->factor + at, left, 0);
            if (job->residual) y += load_upto(job->residual + at, left, 0);
            put_upto(job->out + at, left, y);
        }
    }
}

// One task is one group of columns for one block of rows. Consecutive tasks read consecutive
// weights, so the prefetch at the end of one serves the start of the next.
static bool linear_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const matrix *layer = &job->layer;
    const int64_t groups = pieces(layer->outputs, GROUP), group = task % groups;
    const int64_t first_row = task / groups * BLOCK_ROWS;
    const int64_t rows = smaller(BLOCK_ROWS, job->rows - first_row);
    const int64_t tiles = pieces(rows, TILE_ROWS);
    const int64_t stride = GROUP * item_bytes(layer->type), block_depth = BLOCK_BYTES / stride;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP];

    for (int64_t k = 0; k < layer->inputs; k += block_depth) {
        const char *weights = layer->weights + (group * layer->inputs + k) * stride;
        tile t = {.depth = smaller(block_depth, layer->inputs - k), .x_stride = layer->inputs,
                  .panel_stride = stride, .sums_stride = GROUP, .resume = k > 0};
        for (int p = 0; p < TILE_PANELS; p++) t.panels[p] = weights + p * (stride / TILE_PANELS);
        t.ahead = (uintptr_t)weights + (rows == 1 ? STREAM_AHEAD : BLOCK_BYTES);
        t.ahead_bytes = pieces(t.depth * stride, tiles);
        for (int64_t i = 0; i < tiles; i++, t.ahead += t.ahead_bytes) {
            const int64_t row = rows * i / tiles;  // even tiles: 7 rows are 3 + 4, not 6 + 1
            t.x = job->x + (first_row + row) * layer->inputs + k;
            t.sums = sums + row * GROUP;
            multiply(&t, layer->type, (int)(rows * (i + 1) / tiles - row));
        }
    }
    finish_rows(job, sums, first_row, rows, group * GROUP);
    return true;
}

static bool linear(const linear_job *job, int threads) {
    const int64_t tasks = pieces(job->layer.outputs, GROUP) * pieces(job->rows, BLOCK_ROWS);
    return run_tasks(linear_task, job, tasks, threads);
}

static bool embed_task(const void *context, int64_t row) {
    const embed_job *job = context;
    const int64_t width = job->table.inputs, id = job->ids[row];
    const size_t item = item_bytes(job->table.type);
    const char *column = job->table.weights + (id / GROUP * width * GROUP + id % GROUP) * item;
    for (int64_t k = 0; k < width; k += LANES) {
        _Alignas(vec) char gathered[sizeof(vec)] = {0};
        for (int64_t i = 0; i < smaller(LANES, width - k); i++) {
            if (item == 2) memcpy(gathered + i * 2, column + (k + i) * GROUP * 2, 2);
            else memcpy(gathered + i * 4, column + (k + i) * GROUP * 4, 4);
        }
        vec y = widen(job->table.type, gathered);
        if (job->residual) y += load_upto(job->residual + row * width + k, width - k, 0);
        put_upto(job->out + row * width + k, width - k, y);
    }
    return true;
}

static bool embed(const embed_job *job, int threads) {
    return run_tasks(embed_task, job, job->rows, threads);
}
