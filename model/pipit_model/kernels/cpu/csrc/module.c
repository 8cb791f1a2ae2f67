// The Python binding: checks every shape, type and index, then runs the kernel without the GIL.
#include "adapter_arguments.h"
#include "arguments.h"
#include "delta_arguments.h"
#include "picture_arguments.h"
#include "pool.h"

static const variant *take_variant(int index, int threads) {
    const variant *chosen = runnable_variant(index);
    REQUIRE(chosen, "this processor has no variant number %d", index);
    REQUIRE(threads >= 1 && threads <= MAX_THREADS, "threads must be 1 to %d, not %d", MAX_THREADS,
            threads);
    return chosen;
}

#define RUN(kernel, job)                                              \
    do {                                                              \
        const variant *chosen = take_variant(variant_index, threads); \
        if (PyErr_Occurred()) return NULL;                            \
        PyThreadState *thread = PyEval_SaveThread();                  \
        const bool done = chosen->kernel(&job, threads);              \
        PyEval_RestoreThread(thread);                                 \
        return done ? Py_NewRef(Py_None) : PyErr_NoMemory();          \
    } while (0)

#define PARSE(format, ...)      \
    int variant_index, threads; \
    if (!PyArg_ParseTuple(args, "ii" format, &variant_index, &threads, __VA_ARGS__)) return NULL

// `parts` is packing.py's `Weights`.
static matrix take_upper_matrix(PyObject *parts, PyObject **below) {
    PyObject *weights, *scales, *centre, *spread;
    int inputs, outputs, bits, is_row_major;
    float unit;
    REQUIRE(PyTuple_Check(parts), "a matrix must be a tuple");
    if (PyErr_Occurred() || !PyArg_ParseTuple(parts, "iiOfiOOOOp", &inputs, &outputs, &weights, &unit,
                                              &bits, &scales, &centre, &spread, below, &is_row_major))
        return (matrix){0};
    REQUIRE(inputs > 0 && outputs > 0, "a matrix needs an input and an output");
    matrix m = {.bits = bits, .inputs = inputs, .outputs = outputs, .unit = unit};
    int64_t groups = pieces(outputs, GROUP);
    if (!bits) {
        m.type = float_type_of(weights, "weights");
        m.weights = TAKE(weights, m.type, &groups, &m.inputs, EXACTLY(GROUP));
        return m;
    }
    REQUIRE(bits == 4 || bits == 8 || bits == 12, "no integers of %d bits", bits);
    m.weights = TAKE(weights, BYTES, &groups, EXACTLY(group_bundles(&m)), EXACTLY(bundle_bytes(bits)));
    m.scales = TAKE(scales, FLOAT32, &groups, EXACTLY(pieces(inputs, BLOCK)), EXACTLY(GROUP));
    m.is_row_major = is_row_major;
    m.centre = TAKE(centre, FLOAT32, &m.inputs);
    m.spread = TAKE(spread, FLOAT32, &m.inputs);
    return m;
}

static matrix take_matrix(PyObject *parts) {
    PyObject *below = Py_None;
    const matrix m = take_upper_matrix(parts, &below);
    REQUIRE(below == Py_None, "this matrix must be in one format");
    return m;
}

// `params` is (centred, weight, bias, epsilon).
static norm_params take_norm(PyObject *params, int64_t width) {
    norm_params norm = {0};
    PyObject *weight, *bias;
    int centred;
    REQUIRE(PyTuple_Check(params), "a norm must be a tuple");
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(params, "pOOf", &centred, &weight, &bias, &norm.epsilon))
        return norm;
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
    REQUIRE(PyTuple_Check(parts), "pages must be a tuple");
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(parts, "iiiiOOO", &first, &heads, &head_dim, &bits, &integers, &keys, &values))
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

