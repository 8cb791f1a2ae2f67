// The inner loop of attention: a few rows times four panels, which lie in the cache's pages.
//
// Every output is a single chain of fused multiply-adds in the order of the depth.
#pragma once

#include "tile.h"

// PANEL values for each row of a tile. Queries, scores and mixed values are all arrays of these.
typedef struct {
    _Alignas(CACHE_LINE) float rows[TILE_ROWS][PANEL];
} strip;

// The depth comes in runs of PANEL. Those of keys follow each other, and those of values are pages.
typedef struct {
    int64_t from, to;  // the part of the depth to add; if it starts at 0, so do the sums
    int first_row;
    const strip *x;  // [runs]
    strip *sums;     // [TILE_PANELS]
    const char *panels[TILE_PANELS];
    const int32_t *pages;        // [runs], where in the panels each is; NULL if they are in order
    int64_t run_stride, stride;  // in bytes
    const uintptr_t *ahead;      // [runs], memory to ask for meanwhile, as much as a run reads
} page_tile;

INLINE float *sum_at(const page_tile *t, int row, int column) {
    return t->sums[column / PANEL].rows[t->first_row + row] + column % PANEL;
}

INLINE void multiply_pages_fixed(const page_tile *t, const item_type type, const int rows) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS, item = item_bytes(type);
    const int64_t stride = t->stride, step_bytes = panels * PANEL * item;
    for (int first = 0; first < TILE_PANELS; first += panels) {
        vec acc[TILE_ROWS][GROUP / LANES];
        FOR_EACH_SUM(r, v)
            acc[r][v] = t->from ? load(sum_at(t, r, first * PANEL + v * LANES)) : splat(0);
        for (int64_t k = t->from, run = k / PANEL; k < t->to; k = ++run * PANEL) {
            const float *x = t->x[run].rows[t->first_row] + k % PANEL;
            const float *const end = x + smaller(PANEL - k % PANEL, t->to - k);
            int64_t at = (t->pages ? t->pages[run] : run) * t->run_stride + k % PANEL * stride;
            uintptr_t ahead = t->ahead[run] + first * PANEL * PANEL * item;
#define INPUT(r) splat(x[(r) * PANEL])
#define WEIGHTS(v) \
    widen(type, t->panels[first + (v) / PANEL_VECS] + at + (v) % PANEL_VECS * LANES * item)
            for (; x < end; x++, at += stride, ahead += step_bytes) {
                UNROLLED for (int line = 0; line < step_bytes; line += CACHE_LINE)
                    __builtin_prefetch((const void *)(ahead + line), 0, 2);
                ADD_OUTER_PRODUCT(add_product, INPUT, WEIGHTS);
            }
#undef INPUT
#undef WEIGHTS
        }
        FOR_EACH_SUM(r, v) put(sum_at(t, r, first * PANEL + v * LANES), acc[r][v]);
    }
}

static __attribute__((noinline)) void multiply_pages(const page_tile *t, item_type type, int rows) {
    if (type == FLOAT32) WITH_FIXED_ROWS(multiply_pages_fixed, t, FLOAT32);
    else if (type == FLOAT16) WITH_FIXED_ROWS(multiply_pages_fixed, t, FLOAT16);
    else WITH_FIXED_ROWS(multiply_pages_fixed, t, BFLOAT16);
}
