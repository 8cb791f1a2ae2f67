// Products with a packed matrix, and look-ups in one.
#pragma once

#include "quantised.h"
#include "tile.h"

enum {
    BLOCK_ROWS = 16 * TILE_ROWS,  // rows that reuse a block of weights while it is in the cache
    BLOCK_BYTES = BLOCK * GROUP,  // of weights; in int8, exactly those that share scales
    STREAM_AHEAD = 1024,          // how far to prefetch when each weight is used only once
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
    const quantised_rows *q = context;
    const linear_job *job = q->job;
    const matrix *layer = &job->layer;
    const bool is_int8 = layer->type == INT8_PAIRS;
    const int64_t groups = pieces(layer->outputs, GROUP), group = task % groups;
    const int64_t first_row = task / groups * BLOCK_ROWS, depth = depth_of(layer);
    const int64_t rows = smaller(BLOCK_ROWS, job->rows - first_row);
    const int64_t tiles = pieces(rows, TILE_ROWS);
    const int64_t stride = GROUP * item_bytes(layer->type), block_depth = BLOCK_BYTES / stride;
    const float *x = is_int8 ? q->rows + pairs_start(q->blocks) : job->x;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP], integers[TILE_ROWS * GROUP];
    tile t = {.x_stride = is_int8 ? q->stride : depth, .panel_stride = stride, .sums_stride = GROUP};

    for (int64_t k = 0, block = 0; k < depth; k += block_depth, block++) {
        const char *weights = layer->weights + (group * depth + k) * stride;
        t.depth = smaller(block_depth, depth - k);
        t.resume = k > 0 && !is_int8;
        // One row streams through the weights. With more, each tile fetches its share of the
        // next block.
        const int64_t share = pieces(stride, TILE_PANELS * tiles);
        t.ahead_step = rows == 1 ? stride : share;
        for (int64_t i = 0; i < tiles; i++) {
            for (int p = 0; p < TILE_PANELS; p++) {
                t.panels[p] = weights + p * (stride / TILE_PANELS);
                t.ahead[p] = rows == 1 ? (uintptr_t)t.panels[p] + STREAM_AHEAD
                                       : (uintptr_t)weights + BLOCK_BYTES +
                                             (i * TILE_PANELS + p) * share * t.depth;
            }
            // Even tiles: 7 rows are 3 + 4, not 6 + 1.
            const int64_t row = rows * i / tiles, count = rows * (i + 1) / tiles - row;
            t.x = x + (first_row + row) * t.x_stride + k;
            t.sums = is_int8 ? integers : sums + row * GROUP;
            multiply(&t, layer->type, (int)count);
            if (is_int8)
                add_block(q, first_row + row, count, group, block, integers, sums + row * GROUP);
        }
    }
    finish_rows(job, sums, first_row, rows, group * GROUP);
    return true;
}

static bool linear(const linear_job *job, int threads) {
    quantised_rows q = {.job = job, .blocks = pieces(job->layer.inputs, BLOCK)};
    if (job->layer.type == INT8_PAIRS && job->rows) {
        q.stride = pairs_start(q.blocks) + q.blocks * BLOCK / 2;
        q.rows = thread_scratch(job->rows * q.stride * sizeof *q.rows);
        if (!q.rows) return false;
        run_tasks(quantise_row, &q, job->rows, threads);
    }
    const int64_t tasks = pieces(job->layer.outputs, GROUP) * pieces(job->rows, BLOCK_ROWS);
    return run_tasks(linear_task, &q, tasks, threads);
}

static void widen_row(const matrix *table, int64_t id, float *out) {
    const int64_t width = table->inputs, item = item_bytes(table->type);
    const char *column = table->weights + (id / GROUP * width * GROUP + id % GROUP) * item;
    for (int64_t k = 0; k < width; k += LANES) {
        _Alignas(vec) char gathered[sizeof(vec)] = {0};
        for (int64_t i = 0; i < smaller(LANES, width - k); i++) {
            if (item == 2) memcpy(gathered + i * 2, column + (k + i) * GROUP * 2, 2);
            else memcpy(gathered + i * 4, column + (k + i) * GROUP * 4, 4);
        }
        put_upto(out + k, width - k, widen(table->type, gathered));
    }
}

static bool embed_task(const void *context, int64_t row) {
    const embed_job *job = context;
    const int64_t width = job->table.inputs;
    float *out = job->out + row * width;
    (job->table.type == INT8_PAIRS ? restore_row : widen_row)(&job->table, job->ids[row], out);
    for (int64_t k = 0; job->residual && k < width; k++) out[k] += job->residual[row * width + k];
    return true;
}

static bool embed(const embed_job *job, int threads) {
    return run_tasks(embed_task, job, job->rows, threads);
}
