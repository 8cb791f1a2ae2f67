// The side of an integer product that is rounded afresh for each step: activations, queries and
// attention's weights. The other side is stored, as words of two int16 or four bytes.
#pragma once

#include "tile.h"

#ifndef BYTES_SUM_TO_32_BITS
#define BYTES_SUM_TO_32_BITS false
#endif

typedef int16_t halves __attribute__((vector_size(sizeof(vec))));
typedef uint16_t unsigned_halves __attribute__((vector_size(sizeof(vec))));

INLINE vec splat_word(const void *values) {
    float word;
    memcpy(&word, values, sizeof word);
    return splat(word);
}

// Rotation turns a lone outlier into values of equal size. An even range keeps those exact.
enum { BYTE_RANGE = 126 };

// What must be scaled to BYTE_RANGE, for `count` floats to become bytes: the largest of them, or of
// the sums of two neighbours. Without VNNI, x86 adds the products of neighbours in 16 bits. This
// keeps those from saturating, so every instruction set gets the same exact sum.
INLINE float byte_range(const vec *x, const int64_t count) {
    vec best[PANEL_VECS] = {0};
    FOR_EACH_VEC(at, v, count) {
        const vec item = x[at / LANES], pair = item + pick_lanes(item, item, lane_numbers() ^ 1);
        best[v] = larger(larger(absolute(item), absolute(pair)), best[v]);
    }
    return largest_size(best, PANEL);
}

// Rounds x * factor to 8 or 16 bits. `count` is a multiple of PANEL, up to MAX_HEAD_DIM.
INLINE void write_inputs(const int bits, const vec *x, const int64_t count, float factor, void *restrict out) {
    _Alignas(vec) uint32_t rounded[MAX_HEAD_DIM];
    FOR_EACH_VEC(at, v, count) put(rounded + at, fused(x[at / LANES], splat(factor), splat(ROUNDER)));
    for (int64_t k = 0; k < count / PANEL * PANEL; k++) {
        if (bits == 8) ((int8_t *)out)[k] = (int8_t)rounded[k];
        else ((int16_t *)out)[k] = (int16_t)rounded[k];
    }
}

INLINE int32_t sum_bytes(const void *bytes, const int64_t count) {
    int32_t total = 0;
    for (int64_t k = 0; k < count / PANEL * PANEL; k++) total += ((const int8_t *)bytes)[k];
    return total;
}
