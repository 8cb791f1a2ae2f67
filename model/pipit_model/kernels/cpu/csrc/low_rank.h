// What adapters add to a product. Two rows with one adapter share the reading of its factors, but
// each has sums of its own.
#pragma once

#include "vec.h"

enum { CHAINS = 2, FACTOR_AHEAD = 2048, NARROW_ROWS = 2 };

INLINE void narrow_panel(const item_type type, const linear_job *job, const int32_t *rows,
                         const int count, int64_t panel) {
    const low_rank *change = job->adapted[rows[0]].change;
    const int64_t inputs = job->layer.inputs, stride = PANEL * item_bytes(type);
    const char *down = change->down + panel * inputs * stride;
    const float *x[] = {job->x + rows[0] * inputs, job->x + rows[count - 1] * inputs};
    vec sums[NARROW_ROWS][CHAINS][PANEL_VECS] = {0};  // one chain would wait for each addition
#define ADD(chain)                                                                            \
    UNROLLED for (int v = 0; v < PANEL_VECS; v++) {                                           \
        const vec w = widen(type, down + (k + chain) * stride + v * LANES * item_bytes(type)); \
        UNROLLED for (int r = 0; r < count; r++)                                              \
            sums[r][chain][v] = fused(splat(x[r][k + chain]), w, sums[r][chain][v]);          \
    }
    int64_t k = 0;
    for (; k + CHAINS <= inputs; k += CHAINS) {
        fetch((const void *)((uintptr_t)down + k * stride + FACTOR_AHEAD), CHAINS * stride, false);
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) ADD(chain)
    }
    if (k < inputs) ADD(0)
#undef ADD
    for (int r = 0; r < count; r++)
        for (int v = 0; v < PANEL_VECS; v++)
            put(job->adapted[rows[r]].narrow + panel * PANEL + v * LANES,
                (sums[r][0][v] + sums[r][1][v]) * change->unit);
}

static bool narrow_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const int32_t *row = job->by_adapter + task * NARROW_ROWS;
    const int32_t *end = job->by_adapter + smaller((task + 1) * NARROW_ROWS, job->changed_rows);
    for (bool paired; row < end; row += 1 + paired) {
        const low_rank *change = job->adapted[*row].change;
        paired = change->type == FLOAT16 && row + 1 < end && job->adapted[row[1]].change == change;
        for (int64_t panel = 0; panel < change->panels; panel++) {
            if (paired) narrow_panel(FLOAT16, job, row, 2, panel);
            else if (change->type == FLOAT16) narrow_panel(FLOAT16, job, row, 1, panel);
            else narrow_panel(FLOAT32, job, row, 1, panel);
        }
    }
    return true;
}

// This comes before the product.
static void narrow_rows(const linear_job *job, int threads) {
    if (job->changed_rows) run_tasks(narrow_task, job, pieces(job->changed_rows, NARROW_ROWS), threads);
}

INLINE int64_t up_bytes(const low_rank *change) {
    return change->reach * GROUP * item_bytes(change->type);
}

INLINE void add_change_fixed(const item_type type, const adapted_row *row, int64_t group, vec *y) {
    const char *up = row->change->up + group * up_bytes(row->change);
    const float *narrow = row->narrow + row->change->first_ranks[group];
    for (int64_t rank = 0; rank < row->change->reach; rank++)
        UNROLLED for (int v = 0; v < GROUP / LANES; v++, up += LANES * item_bytes(type))
            y[v] = fused(splat(narrow[rank]), widen(type, up), y[v]);
}

// `y` is one group of the row's outputs.
INLINE void add_change(const adapted_row *row, int64_t group, vec *y) {
    if (row->change->type == FLOAT32) add_change_fixed(FLOAT32, row, group, y);
    else add_change_fixed(FLOAT16, row, group, y);
}
