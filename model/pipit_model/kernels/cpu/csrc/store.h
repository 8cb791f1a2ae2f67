// Rotates queries and keys, and stores keys and values in their pages.
#pragma once

#include "integer_pages.h"
#include "norm.h"
#include "rope.h"

enum {
    STORE_TOKENS = 3 * PANEL,
    TOKENS_AHEAD = 3,
};

INLINE char *key_page(const kv_pages *cache, int64_t page, int64_t head) {
    const int64_t items = cache->head_dim * PANEL;
    return cache->keys + head_place(cache, page, head) * items * item_bytes(cache->type);
}

INLINE int64_t value_stride(const kv_pages *cache) {
    return round_up(cache->head_dim, PANEL) * item_bytes(cache->type);
}

INLINE char *value_page(const kv_pages *cache, int64_t page, int64_t head) {
    return cache->values + head_place(cache, page, head) * PANEL * value_stride(cache);
}

static void rotate(const store_job *job, int64_t token, const norm_params *norm, const float *x,
                   float *out) {
    const int64_t dim = job->cache.head_dim;
    memcpy(out, x, dim * sizeof *x);
    if (norm->weight) normalise(norm, out, dim, out);
    if (!job->cos) return;
    const int64_t at = job->positions[token] * job->pairs;
    apply_rope(out, 2 * job->pairs, job->cos + at, job->sin + at);
}

// Writes round_up(dim, PANEL) items.
static void narrow_head(item_type type, const float *x, int64_t dim, char *out) {
    for (int64_t d = 0; d < round_up(dim, PANEL); d += LANES)
        narrow(type, out + d * item_bytes(type), d < dim ? load_upto(x + d, dim - d, 0) : splat(0));
}

// A head's pieces are too short and scattered for the processor to foresee.
INLINE void expect_token(const store_job *job, int64_t token, int64_t head, bool is_first) {
    const kv_pages *cache = &job->cache;
    const int64_t dim = cache->head_dim, sharing = job->heads / cache->kv_heads;
    const int64_t page = job->slots[token] / PANEL, offset = job->slots[token] % PANEL;
    const float *qkv = job->qkv + token * (job->heads + 2 * cache->kv_heads) * dim;
    fetch(qkv + head * sharing * dim, sharing * dim * sizeof(float), false);
    fetch(qkv + (job->heads + head) * dim, dim * sizeof(float), false);
    fetch(qkv + (job->heads + cache->kv_heads + head) * dim, dim * sizeof(float), false);
    fetch(job->queries + (token * job->heads + head * sharing) * dim,
          sharing * dim * sizeof(float), true);
    const bool begins_page = is_first || page != job->slots[token - 1] / PANEL;
    if (cache->bits) {
        if (begins_page) fetch(integer_page(cache, page, head), integer_page_bytes(cache->bits, dim), true);
        return;
    }
    fetch(value_page(cache, page, head) + offset * value_stride(cache), value_stride(cache), true);
    if (begins_page) fetch(key_page(cache, page, head), dim * PANEL * item_bytes(cache->type), true);
}

// The first token from `token` on that begins a page. Tasks are cut there, so they share no page.
INLINE int64_t page_boundary(const store_job *job, int64_t token) {
    while (token && token < job->tokens && job->slots[token] / PANEL == job->slots[token - 1] / PANEL) token++;
    return smaller(token, job->tokens);
}

// One task is one KV head, and the query heads that share it, for a run of tokens.
static bool store_task(const void *context, int64_t task) {
    const store_job *job = context;
    const kv_pages *cache = &job->cache;
    const int64_t dim = cache->head_dim, sharing = job->heads / cache->kv_heads;
    const int64_t head = task % cache->kv_heads, nominal = task / cache->kv_heads * STORE_TOKENS;
    const int64_t first = page_boundary(job, nominal), end = page_boundary(job, nominal + STORE_TOKENS);

    for (int64_t token = first; token < smaller(first + TOKENS_AHEAD, end); token++)
        expect_token(job, token, head, token == first);
    for (int64_t token = first; token < end; token++) {
        if (token + TOKENS_AHEAD < end) expect_token(job, token + TOKENS_AHEAD, head, false);
        const float *qkv = job->qkv + token * (job->heads + 2 * cache->kv_heads) * dim;
        for (int64_t h = head * sharing; h < (head + 1) * sharing; h++)
            rotate(job, token, &job->query_norm, qkv + h * dim,
                   job->queries + (token * job->heads + h) * dim);

        const int64_t page = job->slots[token] / PANEL, offset = job->slots[token] % PANEL;
        float key[MAX_HEAD_DIM];
        _Alignas(vec) char narrowed[sizeof key];
        rotate(job, token, &job->key_norm, qkv + (job->heads + head) * dim, key);
        const float *value = qkv + (job->heads + cache->kv_heads + head) * dim;
        float normed[MAX_HEAD_DIM];
        if (job->value_norm.weight) normalise(&job->value_norm, value, dim, normed), value = normed;
        if (cache->bits) {
            store_token(cache->bits, key, value, dim, integer_page(cache, page, head), offset);
            continue;
        }
        narrow_head(cache->type, key, dim, narrowed);
        char *keys = key_page(cache, page, head);
        for (int64_t d = 0; d < dim; d++) {
            if (cache->type == FLOAT32) memcpy(keys + (d * PANEL + offset) * 4, narrowed + d * 4, 4);
            else memcpy(keys + (d * PANEL + offset) * 2, narrowed + d * 2, 2);
        }
        narrow_head(cache->type, value, dim, value_page(cache, page, head) + offset * value_stride(cache));
    }
    return true;
}

static bool rotate_queries_task(const void *context, int64_t token) {
    const store_job *job = context;
    const int64_t dim = job->cache.head_dim;
    for (int64_t at = token * job->heads * dim; at < (token + 1) * job->heads * dim; at += dim)
        rotate(job, token, &job->query_norm, job->qkv + at, job->queries + at);
    return true;
}

static bool store(const store_job *job, int threads) {
    if (!job->slots) return run_tasks(rotate_queries_task, job, job->tokens, threads);
    const int64_t tasks = job->cache.kv_heads * pieces(job->tokens, STORE_TOKENS);
    return run_tasks(store_task, job, tasks, threads);
}