static PyObject *py_quantise(PyObject *self, PyObject *args) {
    PyObject *source, *input_sizes, *out;
    int transposed;
    PARSE("OpOO", &source, &transposed, &input_sizes, &out);
    quantise_job job = {.transposed = transposed, .out = take_matrix(out)};
    int64_t *sizes[] = {&job.out.outputs, &job.out.inputs};
    REQUIRE(!job.out.is_row_major, "a matrix is packed in groups");
    job.type = float_type_of(source, "source");
    job.source = TAKE(source, job.type, sizes[transposed], sizes[!transposed]);
    job.input_sizes = TAKE_OPTIONAL(input_sizes, FLOAT32, &job.out.inputs);
    RUN(quantise, job);
}

static PyObject *py_convert(PyObject *self, PyObject *args) {
    PyObject *source, *out;
    convert_job job = {.count = UNBOUND};
    PARSE("OfO", &source, &job.factor, &out);
    job.from = float_type_of(source, "source"), job.to = float_type_of(out, "out");
    job.source = TAKE(source, job.from, &job.count);
    job.out = TAKE(out, job.to, &job.count);
    RUN(convert, job);
}

static PyObject *run_linear(int variant_index, int threads, linear_job job) {
    if (job.layer.bits) RUN(integers.linear, job);
    RUN(float_linear, job);
}

static PyObject *run_in_two_formats(int variant_index, int threads, linear_job job, matrix lower) {
    job.outputs_after = lower.outputs;
    PyObject *result = run_linear(variant_index, threads, job);
    if (!result || !lower.outputs) return result;
    Py_DECREF(result);
    job.outputs_before = job.layer.outputs, job.outputs_after = 0;
    lower.bias = job.layer.bias;
    job.layer = lower;
    return run_linear(variant_index, threads, job);
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    PyObject *x, *layer, *bias, *factor, *residual, *adapters, *changes, *out;
    int activation;
    PARSE("OOOiOOOO!O", &x, &layer, &bias, &activation, &factor, &residual, &adapters, &PyDict_Type,
          &changes, &out);
    REQUIRE(activation >= IDENTITY && activation <= SIGMOID, "no activation number %d", activation);
    PyObject *below = Py_None;
    linear_job job = {.rows = UNBOUND, .layer = take_upper_matrix(layer, &below)};
    const matrix lower = below == Py_None ? (matrix){0} : take_matrix(below);
    REQUIRE(below == Py_None || (lower.inputs == job.layer.inputs && job.layer.outputs % GROUP == 0),
            "the two formats of a matrix must share their inputs, and meet between groups");
    job.layer.outputs += lower.outputs;  // while the other arguments are checked
    job.activation = activation;
    job.layer.bias = TAKE_OPTIONAL(bias, FLOAT32, &job.layer.outputs);
    job.x = TAKE(x, FLOAT32, &job.rows, &job.layer.inputs);
    job.factor = TAKE_OPTIONAL(factor, FLOAT32, &job.rows, &job.layer.outputs);
    job.residual = TAKE_OPTIONAL(residual, FLOAT32, &job.rows, &job.layer.outputs);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.layer.outputs);
    const int32_t *numbers = TAKE_OPTIONAL(adapters, INT32, &job.rows);
    held_changes held = take_changes(&job, numbers, changes);
    job.layer.outputs -= lower.outputs;
    PyObject *result = run_in_two_formats(variant_index, threads, job, lower);
    release_changes(&held);
    return result;
}

static PyObject *py_route(PyObject *self, PyObject *args) {
    PyObject *x, *router, *shares;
    int chosen, renormalises;
    PARSE("OOipO", &x, &router, &chosen, &renormalises, &shares);
    route_job job = {UNBOUND, UNBOUND, UNBOUND, chosen, renormalises};
    job.x = TAKE(x, FLOAT32, &job.rows, &job.width);
    job.router = TAKE(router, FLOAT32, &job.experts, &job.width);
    job.shares = TAKE(shares, FLOAT32, &job.rows, &job.experts);
    REQUIRE(chosen > 0 && chosen <= job.experts && job.experts <= MOST_EXPERTS,
            "a router chooses from 1 to all of its experts, of which it has at most %d", MOST_EXPERTS);
    RUN(route, job);
}

