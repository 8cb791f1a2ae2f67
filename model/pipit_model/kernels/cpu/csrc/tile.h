// The one inner loop: a few rows times GROUP columns, accumulated in registers.
//
// Every output is a single chain of fused multiply-adds in the order of the depth. So it does
// not matter how many rows share the tile, or where the depth is cut. Matrix products and both
// halves of attention are made of this.
#pragma once

#include "vec.h"

enum { TILE_ROWS = 6, TILE_PANELS = GROUP / PANEL, CACHE_LINE = 64 };

// For `multiply_packed`: the distance between its rows, and the depth of one turn of its loop.
enum { TILE_DEPTH = BLOCK / 2, TURN = 4 };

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
    return (type == INT8_PAIRS ? add_pair_products : add_product)(splat(x), weights, sum);
}

INLINE void multiply_fixed(const tile *t, const item_type type, const int rows, const bool packed) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS;
    const int item = item_bytes(type), turn = packed ? TURN : 1;
    const int64_t x_stride = packed ? TILE_DEPTH : t->x_stride;
    const int64_t panel_stride = packed ? GROUP * item : t->panel_stride;
    const int64_t depth = t->depth, ahead_step = t->ahead_step;
    for (int first = 0; first < TILE_PANELS; first += panels) {
        float *sums = t->sums + first * PANEL;
        const char *columns[TILE_PANELS * PANEL_VECS];
        vec acc[TILE_ROWS][TILE_PANELS * PANEL_VECS];
        UNROLLED for (int v = 0; v < vecs; v++) {
            const int panel = packed ? 0 : v / PANEL_VECS;
            columns[v] = t->panels[first + panel] + (v * LANES - panel * PANEL) * item;
            UNROLLED for (int r = 0; r < rows; r++)
                acc[r][v] = t->resume ? load(sums + r * t->sums_stride + v * LANES) : splat(0);
        }
        for (int64_t start = 0; start < depth; start += turn) {
            UNROLLED for (int step = 0; step < turn; step++) {
                const int64_t k = start + step, at = k * panel_stride;
                const float *x = t->x + k;
                if (step * PANEL * item % CACHE_LINE == 0) {
                    UNROLLED for (int p = first; p < first + panels; p++)
                        __builtin_prefetch((const void *)(t->ahead[p] + k * ahead_step), 0, 2);
                }
                // Hold whichever operand takes fewer registers, and stream the other past it.
                vec w[TILE_PANELS * PANEL_VECS];
                if (vecs <= rows) {
                    UNROLLED for (int v = 0; v < vecs; v++) w[v] = widen(type, columns[v] + at);
                    UNROLLED for (int r = 0; r < rows; r++)
                        UNROLLED for (int v = 0; v < vecs; v++)
                            acc[r][v] = accumulate(type, x[r * x_stride], w[v], acc[r][v]);
                } else {
                    UNROLLED for (int v = 0; v < vecs; v++) {
                        w[v] = widen(type, columns[v] + at);
                        UNROLLED for (int r = 0; r < rows; r++)
                            acc[r][v] = accumulate(type, x[r * x_stride], w[v], acc[r][v]);
                    }
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vecs; v++)
                put(sums + r * t->sums_stride + v * LANES, acc[r][v]);
    }
}

// The switches turn the type and the row count into constants, so each case is unrolled.
INLINE void multiply_typed(const tile *t, const item_type type, int rows, const bool packed) {
    switch (rows) {
    case 1: multiply_fixed(t, type, 1, packed); break;
    case 2: multiply_fixed(t, type, 2, packed); break;
    case 3: multiply_fixed(t, type, 3, packed); break;
    case 4: multiply_fixed(t, type, 4, packed); break;
    case 5: multiply_fixed(t, type, 5, packed); break;
    default: multiply_fixed(t, type, TILE_ROWS, packed);
    }
}

INLINE void multiply_any(const tile *t, item_type type, int rows, const bool packed) {
    switch (type) {
    case FLOAT32: multiply_typed(t, FLOAT32, rows, packed); break;
    case FLOAT16: multiply_typed(t, FLOAT16, rows, packed); break;
    case BFLOAT16: multiply_typed(t, BFLOAT16, rows, packed); break;
    case INT8_PAIRS: multiply_typed(t, INT8_PAIRS, rows, packed);
    }
}

static __attribute__((noinline)) void multiply(const tile *t, item_type type, int rows) {
    multiply_any(t, type, rows, false);
}

// The same sums, for rows TILE_DEPTH apart and a packed matrix. Constant strides and unrolling
// save a sixth of the instructions, which are the limit on a core that is shared with another
// hardware thread. A few rows wait for memory instead, and are faster without.
static __attribute__((noinline)) void multiply_packed(const tile *t, item_type type, int rows) {
    if (rows < 4 || t->depth % TURN) multiply(t, type, rows);
    else multiply_any(t, type, rows, true);
}
