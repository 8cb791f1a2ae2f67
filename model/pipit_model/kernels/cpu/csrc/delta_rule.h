// The gated delta rule, a token at a time, so that the bits do not depend on the step's size.
//
// A task is one key head with its value heads, for each sequence in turn. So a sequence may read a
// slot that an earlier one in the batch has written.
#pragma once

#include "norm.h"

// The columns of a state do not depend on each other. A strip of them stays in the first-level
// cache for all of a sequence's tokens, and a slot keeps each strip's rows together.
enum { STRIP_VECS = 4, STRIP = STRIP_VECS * LANES };

// One key head's share of one sequence, from the first replayed token on.
typedef struct {
    int64_t tokens, width;  // `width` is that of `inputs`
    float *inputs;          // [taps - 1 + tokens, width]: query, key, values, strengths, decays
    float *queries, *keys;  // [tokens, key_dim]
    float *values;          // [tokens, padded value_dim] of one value head; then its outputs
    float *strengths, *decays;  // [tokens] of that head
    float *strip;               // [key_dim, STRIP]
} delta_work;

// Convolves `count` of the head's channels from `at` on, which are the model's from `channel` on.
INLINE void convolve_token(const delta_job *job, const delta_work *work, int64_t token, int64_t at,
                           int64_t channel, int64_t count, float *out) {
    const int64_t channels = delta_channels(job), taps = job->taps, width = work->width;
    const float *inputs = work->inputs + token * width + at, *weights = job->tap_weights + channel;
    for (int64_t c = 0; c < count; c += LANES) {
        vec sum = splat(0);
        for (int64_t tap = 0; tap < taps; tap++)
            sum = fused(load_upto(inputs + tap * width + c, count - c, 0),
                        load_upto(weights + tap * channels + c, count - c, 0), sum);
        put_upto(out + c, count - c, activate(SILU, sum));
    }
}

INLINE void set_length(float *x, int64_t count, float length) {
    lane_sums squares = {0};
    FOR_EACH_VEC(at, v, count) {
        const vec part = load_upto(x + smaller(at, count), count - at, 0);
        squares.part[v] = fused(part, part, squares.part[v]);
    }
    const float scale = length / sqrtf(fold(squares) + 1e-6f);
    for (int64_t at = 0; at < count; at += LANES)
        put_upto(x + at, count - at, load_upto(x + at, count - at, 0) * scale);
}

// Copies the key head's columns of a row of x.
INLINE void gather_inputs(const delta_job *job, int64_t head, const float *row, float *out) {
    const int64_t group = job->value_heads / job->key_heads;
    const int64_t sizes[] = {job->key_dim, job->key_dim, group * job->value_dim, group, group};
    row += job->value_heads * job->value_dim;  // past the output gates
    UNROLLED for (int part = 0; part < 5; part++) {
        memcpy(out, row + head * sizes[part], sizes[part] * sizeof *out);
        out += sizes[part], row += job->key_heads * sizes[part];
    }
}

static void prepare_value_head(const delta_job *job, const delta_work *work, int64_t head) {
    const int64_t group = job->value_heads / job->key_heads, member = head % group;
    const int64_t dim = job->value_dim, padded = round_up(dim, GROUP);
    for (int64_t t = 0; t < work->tokens; t++) {
        float *values = work->values + t * padded;
        convolve_token(job, work, t, 2 * job->key_dim + member * dim,
                       2 * job->key_heads * job->key_dim + head * dim, dim, values);
        for (int64_t c = dim; c < padded; c++) values[c] = 0;
        const float *last = work->inputs + (t + job->taps) * work->width - 2 * group + member;
        const float step = last[group] + job->decay_bias[head];
        const float softplus = step > 20 ? step : (float)log1p(exponential(splat(step))[0]);
        work->strengths[t] = 1 / (1 + exponential(splat(-last[0]))[0]);
        work->decays[t] = exponential(splat(-job->decay_rate[head] * softplus))[0];
    }
}

