// Binds attention and the gated delta rule, and the norms and scaling around them.
#pragma once

#include "arguments.h"

// `params` is (centred, weight, bias, epsilon).
static norm_params take_norm(PyObject *params, int64_t width) {
    norm_params norm = {0};
    PyObject *weight, *bias;
    int centred;
    if (!UNPACK("a norm", params, "pOOf", &centred, &weight, &bias, &norm.epsilon)) return norm;
    norm.centred = centred;
    norm.weight = TAKE(weight, FLOAT32, &width);
    norm.bias = TAKE_OPTIONAL(bias, FLOAT32, &width);
    return norm;
}

static int take_cache_bits(int bits) {
    REQUIRE(bits == 0 || bits == 8 || bits == 16, "no attention in %d bits", bits);
    return bits;
}

// `parts` is pages.py's `Stored`.
static kv_pages take_pages(PyObject *parts) {
    PyObject *keys, *values, *integers;
    int first, heads, head_dim, bits;
    if (!UNPACK("pages", parts, "iiiiOOO", &first, &heads, &head_dim, &bits, &integers, &keys, &values))
        return (kv_pages){0};
    kv_pages c = {FLOAT32, UNBOUND, UNBOUND, head_dim, first, heads, .bits = take_cache_bits(bits)};
    if (bits) {
        c.integers = TAKE(integers, BYTES, &c.pages, &c.page_heads, EXACTLY(integer_page_bytes(bits, head_dim)));
    } else {
        c.type = float_type_of(keys, "keys");
        c.keys = TAKE(keys, c.type, &c.pages, &c.page_heads, EXACTLY(head_dim), EXACTLY(PANEL));
        c.values = TAKE(values, c.type, &c.pages, &c.page_heads, EXACTLY(PANEL),
                        EXACTLY(round_up(head_dim, PANEL)));
    }
    REQUIRE(c.kv_heads > 0 && c.head_dim > 0 && c.head_dim <= MAX_HEAD_DIM,
            "the cache needs a head, of 1 to %d dimensions", MAX_HEAD_DIM);
    REQUIRE(first >= 0 && first + c.kv_heads <= c.page_heads, "the layer's heads are not in a page");
    return c;
}

static int64_t count_heads(int64_t query_width, const kv_pages *cache) {
    REQUIRE(query_width > 0 && query_width % (cache->kv_heads * cache->head_dim) == 0,
            "queries of width %lld do not share the KV heads evenly", (long long)query_width);
    return PyErr_Occurred() ? 0 : query_width / cache->head_dim;
}

static PyObject *py_norm(PyObject *self, PyObject *args) {
    PyObject *x, *params, *out;
    PARSE("OOO", &x, &params, &out);
    norm_job job = {.rows = UNBOUND, .width = UNBOUND};
    job.x = TAKE(x, FLOAT32, &job.rows, &job.width);
    REQUIRE(job.width > 0, "x needs at least one column");
    job.norm = take_norm(params, job.width);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.width);
    RUN(norm, job);
}

static PyObject *py_scale(PyObject *self, PyObject *args) {
    PyObject *x, *residual, *out;
    scale_job job = {.rows = UNBOUND, .width = UNBOUND};
    PARSE("OfOO", &x, &job.factor, &residual, &out);
    job.x = TAKE(x, FLOAT32, &job.rows, &job.width);
    job.residual = TAKE_OPTIONAL(residual, FLOAT32, &job.rows, &job.width);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.width);
    RUN(scale, job);
}

static void take_rotation(store_job *job, PyObject *positions, PyObject *cos, PyObject *sin, PyObject *query_norm) {
    const int64_t dim = job->cache.head_dim;
    int64_t context = UNBOUND;
    if (cos != Py_None) {
        job->pairs = UNBOUND;
        job->cos = TAKE(cos, FLOAT32, &context, &job->pairs);
        job->sin = TAKE(sin, FLOAT32, &context, &job->pairs);
        REQUIRE(job->pairs > 0 && 2 * job->pairs <= dim, "cos must turn 1 to head_dim / 2 pairs");
        job->positions = TAKE(positions, INT32, &job->tokens);
        require_indices("positions", job->positions, 0, job->tokens, context);
    }
    if (query_norm != Py_None) job->query_norm = take_norm(query_norm, dim);
}

