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

// Rounds x * factor to 8 or 16 bits, and gives the sum of the integers if they are bytes.
// `count` is a multiple of PANEL, up to MAX_HEAD_DIM.
INLINE int32_t write_inputs(const int bits, const vec *x, const int64_t count, float factor, void *restrict out) {
    _Alignas(vec) uint32_t rounded[MAX_HEAD_DIM];
    ivec sums = {0};
    FOR_EACH_VEC(at, v, count) {
        const uvec items = (uvec)fused(x[at / LANES], splat(factor), splat(ROUNDER));
        put(rounded + at, (vec)items);
        sums += (ivec)(items << 24) >> 24;  // the stored byte, which even a NaN leaves small
    }
    for (int64_t k = 0; k < count / PANEL * PANEL; k++) {
        if (bits == 8) ((int8_t *)out)[k] = (int8_t)rounded[k];
        else ((int16_t *)out)[k] = (int16_t)rounded[k];
    }
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        sums += (ivec)pick_lanes((vec)sums, (vec)sums, lane_numbers() ^ half);
    return sums[0];
}
