// A mixture of experts: each row's choice among them, and their feed-forwards on the rows that
// chose them. An expert that no row chose is never read.
#pragma once

#include "float_linear.h"

static bool route_row(const void *context, int64_t row) {
    const route_job *job = context;
    const int64_t count = job->experts, padded = round_up(count, PANEL), width = job->width;
    const float *x = job->x + row * width;
    float scores[MOST_EXPERTS], odds[MOST_EXPERTS], *shares = job->shares + row * count, total = 0;
    for (int64_t e = 0; e < count; e++) {
        lane_sums sums = {0};
        FOR_EACH_VEC(at, v, width) {
            if (at >= width) continue;
            const vec weights = load_upto(job->router + e * width + at, width - at, 0);
            sums.part[v] = fused(load_upto(x + at, width - at, 0), weights, sums.part[v]);
        }
        scores[e] = fold(sums), shares[e] = 0;
    }
    pad_row(scores, count);
    const float highest = row_max(scores, padded);
    for (int64_t e = 0; e < padded; e += LANES) put(odds + e, exponential(load(scores + e) - highest));
    for (int64_t taken = 0; taken < job->chosen; taken++) {
        int64_t best = 0;
        for (int64_t e = 1; e < count; e++) best = scores[e] > scores[best] ? e : best;
        shares[best] = odds[best], scores[best] = -INFINITY;
    }
    for (int64_t e = 0; e < count; e++) total += job->renormalises ? shares[e] : odds[e];
    for (int64_t e = 0; e < count; e++) shares[e] = shares[e] ? shares[e] / total : 0;
    return true;
}

static bool route(const route_job *job, int threads) {
    return run_tasks(route_row, job, job->rows, threads);
}

// Some of the rows that chose one expert. Each pair of a row and an expert has a seat, and an
// expert's seats are consecutive.
typedef struct {
    const expert *expert;
    int64_t first_seat, rows;
} expert_task;

typedef struct {
    const experts_job *job;
    float *results;  // [seats, width]
    expert_task *tasks;
    int32_t *rows;   // [seats]
    int32_t *seats;  // [rows, experts], wherever the share is not 0
    int threads;     // for each product
} seating;

static bool multiply_expert(const seating *s, const matrix *layer, int64_t rows, const float *x, float *out) {
    const linear_job product = {rows, x, *layer, .out = out};
    return (layer->bits ? s->job->multiply_integers : float_linear)(&product, s->threads);
}

static bool run_expert(const void *context, int64_t task) {
    const seating *s = context;
    const expert_task t = s->tasks[task];
    const int64_t width = s->job->width, wide = t.expert->down.inputs;
    float *both = outer_scratch(t.rows * 3 * wide * sizeof(float));
    if (!both) return false;
    float *gated = both + t.rows * 2 * wide, *seats = s->results + t.first_seat * width;
    for (int64_t r = 0; r < t.rows; r++)  // the results will take the place of these inputs
        memcpy(seats + r * width, s->job->x + s->rows[t.first_seat + r] * width, width * sizeof(float));
    if (!multiply_expert(s, &t.expert->gate_up, t.rows, seats, both)) return false;
    for (int64_t r = 0; r < t.rows; r++, both += 2 * wide)
        for (int64_t at = 0; at < wide; at += LANES) {
            const vec gate = activate(s->job->activation, load_upto(both + at, wide - at, 0));
            put_upto(gated + r * wide + at, wide - at, gate * load_upto(both + wide + at, wide - at, 0));
        }
    return multiply_expert(s, &t.expert->down, t.rows, gated, seats);
}

// Always in the order of the experts' numbers, so that the bits do not depend on the other rows.
static bool add_up_experts(const void *context, int64_t row) {
    const seating *s = context;
    const experts_job *job = s->job;
    const int64_t width = job->width;
    float *out = memset(job->out + row * width, 0, width * sizeof(float));
    for (int64_t e = row * job->count; e < (row + 1) * job->count; e++) {
        if (!job->shares[e]) continue;
        const float *result = s->results + s->seats[e] * width;
        const vec share = splat(job->shares[e]);
        for (int64_t at = 0, left = width; left > 0; at += LANES, left -= LANES)
            put_upto(out + at, left, fused(load_upto(result + at, left, 0), share, load_upto(out + at, left, 0)));
    }
    for (int64_t at = 0; job->residual && at < width; at++) out[at] += job->residual[row * width + at];
    return true;
}

// Fills the seats, and returns the number of tasks.
static int64_t seat_rows(seating *s) {
    const experts_job *job = s->job;
    int64_t tasks = 0;
    for (int64_t e = 0, seat = 0; e < job->count; e++) {
        const int64_t first = seat;
        for (int64_t row = 0, at = e; row < job->rows; row++, at += job->count)
            if (job->shares[at]) s->rows[seat] = (int32_t)row, s->seats[at] = (int32_t)seat++;
        const int64_t rows = seat - first, parts = pieces(rows, BLOCK_ROWS);
        for (int64_t part = 0; part < parts; part++) {
            const int64_t start = even_cut(rows, parts, part), end = even_cut(rows, parts, part + 1);
            s->tasks[tasks++] = (expert_task){job->experts + e, first + start, end - start};
        }
    }
    return tasks;
}

static bool mix_experts(const experts_job *job, int threads) {
    const int64_t pairs = job->rows * job->count;
    int64_t seats = 0;
    for (int64_t at = 0; at < pairs; at++) seats += job->shares[at] != 0;
    const int64_t result_bytes = round_up(seats * job->width * sizeof(float), CACHE_LINE);
    char *memory = malloc(CACHE_LINE + result_bytes + seats * sizeof(expert_task) + (seats + pairs) * sizeof(int32_t));
    if (!memory) return false;
    seating s = {job, (float *)(memory + -(uintptr_t)memory % CACHE_LINE)};
    s.tasks = (expert_task *)((char *)s.results + result_bytes);
    s.rows = (int32_t *)(s.tasks + seats), s.seats = s.rows + seats;
    const int64_t tasks = seat_rows(&s);
    // An expert's products are short, so a thread takes whole experts if there are enough of them.
    s.threads = tasks < threads ? threads : 1;
    const bool done = run_tasks(run_expert, &s, tasks, threads / s.threads) &&
                      run_tasks(add_up_experts, &s, job->rows, threads);
    free(memory);
    return done;
}