static PyObject *py_store(PyObject *self, PyObject *args) {
    PyObject *qkv, *pages, *positions, *slots, *cos, *sin, *query_norm, *key_norm, *value_norm, *queries;
    PARSE("OOOOOOOOOO", &qkv, &pages, &positions, &slots, &cos, &sin, &query_norm, &key_norm, &value_norm,
          &queries);
    store_job job = {.tokens = UNBOUND, .cache = take_pages(pages)};
    const int64_t dim = job.cache.head_dim;
    int64_t width = UNBOUND;
    job.queries = TAKE(queries, FLOAT32, &job.tokens, &width);
    job.heads = count_heads(width, &job.cache);
    job.qkv = TAKE(qkv, FLOAT32, &job.tokens, EXACTLY(width + 2 * job.cache.kv_heads * dim));
    job.slots = TAKE(slots, INT32, &job.tokens);
    require_indices("slots", job.slots, 0, job.tokens, job.cache.pages * PANEL);
    take_rotation(&job, positions, cos, sin, query_norm);
    if (key_norm != Py_None) job.key_norm = take_norm(key_norm, dim);
    if (value_norm != Py_None) job.value_norm = take_norm(value_norm, dim);
    RUN(store, job);
}

static PyObject *py_rotate_queries(PyObject *self, PyObject *args) {
    PyObject *queries, *positions, *cos, *sin, *query_norm, *out;
    int head_dim;
    PARSE("OiOOOOO", &queries, &head_dim, &positions, &cos, &sin, &query_norm, &out);
    store_job job = {.tokens = UNBOUND, .cache = {.kv_heads = 1, .head_dim = head_dim}};
    int64_t width = UNBOUND;
    REQUIRE(head_dim > 0, "head_dim must be positive");
    job.qkv = TAKE(queries, FLOAT32, &job.tokens, &width);
    job.heads = count_heads(width, &job.cache);
    job.queries = TAKE(out, FLOAT32, &job.tokens, &width);
    take_rotation(&job, positions, cos, sin, query_norm);
    RUN(store, job);
}

static PyObject *py_attention(PyObject *self, PyObject *args) {
    PyObject *queries, *pages, *query_start, *kv_len, *block_table, *out;
    float scale;
    int window;
    PARSE("OOOOOfiO", &queries, &pages, &query_start, &kv_len, &block_table, &scale, &window, &out);
    attention_job job = {.table_width = UNBOUND, .scale = scale, .window = window};
    REQUIRE(window >= 0, "window must not be negative");
    int64_t tokens = UNBOUND, width = UNBOUND;
    job.cache = take_pages(pages);
    job.queries = TAKE(queries, FLOAT32, &tokens, &width);
    job.heads = count_heads(width, &job.cache);
    job.out = TAKE(out, FLOAT32, &tokens, &width);
    job.sequences = take_starts(query_start, "query_start", tokens, &job.query_start);
    job.kv_len = TAKE(kv_len, INT32, &job.sequences);
    job.block_table = TAKE(block_table, INT32, &job.sequences, &job.table_width);
    REQUIRE(scale > 0, "scale must be positive");
    for (int64_t b = 0; b < job.sequences && !PyErr_Occurred(); b++) {
        const int64_t queries = (int64_t)job.query_start[b + 1] - job.query_start[b];
        REQUIRE(job.kv_len[b] >= queries && job.kv_len[b] <= job.table_width * PANEL,
                "kv_len holds %d, which does not suit its queries and pages", job.kv_len[b]);
        require_indices("block_table", job.block_table, b * job.table_width,
                        pieces(job.kv_len[b], PANEL), job.cache.pages);
    }
    if (job.cache.bits) RUN(integers.attention, job);
    RUN(attention, job);
}

static PyObject *py_self_attention(PyObject *self, PyObject *args) {
    PyObject *qkv, *starts, *cos, *sin, *bias, *out;
    int first, bits, heads, reach;
    float scale;
    PARSE("OOiiifiOOOO", &qkv, &starts, &first, &bits, &heads, &scale, &reach, &cos, &sin, &bias, &out);
    self_attention_job job = {.heads = heads, .first = first, .scale = scale, .reach = reach};
    int64_t rows = UNBOUND, width = UNBOUND, tokens = UNBOUND, longest = 0;
    job.out = TAKE(out, FLOAT32, &rows, &width);
    job.qkv = TAKE(qkv, FLOAT32, &tokens, EXACTLY(3 * width));
    job.sequences = take_starts(starts, "starts", tokens, &job.starts);
    REQUIRE(heads > 0 && width > 0 && width % heads == 0 && width / heads <= MAX_HEAD_DIM,
            "the heads must share the width evenly, with 1 to %d dimensions each", MAX_HEAD_DIM);
    REQUIRE(scale > 0 && reach >= 0, "scale must be positive, and reach not negative");
    REQUIRE(first >= 0 && first + rows <= tokens, "the rows are not among the tokens");
    if (PyErr_Occurred()) return NULL;
    job.head_dim = width / heads, job.end = first + rows;
    for (int64_t b = 0; b < job.sequences; b++) longest = greater(longest, job.starts[b + 1] - job.starts[b]);
    if (cos != Py_None) {
        int64_t context = UNBOUND;
        job.cos = TAKE(cos, FLOAT32, &context, EXACTLY(job.head_dim / 2));
        job.sin = TAKE(sin, FLOAT32, &context, EXACTLY(job.head_dim / 2));
        REQUIRE(job.head_dim % 2 == 0, "only a head of even size can be rotated");
        REQUIRE(longest <= context, "a sequence is longer than cos and sin");
    }
    if (bias != Py_None) {
        int64_t distances = UNBOUND;
        job.bias = TAKE(bias, FLOAT32, &job.heads, &distances);
        job.bias_reach = distances / 2;
        REQUIRE(distances % 2 && longest <= job.bias_reach + 1, "bias lacks some distances");
    }
    if ((job.bits = take_cache_bits(bits))) RUN(integers.self_attention, job);
    RUN(self_attention, job);
}

