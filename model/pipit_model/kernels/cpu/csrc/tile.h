// What the inner loops share. A tile is a few rows times GROUP columns, accumulated in registers.
//
// There is one for each way in which the columns are stored: float_tile.h, integer_tile.h,
// byte_tile.h, page_tile.h and square_tile.h. In none of them does
// an output depend on how many rows share the tile.
#pragma once

#include "vec.h"

enum { TILE_ROWS = 6, TILE_PANELS = GROUP / PANEL };

// As many panels at once as leave four registers for the operands.
INLINE int panels_per_pass(int rows) {
    int room = (REGISTERS - 4) / (rows * PANEL_VECS);
    return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

INLINE bool takes_one_pass(int rows) { return panels_per_pass(rows) == TILE_PANELS; }

// Goes through the caller's acc[rows][vecs], of which both sizes are constants.
#define FOR_EACH_SUM(r, v) \
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vecs; v++)

// One step of the depth: acc[r][v] = add(input(r), weights(v), acc[r][v]). It holds whichever
// operand takes fewer registers, and streams the other past it.
#define ADD_OUTER_PRODUCT(add, input, weights)                              \
    do {                                                                    \
        vec w[GROUP / LANES];                                               \
        if (vecs <= rows) {                                                 \
            UNROLLED for (int v = 0; v < vecs; v++) w[v] = weights(v);      \
            FOR_EACH_SUM(r, v) acc[r][v] = add(input(r), w[v], acc[r][v]);  \
        } else {                                                            \
            UNROLLED for (int v = 0; v < vecs; v++) {                       \
                w[v] = weights(v);                                          \
                UNROLLED for (int r = 0; r < rows; r++)                     \
                    acc[r][v] = add(input(r), w[v], acc[r][v]);             \
            }                                                               \
        }                                                                   \
    } while (0)

// Calls function(..., rows) with the caller's `rows` as a constant, so that each case is unrolled.
#define WITH_FIXED_ROWS(function, ...)         \
    (rows == 1   ? function(__VA_ARGS__, 1)    \
     : rows == 2 ? function(__VA_ARGS__, 2)    \
     : rows == 3 ? function(__VA_ARGS__, 3)    \
     : rows == 4 ? function(__VA_ARGS__, 4)    \
     : rows == 5 ? function(__VA_ARGS__, 5)    \
                 : function(__VA_ARGS__, TILE_ROWS))

// Asks for memory at an even pace, while a tile works on what came before it.
typedef struct {
    uintptr_t asked, due;  // which need not be valid addresses
    int64_t half;          // how far the second half lies from the first, or 0 for one stream
} prefetcher;

// A tile that takes several passes reads out of order, so the processor's own prefetcher adds no
// stream. Memory is a tenth faster with two than with one, so such a tile asks for both halves at once.
INLINE prefetcher start_prefetching(uintptr_t start, int64_t bytes, const int rows) {
    return (prefetcher){start, start, takes_one_pass(rows) ? 0 : round_up(bytes / 2, CACHE_LINE)};
}

INLINE void prefetch_more(prefetcher *p, int64_t bytes, const int rows) {
    const bool has_halves = !takes_one_pass(rows);
    for (p->due += has_halves ? (bytes + 1) >> 1 : bytes; p->asked < p->due; p->asked += CACHE_LINE) {
        __builtin_prefetch((const void *)p->asked, 0, 2);
        if (has_halves) __builtin_prefetch((const void *)(p->asked + p->half), 0, 2);
    }
}
