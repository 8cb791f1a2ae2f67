// The inner loop for integers: a few rows times one block of GROUP columns.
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
    const integer_block *x;  // [rows]
    const float *x_scales;   // [rows]
    const char *weights;     // [bundles]
    const float *scales;     // [GROUP]
    float *sums;             // [rows, GROUP], which it adds to
    uintptr_t ahead;         // memory to ask for meanwhile
    int64_t ahead_bytes;     // how much of it, for each bundle
} integer_tile;

INLINE vec splat_pair(const int16_t *values) {
    float pair;
    memcpy(&pair, values, sizeof pair);
    return splat(pair);
}

INLINE void multiply_integers_fixed(const integer_tile *t, const int bits, const int rows) {
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS;
    const int64_t ahead_bytes = pieces(t->ahead_bytes * panels, TILE_PANELS);
    prefetcher ahead = {t->ahead, t->ahead};
    for (int first = 0; first < GROUP; first += panels * PANEL) {
        vec acc[TILE_ROWS][GROUP / LANES];
        FOR_EACH_SUM(r, v) acc[r][v] = splat(0);
        for (int64_t b = 0; b < t->bundles; b++) {
            prefetch_more(&ahead, ahead_bytes);
            const char *bundle = t->weights + b * bundle_bytes(bits);
#define INPUT(r) splat_pair(t->x[r].values + b * BUNDLE + 2 * pair)
#define WEIGHTS(v) read_pairs(bits, bundle, first + (v) * LANES, pair)
            UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
                __asm__("" : "+r"(bundle));  // read it again: no register is free to keep it
                ADD_OUTER_PRODUCT(add_pair_products, INPUT, WEIGHTS);
            }
#undef INPUT
#undef WEIGHTS
        }
        float *const sums = t->sums + first;
        const float *const scales = t->scales + first, *const x_scales = t->x_scales;
        FOR_EACH_SUM(r, v) {
            float *sum = sums + r * GROUP + v * LANES;
            const vec exact = __builtin_convertvector((ivec)acc[r][v], vec);
            put(sum, fused(exact, load(scales + v * LANES) * x_scales[r], load(sum)));
        }
    }
}

static __attribute__((noinline)) void multiply_integers(const integer_tile *t, int bits, int rows) {
    if (bits == 8) WITH_FIXED_ROWS(multiply_integers_fixed, t, 8);
    else if (bits == 12) WITH_FIXED_ROWS(multiply_integers_fixed, t, 12);
    else WITH_FIXED_ROWS(multiply_integers_fixed, t, UNPACKED);
}
