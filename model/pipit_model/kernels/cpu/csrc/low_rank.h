// What adapters add to a product. Each row is worked out alone, with its own adapter's factors.
#pragma once

#include "vec.h"

enum { CHAINS = 4, FACTOR_AHEAD = 2048 };

INLINE void narrow_panel(const item_type type, const float *x, int64_t inputs, const char *down,
                         float unit, float *out) {
    const int64_t stride = PANEL * item_bytes(type);
    vec sums[CHAINS][PANEL_VECS] = {0};  // one chain would wait for each of its additions
#define ADD(chain)                                                                      \
    UNROLLED for (int v = 0; v < PANEL_VECS; v++) sums[chain][v] =                      \
        fused(splat(x[k + chain]),                                                      \
              widen(type, down + (k + chain) * stride + v * LANES * item_bytes(type)), sums[chain][v])
    int64_t k = 0;
    for (; k + CHAINS <= inputs; k += CHAINS) {
        fetch((const void *)((uintptr_t)down + k * stride + FACTOR_AHEAD), CHAINS * stride, false);
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) ADD(chain);
    }
    for (; k < inputs; k++) ADD(0);
#undef ADD
    for (int v = 0; v < PANEL_VECS; v++)
        put(out + v * LANES, ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v])) * unit);
}

static bool narrow_task(const void *context, int64_t task) {
    const linear_job *job = context;
    const int64_t row = job->by_adapter[task], inputs = job->layer.inputs;
    const low_rank *change = job->adapted[row].change;
    for (int64_t panel = 0; panel < change->panels; panel++) {
        const char *down = change->down + panel * inputs * PANEL * item_bytes(change->type);
        const float *x = job->x + row * inputs;
        float *out = job->adapted[row].narrow + panel * PANEL;
        if (change->type == FLOAT32) narrow_panel(FLOAT32, x, inputs, down, change->unit, out);
        else narrow_panel(FLOAT16, x, inputs, down, change->unit, out);
    }
    return true;
}

// This comes before the product.
static void narrow_rows(const linear_job *job, int threads) {
    if (job->changed_rows) run_tasks(narrow_task, job, job->changed_rows, threads);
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
