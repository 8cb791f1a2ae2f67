// The inner loop for bytes: a few rows of them times one block of GROUP columns, whose weights
// are bytes or 4 bits.
//
// As in integer_tile.h, a block's sums are exact. Without VNNI, the small products of 4-bit
// weights are added up in 16 bits for a whole span, and only then widened.
#pragma once

#include "integer_tile.h"
#include "nibbles.h"

// One block of one row of activations.
typedef struct {
    int8_t values[BLOCK];
    int32_t excess;  // what the weights' offset adds to its products
} byte_block;

// Bytes lie as [bundles, 2, GROUP, QUAD].
typedef enum { BYTES_OF_8_BITS, BYTES_OF_4_BITS, NIBBLES } byte_weights;

// To bytes, so that several tiles can share the look-ups.
INLINE void unpack_nibbles(const char *from, int64_t bundles, char *to) {
    for (int64_t b = 0; b < bundles; b++)
        UNROLLED for (int column = 0; column < GROUP; column += LANES)
            UNROLLED for (int quad = 0; quad < 2; quad++)
                put(to + ((2 * b + quad) * GROUP + column) * QUAD,
                    read_quads(from + b * bundle_bytes(4), column, quad));
}

INLINE void multiply_bytes_fixed(const integer_tile *t, const byte_weights kind, const int rows) {
    const bool are_bytes = kind != NIBBLES, sums_in_32_bits = BYTES_SUM_TO_32_BITS || kind == BYTES_OF_8_BITS;
    const int panels = panels_per_pass(rows), vecs = panels * PANEL_VECS;
    const int64_t ahead_bytes = pieces(t->ahead_bytes * panels, TILE_PANELS);
    const bool waits_for_memory = rows <= 3;  // then a span's worth of prefetches at once would stall it
    const byte_block *const x = t->x;
    prefetcher ahead = start_prefetching(t->ahead, t->ahead_bytes * t->bundles, rows);
    for (int first = 0; first < GROUP; first += panels * PANEL) {
        vec acc[TILE_ROWS][GROUP / LANES];
        ivec totals[TILE_ROWS][GROUP / LANES];
        FOR_EACH_SUM(r, v) acc[r][v] = splat(0), totals[r][v] = (ivec){0} - x[r].excess;
        for (int64_t k = 0; k < t->bundles * BUNDLE; k += SPAN) {
            if (!waits_for_memory) prefetch_more(&ahead, ahead_bytes * (SPAN / BUNDLE), rows);
            const char *span = t->weights + k * GROUP / (are_bytes ? 1 : 2);
#define INPUT(r) splat_word(x[r].values + k + quad * QUAD)
#define WEIGHTS(v)                                                         \
    (are_bytes ? load(span + (quad * GROUP + first + (v) * LANES) * QUAD) \
              : read_quads(span + quad / 2 * bundle_bytes(4), first + (v) * LANES, quad % 2))
            UNROLLED for (int quad = 0; quad < SPAN / QUAD; quad++) {
                if (waits_for_memory && quad % (BUNDLE / QUAD) == 0) prefetch_more(&ahead, ahead_bytes, rows);
                __asm__("" : "+r"(span));  // read it again: no register is free to keep it
                if (sums_in_32_bits) ADD_OUTER_PRODUCT(add_byte_products, INPUT, WEIGHTS);
                else ADD_OUTER_PRODUCT(add_quad_products, INPUT, WEIGHTS);
            }
#undef INPUT
#undef WEIGHTS
            if (sums_in_32_bits) continue;
            FOR_EACH_SUM(r, v) {
                totals[r][v] = (ivec)add_pair_products(acc[r][v], (vec)((halves){0} + 1), (vec)totals[r][v]);
                acc[r][v] = splat(0);
            }
        }
        const integer_tile tile = *t;
        FOR_EACH_SUM(r, v) add_scaled(tile, r, first + v * LANES, totals[r][v] + (ivec)acc[r][v]);
    }
}

static __attribute__((noinline)) void multiply_bytes(const integer_tile *t, byte_weights kind, int rows) {
    if (kind == NIBBLES) WITH_FIXED_ROWS(multiply_bytes_fixed, t, NIBBLES);
    else if (kind == BYTES_OF_8_BITS || BYTES_SUM_TO_32_BITS) WITH_FIXED_ROWS(multiply_bytes_fixed, t, BYTES_OF_8_BITS);
    else WITH_FIXED_ROWS(multiply_bytes_fixed, t, BYTES_OF_4_BITS);
}
