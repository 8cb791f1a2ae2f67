// Causal attention over a cache of integers. Prefill and decode take the same path.
//
// A task takes several tiles of queries through one run of keys after another, so a long prompt's
// tiles find each run in the core's own cache.
#pragma once

#include "query_groups.h"
#include "running_softmax.h"

enum { MOST_TASK_GROUPS = 12, TASKS_FOR_EACH_THREAD = 6 };

typedef struct {
    const attention_job *job;
    const query_group *groups;
    int64_t group_count, tasks_for_each_head;
} integer_plan;

// Gives each piece of work to the kernel one turn late, so that it can prefetch the next one's pages.
typedef struct {
    const kv_pages *cache;
    run_work works[2];
    int turn;
} work_queue;

static void push_work(work_queue *queue) {
    const kv_pages *cache = queue->cache;
    const run_work *next = &queue->works[queue->turn], *due = &queue->works[queue->turn ^= 1];
    const int64_t scales_at = scales_offset(cache->bits, cache->head_dim);
    page_cursor cursor = {next->pages + next->first_page, next->pages + next->end_page, 0, scales_at};
    // Pages that the due work reads itself need no prefetching.
    if (due->rows && next->start == due->start && due->end_page >= next->end_page &&
        due->first_page <= next->first_page && due->pages[next->first_page] == *cursor.pages)
        cursor.pages = cursor.end;
    for (const char *const *page = cursor.pages; page < cursor.end; page++)
        fetch(*page + scales_at, sizeof(token_scales), false);
    if (due->rows) attend_to_run(cache->bits, due, cache->head_dim, &cursor);
    while (cursor.pages < cursor.end) expect_square(&cursor, 8);
}

static bool integer_attention_task(const void *context, int64_t task) {
    const integer_plan *plan = context;
    const attention_job *job = plan->job;
    const kv_pages *cache = &job->cache;
    const int64_t dim = cache->head_dim, head = task / plan->tasks_for_each_head;
    const int64_t part = task % plan->tasks_for_each_head;
    const query_group *groups = plan->groups + plan->group_count * part / plan->tasks_for_each_head;
    const query_group *end = plan->groups + plan->group_count * (part + 1) / plan->tasks_for_each_head;
    const int64_t first_query = groups->first_query, count = end[-1].first_query + end[-1].rows - first_query;
    input_row *inputs = thread_scratch(count * (sizeof(input_row) + sizeof(query_state)));
    if (!inputs) return false;
    query_state *queries = (query_state *)(inputs + count);

    int64_t earliest = INT64_MAX, longest = 0;
    for (int64_t at = 0; at < count; at++)  // another core may have written them
        fetch(job->queries + query_offset(job, first_query + at, head), dim * sizeof(float), false);
    for (const query_group *group = groups; group < end; group++)
        for (int r = 0; r < group->rows; r++) {
            const int64_t at = group->first_query + r - first_query;
            const int64_t offset = query_offset(job, first_query + at, head);
            begin_query(cache->bits, job->queries + offset, dim, job->scale, inputs + at, queries + at);
            queries[at].first = window_start(job, group, r), queries[at].end = group->visible[r];
            queries[at].bias = NULL;
            earliest = smaller(earliest, queries[at].first), longest = greater(longest, group->longest);
            fetch(job->out + offset, dim * sizeof(float), true);
        }

    work_queue queue = {cache};
    for (int64_t start = earliest / RUN_TOKENS * RUN_TOKENS; start < longest; start += RUN_TOKENS)
        for (const query_group *group = groups; group < end; group++)
            for (int r = 0, rows; r < group->rows; r += rows) {
                // Past the pages that they have in common, each sequence goes on alone.
                const bool is_shared = start / PANEL + RUN_PAGES <= group->shared_pages;
                for (rows = 1; r + rows < group->rows && (is_shared || group->pages[r + rows] == group->pages[r]);)
                    rows++;
                const int64_t at = group->first_query + r - first_query;
                run_work *work = &queue.works[queue.turn];
                *work = (run_work){inputs + at, queries + at, rows, start};
                if (!find_pages(work)) continue;
                for (int64_t p = work->first_page; p < work->end_page; p++)
                    work->pages[p] = integer_page(cache, group->pages[r][start / PANEL + p], head);
                push_work(&queue);
            }
    queue.works[queue.turn] = (run_work){.start = -1};
    push_work(&queue);
    for (int64_t at = 0; at < count; at++)
        end_query(cache->bits, queries + at, dim, job->out + query_offset(job, first_query + at, head));
    return true;
}

static bool integer_attention(const attention_job *job, int threads) {
    int64_t count;
    query_group *groups = group_queries(job, &count);
    if (!groups) return false;
    const int64_t wanted = pieces(threads * TASKS_FOR_EACH_THREAD, job->cache.kv_heads);
    const int64_t tasks = greater(pieces(count, MOST_TASK_GROUPS), smaller(wanted, count));
    const integer_plan plan = {job, groups, count, tasks};
    const bool done = run_tasks(integer_attention_task, &plan, tasks * job->cache.kv_heads, threads);
    free(groups);
    return done;
}
