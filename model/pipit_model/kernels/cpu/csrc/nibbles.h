// How weights of 4 bits are packed and rotated. quantise_rotated.py explains why.
//
// A bundle is [GROUP] words of 4 bytes. The low halves of a word's bytes are its column's first
// four inputs, and the high halves the next four. Each half is an index into the levels.
#pragma once

#include "vec.h"

enum {
    QUAD = 4,
    SIZES = 8,    // levels of each sign
    OFFSET = 20,  // which is added to them, because x86 multiplies unsigned bytes by signed ones
    // One 16-bit sum takes half of a span's products.
    LARGEST_BYTE_INPUT = INT16_MAX / (SPAN / 2 * 2 * OFFSET),
};

// The positive levels in rising order, and then their negatives.
static const uint8_t LEVELS[2 * SIZES] = {21, 23, 25, 27, 29, 32, 35, 40, 19, 17, 15, 13, 11, 8, 5, 0};

INLINE float level(int index) { return (float)(LEVELS[index] - OFFSET); }

// A lane is one column, and holds the levels of QUAD neighbouring inputs as bytes.
INLINE vec read_quads(const char *bundle, int column, const int quad) {
    const uvec words = (uvec)load(bundle + column * QUAD);
    return look_up_bytes(LEVELS, (vec)(words >> 4 * quad & 0x0f0f0f0f));
}

INLINE int shift_of(int64_t input) { return input % QUAD * 8 + input % BUNDLE / QUAD * 4; }

INLINE int64_t rotation_size(int64_t count) { return count & -count; }

// One pass of Hadamard's transform, in the order that is the same for every pass.
INLINE void mix_neighbours(const float *restrict x, const int64_t size, float *restrict out) {
    for (int64_t i = 0; i < size / 2; i++) {
        out[i] = x[2 * i] + x[2 * i + 1];
        out[size / 2 + i] = x[2 * i] - x[2 * i + 1];
    }
}

INLINE void rotate_row(float *x, const int64_t count) {
    const int64_t size = rotation_size(count);
    float spare[BLOCK];
    for (float *own = x; own < x + count; own += size)
        for (int64_t mixed = 1; mixed < size; mixed *= 4) {
            mix_neighbours(own, size, spare);
            if (2 * mixed < size) mix_neighbours(spare, size, own);
            else memcpy(own, spare, size * sizeof *own);
        }
}

// The same for LANES columns at once. `count` is a multiple of 4.
INLINE void rotate_columns(vec *x, int64_t count) {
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
