// Hadamard's transform, which spreads outliers so that bytes can hold them. It is not normalised.
//
// It mixes runs of the largest power of two that divides the count.
#pragma once

#include "vec.h"

INLINE int64_t rotation_size(int64_t count) { return count & -count; }

// For LANES columns at once.
INLINE void rotate_columns(vec *x, const int64_t count) {
    const int64_t size = rotation_size(count);
    int64_t half = 1;
    for (; 4 * half <= size; half *= 4)  // two passes for each trip to memory
        for (vec *run = x; run < x + count; run += 4 * half)
            for (vec *p = run; p < run + half; p++) {
                const vec a = p[0] + p[half], b = p[0] - p[half];
                const vec c = p[2 * half] + p[3 * half], d = p[2 * half] - p[3 * half];
                p[0] = a + c, p[half] = b + d, p[2 * half] = a - c, p[3 * half] = b - d;
            }
    for (vec *run = x; half < size && run < x + count; run += size)
        for (vec *p = run; p < run + half; p++) {
            const vec low = p[0], high = p[half];
            p[0] = low + high, p[half] = low - high;
        }
}

// The first passes, which stay within a vector.
INLINE vec rotate_lanes(vec x) {
    const ivec lane = lane_numbers();
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        const vec signs = choose((uvec)((lane & half) != 0), splat(-1), splat(1));
        x = fused(x, signs, pick_lanes(x, x, lane ^ half));
    }
    return x;
}

// For one row of `count` floats, a multiple of PANEL.
INLINE void rotate_row(vec *x, const int64_t count) {
    const int64_t vecs = count / LANES;
    if (__builtin_constant_p(count) && vecs == rotation_size(vecs) && vecs <= REGISTERS / 2) {
        vec run[REGISTERS / 2];  // which stays in them for all the passes
        UNROLLED for (int at = 0; at < vecs; at++) run[at] = rotate_lanes(x[at]);
        UNROLLED for (int half = 1; half < vecs; half *= 2)
            UNROLLED for (int at = 0; at < vecs; at++) {
                if (at & half) continue;
                const vec low = run[at], high = run[at + half];
                run[at] = low + high, run[at + half] = low - high;
            }
        UNROLLED for (int at = 0; at < vecs; at++) x[at] = run[at];
        return;
    }
    for (int64_t at = 0; at < vecs; at++) x[at] = rotate_lanes(x[at]);
    rotate_columns(x, vecs);
}
