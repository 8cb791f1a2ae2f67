// Causal attention over a cache of floats. Prefill and decode take the same path.
#pragma once

#include "page_tile.h"
#include "query_groups.h"
#include "store.h"

// One group at work on one KV head.
typedef struct {
    const kv_pages *cache;
    const query_group *group;
    int64_t head;
    strip *queries, *sums;  // [pieces(head_dim, PANEL)]
    strip *weights;         // [pages]
    uintptr_t *ahead;       // [runs], for a tile
    uintptr_t next_keys[TILE_PANELS];  // the first pages that the next task reads
} head_work;

// Scores pages `from` to `to` for some rows. It also writes scores for slots past the end, which
// are later overwritten or never read.
static void score_keys(const head_work *w, int first_row, int rows, int64_t from, int64_t to) {
    const kv_pages *cache = w->cache;
    const int32_t *pages = w->group->pages[first_row];
    const int64_t stride = PANEL * item_bytes(cache->type), runs = pieces(cache->head_dim, PANEL);
    page_tile t = {0, cache->head_dim, first_row, w->queries, .run_stride = PANEL * stride,
                   .stride = stride, .ahead = w->ahead};
    for (int64_t first = from; first < to; first += TILE_PANELS) {
        uintptr_t later[TILE_PANELS];
        for (int p = 0; p < TILE_PANELS; p++) {
            t.panels[p] = key_page(cache, pages[smaller(first + p, to - 1)], w->head);
            // After the last keys come the first values.
            later[p] = (uintptr_t)(
                first + TILE_PANELS < to
                    ? key_page(cache, pages[smaller(first + TILE_PANELS + p, to - 1)], w->head)
                    : value_page(cache, pages[smaller(from + p, to - 1)], w->head));
        }
        for (int64_t run = 0; run < runs; run++)
            w->ahead[run] = later[run % TILE_PANELS] + run / TILE_PANELS * TILE_PANELS * t.run_stride;
        t.sums = w->weights + first;
        multiply_pages(&t, cache->type, rows);
    }
}

// Leaves the weights of a softmax, not yet divided by the total that it returns.
static float exponentiate(strip *scores, int row, int64_t first, int64_t end, float scale) {
    const int64_t pages = pieces(end, PANEL);
    pad_row(scores[pages - 1].rows[row], end % PANEL);
    for (int i = 0; i < first % PANEL; i++) scores[first / PANEL].rows[row][i] = -INFINITY;
#define FOR_EACH_SCORE                                       \
    for (int64_t page = first / PANEL; page < pages; page++) \
        UNROLLED for (int v = 0; v < PANEL_VECS; v++)
    vec most = splat(-INFINITY);
    FOR_EACH_SCORE most = larger(load(scores[page].rows[row] + v * LANES), most);
    const float best = largest_lane(most);
    lane_sums total = {0};
    FOR_EACH_SCORE {
        float *score = scores[page].rows[row] + v * LANES;
        const vec weight = exponential((load(score) - best) * scale);
        total.part[v] += weight;
        put(score, weight);
    }
#undef FOR_EACH_SCORE
    return fold(total);
}

