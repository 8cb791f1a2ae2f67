// The inner loop of integer attention: a few rows times the squares of integer_pages.h.
//
// The sums are exact, so no output depends on how many rows share the tile.
#pragma once

#include "integer_pages.h"

enum { RUN_PAGES = RUN_TOKENS / PANEL, MOST_SQUARES = MAX_HEAD_DIM / PANEL };

// A row's query or weights. The odd size spreads the rows over the cache's sets.
typedef struct {
    _Alignas(CACHE_LINE) char items[MAX_HEAD_DIM * 2];
    int32_t excess;  // what BYTE_OFFSET adds to a query's products
} input_row;

typedef struct {
    _Alignas(CACHE_LINE) int32_t sums[MAX_HEAD_DIM + PANEL];
} sum_row;

// The pages that are needed next. One square of them is asked for with each that is multiplied.
typedef struct {
    const char *const *pages, *const *end;
    int64_t at, bytes;  // within each page
} page_cursor;

INLINE void expect_square(page_cursor *next, const int bits) {
    if (next->pages == next->end) return;
    UNROLLED for (int line = 0; line < square_bytes(bits); line += CACHE_LINE)
        __builtin_prefetch(*next->pages + next->at + line, 0, 2);
    if ((next->at += square_bytes(bits)) == next->bytes) next->at = 0, next->pages++;
}

// The square for panel p of the sums and piece k of the depth is at panels[p] + depths[k].
typedef struct {
    const input_row *x;  // [rows]
    sum_row *out;        // [rows]
    int64_t panel_count, depth_count;
    const uintptr_t *panels, *depths;
    page_cursor *next;
} square_tile;

typedef enum { SHORTS, KEY_BYTES, VALUE_BYTES } square_items;

INLINE vec add_swapped_products(vec x, vec w, vec sum) { return add_byte_products(w, x, sum); }

INLINE void multiply_panels_of_squares(const square_tile *t, int64_t first, const square_items items,
                                       const int rows, const int panels) {
    const int bits = items == SHORTS ? 16 : 8, vecs = panels * PANEL_VECS, steps = PANEL * bits / 8 / QUAD;
    vec acc[TILE_ROWS][GROUP / LANES];
    FOR_EACH_SUM(r, v) acc[r][v] = items == KEY_BYTES ? (vec)((ivec){0} - t->x[r].excess) : splat(0);
    for (int64_t k = 0; k < t->depth_count; k++) {
        const char *squares[TILE_PANELS], *x = t->x->items + k * steps * QUAD;
        UNROLLED for (int p = 0; p < panels; p++) {
            squares[p] = (const char *)(t->panels[first + p] + t->depths[k]);
            expect_square(t->next, bits);
        }
#define INPUT(r) splat_word(x + (r) * sizeof(input_row) + step * QUAD)
#define WEIGHTS(v) load(squares[(v) / PANEL_VECS] + step * LINE_BYTES + (v) % PANEL_VECS * sizeof(vec))
        UNROLLED for (int step = 0; step < steps; step++) {
            UNROLLED for (int p = 0; p < panels; p++)
                __asm__("" : "+r"(squares[p]));  // read it again: no register is free to keep it
            if (items == KEY_BYTES) ADD_OUTER_PRODUCT(add_byte_products, INPUT, WEIGHTS);
            else if (items == VALUE_BYTES) ADD_OUTER_PRODUCT(add_swapped_products, INPUT, WEIGHTS);
            else ADD_OUTER_PRODUCT(add_pair_products, INPUT, WEIGHTS);
        }
#undef INPUT
#undef WEIGHTS
    }
    sum_row *const out = t->out;
    FOR_EACH_SUM(r, v) put(out[r].sums + first * PANEL + v * LANES, acc[r][v]);
}

INLINE void multiply_squares_fixed(const square_tile *t, const square_items items, const int rows) {
    const int most = panels_per_pass(rows);
    int64_t first = 0;
    for (; most > 1 && first + most <= t->panel_count; first += most)
        multiply_panels_of_squares(t, first, items, rows, most);
    for (; first < t->panel_count; first++) multiply_panels_of_squares(t, first, items, rows, 1);
}

static __attribute__((noinline)) void multiply_page_squares(const square_tile *t, square_items items, int rows) {
    if (items == SHORTS) WITH_FIXED_ROWS(multiply_squares_fixed, t, SHORTS);
    else if (items == KEY_BYTES) WITH_FIXED_ROWS(multiply_squares_fixed, t, KEY_BYTES);
    else WITH_FIXED_ROWS(multiply_squares_fixed, t, VALUE_BYTES);
}
