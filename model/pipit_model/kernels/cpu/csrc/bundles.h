// How weights of 12 bits are packed. A bundle holds BUNDLE inputs for GROUP columns.
//
// Weights go in and come out as pairs: a lane is one column, and holds the weights of two
// neighbouring inputs as int16. `pair` counts those within the bundle.
#pragma once

#include "integer_inputs.h"

enum { PAIRS = BUNDLE / 2, UNPACKED = 16 };

// UNPACKED weights are [PAIRS, GROUP] pairs of int16.
//
// 12 bits are [3, GROUP] pairs of int16. The first three weights are their high 12 bits, and the
// fourth is spread over their low 4. So a stream reads a quarter less than it would in 16 bits.
INLINE vec read_pairs(const int bits, const char *bundle, int column, const int pair) {
#define WORD(i) ((unsigned_halves)load(bundle + ((i) * GROUP + column) * 4))
    if (bits == UNPACKED) return (vec)WORD(pair);
    if (pair < 3) return (vec)((halves)WORD(pair) >> 4);
    const halves high = (halves)(WORD(0) << 12) >> 4;
    return (vec)((unsigned_halves)high | (WORD(1) & 15) << 4 | (WORD(2) & 15));
#undef WORD
}

INLINE void write_pairs(const int bits, char *bundle, int column, const vec pairs[PAIRS]) {
    const unsigned_halves last = (unsigned_halves)pairs[3];
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
        const int at = pair * GROUP + column;
        if (bits == UNPACKED) {
            put(bundle + at * 4, pairs[pair]);
        } else if (pair < 3) {
            const unsigned_halves share = last >> (8 - 4 * pair) & 15;
            put(bundle + at * 4, (vec)((unsigned_halves)pairs[pair] << 4 | share));
        }
    }
}
