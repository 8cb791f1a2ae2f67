// What products with float and integer matrices share: how they are cut up, and how they end.
#pragma once

#include "low_rank.h"
#include "tile.h"

enum {
    BLOCK_ROWS = 16 * TILE_ROWS,  // the most that reuse a block of weights while it is in the cache
    THREAD_ROWS = 4 * TILE_ROWS,     // the fewest for which a thread reads all the weights
    // One row streams through the weights, and prefetches so far. With more, each tile fetches its
    // share of the next block.
    STREAM_AHEAD = 1024,
};

// Where piece `index` starts, when `count` is cut into even pieces: 7 rows are 4 + 3, not 6 + 1.
INLINE int64_t even_cut(int64_t count, int64_t parts, int64_t index) {
    return pieces(count * index, parts);
}

// One task is one group of columns for one block of rows. Consecutive tasks read consecutive
// weights, so the prefetch at the end of one serves the start of the next.
typedef struct {
    int64_t group, first_row, rows, tiles;
} patch;

// With enough rows, each thread gets its own. Then they stay in its cache from kernel to kernel.
INLINE int64_t count_row_blocks(int64_t rows, int threads) {
    const int64_t fewest = pieces(rows, BLOCK_ROWS);
    return rows >= threads * THREAD_ROWS ? round_up(fewest, threads) : fewest;
}

// Threads share out the weights, unless there are so many rows that each takes its own.
INLINE bool run_patches(task_function multiply, const void *context, const linear_job *job,
                        int64_t row_blocks, int threads) {
    const matrix *m = &job->layer;
    const int64_t group_bytes =
        m->bits ? group_bundles(m) * bundle_bytes(m->bits) : m->inputs * GROUP * (int64_t)item_bytes(m->type);
    const extent weights = {m->weights, row_blocks == 1 ? pieces(m->outputs, GROUP) * group_bytes : 0};
    return stream_tasks(multiply, context, pieces(m->outputs, GROUP) * row_blocks, threads, weights);
}

INLINE patch find_patch(const linear_job *job, int64_t row_blocks, int64_t task) {
    const int64_t groups = pieces(job->layer.outputs, GROUP);
    const int64_t first = even_cut(job->rows, row_blocks, task / groups);
    const int64_t rows = even_cut(job->rows, row_blocks, task / groups + 1) - first;
    return (patch){task % groups, first, rows, pieces(rows, TILE_ROWS)};
}

INLINE int64_t row_start(const linear_job *job, int64_t row) {
    return row * (job->outputs_before + job->layer.outputs + job->outputs_after);
}

// Asks for what `finish_rows` will touch, which another core may hold.
INLINE void expect_rows(const linear_job *job, int64_t group, int64_t first_row, int64_t rows) {
    const int64_t bytes = smaller(GROUP, job->layer.outputs - group * GROUP) * sizeof(float);
    group += job->outputs_before / GROUP;
    for (int64_t row = first_row; row < first_row + rows; row++) {
        const int64_t at = row_start(job, row) + group * GROUP;
        fetch(job->out + at, bytes, true);
        if (job->factor) fetch(job->factor + at, bytes, false);
        if (job->residual) fetch(job->residual + at, bytes, false);
        const low_rank *change = job->adapted ? job->adapted[row].change : NULL;
        if (change && (row == first_row || change != job->adapted[row - 1].change))
            fetch(change->up + group * up_bytes(change), up_bytes(change), false);
    }
}

// Each option is tested once for a row, not for each of its vectors.
INLINE void finish_row(const linear_job *job, const float *sums, int64_t row, int64_t column,
                       const int64_t columns) {
    const int64_t at = row_start(job, row) + column;
    vec y[GROUP / LANES];
#define EACH UNROLLED for (int v = 0, c = 0; v < GROUP / LANES; v++, c += LANES)
    EACH y[v] = load(sums + c) * job->layer.unit;
    if (job->adapted && job->adapted[row].change) add_change(job->adapted + row, column / GROUP, y);
    if (job->layer.bias) { EACH y[v] += load_upto(job->layer.bias + column + c, columns - c, 0); }
    if (job->activation) { EACH y[v] = activate(job->activation, y[v]); }
    if (job->factor) { EACH y[v] *= load_upto(job->factor + at + c, columns - c, 0); }
    if (job->residual) { EACH y[v] += load_upto(job->residual + at + c, columns - c, 0); }
    if (job->rectifies) { EACH y[v] = activate(RELU, y[v]); }
    float *out = job->out + at;
    EACH put_upto(out + c, columns - c, y[v]);
#undef EACH
}

// `sums` is [rows, GROUP].
static void finish_rows(const linear_job *job, int64_t group, int64_t first_row, int64_t rows,
                        const float *sums) {
    const int64_t column = job->outputs_before + group * GROUP;
    const int64_t columns = job->layer.outputs - group * GROUP;
    for (int64_t r = 0; r < rows; r++) {
        if (columns >= GROUP) finish_row(job, sums + r * GROUP, first_row + r, column, GROUP);
        else finish_row(job, sums + r * GROUP, first_row + r, column, columns);
    }
}
