// Draws tokens and reports logprobs, as reference_sampling.py defines it.
#pragma once

#include "select.h"

enum { ESTIMATED_LOGPROB = -2 };  // as in sampling.py

typedef struct {
    float *scores;   // [padded vocab]
    float *weights;  // one for each token of the shortlist
    shortlist list;
    double normaliser;  // what turns a logit into a logprob
} sample_scratch;

// Output number `index` of the SplitMix64 generator that starts at `state`.
INLINE uint64_t split_mix(uint64_t state, uint64_t index) {
    uint64_t z = state + (index + 1) * 0x9E3779B97F4A7C15u;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

INLINE uint64_t noise_key(const sample_job *job, int64_t draw) {
    return split_mix(split_mix(job->integers[job->rows[draw]].seed, 0), job->positions[draw]);
}

// Copies the logits into a padded row, and tells whether they are all finite.
static bool copy_finite(const float *logits, int64_t count, float *scores) {
    lane_sums zeros = {0};  // x * 0 is NaN unless x is finite
    FOR_EACH_VEC(at, v, count) {
        if (at >= count) continue;
        vec x = load_upto(logits + at, count - at, 0);
        zeros.part[v] = fused(x, splat(0), zeros.part[v]);
        put(scores + at, x);
    }
    pad_row(scores, count);
    return fold(zeros) == 0;
}

// log(sum(e^(score - best))), in runs short enough for float sums to stay accurate.
static double log_total(const float *scores, int64_t count, float best) {
    enum { RUN = 64 * PANEL };
    double total = 0;
    for (int64_t first = 0; first < count; first += RUN) {
        lane_sums sums = {0};
        FOR_EACH_VEC(at, v, smaller(RUN, count - first)) {
            sums.part[v] += exponential(load(scores + first + at) - best);
        }
        total += fold(sums);
    }
    return log(total);
}

// Moves the `wanted` best tokens of the list to `ids`, best first and ties by id.
static void rank(shortlist *list, int64_t wanted, int32_t *ids) {
    for (int64_t place = 0; place < wanted; place++) {
        int64_t best = 0;
        for (int64_t i = 1; i < list->count; i++)
            if (list->scores[i] > list->scores[best]) best = i;
        ids[place] = list->ids[best];
        list->scores[best] = -INFINITY;
    }
}

// `counts` is indexed by token id, and need not be initialised.
static void penalise(const sample_job *job, int64_t draw, float *scores, int32_t *counts) {
    const int64_t row = job->rows[draw], position = job->positions[draw];
    const sampling_floats *floats = &job->floats[row];
    const sampling_integers *integers = &job->integers[row];
    for (int64_t i = row * job->bias_width; i < row * job->bias_width + integers->bias_count; i++)
        scores[job->bias_ids[i]] += job->bias_values[i];

    const float penalty = floats->repetition_penalty;
    if (penalty == 1 && floats->presence_penalty == 0 && floats->frequency_penalty == 0) return;
    const int32_t *history = job->history + row * job->history_width;
    for (int64_t i = 0; i < position; i++) counts[history[i]] = 0;
    for (int64_t i = integers->prompt_length; i < position; i++) counts[history[i]]++;
    for (int64_t i = 0; i < position; i++) {
        const int32_t id = history[i], count = counts[id];
        if (count < 0) continue;
        scores[id] = scores[id] > 0 ? scores[id] / penalty : scores[id] * penalty;
        if (count) scores[id] -= (float)count * floats->frequency_penalty + floats->presence_penalty;
        counts[id] = -1;  // done
    }
}

static void apply_mask(const uint32_t *mask, float *scores, int64_t count) {
    for (int64_t first = 0; first < count; first += 32) {
        const uint32_t word = mask[first / 32];
        if (word == UINT32_MAX) continue;
        for (int64_t i = 0; i < smaller(32, count - first); i++)
            scores[first + i] = word >> i & 1 ? scores[first + i] : -INFINITY;
    }
}

static int32_t draw_token(const sample_job *job, int64_t draw, sample_scratch *s) {
    const sampling_floats *floats = &job->floats[job->rows[draw]];
    const sampling_integers *integers = &job->integers[job->rows[draw]];
    shortlist *list = &s->list;
    const float best = row_max(s->scores, job->drawable);
    if (!isfinite(best)) return NO_TOKEN;
    if (floats->temperature == 0) {
        gather(list, s->scores, job->drawable, best);
        return list->ids[0];
    }
    if (integers->top_k) keep_best(list, s->scores, job->drawable, integers->top_k);
    else gather(list, s->scores, job->drawable, -INFINITY);
    for (int64_t at = 0; at < list->count; at += LANES) {
        vec scores = load_upto(list->scores + at, list->count - at, best);
        put(s->weights + at, exponential((scores - best) / floats->temperature));
    }

    float floor = -INFINITY;
    if (floats->top_p < 1) {
        uint64_t total = 0;
        for (int64_t i = 0; i < list->count; i++) total += mass_of(s->weights[i]);
        const uint64_t wanted = (uint64_t)ceil((double)total * floats->top_p);
        floor = cut_off(list, s->weights, wanted ? wanted : 1);
    }

    const uint64_t key = noise_key(job, draw);
    int32_t winner = NO_TOKEN;
    double lead = 0;
    for (int64_t i = 0; i < list->count; i++) {
        if (list->scores[i] < floor || s->weights[i] < floats->min_p) continue;
        const double uniform = ((double)(uint32_t)(split_mix(key, list->ids[i]) >> 32) + 0.5) * 0x1p-32;
        // The wait is at least `uniform`, which rules out most tokens without a logarithm.
        if (s->weights[i] <= lead * uniform) continue;
        const double speed = s->weights[i] / -log1p(-uniform);
        if (speed > lead) lead = speed, winner = list->ids[i];
    }
    return winner;
}

static bool begin_draw(const sample_job *job, int64_t draw, sample_scratch *s) {
    const int64_t room = round_up(job->vocab, PANEL) + PANEL;
    float *memory = outer_scratch(4 * room * sizeof(float));
    if (!memory) return false;
    *s = (sample_scratch){memory, memory + room, {0, (int32_t *)memory + 2 * room, memory + 3 * room}};
    job->tokens[draw] = NO_TOKEN;
    return true;
}

// Copies the logits to the scores, and reports the likeliest tokens. False if any is not finite.
static bool read_logits(const sample_job *job, int64_t draw, const float *logits, sample_scratch *s) {
    const int64_t wanted = job->integers[job->rows[draw]].logprobs, top = smaller(wanted, job->drawable);
    if (!copy_finite(logits, job->vocab, s->scores)) return false;
    if (wanted >= 0) {
        const float best = row_max(s->scores, job->vocab);
        s->normaliser = best + log_total(s->scores, job->vocab, best);
    }
    pad_row(s->scores, job->drawable);
    if (top > 0) {
        int32_t *ids = job->top_ids + draw * job->top_width;
        keep_best(&s->list, s->scores, job->drawable, top);
        rank(&s->list, top, ids);
        for (int64_t i = 0; i < top; i++)
            job->top_logprobs[draw * job->top_width + i] = (float)(logits[ids[i]] - s->normaliser);
    }
    return true;
}

static void constrain(const sample_job *job, int64_t draw, sample_scratch *s) {
    penalise(job, draw, s->scores, s->list.ids);
    if (job->masks) apply_mask(job->masks + draw * pieces(job->drawable, 32), s->scores, job->drawable);
}

// `logits` may be NULL if no logprobs are wanted.
static void end_draw(const sample_job *job, int64_t draw, const float *logits, sample_scratch *s) {
    const int64_t row = job->rows[draw], position = job->positions[draw];
    int32_t token;
    if (position < job->integers[row].prompt_length) {
        token = job->history[row * job->history_width + position];
    } else {
        constrain(job, draw, s);
        token = draw_token(job, draw, s);
        if (token != NO_TOKEN && job->integers[row].logprobs == ESTIMATED_LOGPROB) {
            const float best = row_max(s->scores, job->drawable);
            job->logprobs[draw] = (float)(s->scores[token] - best - log_total(s->scores, job->drawable, best));
            logits = NULL;
        }
    }
    if (token != NO_TOKEN && logits) job->logprobs[draw] = (float)(logits[token] - s->normaliser);
    job->tokens[draw] = token;
}

// After all the draws, because later ones of a sequence read the places of its earlier ones.
static void record_tokens(const sample_job *job) {
    for (int64_t draw = 0; draw < job->draws; draw++)
        if (job->tokens[draw] != NO_TOKEN)
            job->history[job->rows[draw] * job->history_width + job->positions[draw]] =
                job->tokens[draw];
}

static bool sample_task(const void *context, int64_t draw) {
    const sample_job *job = context;
    const float *logits = job->logits + draw * job->vocab;
    sample_scratch s;
    if (!begin_draw(job, draw, &s)) return false;
    if (read_logits(job, draw, logits, &s)) end_draw(job, draw, logits, &s);
    return true;
}

static bool sample(const sample_job *job, int threads) {
    if (!run_tasks(sample_task, job, job->draws, threads)) return false;
    record_tokens(job);
    return true;
}
