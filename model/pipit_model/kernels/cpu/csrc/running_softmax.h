// Attention in integers, one run of keys at a time, for decoders and encoders alike.
//
// Runs start at multiples of RUN_TOKENS, and each is weighed on its own before it is added to a
// query's running sums. So a query's bits depend neither on its tile nor on the order of the tiles.
#pragma once

#include "square_tile.h"

#define LOG2_E 1.44269504f

typedef struct {
    int64_t first, end;  // the keys that it sees
    const float *bias;   // by the key's place, or NULL
    float scale;         // turns its integer scores into exponents of two
    float best;          // the exponent to which `total` and `mixed` are relative
    lane_sums total;
    vec mixed[MAX_HEAD_DIM / LANES];
} query_state;

// Up to TILE_ROWS queries, and the pages of one run. Only the pages that some query sees are read.
typedef struct {
    const input_row *inputs;
    query_state *queries;
    int rows;
    int64_t start;  // the run's first token
    int64_t first_page, end_page;  // within the run
    const char *pages[RUN_PAGES];
} run_work;

// Finds the run's pages that the queries see, and tells whether there are any.
INLINE bool find_pages(run_work *w) {
    int64_t first = INT64_MAX, end = 0;
    for (int r = 0; r < w->rows; r++)
        first = smaller(first, w->queries[r].first), end = greater(end, w->queries[r].end);
    w->first_page = first > w->start ? (first - w->start) / PANEL : 0;
    w->end_page = smaller(pieces(end, PANEL) - w->start / PANEL, RUN_PAGES);
    return w->first_page < w->end_page;
}

INLINE void begin_query_fixed(const int bits, int64_t dim, const float *x, float scale, input_row *input,
                              query_state *query) {
    const int64_t padded = round_up(dim, PANEL);
    const float unit = scale_head(bits, x, dim, true, query->mixed);
    const int32_t sum = write_inputs(bits, query->mixed, padded, 1 / unit, input->items);
    input->excess = bits == 8 ? BYTE_OFFSET * sum : 0;
    query->scale = unit * scale * LOG2_E / (float)(bits == 8 ? rotation_size(padded) : 1);
    query->best = -FLT_MAX;
    query->total = (lane_sums){0};
    FOR_EACH_VEC(d, v, padded) query->mixed[d / LANES] = splat(0);
}

static void begin_query(int bits, const float *x, int64_t dim, float scale, input_row *input, query_state *query) {
    WITH_FIXED_HEAD(begin_query_fixed, bits, dim, x, scale, input, query);
}

// 2^x to 4e-6, for x up to 0. It is exactly 1 at 0, and tiny but not 0 far below; NaN stays NaN.
INLINE vec power_of_two(vec x) {
    x = larger(splat(-100), x);
    const vec shifted = x + (ROUNDER + 127), r = x - (shifted - (ROUNDER + 127));
    const vec high = fused(fused(r, splat(0.009582853f), splat(0.055906426f)), r, splat(0.24024099f));
    return fused(fused(high, r, splat(0.69312418f)), r, splat(1)) * (vec)((uvec)shifted << 23);
}

INLINE float largest_share(const int bits) { return bits == 8 ? INT8_MAX : LARGEST_SHORT_WEIGHT; }

// Rounding to bytes would drop every small weight beside a large one, however many they are. This
// adds between minus and plus half a step by the key's place in its run, so their sum is kept.
INLINE vec dither(int64_t place) {
#define STEP(place) (((place) * 79 % RUN_TOKENS - (RUN_TOKENS - 1) / 2.f) / RUN_TOKENS / INT8_MAX)
#define FOUR(place) STEP(place), STEP(place + 1), STEP(place + 2), STEP(place + 3)
#define PAGE(page) FOUR((16 * page)), FOUR((16 * page + 4)), FOUR((16 * page + 8)), FOUR((16 * page + 12))
    static const float steps[RUN_TOKENS] = {PAGE(0), PAGE(1), PAGE(2), PAGE(3), PAGE(4), PAGE(5), PAGE(6), PAGE(7)};
#undef STEP
#undef FOUR
#undef PAGE
    return load(steps + place);
}

// A query is plain if it sees the whole run and has no bias.
INLINE bool is_plain_for(const run_work *w, const query_state *query) {
    return query->first <= w->start && query->end >= w->start + RUN_TOKENS && !query->bias;
}

#define SCALES(name) load(((const token_scales *)(w->pages[skipped + at / PANEL] + scales_at))->name + v * LANES)
#define IS_SEEN                                                   \
    (uvec)((lane_numbers() >= (int32_t)(query->first - start - at)) & \
           (lane_numbers() < (int32_t)(query->end - start - at)))

// Turns one query's scores for a run into exponents of two, in place, and gives the largest.
INLINE float find_exponents(const bool is_plain, const run_work *w, int64_t scales_at, const query_state *query,
                            sum_row *scores) {
    const int64_t pages = is_plain ? RUN_PAGES : w->end_page - w->first_page;
    const int64_t skipped = is_plain ? 0 : w->first_page, start = w->start + skipped * PANEL;
    const vec scale = splat(query->scale);
    vec most[PANEL_VECS];
    for (int v = 0; v < PANEL_VECS; v++) most[v] = splat(-FLT_MAX);
    FOR_EACH_VEC(at, v, pages * PANEL) {
        const vec score = __builtin_convertvector((ivec)load(scores->sums + at), vec) * SCALES(keys);
        vec exponent = fused(score, scale, SCALES(value_exponents));
        if (!is_plain && query->bias) exponent = fused(load(query->bias + start + at), splat(LOG2_E), exponent);
        if (!is_plain) exponent = choose(IS_SEEN, exponent, splat(-FLT_MAX));
        put(scores->sums + at, exponent);
        most[v] = larger(exponent, most[v]);
    }
    for (int v = 1; v < PANEL_VECS; v++) most[0] = larger(most[v], most[0]);
    return largest_lane(most[0]);
}

