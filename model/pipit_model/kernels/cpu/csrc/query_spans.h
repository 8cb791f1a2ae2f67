// Cuts an encoder's attention into tasks: one head, for a span of one sequence's queries.
#pragma once

#include "tile.h"
#include "rope.h"

enum {
    SPAN_QUERIES = 48 * TILE_ROWS,  // enough to pay for laying out the keys
    PLACES_AHEAD = 6,
};

// Queries of one sequence, by their places in it.
typedef struct {
    int64_t start, length, first, end;
} query_span;

typedef struct {
    const self_attention_job *job;
    query_span *spans;
} span_plan;

INLINE int64_t first_seen(const self_attention_job *job, int64_t query) {
    return query - smaller(query, job->reach);
}

INLINE int64_t end_seen(const self_attention_job *job, const query_span *span, int64_t query) {
    return smaller(query + job->reach + 1, span->length);
}

// A query (part 0), key or value.
INLINE const float *head_at(const self_attention_job *job, const query_span *span, int64_t place, int part,
                            int64_t head) {
    return job->qkv + (((span->start + place) * 3 + part) * job->heads + head) * job->head_dim;
}

// A head's pieces are too short and scattered for the processor to foresee.
INLINE void expect_head(const self_attention_job *job, const query_span *span, int64_t place, const int part,
                        int64_t head) {
    if (place < span->length) fetch(head_at(job, span, place, part, head), job->head_dim * sizeof(float), false);
}

// Copies a query, key or value, and pads it with zeros to whole panels.
INLINE void read_head(const self_attention_job *job, const query_span *span, int64_t place,
                      const int part, int64_t head, float *out) {
    const int64_t dim = job->head_dim;
    const float *x = head_at(job, span, place, part, head);
    FOR_EACH_VEC(d, v, dim) put(out + d, load_upto(x + smaller(d, dim), dim - d, 0));
    if (job->cos && part < 2) apply_rope(out, dim, job->cos + place * (dim / 2), job->sin + place * (dim / 2));
}

INLINE float *result_at(const self_attention_job *job, const query_span *span, int64_t place, int64_t head) {
    return job->out + ((span->start + place - job->first) * job->heads + head) * job->head_dim;
}

static bool run_spans(task_function task, const self_attention_job *job, int threads) {
    query_span *spans = malloc(((job->end - job->first) / SPAN_QUERIES + job->sequences + 1) * sizeof *spans);
    if (!spans) return false;
    int64_t count = 0;
    for (int64_t b = 0; b < job->sequences; b++) {
        const int64_t start = job->starts[b], length = job->starts[b + 1] - start;
        const int64_t end = smaller(length, job->end - start);
        for (int64_t at = job->first > start ? job->first - start : 0; at < end; at += SPAN_QUERIES)
            spans[count++] = (query_span){start, length, at, smaller(at + SPAN_QUERIES, end)};
    }
    const bool done = run_tasks(task, &(span_plan){job, spans}, count * job->heads, threads);
    free(spans);
    return done;
}
