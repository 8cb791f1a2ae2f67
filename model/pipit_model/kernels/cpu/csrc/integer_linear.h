// Products with a matrix of integers, for which the activations are rounded to integers too.
//
// They get as many bits as a block's int32 sum has room for: 13 beside weights of 12, and all 16
// beside weights of 8. That keeps a language model's outliers. Beside weights of 4 they are rotated,
// which leaves no outliers, and become bytes. Each row has scales of its own, so its neighbours
// cannot change it.
#pragma once

#include "integer_tile.h"
#include "linear.h"
#include "nibble_tile.h"

#ifndef SHIFTS_ARE_FREE
#define SHIFTS_ARE_FREE false  // whether they run beside the multiplications, or take their place
#endif

enum {
    ROWS_AT_ONCE = 4,
    UNPACK_FROM_TILES = 8,  // from so many, unpacking a block once beats unpacking it in each
    UNPACK_NIBBLES_FROM_ROWS = 7,
};

typedef uint16_t short_vec __attribute__((vector_size(sizeof(vec) / 2)));

typedef struct {
    const linear_job *job;
    int64_t row_blocks;
    int64_t block_bytes;
    char *blocks;    // [blocks, rows], each an integer_block or a byte_block
    float *scales;   // [blocks, rows]
    float *centred;  // [rows], each row's product with the centre
} integer_rows;

INLINE void write_integers(const float *x, const int64_t count, float factor, integer_block *out) {
    FOR_EACH_VEC(at, v, count) {
        const uvec rounded = (uvec)fused(load(x + at), splat(factor), splat(ROUNDER));
        const short_vec low_bits = __builtin_convertvector(rounded, short_vec);
        memcpy(out->values + at, &low_bits, sizeof low_bits);
    }
}

INLINE void write_bytes(float *x, const int64_t count, float factor, byte_block *out) {
    int32_t bits[BLOCK], total = 0;
    FOR_EACH_VEC(at, v, count) put(bits + at, fused(load(x + at), splat(factor), splat(ROUNDER)));
    for (int64_t k = 0; k < count; k++) total += out->values[k] = (int8_t)bits[k];
    out->excess = OFFSET * total;
}

// Rounds one block of a row, and returns its scale.
INLINE float round_inputs(const matrix *layer, const float *row, int64_t first, const int64_t count,
                          lane_sums *centred, void *out) {
    const bool to_bytes = layer->bits == 4;
    const int64_t stored = to_bytes ? round_up(count, SPAN) : count;
    const float most =
        to_bytes ? LARGEST_BYTE_INPUT : (float)smaller(INT16_MAX, (INT32_MAX / BLOCK) >> (layer->bits - 1));
    float spread[BLOCK], size[PANEL] = {0};
    FOR_EACH_VEC(at, v, stored) {
        const int64_t k = first + smaller(at, count), left = count - at;
        const vec value = load_upto(row + k, left, 0);
        centred->part[v] = fused(value, load_upto(layer->centre + k, left, 0), centred->part[v]);
        put(spread + at, value * load_upto(layer->spread + k, left, 0));
    }
    if (to_bytes) rotate_row(spread, stored);
    FOR_EACH_VEC(at, v, stored) {
        const vec value = load(spread + at);
        put(size + v * LANES, larger(larger(value, -value), load(size + v * LANES)));
    }
    // Values too small for a finite factor count as zeros.
    const float largest = row_max(size, PANEL), factor = largest > 0x1p-112f ? most / largest : 0;
    if (to_bytes) write_bytes(spread, stored, factor, out);
    else write_integers(spread, stored, factor, out);
    return largest / most;
}

static bool round_rows(const void *context, int64_t task) {
    const integer_rows *x = context;
    const matrix *layer = &x->job->layer;
    const int64_t rows = x->job->rows;
    for (int64_t row = task * ROWS_AT_ONCE; row < smaller((task + 1) * ROWS_AT_ONCE, rows); row++) {
        const float *inputs = x->job->x + row * layer->inputs;
        lane_sums centred = {0};  // NaN if any input is not finite, which then reaches every output
        for (int64_t k = 0, at = row; k < layer->inputs; k += BLOCK, at += rows) {
            const int64_t left = layer->inputs - k;
            void *block = x->blocks + at * x->block_bytes;
            x->scales[at] = left >= BLOCK ? round_inputs(layer, inputs, k, BLOCK, &centred, block)
                                          : round_inputs(layer, inputs, k, left, &centred, block);
        }
        x->centred[row] = fold(centred);
    }
    return true;
}

