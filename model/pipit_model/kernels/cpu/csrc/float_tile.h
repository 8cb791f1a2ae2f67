// The inner loop for a matrix of floats.
//
// Every output is a single chain of fused multiply-adds in the order of the depth. So it does
// not matter where the depth is cut.
#pragma once

#include "tile.h"

// The distance between rows, and the depth of one turn of the loop. Constant strides and unrolling
// save instructions, which are the limit on a core that is shared with another hardware thread.
enum { TILE_DEPTH = 128, TURN = 4 };

typedef struct {
    int64_t depth;
    const float *x;       // [rows, TILE_DEPTH]
    const char *weights;  // [depth, GROUP]
    float *sums;          // [rows, GROUP]
    bool resume;          // add to the sums instead of starting from zero
    uintptr_t ahead;      // memory to ask for meanwhile
    int64_t ahead_bytes;  // how much of it, for each unit of depth
} float_tile;

INLINE void multiply_floats_fixed(const float_tile *t, const item_type type, const int rows) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS, item = item_bytes(type);
    const int64_t depth = t->depth, ahead_bytes = pieces(t->ahead_bytes * TURN * panels, TILE_PANELS);
    prefetcher ahead = start_prefetching(t->ahead, t->ahead_bytes * depth, rows);
    for (int first = 0; first < GROUP; first += panels * PANEL) {
        float *const sums = t->sums + first;
        const float *x = t->x, *const end = x + depth;
        const char *weights = t->weights + first * item;
        vec acc[TILE_ROWS][GROUP / LANES];
        FOR_EACH_SUM(r, v) acc[r][v] = t->resume ? load(sums + r * GROUP + v * LANES) : splat(0);
#define INPUT(r) splat(x[(r) * TILE_DEPTH])
#define WEIGHTS(v) widen(type, weights + (v) * LANES * item)
        while (end - x >= TURN) {
            prefetch_more(&ahead, ahead_bytes, rows);
            UNROLLED for (int k = 0; k < TURN; k++, x++, weights += GROUP * item)
                ADD_OUTER_PRODUCT(add_product, INPUT, WEIGHTS);
        }
        for (; x < end; x++, weights += GROUP * item) ADD_OUTER_PRODUCT(add_product, INPUT, WEIGHTS);
#undef INPUT
#undef WEIGHTS
        FOR_EACH_SUM(r, v) put(sums + r * GROUP + v * LANES, acc[r][v]);
    }
}

static __attribute__((noinline)) void multiply_floats(const float_tile *t, item_type type, int rows) {
    if (type == FLOAT32) WITH_FIXED_ROWS(multiply_floats_fixed, t, FLOAT32);
    else if (type == FLOAT16) WITH_FIXED_ROWS(multiply_floats_fixed, t, FLOAT16);
    else WITH_FIXED_ROWS(multiply_floats_fixed, t, BFLOAT16);
}