static expert take_expert(PyObject *pair, int64_t width) {
    REQUIRE(PyTuple_Check(pair) && PyTuple_Size(pair) == 2, "an expert must be a tuple of two matrices");
    if (PyErr_Occurred()) return (expert){0};
    const expert e = {take_matrix(PyTuple_GetItem(pair, 0)), take_matrix(PyTuple_GetItem(pair, 1))};
    REQUIRE(e.gate_up.inputs == width && e.gate_up.outputs == 2 * e.down.inputs && e.down.outputs == width,
            "an expert's matrices do not suit each other and x");
    return e;
}

static PyObject *py_mix_experts(PyObject *self, PyObject *args) {
    PyObject *x, *shares, *matrices, *residual, *out;
    int activation;
    PARSE("OOO!iOO", &x, &shares, &PyTuple_Type, &matrices, &activation, &residual, &out);
    REQUIRE(activation >= IDENTITY && activation <= SIGMOID, "no activation number %d", activation);
    expert experts[MOST_EXPERTS];
    experts_job job = {UNBOUND, UNBOUND, PyTuple_Size(matrices), .experts = experts, .activation = activation};
    REQUIRE(job.count <= MOST_EXPERTS, "there may be at most %d experts", MOST_EXPERTS);
    job.x = TAKE(x, FLOAT32, &job.rows, &job.width);
    job.shares = TAKE(shares, FLOAT32, &job.rows, &job.count);
    job.residual = TAKE_OPTIONAL(residual, FLOAT32, &job.rows, &job.width);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.width);
    for (int64_t e = 0; e < job.count && !PyErr_Occurred(); e++) {  // checking them all would slow one stream
        int64_t row = 0;
        while (row < job.rows && !job.shares[row * job.count + e]) row++;
        if (row < job.rows) experts[e] = take_expert(PyTuple_GetItem(matrices, e), job.width);
    }
    const variant *running = take_variant(variant_index, threads);
    if (running) job.multiply_integers = running->integers.linear;
    RUN(mix_experts, job);
}

static bool suits_winograd(const axis *along) {
    return along->kernel == 3 && along->stride == 1 && along->dilation == 1;
}

static PyObject *py_convolve(PyObject *self, PyObject *args) {
    PyObject *x, *down, *across, *layers, *bias, *residual, *out;
    int first_channel, channels, first_output, activation, rectifies;
    PARSE("OOOiiiO!OiOpO", &x, &down, &across, &first_channel, &channels, &first_output, &PyTuple_Type,
          &layers, &bias, &activation, &residual, &rectifies, &out);
    REQUIRE(activation >= IDENTITY && activation <= SIGMOID, "no activation number %d", activation);
    convolution_job job = {take_windows(x, down, across), first_channel, channels};
    REQUIRE(first_channel >= 0 && channels > 0 && channels <= job.from.channels - first_channel,
            "x lacks these channels");
    const Py_ssize_t count = PyTuple_Size(layers);
    REQUIRE(count == 1 || count == 16 || count == MOST_PRODUCTS, "a convolution has 1, 16 or 36 matrices");
    if (PyErr_Occurred()) return NULL;
    matrix matrices[MOST_PRODUCTS];
    const int64_t taps = count == 1 ? job.from.down.kernel * job.from.across.kernel : 1;
    for (Py_ssize_t at = 0; at < count; at++) {
        const matrix m = matrices[at] = take_matrix(PyTuple_GetItem(layers, at));
        REQUIRE(m.inputs % taps == 0 && m.inputs / taps == channels && m.outputs == matrices->outputs &&
                    m.bits == matrices->bits,
                "the matrices do not suit the windows");
    }
    linear_job *product = &job.product;
    *product = (linear_job){.layer = *matrices, .activation = activation, .rectifies = rectifies};
    if (count > 1) {
        REQUIRE(suits_winograd(&job.from.down) && suits_winograd(&job.from.across) && channels % PANEL == 0 &&
                    matrices->outputs % PANEL == 0,
                "Winograd's products need plain windows of 3 by 3, and whole panels");
        job.side = count == 16 ? 2 : 4, job.winograd = matrices, product->layer.unit = 1;
    }
    int64_t outputs = UNBOUND;
    product->out = TAKE_BY_WINDOW(out, job.from, &outputs);
    product->residual = residual == Py_None ? NULL : TAKE_BY_WINDOW(residual, job.from, &outputs);
    product->layer.bias = TAKE(bias, FLOAT32, &outputs);
    product->rows = job.from.pictures * job.from.down.outputs * job.from.across.outputs;
    product->outputs_before = first_output, product->outputs_after = outputs - first_output - matrices->outputs;
    REQUIRE(first_output >= 0 && first_output % GROUP == 0 && product->outputs_after >= 0,
            "out lacks these outputs, or they start within a group");
    const variant *chosen = take_variant(variant_index, threads);
    if (chosen) job.multiply = matrices->bits ? chosen->integers.linear : chosen->float_linear;
    RUN(convolve, job);
}

