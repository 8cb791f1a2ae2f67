// Queries share a tile as far as they read the same pages: a prompt's tokens, the heads that
// share a KV head, or sequences with a common prefix. Sharing changes no sum's order.
#pragma once

#include "tile.h"

// The batch's queries for one KV head are numbered by token, then by query head.
typedef struct {
    int64_t first_query;
    int rows;
    int64_t shared_pages;  // how many pages all the rows have in common, from the first
    int64_t longest;
    const int32_t *pages[TILE_ROWS];
    int64_t visible[TILE_ROWS];  // each query attends to the tokens before this one
} query_group;

INLINE int64_t query_offset(const attention_job *job, int64_t query, int64_t kv_head) {
    const int64_t sharing = job->heads / job->cache.kv_heads;
    return (query / sharing * job->heads + kv_head * sharing + query % sharing) * job->cache.head_dim;
}

INLINE int64_t window_start(const attention_job *job, const query_group *group, int row) {
    return job->window ? group->visible[row] - smaller(job->window, group->visible[row]) : 0;
}

// Adds a query to the group, if there is room and they have most of their pages in common.
static bool join(query_group *group, const int32_t *pages, int64_t visible) {
    if (group->rows == TILE_ROWS) return false;
    const int64_t seen = pieces(visible, PANEL);
    int64_t shared = seen;
    if (group->rows && pages != group->pages[0]) {
        const int64_t most = smaller(seen, group->shared_pages);
        for (shared = 0; shared < most && pages[shared] == group->pages[0][shared];) shared++;
        const bool is_new_sequence = pages != group->pages[group->rows - 1];
        if (is_new_sequence && (2 * shared < seen || 2 * shared < group->shared_pages)) return false;
    }
    group->shared_pages = shared;
    group->longest = visible > group->longest ? visible : group->longest;
    group->pages[group->rows] = pages;
    group->visible[group->rows++] = visible;
    return true;
}

// The caller frees the groups. NULL means that memory ran out.
static query_group *group_queries(const attention_job *job, int64_t *count) {
    const int64_t sharing = job->heads / job->cache.kv_heads;
    const int64_t queries = job->query_start[job->sequences] * sharing;
    query_group *groups = calloc(queries / TILE_ROWS + job->sequences + 1, sizeof *groups);
    if (!groups) return NULL;
    query_group *last = groups;
    for (int64_t b = 0, query = 0; b < job->sequences; b++) {
        const int32_t *pages = job->block_table + b * job->table_width;
        for (const int64_t end = job->query_start[b + 1]; query < end * sharing; query++)
            while (!join(last, pages, job->kv_len[b] - (end - 1 - query / sharing)))
                (++last)->first_query = query;
    }
    *count = queries ? last - groups + 1 : 0;
    return groups;
}
