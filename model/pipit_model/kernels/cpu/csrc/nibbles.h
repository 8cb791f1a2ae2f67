// How weights of 4 bits are packed.
//
// A bundle is [GROUP] words of 4 bytes. The low halves of a word's bytes are its column's first
// four inputs, and the high halves the next four. Each half is an index into the levels.
#pragma once

#include "vec.h"

enum {
    SIZES = 8,    // levels of each sign
    OFFSET = 20,  // which is added to them, because x86 multiplies unsigned bytes by signed ones
    // One 16-bit sum takes half of a span's products.
    LARGEST_BYTE_INPUT = INT16_MAX / (SPAN / 2 * 2 * OFFSET),
};

// The positive levels in rising order, and then their negatives. On normal noise, they are as good
// as the best 16 real numbers.
static const uint8_t LEVELS[2 * SIZES] = {21, 23, 25, 27, 29, 32, 35, 40, 19, 17, 15, 13, 11, 8, 5, 0};

INLINE float level(int index) { return (float)(LEVELS[index] - OFFSET); }

// A lane is one column, and holds the levels of QUAD neighbouring inputs as bytes.
INLINE vec read_quads(const char *bundle, int column, const int quad) {
    const uvec words = (uvec)load(bundle + column * QUAD);
    return look_up_bytes(LEVELS, (vec)(words >> 4 * quad & 0x0f0f0f0f));
}

INLINE int shift_of(int64_t input) { return input % QUAD * 8 + input % BUNDLE / QUAD * 4; }
