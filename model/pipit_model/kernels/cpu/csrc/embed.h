// Look-ups in a packed matrix.
#pragma once

#include "bundles.h"
#include "nibbles.h"

static void restore_row(const matrix *table, int64_t id, float *out) {
    const int64_t group = id / GROUP, column = id % GROUP, lane = id % LANES;
    for (int64_t k = 0; k < table->inputs; k += BUNDLE) {
        const float scale = scales_at(table, group, k)[column];
        const char *bundle = bundle_at(table, group, k);
        int16_t values[PAIRS][LANES][2];
        UNROLLED for (int pair = 0; pair < PAIRS; pair++)
            put(values[pair], read_pairs(table->bits, bundle, column - lane, pair));
        for (int64_t i = 0; i < smaller(BUNDLE, table->inputs - k); i++) {
            const float value = scale * values[i / 2][lane][i % 2];
            out[k + i] = table->centre[k + i] + table->spread[k + i] * value;
        }
    }
}

static void restore_rotated_row(const matrix *table, int64_t id, float *out) {
    const int64_t group = id / GROUP, column = id % GROUP;
    for (int64_t first = 0; first < table->inputs; first += BLOCK) {
        float levels[BLOCK];
        for (int64_t k = 0; k < stored_inputs(table, first); k++) {
            uint32_t word;
            memcpy(&word, bundle_at(table, group, first + k) + column * QUAD, sizeof word);
            levels[k] = level(word >> shift_of(k) & 15);
        }
        rotate_row(levels, stored_inputs(table, first));
        const float scale = scales_at(table, group, first)[column];
        for (int64_t k = first; k < smaller(first + BLOCK, table->inputs); k++)
            out[k] = table->centre[k] + table->spread[k] * (levels[k - first] * scale);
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
    const int bits = job->table.bits;
    (bits == 4 ? restore_rotated_row : bits ? restore_row : widen_row)(&job->table, job->ids[row], out);
    for (int64_t k = 0; job->residual && k < width; k++) out[k] += job->residual[row * width + k];
    return true;
}

static bool embed(const embed_job *job, int threads) {
    return run_tasks(embed_task, job, job->rows, threads);
}