// Takes one strip through all the tokens. Each pass also finds what the next token's key recalls.
static void scan_strip(const delta_job *job, const delta_work *work, const delta_plan *plan,
                       int64_t head, int64_t column) {
    const int64_t rows = job->key_dim, padded = round_up(job->value_dim, GROUP);
    const int64_t slot_size = job->value_heads * rows * padded;
    float *in_slot_0 = job->matrices + (head * padded + column) * rows;
    const float *from = work->strip;
    if (plan->source == NO_SLOT) memset(work->strip, 0, rows * STRIP * sizeof(float));
    else from = in_slot_0 + plan->source * slot_size;

    vec recalled[STRIP_VECS] = {0};
    for (int64_t i = 0; i < rows; i++)
        UNROLLED for (int v = 0; v < STRIP_VECS; v++)
            recalled[v] = fused(splat(work->keys[i]), load(from + i * STRIP + v * LANES), recalled[v]);

    for (int64_t t = 0, saved = 0;; t++) {
        for (; saved < MOST_SAVES && plan->saves[saved].slot != NO_SLOT && plan->saves[saved].after == t; saved++) {
            float *target = in_slot_0 + plan->saves[saved].slot * slot_size;
            if (target != from) memcpy(target, from, rows * STRIP * sizeof(float));
        }
        if (t == work->tokens) return;
        // A state that is about to be saved is written straight to its slot.
        const bool is_saved = saved < MOST_SAVES && plan->saves[saved].slot != NO_SLOT && plan->saves[saved].after == t + 1;
        float *to = is_saved ? in_slot_0 + plan->saves[saved].slot * slot_size : work->strip;
        float *values = work->values + t * padded + column;
        const float *query = work->queries + t * rows, *key = work->keys + t * rows;
        const float *next_key = t + 1 < work->tokens ? key + rows : key;
        const vec decay = splat(work->decays[t]);
        vec correction[STRIP_VECS], output[STRIP_VECS];
        UNROLLED for (int v = 0; v < STRIP_VECS; v++) {
            correction[v] = (load(values + v * LANES) - decay * recalled[v]) * work->strengths[t];
            output[v] = recalled[v] = splat(0);
        }
        for (int64_t i = 0; i < rows; i++) {
            const vec k = splat(key[i]), q = splat(query[i]), next = splat(next_key[i]);
            UNROLLED for (int v = 0; v < STRIP_VECS; v++) {
                const vec state = fused(k, correction[v], decay * load(from + i * STRIP + v * LANES));
                put(to + i * STRIP + v * LANES, state);
                output[v] = fused(q, state, output[v]);
                recalled[v] = fused(next, state, recalled[v]);
            }
        }
        UNROLLED for (int v = 0; v < STRIP_VECS; v++) put(values + v * LANES, output[v]);
        from = to;
    }
}

static bool delta_sequence(const delta_job *job, int64_t key_head, int64_t sequence) {
    static const delta_plan from_nothing = {NO_SLOT, 0, {{NO_SLOT, 0}}};
    const delta_plan *plan = job->plans ? job->plans + sequence : &from_nothing;
    const int64_t first = job->query_start[sequence], fed = job->query_start[sequence + 1] - first;
    if (!fed) return true;
    const int64_t group = job->value_heads / job->key_heads, key_dim = job->key_dim, dim = job->value_dim;
    const int64_t padded = round_up(dim, GROUP), x_width = delta_inputs(job) + job->value_heads * dim;
    const int64_t tokens = plan->replayed + fed, width = delta_inputs(job) / job->key_heads;
    const int64_t past = job->taps - 1 + plan->replayed;

    delta_work work = {tokens, width};
    const int64_t floats = key_dim * STRIP + tokens * (padded + 2 * key_dim + 2) + (past + fed) * width;
    if (!(work.strip = thread_scratch(floats * sizeof(float)))) return false;
    work.values = work.strip + key_dim * STRIP;
    work.queries = work.values + tokens * padded, work.keys = work.queries + tokens * key_dim;
    work.strengths = work.keys + tokens * key_dim, work.decays = work.strengths + tokens;
    work.inputs = work.decays + tokens;

    float *in_slot_0 = job->inputs + key_head * job->kept_rows * width;
    const int64_t slot_size = job->kept_rows * delta_inputs(job), row_bytes = width * sizeof(float);
    if (plan->source == NO_SLOT) memset(work.inputs, 0, past * row_bytes);
    else memcpy(work.inputs, in_slot_0 + plan->source * slot_size, past * row_bytes);
    for (int64_t t = 0; t < fed; t++)
        gather_inputs(job, key_head, job->x + (first + t) * x_width, work.inputs + (past + t) * width);
    for (int at = 0; at < MOST_SAVES && plan->saves[at].slot != NO_SLOT; at++) {
        const int64_t after = plan->saves[at].after;
        memcpy(in_slot_0 + plan->saves[at].slot * slot_size, work.inputs + after * width,
               smaller(job->kept_rows, past + fed - after) * row_bytes);
    }

    for (int64_t t = 0; t < tokens; t++) {
        float *query = work.queries + t * key_dim, *key = work.keys + t * key_dim;
        convolve_token(job, &work, t, 0, key_head * key_dim, key_dim, query);
        convolve_token(job, &work, t, key_dim, (job->key_heads + key_head) * key_dim, key_dim, key);
        set_length(query, key_dim, 1 / sqrtf((float)key_dim));
        set_length(key, key_dim, 1);
    }
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
        prepare_value_head(job, &work, head);
        for (int64_t column = 0; column < dim; column += STRIP) scan_strip(job, &work, plan, head, column);
        for (int64_t t = 0; t < fed; t++) {
            float *mixed = work.values + (plan->replayed + t) * padded;
            float *out = job->out + ((first + t) * job->value_heads + head) * dim;
            const float *gates = job->x + (first + t) * x_width + head * dim;
            normalise(&job->norm, mixed, dim, mixed);
            for (int64_t c = 0; c < dim; c += LANES)
                put_upto(out + c, dim - c, load(mixed + c) * activate(SILU, load_upto(gates + c, dim - c, 0)));
        }
    }
    return true;
}

static bool delta_task(const void *context, int64_t key_head) {
    const delta_job *job = context;
    for (int64_t sequence = 0; sequence < job->sequences; sequence++)
        if (!delta_sequence(job, key_head, sequence)) return false;
    return true;
}

static bool delta_rule(const delta_job *job, int threads) {
    return run_tasks(delta_task, job, job->key_heads, threads);
}