INLINE void unpack(const int bits, const char *from, int64_t bundles, char *to) {
    for (int64_t b = 0; b < bundles; b++)
        UNROLLED for (int column = 0; column < GROUP; column += LANES) {
            vec pairs[PAIRS];
            UNROLLED for (int pair = 0; pair < PAIRS; pair++)
                pairs[pair] = read_pairs(bits, from + b * bundle_bytes(bits), column, pair);
            write_pairs(UNPACKED, to + b * bundle_bytes(UNPACKED), column, pairs);
        }
}

static bool integer_patch(const void *context, int64_t task) {
    const integer_rows *x = context;
    const matrix *layer = &x->job->layer;
    const patch p = find_patch(x->job, x->row_blocks, task);
    const int64_t bytes = bundle_bytes(layer->bits);
    const bool unpacks = layer->bits == 4
                             ? p.rows >= UNPACK_NIBBLES_FROM_ROWS
                             : layer->bits == 12 && p.tiles >= UNPACK_FROM_TILES && !SHIFTS_ARE_FREE;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP];
    _Alignas(CACHE_LINE) int16_t unpacked[BLOCK * GROUP];
    for (int64_t r = 0; r < p.rows; r++)
        for (int c = 0; c < GROUP; c += LANES)
            put(sums + r * GROUP + c, splat(x->centred[p.first_row + r]));

    integer_tile t = {.ahead_bytes = pieces(bytes, p.tiles)};
    for (int64_t k = 0, at = p.first_row; k < layer->inputs; k += BLOCK, at += x->job->rows) {
        const bool is_last = k + BLOCK >= layer->inputs;
        t.bundles = stored_inputs(layer, k) / BUNDLE;
        t.weights = bundle_at(layer, p.group, k);
        t.scales = scales_at(layer, p.group, k);
        t.ahead = (uintptr_t)t.weights + (p.rows == 1 ? STREAM_AHEAD : BLOCK / BUNDLE * bytes);
        fetch(t.scales + GROUP, GROUP * sizeof(float), false);
        if (unpacks) {
            if (layer->bits == 4) unpack_nibbles(t.weights, t.bundles, (char *)unpacked);
            else unpack(12, t.weights, t.bundles, (char *)unpacked);
            t.weights = (const char *)unpacked;
        }
        for (int64_t next = 1, row = 0, end; row < p.rows; next++, row = end) {
            end = even_cut(p.rows, p.tiles, next);
            t.x = x->blocks + (at + row) * x->block_bytes;
            t.x_scales = x->scales + at + row;
            t.sums = sums + row * GROUP;
            if (is_last) expect_rows(x->job, p.group, p.first_row + row, end - row);
            if (layer->bits == 4) multiply_nibbles(&t, unpacks, (int)(end - row));
            else multiply_integers(&t, unpacks ? UNPACKED : layer->bits, (int)(end - row));
            if (is_last) finish_rows(x->job, p.group, p.first_row + row, end - row, t.sums);
            t.ahead += t.ahead_bytes * t.bundles;
        }
    }
    return true;
}

static bool integer_linear(const linear_job *job, int threads) {
    if (!job->rows) return true;
    const int64_t blocks = pieces(job->layer.inputs, BLOCK) * job->rows;
    integer_rows x = {job, count_row_blocks(job->rows, threads)};
    x.block_bytes = job->layer.bits == 4 ? sizeof(byte_block) : sizeof(integer_block);
    x.blocks = thread_scratch(blocks * x.block_bytes + (blocks + job->rows) * sizeof(float));
    if (!x.blocks) return false;
    x.scales = (float *)(x.blocks + blocks * x.block_bytes);
    x.centred = x.scales + blocks;
    narrow_rows(job, threads);
    run_tasks(round_rows, &x, pieces(job->rows, ROWS_AT_ONCE), threads);
    return run_tasks(integer_patch, &x, count_patches(job, x.row_blocks), threads);
}