static PyObject *py_channelwise(PyObject *self, PyObject *args) {
    PyObject *x, *down, *across, *weights, *bias, *out;
    int reduce;
    PARSE("OOOiOOO", &x, &down, &across, &reduce, &weights, &bias, &out);
    REQUIRE(reduce >= WEIGHTED_SUM && reduce <= MEAN_WITH_PADDING, "no reduction number %d", reduce);
    channelwise_job job = {take_windows(x, down, across), reduce};
    if (reduce == WEIGHTED_SUM) {
        job.weights = TAKE(weights, FLOAT32, &job.from.down.kernel, &job.from.across.kernel, &job.from.channels);
        job.bias = TAKE(bias, FLOAT32, &job.from.channels);
    }
    job.out = TAKE_BY_WINDOW(out, job.from, &job.from.channels);
    REQUIRE(job.from.across.outputs > 0, "out needs a column");
    RUN(channelwise, job);
}

static PyObject *py_combine(PyObject *self, PyObject *args) {
    PyObject *x, *factor, *addend, *out;
    int activation;
    combine_job job = {UNBOUND, UNBOUND, UNBOUND};
    PARSE("OOOifO", &x, &factor, &addend, &activation, &job.slope, &out);
    REQUIRE(activation >= IDENTITY && activation <= STEP_INCLUSIVE, "no activation number %d", activation);
    job.activation = activation;
    job.x = TAKE(x, FLOAT32, &job.items, &job.places, &job.channels);
    REQUIRE(job.channels > 0, "x needs a channel");
    job.factor = take_operand(factor, &job);
    job.addend = take_operand(addend, &job);
    job.out = TAKE(out, FLOAT32, &job.items, &job.places, &job.channels);
    RUN(combine, job);
}

