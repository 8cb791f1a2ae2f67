// A matrix whose outputs each lie in one piece, so that a few of them can be read cheaply.
//
// Its products turn a block at a time into the usual layout, and so give the usual bits.
#pragma once

#include "vec.h"

INLINE int64_t picked_output(const linear_job *job, int64_t column) {
    return job->picks ? job->picks[smaller(column, job->layer.outputs - 1)] : column;
}

// Writes a group's bundles for the block at input `first`, and its scales.
static void gather_block(const linear_job *job, int64_t group, int64_t first, char *bundles, float *scales) {
    const matrix *m = &job->layer;
    const int64_t words = stored_inputs(m, first) * m->bits / 32;
    for (int column = 0; column < GROUP; column += LANES) {
        const char *rows[LANES];
        for (int i = 0; i < LANES; i++) {
            const int64_t output = picked_output(job, group * GROUP + column + i);
            rows[i] = word_at(m, output, first * m->bits / 32);
            scales[column + i] = scales_at(m, output / GROUP, first)[output % GROUP];
        }
        int64_t word = 0;
        for (; word + LANES <= words; word += LANES) {
            vec square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(rows[i] + word * QUAD);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) put(bundles + ((word + i) * GROUP + column) * QUAD, square[i]);
        }
        for (; word < words; word++)
            for (int i = 0; i < LANES; i++)
                memcpy(bundles + (word * GROUP + column + i) * QUAD, rows[i] + word * QUAD, QUAD);
    }
}

static void expect_picks(const linear_job *job, int64_t group) {
    const matrix *m = &job->layer;
    for (int64_t column = group * GROUP; column < smaller((group + 1) * GROUP, m->outputs); column++) {
        const int64_t output = job->picks[column];
        for (int64_t word = 0; word < output_words(m); word += CACHE_LINE / QUAD)
            __builtin_prefetch(word_at(m, output, word), 0, 2);
        for (int64_t k = 0; k < m->inputs; k += BLOCK)
            __builtin_prefetch(scales_at(m, output / GROUP, k) + output % GROUP);
    }
}