static void check_plan(const delta_job *job, const delta_plan *plan, int64_t fed, int64_t slots) {
    REQUIRE(plan->source >= NO_SLOT && plan->source < slots, "no slot number %d", plan->source);
    const int64_t kept = plan->source == NO_SLOT ? 0 : job->kept_rows - (job->taps - 1);
    REQUIRE(plan->replayed >= 0 && plan->replayed <= kept, "%d tokens cannot be replayed", plan->replayed);
    for (int at = 0, earliest = 0; at < MOST_SAVES && plan->saves[at].slot != NO_SLOT; at++) {
        const int slot = plan->saves[at].slot, after = plan->saves[at].after;
        REQUIRE(slot >= 0 && slot < slots, "no slot number %d", slot);
        REQUIRE(after >= earliest && after <= plan->replayed + fed, "saves must be in order, and among the tokens");
        earliest = after;
    }
}

static PyObject *py_delta_rule(PyObject *self, PyObject *args) {
    PyObject *x, *matrices, *inputs, *query_start, *plans, *taps, *decay_rate, *decay_bias, *norm_weight, *out;
    int key_heads;
    delta_job job = {.value_heads = UNBOUND, .key_dim = UNBOUND, .value_dim = UNBOUND, .taps = UNBOUND, .kept_rows = UNBOUND};
    PARSE("OOOOOiOOOOfO", &x, &matrices, &inputs, &query_start, &plans, &key_heads, &taps, &decay_rate, &decay_bias,
          &norm_weight, &job.norm.epsilon, &out);
    int64_t slots = UNBOUND, tokens = UNBOUND;
    job.key_heads = key_heads;
    job.norm.weight = TAKE(norm_weight, FLOAT32, &job.value_dim);
    job.matrices = TAKE(matrices, FLOAT32, &slots, &job.value_heads, &job.key_dim, EXACTLY(round_up(job.value_dim, GROUP)));
    REQUIRE(key_heads > 0 && job.value_heads > 0 && job.value_heads % key_heads == 0 && job.key_dim > 0 && job.value_dim > 0,
            "the value heads must share the key heads evenly, and no head may be empty");
    job.decay_rate = TAKE(decay_rate, FLOAT32, &job.value_heads);
    job.decay_bias = TAKE(decay_bias, FLOAT32, &job.value_heads);
    job.tap_weights = TAKE(taps, FLOAT32, &job.taps, EXACTLY(delta_channels(&job)));
    job.inputs = TAKE(inputs, FLOAT32, &slots, &job.kept_rows, EXACTLY(delta_inputs(&job)));
    REQUIRE(job.taps > 0 && job.kept_rows >= job.taps - 1, "a slot must keep the convolution's inputs");
    job.x = TAKE(x, FLOAT32, &tokens, EXACTLY(job.value_heads * job.value_dim + delta_inputs(&job)));
    job.out = TAKE(out, FLOAT32, &tokens, EXACTLY(job.value_heads * job.value_dim));
    job.sequences = take_starts(query_start, "query_start", tokens, &job.query_start);
    job.plans = TAKE_OPTIONAL(plans, INT32, &job.sequences, EXACTLY(sizeof(delta_plan) / sizeof(int32_t)));
    for (int64_t b = 0; job.plans && b < job.sequences && !PyErr_Occurred(); b++)
        check_plan(&job, job.plans + b, job.query_start[b + 1] - job.query_start[b], slots);
    RUN(delta_rule, job);
}
