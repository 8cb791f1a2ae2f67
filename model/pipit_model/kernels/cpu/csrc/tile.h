// The one inner loop: a few rows times GROUP columns, accumulated in registers.
//
// Every output is a single chain of fused multiply-adds in the order of the depth. So it does
// not matter how many rows share the tile, or where the depth is cut. Matrix products and both
// halves of attention are made of this.
#pragma once

#include "vec.h"

enum { TILE_ROWS = 6, TILE_PANELS = GROUP / PANEL, CACHE_LINE = 64 };

typedef struct {
    int64_t depth;
    const float *x;  // [rows, depth]
    int64_t x_stride;
    const char *panels[TILE_PANELS];  // each [depth, PANEL]
    int64_t panel_stride;             // in bytes
    float *sums;                      // [rows, GROUP]
    int64_t sums_stride;
    bool resume;  // add to the sums instead of starting from zero
    // Memory to ask for meanwhile, which need not be valid: a stream beside each panel, and how
    // many bytes it advances with each unit of depth.
    uintptr_t ahead[TILE_PANELS];
    int64_t ahead_step;
} tile;

// As many panels at once as leave four registers for the operands.
INLINE int panels_per_pass(int rows) {
    int room = (REGISTERS - 4) / (rows * PANEL_VECS);
    return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

INLINE vec accumulate(item_type type, float x, vec weights, vec sum) {
    return (type == INT8_PAIRS ? add_pair_products : fused)(splat(x), weights, sum);
}

INLINE void multiply_fixed(const tile *t, const item_type type, const int rows) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS;
    const int64_t depth = t->depth, x_stride = t->x_stride, panel_stride = t->panel_stride;
    const int64_t ahead_step = t->ahead_step;

    for (int first = 0; first < TILE_PANELS; first += panels) {
        float *sums = t->sums + first * PANEL;
        vec acc[TILE_ROWS][TILE_PANELS * PANEL_VECS];
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vecs; v++)
                acc[r][v] = t->resume ? load(sums + r * t->sums_stride + v * LANES) : splat(0);

        const float *x = t->x;
        for (int64_t at = 0, ahead = 0; x < t->x + depth;
             x++, at += panel_stride, ahead += ahead_step) {
            UNROLLED for (int p = first; p < first + panels; p++)
                __builtin_prefetch((const void *)(t->ahead[p] + ahead), 0, 2);
            vec w[TILE_PANELS * PANEL_VECS];
#define WEIGHTS(v) \
    widen(type, t->panels[first + v / PANEL_VECS] + at + v % PANEL_VECS * LANES * item_bytes(type))
            // Hold whichever operand takes fewer registers, and stream the other past it.
            if (vecs <= rows) {
                UNROLLED for (int v = 0; v < vecs; v++) w[v] = WEIGHTS(v);
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < vecs; v++)
                        acc[r][v] = accumulate(type, x[r * x_stride], w[v], acc[r][v]);
            } else {
                UNROLLED for (int v = 0; v < vecs; v++)
                    UNROLLED for (int r = 0; r < rows; r++)
                        acc[r][v] = accumulate(type, x[r * x_stride], WEIGHTS(v), acc[r][v]);
            }
#undef WEIGHTS
        }

        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vecs; v++)
                put(sums + r * t->sums_stride + v * LANES, acc[r][v]);
    }
}

INLINE void multiply_typed(const tile *t, const item_type type, int rows) {
    switch (rows) {
    case 1: multiply_fixed(t, type, 1); break;
    case 2: multiply_fixed(t, type, 2); break;
    case 3: multiply_fixed(t, type, 3); break;
    case 4: multiply_fixed(t, type, 4); break;
    case 5: multiply_fixed(t, type, 5); break;
    default: multiply_fixed(t, type, TILE_ROWS);
    }
}

// The switches turn the type and the row count into constants, so each case is unrolled.
static __attribute__((noinline)) void multiply(const tile *t, item_type type, int rows) {
    switch (type) {
    case FLOAT32: multiply_typed(t, FLOAT32, rows); break;
    case FLOAT16: multiply_typed(t, FLOAT16, rows); break;
    case BFLOAT16: multiply_typed(t, BFLOAT16, rows); break;
    case INT8_PAIRS: multiply_typed(t, INT8_PAIRS, rows);
    }
}
