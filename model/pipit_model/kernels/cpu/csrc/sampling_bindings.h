// Binds the kernels that draw tokens.
#pragma once

#include "matrix_bindings.h"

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
    if (!UNPACK("sampling", parts, "iOOOOOOOOOOOO", &drawable, &rows, &positions, &masks, &history, &floats,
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
    PARSE("OO", &logits, &parts);
    int64_t draws = UNBOUND, vocab = UNBOUND;
    const float *values = TAKE(logits, FLOAT32, &draws, &vocab);
    sample_job job = take_sampling(parts, draws, vocab);
    job.logits = values;
    RUN(sample, job);
}

static PyObject *py_draw(PyObject *self, PyObject *args) {
    PyObject *x, *exact, *rough, *bias, *whole_logits, *rough_logits, *parts;
    float cap;
    PARSE("OOOOfOOO", &x, &exact, &rough, &bias, &cap, &whole_logits, &rough_logits, &parts);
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
    job.multiply = kernels->integers.linear;
    RUN(draw, job);
}