static PyObject *py_embed(PyObject *self, PyObject *args) {
    PyObject *ids, *table, *residual, *out;
    PARSE("OOOO", &ids, &table, &residual, &out);
    embed_job job = {.rows = UNBOUND, .table = take_matrix(table)};
    job.ids = TAKE(ids, INT32, &job.rows);
    job.residual = TAKE_OPTIONAL(residual, FLOAT32, &job.rows, &job.table.inputs);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.table.inputs);
    require_indices("ids", job.ids, 0, job.rows, job.table.outputs);
    RUN(embed, job);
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
    attention_job job = {.sequences = UNBOUND, .table_width = UNBOUND, .scale = scale, .window = window};
    REQUIRE(window >= 0, "window must not be negative");
    int64_t tokens = UNBOUND, width = UNBOUND;
    job.cache = take_pages(pages);
    job.queries = TAKE(queries, FLOAT32, &tokens, &width);
    job.heads = count_heads(width, &job.cache);
    job.out = TAKE(out, FLOAT32, &tokens, &width);
    job.kv_len = TAKE(kv_len, INT32, &job.sequences);
    job.query_start = TAKE(query_start, INT32, EXACTLY(job.sequences + 1));
    job.block_table = TAKE(block_table, INT32, &job.sequences, &job.table_width);
    REQUIRE(scale > 0, "scale must be positive");
    REQUIRE(job.query_start[0] == 0 && job.query_start[job.sequences] == tokens,
            "query_start must run from 0 to the number of tokens");
    for (int64_t b = 0; b < job.sequences && !PyErr_Occurred(); b++) {
        const int64_t queries = (int64_t)job.query_start[b + 1] - job.query_start[b];
        REQUIRE(queries >= 0, "query_start must not decrease");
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
    int64_t rows = UNBOUND, width = UNBOUND, tokens = UNBOUND, bounds = UNBOUND, longest = 0;
    job.out = TAKE(out, FLOAT32, &rows, &width);
    job.qkv = TAKE(qkv, FLOAT32, &tokens, EXACTLY(3 * width));
    job.starts = TAKE(starts, INT32, &bounds);
    REQUIRE(heads > 0 && width > 0 && width % heads == 0 && width / heads <= MAX_HEAD_DIM,
            "the heads must share the width evenly, with 1 to %d dimensions each", MAX_HEAD_DIM);
    REQUIRE(scale > 0 && reach >= 0, "scale must be positive, and reach not negative");
    REQUIRE(first >= 0 && first + rows <= tokens, "the rows are not among the tokens");
    REQUIRE(bounds > 0 && job.starts[0] == 0 && job.starts[bounds - 1] == tokens,
            "starts must run from 0 to the number of tokens");
    if (PyErr_Occurred()) return NULL;
    job.sequences = bounds - 1, job.head_dim = width / heads, job.end = first + rows;
    for (int64_t b = 0; b < job.sequences; b++) {
        const int64_t length = (int64_t)job.starts[b + 1] - job.starts[b];
        CHECK(length >= 0, "starts must not decrease");
        longest = length > longest ? length : longest;
    }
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

static PyObject *py_delta_rule(PyObject *self, PyObject *args) {
    int variant_index = 0, threads = 0;
    delta_job job = take_delta_job(args, &variant_index, &threads);
    RUN(delta_rule, job);
}

static void check_draw(const sample_job *job, int64_t draw) {
    const int64_t row = job->rows[draw], position = job->positions[draw];
    const sampling_integers *integers = &job->integers[row];
    const sampling_floats *floats = &job->floats[row];
    REQUIRE(integers->top_k >= 0 && integers->top_k <= job->drawable, "top_k is out of range");
    REQUIRE(integers->logprobs <= job->top_width, "logprobs is out of range");
    REQUIRE(integers->prompt_length >= 0, "prompt_length is negative");
    REQUIRE(integers->bias_count >= 0 && integers->bias_count <= job->bias_width, "too many biases");
    REQUIRE(floats->temperature >= 0 && isfinite(floats->temperature), "temperature is out of range");
    REQUIRE(floats->top_p >= 0, "top_p is out of range");
    require_indices("bias_ids", job->bias_ids, row * job->bias_width, integers->bias_count,
                    job->drawable);
    require_indices("history", job->history, row * job->history_width,
                    position + (position < integers->prompt_length), job->drawable);
}

// `parts` is what backend.py's `_sampling` gives.
static sample_job take_sampling(PyObject *parts, int64_t draws, int64_t vocab) {
    PyObject *rows, *positions, *masks, *history, *floats, *integers, *bias_ids, *bias_values;
    PyObject *tokens, *logprobs, *top_ids, *top_logprobs;
    int drawable;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(parts, "iOOOOOOOOOOOO", &drawable, &rows, &positions, &masks, &history, &floats,
                          &integers, &bias_ids, &bias_values, &tokens, &logprobs, &top_ids, &top_logprobs))
        return (sample_job){0};
    sample_job job = {draws, vocab, drawable, UNBOUND, UNBOUND, UNBOUND};
    int64_t state_rows = UNBOUND;
    REQUIRE(drawable > 0 && drawable <= job.vocab, "drawable must be 1 to the number of logits");
    job.rows = TAKE(rows, INT32, &job.draws);
    job.positions = TAKE(positions, INT32, &job.draws);
    job.masks = TAKE_OPTIONAL(masks, INT32, &job.draws, EXACTLY(pieces(drawable, 32)));
    job.history = TAKE(history, INT32, &state_rows, &job.history_width);
    job.floats = TAKE(floats, FLOAT32, &state_rows, EXACTLY(sizeof *job.floats / sizeof(float)));
    job.integers = TAKE(integers, INT64, &state_rows, EXACTLY(sizeof *job.integers / sizeof(int64_t)));
    job.bias_ids = TAKE(bias_ids, INT32, &state_rows, &job.bias_width);
    job.bias_values = TAKE(bias_values, FLOAT32, &state_rows, &job.bias_width);
    job.tokens = TAKE(tokens, INT32, &job.draws);
    job.logprobs = TAKE(logprobs, FLOAT32, &job.draws);
    job.top_ids = TAKE(top_ids, INT32, &job.draws, &job.top_width);
    job.top_logprobs = TAKE(top_logprobs, FLOAT32, &job.draws, &job.top_width);
    require_indices("rows", job.rows, 0, job.draws, state_rows);
    require_indices("positions", job.positions, 0, job.draws, job.history_width);
    for (int64_t draw = 0; draw < job.draws && !PyErr_Occurred(); draw++) check_draw(&job, draw);
    return job;
}