// Adds the values of tokens `from` to `to` to the sums of some rows.
static void mix_values(const head_work *w, int first_row, int rows, int64_t from, int64_t to) {
    if (from == to) return;
    const kv_pages *cache = w->cache;
    const int32_t *pages = w->group->pages[first_row];
    const int64_t panels = pieces(cache->head_dim, PANEL), stride = value_stride(cache);
    const int64_t panel_bytes = PANEL * item_bytes(cache->type), end = pieces(to, PANEL);
    page_tile t = {from, to, first_row, w->weights, .pages = pages,
                   .run_stride = cache->page_heads * PANEL * stride, .stride = stride, .ahead = w->ahead};
    for (int64_t first = 0; first < panels; first += TILE_PANELS) {
        for (int p = 0; p < TILE_PANELS; p++)
            t.panels[p] = value_page(cache, 0, w->head) + smaller(first + p, panels - 1) * panel_bytes;
        // After the last values come the next task's keys.
        for (int64_t page = from / PANEL; page < end; page++) {
            const int64_t later = page + TILE_PANELS;
            w->ahead[page] = first * PANEL * panel_bytes +
                             (later < end ? (uintptr_t)value_page(cache, pages[later], w->head)
                                          : w->next_keys[later - end]);
        }
        t.sums = w->sums + first;
        multiply_pages(&t, cache->type, rows);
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
    const int64_t dim = job->cache.head_dim;
    // For the runs of either tile, and for scores past the last page.
    const int64_t room = pieces(group->longest + dim, PANEL) + TILE_PANELS;
    strip queries[MAX_HEAD_DIM / PANEL], sums[MAX_HEAD_DIM / PANEL];
    strip *weights = thread_scratch(room * (sizeof(strip) + sizeof(uintptr_t)));
    if (!weights) return false;
    head_work w = {&job->cache, group, task / plan->count, queries, sums, weights,
                   (uintptr_t *)(weights + room)};
    const query_group *next = &plan->groups[(task + 1) % plan->count];
    const int64_t next_head = (task + 1) / plan->count % job->cache.kv_heads;
    for (int p = 0; p < TILE_PANELS; p++) {
        const int64_t token = smaller(window_start(job, next, 0) + p * PANEL, next->visible[0] - 1);
        const int32_t page = next->pages[0][token / PANEL];
        w.next_keys[p] = (uintptr_t)key_page(&job->cache, page, next_head);
    }
    for (int r = 0; r < next->rows; r++) {  // another core may have written them
        const int64_t at = query_offset(job, next->first_query + r, next_head);
        fetch(job->queries + at, dim * sizeof(float), false);
    }

    // Values are mixed together only as far as every row sees: a zero weight would not hide a NaN.
    int64_t offsets[TILE_ROWS], together = group->shared_pages * PANEL;
    int64_t earliest = INT64_MAX, latest = 0;  // of the rows' first tokens
    for (int r = 0; r < group->rows; r++) {
        offsets[r] = query_offset(job, group->first_query + r, w.head);
        FOR_EACH_VEC(d, v, dim) {
            const float *from = job->queries + offsets[r] + smaller(d, dim);
            put(queries[d / PANEL].rows[r] + v * LANES, load_upto(from, dim - d, 0));
        }
        fetch(job->out + offsets[r], dim * sizeof(float), true);
        together = smaller(together, group->visible[r]);
        earliest = smaller(earliest, window_start(job, group, r));
        latest = greater(latest, window_start(job, group, r));
    }
    const bool have_common = latest < together;
    if (latest) memset(sums, 0, round_up(dim, GROUP) / PANEL * sizeof *sums);
    float totals[TILE_ROWS];
    if (have_common) score_keys(&w, 0, group->rows, earliest / PANEL, group->shared_pages);
    for (int r = 0; r < group->rows; r++) {
        const int64_t first = window_start(job, group, r), end = group->visible[r];
        score_keys(&w, r, 1, have_common ? group->shared_pages : first / PANEL, pieces(end, PANEL));
        totals[r] = exponentiate(weights, r, first, end, job->scale);
        mix_values(&w, r, 1, first, have_common ? latest : end);
    }
    if (have_common) mix_values(&w, 0, group->rows, latest, together);
    for (int r = 0; r < group->rows; r++) {
        if (have_common) mix_values(&w, r, 1, together, group->visible[r]);
        for (int64_t d = 0; d < dim; d += LANES)
            put_upto(job->out + offsets[r] + d, dim - d, load(sums[d / PANEL].rows[r] + d % PANEL) / totals[r]);
    }
    return true;
}

static bool attention(const attention_job *job, int threads) {
    attention_plan plan = {job};
    if (!(plan.groups = group_queries(job, &plan.count))) return false;
    const bool done = run_tasks(attention_task, &plan, plan.count * job->cache.kv_heads, threads);
    free(plan.groups);
    return done;
}
