// Products with a packed matrix.
#pragma once

#include "operand.h"

typedef int32_t ivec __attribute__((vector_size(sizeof(vec))));

enum {
    BLOCK_ROWS = 16 * TILE_ROWS,  // rows that reuse a block of weights while it is in the cache
    BLOCK_BYTES = BLOCK * GROUP,  // of weights; in int8, exactly those that share scales
    STREAM_AHEAD = 1024,          // how far to prefetch when each weight is used only once
};

// Adds one block's exact integer sums [rows, GROUP] to the float sums.
static void add_block(const operand *x, int64_t first_row, int64_t rows, int64_t group,
                      int64_t block, const float *integers, float *sums) {
    const float *column_scales = x->job->layer.scales + (group * x->blocks + block) * GROUP;
    for (int64_t r = 0; r < rows; r++) {
        const float *row = x->scales + (first_row + r) * (x->blocks + 1);
        const vec scale = splat(row[block]), centred = splat(row[x->blocks]);
        for (int c = 0; c < GROUP; c += LANES) {
            const vec sum = __builtin_convertvector((ivec)load(integers + r * GROUP + c), vec);
            const vec before = block ? load(sums + r * GROUP + c) : centred;
            put(sums + r * GROUP + c, fused(sum, load(column_scales + c) * scale, before));
        }
    }
}

// Each option is tested once for a row, not for each of its vectors.
INLINE void finish_row(const linear_job *job, const float *sums, int64_t row, int64_t column,
                       const int64_t columns) {
    const int64_t at = row * job->layer.outputs + column;
    vec y[GROUP / LANES];
#define EACH UNROLLED for (int v = 0, c = 0; v < GROUP / LANES; v++, c += LANES)
    EACH y[v] = load(sums + c) * job->layer.unit;
    if (job->layer.bias) { EACH y[v] += load_upto(job->layer.bias + column + c, columns - c, 0); }
    if (job->activation) { EACH y[v] = activate(job->activation, y[v]); }
    if (job->factor) { EACH y[v] *= load_upto(job->factor + at + c, columns - c, 0); }
    if (job->residual) { EACH y[v] += load_upto(job->residual + at + c, columns - c, 0); }
    float *out = job->out + at;
    EACH put_upto(out + c, columns - c, y[v]);
#undef EACH
}

static void finish_rows(const linear_job *job, const float *sums, int64_t first_row, int64_t rows,
                        int64_t column) {
    const int64_t columns = job->layer.outputs - column;
    for (int64_t r = 0; r < rows; r++) {
        if (columns >= GROUP) finish_row(job, sums + r * GROUP, first_row + r, column, GROUP);
        else finish_row(job, sums + r * GROUP, first_row + r, column, columns);
    }
}

// One task is one group of columns for one block of rows. Consecutive tasks read consecutive
// weights, so the prefetch at the end of one serves the start of the next.
static bool linear_task(const void *context, int64_t task) {
    const operand *x = context;
    const linear_job *job = x->job;
    const matrix *layer = &job->layer;
    const bool is_int8 = layer->type == INT8_PAIRS;
    const int64_t groups = pieces(layer->outputs, GROUP), group = task % groups;
    const int64_t first_row = task / groups * BLOCK_ROWS, depth = depth_of(layer);
    const int64_t rows = smaller(BLOCK_ROWS, job->rows - first_row);
    const int64_t stride = GROUP * item_bytes(layer->type), block_depth = BLOCK_BYTES / stride;
    // Even tiles: 7 rows are 4 + 3, not 6 + 1.
    const int64_t tiles = pieces(rows, TILE_ROWS), fewest = rows / tiles, fuller = rows % tiles;
    // One row streams through the weights. With more, each tile fetches its share of the next block.
    const int64_t share = pieces(stride, TILE_PANELS * tiles);
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP], integers[TILE_ROWS * GROUP];
    tile t = {.x_stride = TILE_DEPTH, .panel_stride = stride, .sums_stride = GROUP,
              .ahead_step = rows == 1 ? stride : share};
    for (int64_t k = 0, block = 0; k < depth; k += block_depth, block++) {
        const char *weights = layer->weights + (group * depth + k) * stride;
        t.depth = smaller(block_depth, depth - k);
        t.resume = k > 0 && !is_int8;
        for (int p = 0; p < TILE_PANELS; p++) {
            t.panels[p] = weights + p * (stride / TILE_PANELS);
            t.ahead[p] = (uintptr_t)weights + (rows == 1 ? STREAM_AHEAD + p * CACHE_LINE
                                                         : (stride + p * share) * t.depth);
        }
        for (int64_t i = 0, row = 0, count; i < tiles; i++, row += count) {
            count = fewest + (i < fuller);
            t.x = items_at(x, first_row + row, k);
            t.sums = is_int8 ? integers : sums + row * GROUP;
            multiply_packed(&t, layer->type, (int)count);
            if (is_int8)
                add_block(x, first_row + row, count, group, block, integers, sums + row * GROUP);
            for (int p = 0; p < TILE_PANELS; p++) t.ahead[p] += TILE_PANELS * share * t.depth;
        }
    }
    finish_rows(job, sums, first_row, rows, group * GROUP);
    return true;
}

static bool linear(const linear_job *job, int threads) {
    const int64_t tasks = pieces(job->layer.outputs, GROUP) * pieces(job->rows, BLOCK_ROWS);
    operand x;
    return lay_out(&x, job, threads) && run_tasks(linear_task, &x, tasks, threads);
}
