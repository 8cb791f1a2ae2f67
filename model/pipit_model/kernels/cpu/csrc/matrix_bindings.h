// Binds the kernels that pack, multiply or look up a matrix.
#pragma once

#include "adapter_arguments.h"

// `parts` is packing.py's `Weights`.
static matrix take_upper_matrix(PyObject *parts, PyObject **below) {
    PyObject *weights, *scales, *centre, *spread;
    int inputs, outputs, bits, is_row_major;
    float unit;
    if (!UNPACK("a matrix", parts, "iiOfiOOOOp", &inputs, &outputs, &weights, &unit, &bits, &scales, &centre, &spread,
                below, &is_row_major))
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

static PyObject *run_linear(const variant *kernels, int threads, linear_job job) {
    if (job.layer.bits) RUN(integers.linear, job);
    RUN(float_linear, job);
}

static PyObject *run_in_two_formats(const variant *kernels, int threads, linear_job job, matrix lower) {
    job.outputs_after = lower.outputs;
    PyObject *result = run_linear(kernels, threads, job);
    if (!result || !lower.outputs) return result;
    Py_DECREF(result);
    job.outputs_before = job.layer.outputs, job.outputs_after = 0;
    lower.bias = job.layer.bias;
    job.layer = lower;
    return run_linear(kernels, threads, job);
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    PyObject *x, *layer, *bias, *factor, *residual, *adapters, *changes, *out;
    int activation;
    PARSE("OOOiOOOO!O", &x, &layer, &bias, &activation, &factor, &residual, &adapters, &PyDict_Type,
          &changes, &out);
    PyObject *below = Py_None;
    linear_job job = {.rows = UNBOUND, .layer = take_upper_matrix(layer, &below)};
    const matrix lower = below == Py_None ? (matrix){0} : take_matrix(below);
    REQUIRE(below == Py_None || (lower.inputs == job.layer.inputs && job.layer.outputs % GROUP == 0),
            "the two formats of a matrix must share their inputs, and meet between groups");
    job.layer.outputs += lower.outputs;  // while the other arguments are checked
    job.activation = take_activation(activation, SIGMOID);
    job.layer.bias = TAKE_OPTIONAL(bias, FLOAT32, &job.layer.outputs);
    job.x = TAKE(x, FLOAT32, &job.rows, &job.layer.inputs);
    job.factor = TAKE_OPTIONAL(factor, FLOAT32, &job.rows, &job.layer.outputs);
    job.residual = TAKE_OPTIONAL(residual, FLOAT32, &job.rows, &job.layer.outputs);
    job.out = TAKE(out, FLOAT32, &job.rows, &job.layer.outputs);
    const int32_t *numbers = TAKE_OPTIONAL(adapters, INT32, &job.rows);
    held_changes held = take_changes(&job, numbers, changes);
    job.layer.outputs -= lower.outputs;
    PyObject *result = run_in_two_formats(kernels, threads, job, lower);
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
    expert experts[MOST_EXPERTS];
    experts_job job = {UNBOUND, UNBOUND, PyTuple_Size(matrices), .experts = experts};
    job.activation = take_activation(activation, SIGMOID);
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
    job.multiply_integers = kernels->integers.linear;
    RUN(mix_experts, job);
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
