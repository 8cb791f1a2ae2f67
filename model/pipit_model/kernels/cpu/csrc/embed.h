// Look-ups in a packed matrix.
#pragma once

#include "vec.h"

static void restore_row(const matrix *table, int64_t id, float *out) {
    const int64_t group = id / GROUP, column = id % GROUP;
    const int8_t *pairs = (const int8_t *)table->weights + group * depth_of(table) * GROUP * 2;
    const float *scales = table->scales + group * pieces(table->inputs, BLOCK) * GROUP + column;
    for (int64_t k = 0; k < table->inputs; k++) {
        const float value = scales[k / BLOCK * GROUP] * pairs[(k / 2 * GROUP + column) * 2 + k % 2];
        out[k] = table->centre[k] + table->spread[k] * value;
    }
}

static void widen_row(const matrix *table, int64_t id, float *out) {
    const int64_t width = table->inputs, item = item_bytes(table->type);
    const char *column = table->weights + (id / GROUP * width * GROUP + id % GROUP) * item;
    for (int64_t k = 0; k < width; k += LANES) {
        _Alignas(vec) char gathered[sizeof(vec)] = {0};
        for (int64_t i = 0; i < smaller(LANES, width - k); i++) {
            if (item == 2) memcpy(gathered + i * 2, column + (k + i) * GROUP * 2, 2);
            else memcpy(gathered + i * 4, column + (k + i) * GROUP * 4, 4);
        }
        put_upto(out + k, width - k, widen(table->type, gathered) * table->unit);
    }
}

static bool embed_task(const void *context, int64_t row) {
    const embed_job *job = context;
    const int64_t width = job->table.inputs;
    float *out = job->out + row * width;
    (job->table.type == INT8_PAIRS ? restore_row : widen_row)(&job->table, job->ids[row], out);
    for (int64_t k = 0; job->residual && k < width; k++) out[k] += job->residual[row * width + k];
    return true;
}

static bool embed(const embed_job *job, int threads) {
    return run_tasks(embed_task, job, job->rows, threads);
}
