// Look-ups in a packed matrix.
#pragma once

#include "bundles.h"
#include "nibbles.h"
#include "rotation.h"

static void restore_row(const matrix *table, int64_t id, float *out) {
    _Alignas(vec) char bundle[3 * GROUP * QUAD] = {0};  // with LANES of this row's bundles as its columns
    for (int64_t first = 0; first < table->inputs; first += LANES * BUNDLE) {
        const int64_t count = smaller(LANES * BUNDLE, table->inputs - first);
        for (int64_t b = 0; b < pieces(count, BUNDLE); b++)
            for (int i = 0; i < 3; i++)
                memcpy(bundle + (i * GROUP + b) * QUAD, word_at(table, id, (first / BUNDLE + b) * 3 + i), QUAD);
        int16_t pairs[PAIRS][LANES][2], values[LANES * BUNDLE];
        UNROLLED for (int pair = 0; pair < PAIRS; pair++) put(pairs[pair], read_pairs(12, bundle, 0, pair));
        for (int b = 0; b < LANES; b++)
            UNROLLED for (int pair = 0; pair < PAIRS; pair++) memcpy(values + b * BUNDLE + 2 * pair, pairs[pair][b], QUAD);
        const float scale = scales_at(table, id / GROUP, first)[id % GROUP];
        for (int64_t k = first; k < first + count; k++)
            out[k] = table->centre[k] + table->spread[k] * (scale * values[k - first]);
    }
}

static void restore_rotated_row(const matrix *table, int64_t id, float *out) {
    const int64_t group = id / GROUP, column = id % GROUP;
    for (int64_t first = 0; first < table->inputs; first += BLOCK) {
        vec rotated[BLOCK / LANES];
        float *levels = (float *)rotated;
        for (int64_t k = 0; k < stored_inputs(table, first); k++) {
            uint32_t word;
            memcpy(&word, word_at(table, id, (first + k) * table->bits / 32), sizeof word);
            levels[k] = table->bits == 8 ? (int8_t)((word >> k % QUAD * 8) - BYTE_OFFSET)
                                         : level(word >> shift_of(k) & 15);
        }
        rotate_row(rotated, stored_inputs(table, first));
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
    (!bits ? widen_row : bits == 12 ? restore_row : restore_rotated_row)(&job->table, job->ids[row], out);
    for (int64_t k = 0; job->residual && k < width; k++) out[k] += job->residual[row * width + k];
    return true;
}

static bool embed(const embed_job *job, int threads) {
    return run_tasks(embed_task, job, job->rows, threads);
}
