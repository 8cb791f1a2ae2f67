// The inner loop for weights of 12 bits: a few rows times one block of GROUP columns.
//
// A block's sums are exact, so their order is free. Blocks are then added in order, as floats.
#pragma once

#include "bundles.h"
#include "tile.h"

// One block of one row of activations.
typedef struct {
    int16_t values[BLOCK];
} integer_block;

typedef struct {
    int64_t bundles;
    const void *x;           // [rows] blocks, of the type that suits the weights
    const float *x_scales;   // [rows]
    const char *weights;     // [bundles]
    const float *scales;     // [GROUP]
    float *sums;             // [rows, GROUP], which it adds to
    uintptr_t ahead;         // memory to ask for meanwhile
    int64_t ahead_bytes;     // how much of it, for each bundle
} integer_tile;

// Adds a block's exact sums for LANES columns of a row.
INLINE void add_scaled(const integer_tile tile, int row, int column, ivec exact) {
    float *sum = tile.sums + row * GROUP + column;
    const vec scale = load(tile.scales + column) * tile.x_scales[row];
    put(sum, fused(__builtin_convertvector(exact, vec), scale, load(sum)));
}

INLINE void multiply_integers_fixed(const integer_tile *t, const int bits, const int rows) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS;
    const int64_t ahead_bytes = pieces(t->ahead_bytes * panels, TILE_PANELS);
    const integer_block *const x = t->x;
    prefetcher ahead = start_prefetching(t->ahead, t->ahead_bytes * t->bundles, rows);
    for (int first = 0; first < GROUP; first += panels * PANEL) {
        vec acc[TILE_ROWS][GROUP / LANES];
        FOR_EACH_SUM(r, v) acc[r][v] = splat(0);
        for (int64_t b = 0; b < t->bundles; b++) {
            prefetch_more(&ahead, ahead_bytes, rows);
            const char *bundle = t->weights + b * bundle_bytes(bits);
#define INPUT(r) splat_word(x[r].values + b * BUNDLE + 2 * pair)
#define WEIGHTS(v) read_pairs(bits, bundle, first + (v) * LANES, pair)
            UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
                __asm__("" : "+r"(bundle));  // read it again: no register is free to keep it
                ADD_OUTER_PRODUCT(add_pair_products, INPUT, WEIGHTS);
            }
#undef INPUT
#undef WEIGHTS
        }
        const integer_tile tile = *t;  // a copy, which the stores cannot change
        FOR_EACH_SUM(r, v) add_scaled(tile, r, first + v * LANES, (ivec)acc[r][v]);
    }
}

static __attribute__((noinline)) void multiply_integers(const integer_tile *t, int bits, int rows) {
    if (bits == 12) WITH_FIXED_ROWS(multiply_integers_fixed, t, 12);
    else WITH_FIXED_ROWS(multiply_integers_fixed, t, UNPACKED);
}
