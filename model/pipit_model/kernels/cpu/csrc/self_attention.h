// An encoder's attention in floats. It needs no cache: each task lays out the keys and values of one head.
//
// A key keeps its lane, and one out of reach adds an exact zero, so a query's sums do not depend on
// the queries that share its tile.
#pragma once

#include "query_spans.h"

// out [TILE_ROWS, columns] = x [TILE_ROWS, depth] times w [depth, columns]
typedef struct {
    const float *x, *w;
    float *out;
    int64_t x_stride, w_stride, out_stride, depth;
} plain_product;

INLINE void multiply_panels(const plain_product *p, int64_t column, const int panels) {
    const int rows = TILE_ROWS, vecs = panels * PANEL_VECS;
    vec acc[TILE_ROWS][GROUP / LANES];
    FOR_EACH_SUM(r, v) acc[r][v] = splat(0);
#define INPUT(r) splat(p->x[(r) * p->x_stride + k])
#define WEIGHTS(v) load(p->w + k * p->w_stride + column + (v) * LANES)
    for (int64_t k = 0; k < p->depth; k++) ADD_OUTER_PRODUCT(add_product, INPUT, WEIGHTS);
#undef INPUT
#undef WEIGHTS
    FOR_EACH_SUM(r, v) put(p->out + r * p->out_stride + column + v * LANES, acc[r][v]);
}

static void multiply_plainly(const plain_product *p, int64_t columns) {
    const int most = panels_per_pass(TILE_ROWS);
    int64_t at = 0;
    for (; most >= 4 && at + 4 * PANEL <= columns; at += 4 * PANEL) multiply_panels(p, at, 4);
    for (; most >= 2 && at + 2 * PANEL <= columns; at += 2 * PANEL) multiply_panels(p, at, 2);
    for (; at < columns; at += PANEL) multiply_panels(p, at, 1);
}

// Scales scores `from` to `to` if they have a bias, adds that, and hides the others. Gives the best.
INLINE float mask_scores(float *scores, int64_t from, int64_t to, int64_t width, float scale, const float *bias) {
    for (int64_t k = from; bias && k < to; k += LANES)
        put_upto(scores + k, to - k, fused(load_upto(scores + k, to - k, 0), splat(scale),
                                           load_upto(bias + k - from, to - k, 0)));
    for (int64_t k = 0; k < from; k++) scores[k] = -INFINITY;
    const ivec lane = lane_numbers();
    for (int64_t k = to / LANES * LANES; k < width; k += LANES)
        put(scores + k, choose((uvec)(lane < (int32_t)(to - k)), load(scores + k), splat(-INFINITY)));
    return row_max(scores, width);
}

// Leaves the weights of a softmax, and gives their total.
INLINE float weigh_scores(float *scores, int64_t width, float best, float scale) {
    lane_sums total = {0};
    FOR_EACH_VEC(at, v, width) {
        const vec weight = exponential((load(scores + at) - best) * scale);
        total.part[v] += weight;
        put(scores + at, weight);
    }
    return fold(total);
}

static bool self_attention_task(const void *context, int64_t task) {
    const span_plan *plan = context;
    const self_attention_job *job = plan->job;
    const query_span *span = &plan->spans[task / job->heads];
    const int64_t head = task % job->heads, dim = job->head_dim, padded = round_up(dim, PANEL);
    const int64_t first_key = first_seen(job, span->first) / PANEL * PANEL;
    const int64_t count = end_seen(job, span, span->end - 1) - first_key;
    const int64_t stride = round_up(count, PANEL) | PANEL;  // odd, to spread over the cache's sets
    float *keys = thread_scratch((2 * padded + TILE_ROWS) * stride * sizeof(float));  // [padded, stride]
    if (!keys) return false;
    float *values = keys + padded * stride, *scores = values + padded * stride;
    _Alignas(CACHE_LINE) float rows[PANEL * MAX_HEAD_DIM], best[TILE_ROWS], totals[TILE_ROWS];

    for (int64_t k = 0; k < count; k += PANEL) {
        for (int64_t i = 0; i < PANEL; i++) {  // the last key fills up its panel
            const int64_t place = first_key + smaller(k + i, count - 1);
            for (int part = 0; part < 3; part++) expect_head(job, span, place + PLACES_AHEAD, part, head);
            read_head(job, span, place, 1, head, rows + i * padded);
            read_head(job, span, place, 2, head, values + (k + i) * padded);
        }
        for (int first = 0; first < PANEL; first += LANES)
            for (int64_t d = 0; d < dim; d += LANES) {
                vec square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(rows + (first + i) * padded + d);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) put(keys + (d + i) * stride + k + first, square[i]);
            }
    }
    for (int64_t query = span->first; query < span->end; query += TILE_ROWS) {
        const int64_t last = smaller(query + TILE_ROWS, span->end) - 1;
        const int64_t low = first_seen(job, query) / PANEL * PANEL, skipped = low - first_key;
        const int64_t seen = end_seen(job, span, last) - low, width = round_up(seen, PANEL);
        for (int r = 0; r < TILE_ROWS; r++)
            read_head(job, span, smaller(query + r, last), 0, head, rows + r * padded);
        multiply_plainly(&(plain_product){rows, keys + skipped, scores, padded, stride, stride, dim}, width);
        for (int64_t asker = query; asker <= last; asker++) {
            const int64_t from = first_seen(job, asker), to = end_seen(job, span, asker);
            const int64_t at = head * (2 * job->bias_reach + 1) + job->bias_reach + from - asker;
            best[asker - query] = mask_scores(scores + (asker - query) * stride, from - low, to - low, width,
                                              job->scale, job->bias ? job->bias + at : NULL);
            fetch(result_at(job, span, asker, head), dim * sizeof(float), true);
        }
        for (int64_t r = 0; query + r <= last; r++)  // apart, so that the waits for the best overlap
            totals[r] = weigh_scores(scores + r * stride, width, best[r], job->bias ? 1 : job->scale);
        multiply_plainly(
            &(plain_product){scores, values + skipped * padded, rows, stride, padded, padded, seen}, padded);
        for (int64_t r = 0; query + r <= last; r++) {
            float *out = result_at(job, span, query + r, head);
            for (int64_t d = 0; d < dim; d += LANES)
                put_upto(out + d, dim - d, load(rows + r * padded + d) / totals[r]);
        }
    }
    return true;
}

INLINE bool self_attention(const self_attention_job *job, int threads) {
    return run_spans(self_attention_task, job, threads);
}
