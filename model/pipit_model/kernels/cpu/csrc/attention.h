// Causal attention that reads the pages in place. Prefill and decode take the same path.
#pragma once

#include "store.h"
#include "tile.h"

// Up to TILE_ROWS queries of one sequence that share a KV head, in order of position.
typedef struct {
    const kv_pages *cache;
    const int32_t *pages;
    int64_t head;
    int rows;
    int64_t visible[TILE_ROWS];  // how many tokens each query attends to
    float *weights;              // [rows, stride]
    int64_t stride;
} query_tile;

// Slots past the end give scores too. They are never read, so they may be anything.
static void score_keys(const query_tile *q, const float *queries) {
    const kv_pages *cache = q->cache;
    const int64_t pages = pieces(q->visible[q->rows - 1], PANEL);
    tile t = {.depth = cache->head_dim, .x = queries, .x_stride = cache->head_dim,
              .panel_stride = PANEL * item_bytes(cache->type), .sums_stride = q->stride};
    t.ahead_step = t.panel_stride;
    for (int64_t first = 0; first < pages; first += TILE_PANELS) {
        for (int p = 0; p < TILE_PANELS; p++) {
            const int64_t next = first + TILE_PANELS + p;
            t.panels[p] = key_page(cache, q->pages[smaller(first + p, pages - 1)], q->head);
            // After the last keys come the first values.
            t.ahead[p] = next < round_up(pages, TILE_PANELS)
                             ? (uintptr_t)key_page(cache, q->pages[smaller(next, pages - 1)], q->head)
                             : (uintptr_t)value_page(cache, q->pages[smaller(p, pages - 1)], q->head);
        }
        t.sums = q->weights + first * PANEL;
        multiply(&t, cache->type, q->rows);
    }
}

// Leaves the weights of a softmax, not yet divided by the total that it returns.
static float exponentiate(float *scores, int64_t count, float scale) {
    pad_row(scores, count);
    const float best = row_max(scores, count);
    lane_sums total = {0};
    FOR_EACH_VEC(at, v, count) {
        vec weight = exponential((load(scores + at) - best) * scale);
        total.part[v] += weight;
        put(scores + at, weight);
    }
    return fold(total);
}

// Adds the values of tokens `from` to `to` to the sums [rows, MAX_HEAD_DIM] of some rows.
static void mix_values(const query_tile *q, int first_row, int rows, int64_t from, int64_t to,
                       float *sums) {
    const kv_pages *cache = q->cache;
    const int64_t panels = pieces(cache->head_dim, PANEL), stride = value_stride(cache);
    tile t = {.x_stride = q->stride, .panel_stride = stride, .ahead_step = stride,
              .sums_stride = MAX_HEAD_DIM};
    for (int64_t token = from; token < to; token += t.depth) {
        const char *page = value_page(cache, q->pages[token / PANEL], q->head);
        t.depth = smaller(PANEL - token % PANEL, to - token);
        t.x = q->weights + first_row * q->stride + token;
        t.resume = token > 0;
        const int32_t upcoming = q->pages[smaller(token + GROUP, to - 1) / PANEL];
        for (int64_t first = 0; first < panels; first += TILE_PANELS) {
            for (int p = 0; p < TILE_PANELS; p++) {
                const int64_t at = smaller(first + p, panels - 1) * PANEL * item_bytes(cache->type);
                t.panels[p] = page + token % PANEL * stride + at;
                t.ahead[p] = (uintptr_t)value_page(cache, upcoming, q->head) + at;
            }
            t.sums = sums + first_row * MAX_HEAD_DIM + first * PANEL;
            multiply(&t, cache->type, rows);
        }
    }
}

// A sequence's queries for one KV head are numbered by token, then by query head.
typedef struct {
    int32_t sequence, head, first_query;
} attention_item;

typedef struct {
    const attention_job *job;
    const attention_item *items;
} attention_plan;

static int64_t query_count(const attention_job *job, int64_t sequence) {
    const int64_t tokens = job->query_start[sequence + 1] - job->query_start[sequence];
    return tokens * (job->heads / job->cache.kv_heads);
}

static bool attention_task(const void *context, int64_t task) {
    const attention_plan *plan = context;
    const attention_job *job = plan->job;
    const attention_item item = plan->items[task];
    const int64_t dim = job->cache.head_dim, sharing = job->heads / job->cache.kv_heads;
    const int64_t length = job->kv_len[item.sequence];
    query_tile q = {
        .cache = &job->cache,
        .pages = job->block_table + item.sequence * job->table_width,
        .head = item.head,
        .rows = (int)smaller(TILE_ROWS, query_count(job, item.sequence) - item.first_query),
        .stride = round_up(length, GROUP) + PANEL,  // rows 4 KiB apart would share cache sets
    };
    q.weights = thread_scratch(q.rows * q.stride * sizeof(float));
    if (!q.weights) return false;

    _Alignas(CACHE_LINE) float queries[TILE_ROWS * MAX_HEAD_DIM], sums[TILE_ROWS * MAX_HEAD_DIM];
    int64_t offsets[TILE_ROWS];
    for (int r = 0; r < q.rows; r++) {
        const int64_t query = item.first_query + r;
        const int64_t token = job->query_start[item.sequence] + query / sharing;
        offsets[r] = (token * job->heads + item.head * sharing + query % sharing) * dim;
        q.visible[r] = length - (job->query_start[item.sequence + 1] - 1 - token);
        memcpy(queries + r * dim, job->queries + offsets[r], dim * sizeof(float));
    }
    score_keys(&q, queries);

    float totals[TILE_ROWS];
    for (int r = 0; r < q.rows; r++)
        totals[r] = exponentiate(q.weights + r * q.stride, q.visible[r], job->scale);
    // Together as far as all can see, then each alone: a zero weight would not hide a NaN.
    mix_values(&q, 0, q.rows, 0, q.visible[0], sums);
    for (int r = 0; r < q.rows; r++) {
        mix_values(&q, r, 1, q.visible[0], q.visible[r], sums);
        for (int64_t d = 0; d < dim; d += LANES)
            put_upto(job->out + offsets[r] + d, dim - d,
                     load(sums + r * MAX_HEAD_DIM + d) / totals[r]);
    }
    return true;
}

static bool attention(const attention_job *job, int threads) {
    int64_t count = 0;
    for (int64_t sequence = 0; sequence < job->sequences; sequence++)
        count += pieces(query_count(job, sequence), TILE_ROWS) * job->cache.kv_heads;
    if (count == 0) return true;
    attention_item *items = malloc(count * sizeof *items), *next = items;
    if (!items) return false;
    // Head by head, so that a prefix which sequences share stays in the cache.
    for (int32_t head = 0; head < job->cache.kv_heads; head++)
        for (int32_t sequence = 0; sequence < job->sequences; sequence++)
            for (int32_t query = 0; query < query_count(job, sequence); query += TILE_ROWS)
                *next++ = (attention_item){sequence, head, query};
    const bool done = run_tasks(attention_task, &(attention_plan){job, items}, count, threads);
    free(items);
    return done;
}
