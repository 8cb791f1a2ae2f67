// A KV cache of integers: int16, or bytes of rotated heads. Each token of each head has its scales.
//
// One head's page is its keys, its values and its `token_scales`. Keys and values are each a square
// of PANEL tokens for every PANEL dimensions. A square is lines of PANEL words, and a word holds
// the items that one instruction multiplies and adds: a key's neighbouring dimensions, or the same
// dimension of neighbouring values. Of bytes, the keys have BYTE_OFFSET added, and the values not,
// since their weights are the unsigned side.
#pragma once

#include "integer_inputs.h"
#include "rotation.h"

enum {
    LINE_BYTES = PANEL * QUAD,
    // Cauchy and Schwarz bound a score by the lengths of its query and key. Scaling by the length,
    // and not by the largest item, leaves small items more bits beside a large one.
    SHORT_LENGTH = 32700,
    RUN_TOKENS = 8 * PANEL,  // whose weights share a scale, and whose values are summed exactly
    LARGEST_SHORT_VALUE = 2047,
    LARGEST_SHORT_WEIGHT = INT32_MAX / RUN_TOKENS / (LARGEST_SHORT_VALUE + 1),
};

// Calls function(bits, dim, ...) with `bits` as a constant, and `dim` too for the commonest size of
// head, whose few vectors then stay in registers.
#define WITH_FIXED_HEAD(function, bits, dim, ...)                                                 \
    ((bits) == 8 ? (dim) == 64 ? function(8, 64, __VA_ARGS__) : function(8, dim, __VA_ARGS__)     \
                 : (dim) == 64 ? function(16, 64, __VA_ARGS__) : function(16, dim, __VA_ARGS__))

INLINE int64_t square_bytes(const int bits) { return PANEL * PANEL * bits / 8; }
INLINE int64_t values_offset(const int bits, int64_t dim) { return pieces(dim, PANEL) * square_bytes(bits); }
INLINE int64_t scales_offset(const int bits, int64_t dim) { return 2 * values_offset(bits, dim); }
INLINE float largest_value(const int bits) { return bits == 8 ? INT8_MAX : LARGEST_SHORT_VALUE; }

// Pads a head with zeros to whole panels, and rotates it if it is to become bytes. The result is
// its squared length, which is not finite if any item is not.
INLINE float prepare_head(const int bits, const float *x, int64_t dim, vec *out) {
    lane_sums squares = {0};
    FOR_EACH_VEC(d, v, dim) {
        const vec item = out[d / LANES] = load_upto(x + smaller(d, dim), dim - d, 0);
        squares.part[v] = fused(item, item, squares.part[v]);
    }
    if (bits == 8) rotate_row(out, round_up(dim, PANEL));
    return fold(squares);
}

// For a query or a key: prepares it, and gives the scale of its integers. That has a floor, below
// which squares underflow. Adding squares * 0 makes it NaN if any item is not finite.
INLINE float scale_head(const int bits, const float *x, int64_t dim, const bool is_query, vec *out) {
    const float squares = prepare_head(bits, x, dim, out);
    const int64_t padded = round_up(dim, PANEL);
    const float scale = bits == 16 ? sqrtf(squares) * (1.f / SHORT_LENGTH)
                                   : (is_query ? byte_range(out, padded) : largest_size(out, padded)) * (1.f / BYTE_RANGE);
    return (scale > 0x1p-70f ? scale : 0x1p-70f) + squares * 0;
}

INLINE void store_key(const int bits, int64_t dim, const float *x, char *page, int64_t offset) {
    vec head[MAX_HEAD_DIM / LANES];
    _Alignas(vec) char items[MAX_HEAD_DIM * 2];
    const int64_t padded = round_up(dim, PANEL);
    const float scale = scale_head(bits, x, dim, false, head);
    write_inputs(bits, head, padded, 1 / scale, items);
    for (int64_t line = 0; line < padded * bits / 8 / QUAD; line++) {
        uint32_t word;
        memcpy(&word, items + line * QUAD, QUAD);
        if (bits == 8) word ^= BYTE_OFFSET * 0x01010101u;
        memcpy(page + line * LINE_BYTES + offset * QUAD, &word, QUAD);
    }
    ((token_scales *)(page + scales_offset(bits, dim)))->keys[offset] = scale;
}

INLINE void store_value(const int bits, int64_t dim, const float *x, char *page, int64_t offset) {
    vec head[MAX_HEAD_DIM / LANES];
    const int64_t padded = round_up(dim, PANEL), in_word = 32 / bits;
    const float squares = prepare_head(bits, x, dim, head), largest = largest_size(head, padded);
    // An upper bound on log2(largest). A float's bits, less the exponent's bias of 127, are a line
    // that stays within 0.087 below its logarithm.
    const ivec size = (ivec)larger(splat(largest), splat(0x1p-40f));
    const float exponent = (float)size[0] * 0x1p-23f - 126.913f;
    const float inverse = exponential(splat(exponent * -0.693147181f))[0] + squares * 0;
    char *line = page + values_offset(bits, dim) + offset / in_word * LINE_BYTES;
    const uint32_t shift = offset % in_word * bits, mask = (1u << bits) - 1;
    FOR_EACH_VEC(d, v, padded) {
        const uvec rounded = (uvec)fused(head[d / LANES], splat(inverse * largest_value(bits)), splat(ROUNDER));
        char *words = line + d / PANEL * square_bytes(bits) + d % PANEL * QUAD;
        const uvec item = rounded & mask;
        put(words, (vec)(((uvec)load(words) & ~(mask << shift)) | item << shift));
    }
    token_scales *scales = (token_scales *)(page + scales_offset(bits, dim));
    scales->value_exponents[offset] = exponent;
    scales->value_inverses[offset] = inverse;
}

// It rewrites words that neighbouring tokens share, so only one thread may write to a head's page.
static void store_token(int bits, const float *key, const float *value, int64_t dim, char *page,
                        int64_t offset) {
    WITH_FIXED_HEAD(store_key, bits, dim, key, page, offset);
    WITH_FIXED_HEAD(store_value, bits, dim, value, page, offset);
}
