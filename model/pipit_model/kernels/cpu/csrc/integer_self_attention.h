// An encoder's attention in integers. Each task rounds the keys and values of one head into pages
// of its own, and reads them as a decoder reads its cache.
#pragma once

#include "running_softmax.h"
#include "self_attention.h"

enum {
    QUERIES_AT_ONCE = 8 * TILE_ROWS,
    LEAST_ROUNDED_LENGTH = 96,  // a shorter text does not repay the rounding, and stays in floats
};

static bool integer_span_task(const void *context, int64_t task) {
    const span_plan *plan = context;
    const self_attention_job *job = plan->job;
    const query_span *span = &plan->spans[task / job->heads];
    if (span->length < LEAST_ROUNDED_LENGTH) return self_attention_task(context, task);
    const int64_t head = task % job->heads, dim = job->head_dim, page_bytes = integer_page_bytes(job->bits, dim);
    const int64_t first_key = first_seen(job, span->first) / PANEL * PANEL;
    const int64_t end_key = end_seen(job, span, span->end - 1), page_count = pieces(end_key - first_key, PANEL);
    const int64_t distances = job->bias ? 2 * job->bias_reach + 1 : 0;
    input_row *inputs = thread_scratch(QUERIES_AT_ONCE * (sizeof(input_row) + sizeof(query_state)) +
                                       page_count * page_bytes + (distances + 2 * RUN_TOKENS) * sizeof(float));
    if (!inputs) return false;
    query_state *queries = (query_state *)(inputs + QUERIES_AT_ONCE);
    char *pages = (char *)(queries + QUERIES_AT_ONCE);
    // Whole pages of the bias are read, so it needs room at both ends.
    float *bias = (float *)(pages + page_count * page_bytes) + RUN_TOKENS;
    if (job->bias) memcpy(bias, job->bias + head * distances, distances * sizeof *bias);

    _Alignas(vec) float item[MAX_HEAD_DIM], value[MAX_HEAD_DIM];
    for (int64_t place = first_key; place < end_key; place++) {
        for (int part = 1; part <= 2; part++) expect_head(job, span, place + PLACES_AHEAD, part, head);
        read_head(job, span, place, 1, head, item);
        read_head(job, span, place, 2, head, value);
        store_token(job->bits, item, value, dim, pages + (place - first_key) / PANEL * page_bytes, place % PANEL);
    }
    for (int64_t first = span->first; first < span->end; first += QUERIES_AT_ONCE) {
        const int64_t count = smaller(QUERIES_AT_ONCE, span->end - first);
        for (int64_t at = 0; at < count; at++) {
            expect_head(job, span, first + at + PLACES_AHEAD, 0, head);
            fetch(result_at(job, span, first + at, head), dim * sizeof(float), true);
            read_head(job, span, first + at, 0, head, item);
            begin_query(job->bits, item, dim, job->scale, inputs + at, queries + at);
            queries[at].first = first_seen(job, first + at), queries[at].end = end_seen(job, span, first + at);
            queries[at].bias = job->bias ? bias + job->bias_reach - (first + at) : NULL;
        }
        for (int64_t start = queries->first / RUN_TOKENS * RUN_TOKENS; start < queries[count - 1].end;
             start += RUN_TOKENS)
            for (int64_t at = 0; at < count; at += TILE_ROWS) {
                run_work work = {inputs + at, queries + at, (int)smaller(TILE_ROWS, count - at), start};
                if (!find_pages(&work)) continue;
                for (int64_t p = work.first_page; p < work.end_page; p++)
                    work.pages[p] = pages + ((start - first_key) / PANEL + p) * page_bytes;
                attend_to_run(job->bits, &work, dim, &(page_cursor){0});
            }
        for (int64_t at = 0; at < count; at++)
            end_query(job->bits, queries + at, dim, result_at(job, span, first + at, head));
    }
    return true;
}

static bool integer_self_attention(const self_attention_job *job, int threads) {
    return run_spans(integer_span_task, job, threads);
}