// Rounds one query's weights for a run, of which the largest is 2^best, and adds them to its total.
// `factors` gets what its mixed values so far, and the run's own, are to be multiplied by.
INLINE void weigh_run(const int bits, const bool is_plain, const run_work *w, int64_t scales_at, query_state *query,
                      const sum_row *exponents, float best, input_row *weights, float factors[2]) {
    const int64_t pages = is_plain ? RUN_PAGES : w->end_page - w->first_page;
    const int64_t skipped = is_plain ? 0 : w->first_page, start = w->start + skipped * PANEL;
    const bool leads = best > query->best;
    const float lesser = power_of_two(splat(-fabsf(best - query->best)))[0];
    factors[0] = leads ? lesser : 1, factors[1] = leads ? 1 : lesser;
    query->best = leads ? best : query->best;
    vec shares[RUN_TOKENS / LANES];
    lane_sums total = {0};
    FOR_EACH_VEC(at, v, pages * PANEL) {
        vec share = power_of_two(load(exponents->sums + at) - best), inverse = SCALES(value_inverses);
        if (!is_plain) share = choose(IS_SEEN, share, splat(0)), inverse = choose(IS_SEEN, inverse, splat(0));
        total.part[v] = fused(share, inverse, total.part[v]);
        if (bits == 8) share += dither(skipped * PANEL + at);
        shares[at / LANES] = share;
    }
    write_inputs(bits, shares, pages * PANEL, largest_share(bits), weights->items);
    for (int v = 0; v < PANEL_VECS; v++)
        query->total.part[v] = fused(total.part[v], splat(factors[1]), query->total.part[v] * factors[0]);
}

#undef SCALES
#undef IS_SEEN

INLINE void attend_to_run_fixed(const int bits, const run_work *w, int64_t dim, page_cursor *next) {
    const int64_t squares = pieces(dim, PANEL), pages = w->end_page - w->first_page;
    uintptr_t key_squares[MOST_SQUARES], value_squares[MOST_SQUARES], page_starts[RUN_PAGES];
    for (int64_t s = 0; s < squares; s++)
        key_squares[s] = s * square_bytes(bits), value_squares[s] = (squares + s) * square_bytes(bits);
    for (int64_t p = 0; p < pages; p++) page_starts[p] = (uintptr_t)w->pages[w->first_page + p];
    sum_row sums[TILE_ROWS];
    input_row weights[TILE_ROWS];
    float best[TILE_ROWS], factors[TILE_ROWS][2];
    multiply_page_squares(&(square_tile){w->inputs, sums, pages, squares, page_starts, key_squares, next},
                          bits == 8 ? KEY_BYTES : SHORTS, w->rows);
    // Every weight waits for its row's largest exponent. In a pass of their own, those waits overlap.
    const int64_t scales_at = scales_offset(bits, dim);
    for (int r = 0; r < w->rows; r++) {
        const query_state *query = w->queries + r;
        best[r] = is_plain_for(w, query) ? find_exponents(true, w, scales_at, query, sums + r)
                                         : find_exponents(false, w, scales_at, query, sums + r);
    }
    for (int r = 0; r < w->rows; r++) {
        query_state *query = w->queries + r;
        if (is_plain_for(w, query))
            weigh_run(bits, true, w, scales_at, query, sums + r, best[r], weights + r, factors[r]);
        else weigh_run(bits, false, w, scales_at, query, sums + r, best[r], weights + r, factors[r]);
    }
    multiply_page_squares(&(square_tile){weights, sums, squares, pages, value_squares, page_starts, next},
                          bits == 8 ? VALUE_BYTES : SHORTS, w->rows);
    for (int r = 0; r < w->rows; r++) {
        vec *mixed = w->queries[r].mixed;
        const vec fade = splat(factors[r][0]), share = splat(factors[r][1]);
        for (int64_t v = 0; v < squares * PANEL_VECS; v++) {
            const vec sum = __builtin_convertvector((ivec)load(sums[r].sums + v * LANES), vec);
            mixed[v] = fused(sum, share, mixed[v] * fade);
        }
    }
}

static void attend_to_run(int bits, const run_work *w, int64_t dim, page_cursor *next) {
    if (bits == 8) attend_to_run_fixed(8, w, dim, next);
    else attend_to_run_fixed(16, w, dim, next);
}

INLINE void end_query_fixed(const int bits, int64_t dim, query_state *query, float *out) {
    const int64_t padded = round_up(dim, PANEL);
    if (bits == 8) rotate_row(query->mixed, padded);
    const float unit = largest_share(bits) * largest_value(bits) * (float)(bits == 8 ? rotation_size(padded) : 1);
    const float factor = 1 / (fold(query->total) * unit);
    for (int64_t d = 0; d < dim; d += LANES) put_upto(out + d, dim - d, query->mixed[d / LANES] * factor);
}

static void end_query(int bits, query_state *query, int64_t dim, float *out) {
    WITH_FIXED_HEAD(end_query_fixed, bits, dim, query, out);
}