static PyObject *py_sample(PyObject *self, PyObject *args) {
    PyObject *logits, *parts;
    PARSE("OO!", &logits, &PyTuple_Type, &parts);
    int64_t draws = UNBOUND, vocab = UNBOUND;
    const float *values = TAKE(logits, FLOAT32, &draws, &vocab);
    sample_job job = take_sampling(parts, draws, vocab);
    job.logits = values;
    RUN(sample, job);
}

static PyObject *py_draw(PyObject *self, PyObject *args) {
    PyObject *x, *exact, *rough, *bias, *whole_logits, *rough_logits, *parts;
    float cap;
    PARSE("OOOOfOOO!", &x, &exact, &rough, &bias, &cap, &whole_logits, &rough_logits, &PyTuple_Type, &parts);
    head_job job = {.exact = take_matrix(exact), .rough = take_matrix(rough), .cap = cap};
    int64_t draws = UNBOUND, vocab = job.exact.outputs;
    REQUIRE(job.exact.is_row_major && job.rough.bits && job.rough.inputs == job.exact.inputs &&
                job.rough.outputs == vocab,
            "a short head is a row-major matrix and a rough copy of it");
    job.x = TAKE(x, FLOAT32, &draws, &job.exact.inputs);
    job.exact.bias = job.rough.bias = TAKE_OPTIONAL(bias, FLOAT32, &vocab);
    job.whole_logits = TAKE(whole_logits, FLOAT32, &draws, &vocab);
    // Only its size matters. The spare column lets a recording tell it from the other.
    job.rough_logits = TAKE(rough_logits, FLOAT32, &draws, EXACTLY(vocab + 1));
    job.sampling = take_sampling(parts, draws, vocab);
    const variant *running = take_variant(variant_index, threads);
    if (running) job.multiply = running->integers.linear;
    RUN(draw, job);
}

static PyObject *py_variants(PyObject *self, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int index = 0; names && runnable_variant(index); index++) {
        PyObject *name = PyUnicode_FromString(runnable_variant(index)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"variants", py_variants, METH_NOARGS, NULL},
    {"quantise", py_quantise, METH_VARARGS, NULL},
    {"convert", py_convert, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"route", py_route, METH_VARARGS, NULL},
    {"mix_experts", py_mix_experts, METH_VARARGS, NULL},
    {"convolve", py_convolve, METH_VARARGS, NULL},
    {"channelwise", py_channelwise, METH_VARARGS, NULL},
    {"combine", py_combine, METH_VARARGS, NULL},
    {"embed", py_embed, METH_VARARGS, NULL},
    {"norm", py_norm, METH_VARARGS, NULL},
    {"scale", py_scale, METH_VARARGS, NULL},
    {"store", py_store, METH_VARARGS, NULL},
    {"rotate_queries", py_rotate_queries, METH_VARARGS, NULL},
    {"attention", py_attention, METH_VARARGS, NULL},
    {"self_attention", py_self_attention, METH_VARARGS, NULL},
    {"delta_rule", py_delta_rule, METH_VARARGS, NULL},
    {"sample", py_sample, METH_VARARGS, NULL},
    {"draw", py_draw, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return import_numpy_types() ? PyModuleDef_Init(&definition) : NULL; }
