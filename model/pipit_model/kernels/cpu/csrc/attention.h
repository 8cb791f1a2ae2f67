// Causal attention that reads the pages in place. Prefill and decode take the same path.
//
// Queries share a tile as far as they read the same pages: a prompt's tokens, the heads that
// share a KV head, or sequences with a common prefix. Sharing changes no sum's order.
#pragma once

#include "store.h"
#include "tile.h"

// The batch's queries for one KV head are numbered by token, then by query head.
typedef struct {
    int64_t first_query;
    int rows;
    int64_t shared_pages;  // how many pages all the rows have in common, from the first
    int64_t longest;
    const int32_t *pages[TILE_ROWS];
    int64_t visible[TILE_ROWS];  // how many tokens each query attends to
} query_group;

// One group at work on one KV head.
typedef struct {
    const kv_pages *cache;
    const query_group *group;
    int64_t head, stride;
    float *queries;  // [rows, head_dim]
    float *weights;  // [rows, stride]
    float *sums;     // [rows, MAX_HEAD_DIM]
    const char *next_keys[TILE_PANELS];  // the first pages that the next task reads
} head_work;

// Scores pages `from` to `to` for some rows. It also writes scores for slots past the end, which
// are later overwritten or never read.
static void score_keys(const head_work *w, int first_row, int rows, int64_t from, int64_t to) {
    const kv_pages *cache = w->cache;
    const int32_t *pages = w->group->pages[first_row];
    const int64_t dim = cache->head_dim, stride = PANEL * item_bytes(cache->type);
    tile t = {.depth = dim, .x = w->queries + first_row * dim, .x_stride = dim,
              .panel_stride = stride, .ahead_step = stride, .sums_stride = w->stride};
    for (int64_t first = from; first < to; first += TILE_PANELS) {
        for (int p = 0; p < TILE_PANELS; p++) {
            t.panels[p] = key_page(cache, pages[smaller(first + p, to - 1)], w->head);
            // After the last keys come the first values.
            t.ahead[p] = (uintptr_t)(
                first + TILE_PANELS < to
                    ? key_page(cache, pages[smaller(first + TILE_PANELS + p, to - 1)], w->head)
                    : value_page(cache, pages[smaller(from + p, to - 1)], w->head));
        }
        t.sums = w->weights + first_row * w->stride + first * PANEL;
        multiply(&t, cache->type, rows);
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

// Adds the values of tokens `from` to `to` to the sums of some rows.
static void mix_values(const head_work *w, int first_row, int rows, int64_t from, int64_t to) {
    const kv_pages *cache = w->cache;
    const int32_t *pages = w->group->pages[first_row];
    const int64_t panels = pieces(cache->head_dim, PANEL), stride = value_stride(cache);
    tile t = {.x_stride = w->stride, .panel_stride = stride, .ahead_step = stride,
              .sums_stride = MAX_HEAD_DIM};
    for (int64_t token = from; token < to; token += t.depth) {
        const char *page = value_page(cache, pages[token / PANEL], w->head);
        // After the last values come the next task's keys.
        const int64_t past_end = (token + GROUP) / PANEL - pieces(to, PANEL);
        const char *later = past_end < 0 ? value_page(cache, pages[(token + GROUP) / PANEL], w->head)
                                         : w->next_keys[past_end];
        t.depth = smaller(PANEL - token % PANEL, to - token);
        t.x = w->weights + first_row * w->stride + token;
        t.resume = token > 0;
        for (int64_t first = 0; first < panels; first += TILE_PANELS) {
            for (int p = 0; p < TILE_PANELS; p++) {
                const int64_t at = smaller(first + p, panels - 1) * PANEL * item_bytes(cache->type);
                t.panels[p] = page + token % PANEL * stride + at;
                t.ahead[p] = (uintptr_t)later + at;
            }
            t.sums = w->sums + first_row * MAX_HEAD_DIM + first * PANEL;
            multiply(&t, cache->type, rows);
        }
    }
}

typedef struct {
    const attention_job *job;
    int64_t count;
    query_group *groups;
} attention_plan;

static bool attention_task(const void *context, int64_t task) {
    const attention_plan *plan = context;
    const attention_job *job = plan->job;
    const query_group *group = &plan->groups[task % plan->count];
    const int64_t dim = job->cache.head_dim, sharing = job->heads / job->cache.kv_heads;
    const int64_t stride = round_up(group->longest, GROUP) + GROUP + PANEL;  // never 4 KiB apart
    _Alignas(CACHE_LINE) float queries[TILE_ROWS * MAX_HEAD_DIM], sums[TILE_ROWS * MAX_HEAD_DIM];
    float *weights = thread_scratch(group->rows * stride * sizeof *weights), totals[TILE_ROWS];
    if (!weights) return false;
    head_work w = {&job->cache, group, task / plan->count, stride, queries, weights, sums};
    const query_group *next = &plan->groups[(task + 1) % plan->count];
    for (int p = 0; p < TILE_PANELS; p++) {
        const int32_t page = next->pages[0][smaller(p, (next->visible[0] - 1) / PANEL)];
        w.next_keys[p] = key_page(&job->cache, page, (task + 1) / plan->count % job->cache.kv_heads);
    }

    // Values are mixed together only as far as every row sees: a zero weight would not hide a NaN.
    int64_t offsets[TILE_ROWS], together = group->shared_pages * PANEL;
    for (int r = 0; r < group->rows; r++) {
        const int64_t query = group->first_query + r;
        offsets[r] = (query / sharing * job->heads + w.head * sharing + query % sharing) * dim;
        memcpy(queries + r * dim, job->queries + offsets[r], dim * sizeof(float));
        together = smaller(together, group->visible[r]);
    }
    score_keys(&w, 0, group->rows, 0, group->shared_pages);
    for (int r = 0; r < group->rows; r++) {
        score_keys(&w, r, 1, group->shared_pages, pieces(group->visible[r], PANEL));
        totals[r] = exponentiate(weights + r * stride, group->visible[r], job->scale);
    }
    mix_values(&w, 0, group->rows, 0, together);
    for (int r = 0; r < group->rows; r++) {
        mix_values(&w, r, 1, together, group->visible[r]);
        for (int64_t d = 0; d < dim; d += LANES)
            put_upto(job->out + offsets[r] + d, dim - d, load(sums + r * MAX_HEAD_DIM + d) / totals[r]);
    }
    return true;
}

// Adds a query to the group, if there is room and they have most of their pages in common.
static bool join(query_group *group, const int32_t *pages, int64_t visible) {
    if (group->rows == TILE_ROWS) return false;
    const int64_t own = pieces(visible, PANEL);
    int64_t shared = own;
    if (group->rows && pages != group->pages[0]) {
        const int64_t most = smaller(own, group->shared_pages);
        for (shared = 0; shared < most && pages[shared] == group->pages[0][shared];) shared++;
        const bool is_new_sequence = pages != group->pages[group->rows - 1];
        if (is_new_sequence && (2 * shared < own || 2 * shared < group->shared_pages)) return false;
    }
    group->shared_pages = shared;
    group->longest = visible > group->longest ? visible : group->longest;
    group->pages[group->rows] = pages;
    group->visible[group->rows++] = visible;
    return true;
}

static bool attention(const attention_job *job, int threads) {
    const int64_t sharing = job->heads / job->cache.kv_heads;
    const int64_t queries = job->query_start[job->sequences] * sharing;
    query_group *groups = calloc(queries / TILE_ROWS + job->sequences + 1, sizeof *groups);
    if (!groups) return false;
    query_group *last = groups;
    for (int64_t b = 0, query = 0; b < job->sequences; b++) {
        const int32_t *pages = job->block_table + b * job->table_width;
        for (const int64_t end = job->query_start[b + 1]; query < end * sharing; query++)
            while (!join(last, pages, job->kv_len[b] - (end - 1 - query / sharing)))
                (++last)->first_query = query;
    }
    const attention_plan plan = {job, queries ? last - groups + 1 : 0, groups};
    const bool done = run_tasks(attention_task, &plan, plan.count * job->cache.kv_heads, threads);
    free(groups);
    return done;
}
