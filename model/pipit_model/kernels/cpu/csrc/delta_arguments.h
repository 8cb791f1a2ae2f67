// Checks the arguments of the gated delta rule.
#pragma once

#include "arguments.h"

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

// `args` are a kernel's, with the variant and the threads first.
static delta_job take_delta_job(PyObject *args, int *variant_index, int *threads) {
    PyObject *x, *matrices, *inputs, *query_start, *plans, *taps, *decay_rate, *decay_bias, *norm_weight, *out;
    int key_heads;
    delta_job job = {.value_heads = UNBOUND, .key_dim = UNBOUND, .value_dim = UNBOUND, .taps = UNBOUND, .kept_rows = UNBOUND};
    if (!PyArg_ParseTuple(args, "iiOOOOOiOOOOfO", variant_index, threads, &x, &matrices, &inputs, &query_start, &plans,
                          &key_heads, &taps, &decay_rate, &decay_bias, &norm_weight, &job.norm.epsilon, &out))
        return job;
    int64_t slots = UNBOUND, tokens = UNBOUND, bounds = UNBOUND;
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
    job.query_start = TAKE(query_start, INT32, &bounds);
    job.sequences = bounds - 1;
    REQUIRE(bounds > 0 && job.query_start[0] == 0 && job.query_start[job.sequences] == tokens,
            "query_start must run from 0 to the number of tokens");
    job.plans = TAKE_OPTIONAL(plans, INT32, &job.sequences, EXACTLY(sizeof(delta_plan) / sizeof(int32_t)));
    for (int64_t b = 0; b < job.sequences && !PyErr_Occurred(); b++) {
        const int64_t fed = (int64_t)job.query_start[b + 1] - job.query_start[b];
        REQUIRE(fed >= 0, "query_start must not decrease");
        if (job.plans) check_plan(&job, job.plans + b, fed, slots);
    }
    return job;
}
