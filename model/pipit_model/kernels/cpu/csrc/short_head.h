// Draws from the model's head without computing most of it.
//
// A copy of the head in 4 bits gives rough logits. They pass through the request's biases, penalties
// and mask, and only the tokens that could then be drawn get their exact logits. The draw is made
// among those. Which way a draw goes depends on its own request alone.
#pragma once

#include "sample.h"

enum {
    LEAST_CANDIDATES = 64,
    CANDIDATES_FOR_EACH_KEPT = 4,  // by top-k
    MOST_SHORT_TOP_K = 1024,
};

typedef struct {
    const head_job *job;
    int32_t *rough_rows, *whole_rows;  // [draws], each one's row among those logits, or -1
} head_plan;

// Top-p and min-p have no bound on the tokens that decide their cut-offs, unless top-k gives one.
static bool is_short(const sample_job *job, int64_t draw) {
    const sampling_floats *floats = &job->floats[job->rows[draw]];
    const sampling_integers *integers = &job->integers[job->rows[draw]];
    if (job->positions[draw] < integers->prompt_length) return false;
    if (floats->temperature == 0) return true;
    return integers->top_k ? integers->top_k <= MOST_SHORT_TOP_K : floats->top_p >= 1 && floats->min_p == 0;
}

// Adds to each score about what its seeded noise is worth in `draw_token`: -temperature * ln(uniform).
static void add_noise(const sample_job *job, int64_t draw, float *scores) {
    const uint64_t key = noise_key(job, draw);
    const float factor = job->floats[job->rows[draw]].temperature * (0.693147181f * 0x1p-23f);
    for (int64_t first = 0; first < job->drawable; first += PANEL) {
        int32_t uniform[PANEL];
        for (int i = 0; i < PANEL; i++) uniform[i] = (int32_t)(split_mix(key, first + i) >> 33) | 1;
        UNROLLED for (int i = 0; i < PANEL; i += LANES) {
            // A float's bits are nearly a line through its logarithm. They hold a bias of 127, and 2^31.
            const ivec logarithm = (ivec)__builtin_convertvector((ivec)load(uniform + i), vec) - ((127 + 31) << 23);
            put(scores + first + i, load(scores + first + i) - __builtin_convertvector(logarithm, vec) * factor);
        }
    }
}

static float *soft_capped(float *products, int64_t count, float cap) {
    for (int64_t at = 0; cap && at < count; at += LANES)
        put_upto(products + at, count - at, activate(TANH, load_upto(products + at, count - at, 0)) * cap);
    return products;
}

// Leaves the candidates' exact logits in the scores, and -inf for all other tokens.
static bool score_candidates(const head_job *job, int64_t draw, sample_scratch *s) {
    const sample_job *sampling = &job->sampling;
    const bool is_greedy = sampling->floats[sampling->rows[draw]].temperature == 0;
    const int64_t top_k = is_greedy ? 0 : sampling->integers[sampling->rows[draw]].top_k;
    constrain(sampling, draw, s);
    if (!is_greedy && !top_k) add_noise(sampling, draw, s->scores);
    keep_best(&s->list, s->scores, sampling->drawable,
              smaller(LEAST_CANDIDATES + CANDIDATES_FOR_EACH_KEPT * top_k, sampling->drawable));

    linear_job exact = {1, job->x + draw * job->exact.inputs, job->exact, .out = s->weights, .picks = s->list.ids};
    exact.layer.outputs = s->list.count, exact.layer.bias = NULL;
    if (!job->multiply(&exact, 1)) return false;
    for (int64_t at = 0; at < sampling->drawable; at += LANES) put(s->scores + at, splat(-INFINITY));
    for (int64_t i = 0; job->exact.bias && i < s->list.count; i++) s->weights[i] += job->exact.bias[s->list.ids[i]];
    soft_capped(s->weights, s->list.count, job->cap);
    for (int64_t i = 0; i < s->list.count; i++) s->scores[s->list.ids[i]] = s->weights[i];
    return true;
}

static bool head_task(const void *context, int64_t draw) {
    const head_plan *plan = context;
    const head_job *job = plan->job;
    const sample_job *sampling = &job->sampling;
    const int64_t vocab = sampling->vocab, whole_row = plan->whole_rows[draw];
    const float *logits = whole_row < 0 ? NULL : soft_capped(job->whole_logits + whole_row * vocab, vocab, job->cap);
    sample_scratch s;
    if (!begin_draw(sampling, draw, &s)) return false;
    if (logits && !read_logits(sampling, draw, logits, &s)) return true;
    if (plan->rough_rows[draw] >= 0) {
        const float *rough = soft_capped(job->rough_logits + plan->rough_rows[draw] * vocab, vocab, job->cap);
        if (!copy_finite(rough, vocab, s.scores)) return true;
        pad_row(s.scores, sampling->drawable);
        if (!score_candidates(job, draw, &s)) return false;
    }
    end_draw(sampling, draw, logits, &s);
    return true;
}

// Multiplies the rows of `x` that have a place in `rows`.
static bool multiply_rows(const head_job *job, const int32_t *rows, matrix layer, float *out, int threads) {
    float *x = outer_scratch((job->sampling.draws + 1) * layer.inputs * sizeof *x);
    if (!x) return false;
    linear_job product = {0, x, layer, .out = out};
    for (int64_t draw = 0; draw < job->sampling.draws; draw++)
        if (rows[draw] >= 0)
            memcpy(x + product.rows++ * layer.inputs, job->x + draw * layer.inputs, layer.inputs * sizeof *x);
    return job->multiply(&product, threads);
}

static bool draw_from_head(const head_job *job, int threads) {
    const sample_job *sampling = &job->sampling;
    int32_t *rows = malloc((2 * sampling->draws + 1) * sizeof *rows), roughs = 0, integers = 0;
    if (!rows) return false;
    const head_plan plan = {job, rows, rows + sampling->draws};
    for (int64_t draw = 0; draw < sampling->draws; draw++) {
        // Logprobs need the whole head, but must not change the token, so such a draw takes both.
        const bool wants_logprobs = sampling->integers[sampling->rows[draw]].logprobs >= 0;
        plan.rough_rows[draw] = is_short(sampling, draw) ? roughs++ : -1;
        plan.whole_rows[draw] = wants_logprobs || !is_short(sampling, draw) ? integers++ : -1;
    }
    const bool done = multiply_rows(job, plan.rough_rows, job->rough, job->rough_logits, threads) &&
                      multiply_rows(job, plan.whole_rows, job->exact, job->whole_logits, threads) &&
                      run_tasks(head_task, &plan, sampling->draws, threads);
    if (done) record_tokens(sampling);
    free(rows);
    return done;
}
