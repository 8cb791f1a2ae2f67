// Products with a matrix of integers, for which the activations are rounded to integers too.
//
// Beside weights of 12 bits they get 13, which is what a block's int32 sum has room for, and keeps
// a language model's outliers. Beside narrower weights they are rotated, which leaves no outliers,
// and become bytes. Each row has scales of its own, so its neighbours cannot change it.
#pragma once

#include "byte_tile.h"
#include "linear.h"
#include "rotation.h"
#include "row_major.h"

#ifndef SHIFTS_ARE_FREE
#define SHIFTS_ARE_FREE false  // whether they run beside the multiplications, or take their place
#endif

enum {
    ROWS_AT_ONCE = 4,
    LARGEST_SHORT_INPUT = INT32_MAX / BLOCK / 2048,  // beside weights of 12 bits
    UNPACK_FROM_TILES = 8,  // from so many, unpacking a block once beats unpacking it in each
    UNPACK_NIBBLES_FROM_ROWS = 7,
    ONE_PASS_AHEAD = LANES == 16 ? 4096 : 1024,  // bytes, as measured with AVX-512 and with AVX2
};

typedef struct {
    const linear_job *job;
    int64_t row_blocks;
    int64_t block_bytes;
    char *blocks;    // [blocks, rows], each an integer_block or a byte_block
    float *scales;   // [blocks, rows]
    float *centred;  // [rows], each row's product with the centre
} integer_rows;

// Rounds one block of a row, and returns its scale. `stored` is `count` with its padding.
INLINE float round_inputs(const matrix *layer, const float *row, int64_t first, const int64_t count,
                          const int64_t stored, lane_sums *centred, void *out) {
    const int bits = layer->bits;
    const float most = bits == 4 ? LARGEST_BYTE_INPUT : bits == 8 ? BYTE_RANGE : LARGEST_SHORT_INPUT;
    vec spread[BLOCK / LANES];
    FOR_EACH_VEC(at, v, stored) {
        const int64_t k = first + smaller(at, count), left = count - at;
        const vec value = load_upto(row + k, left, 0);
        centred->part[v] = fused(value, load_upto(layer->centre + k, left, 0), centred->part[v]);
        spread[at / LANES] = value * load_upto(layer->spread + k, left, 0);
    }
    if (is_rotated(layer)) rotate_row(spread, stored);
    const float largest = bits == 8 ? byte_range(spread, stored) : largest_size(spread, stored);
    const float factor = largest > 0x1p-112f ? most / largest : 0;  // any less counts as zero
    if (is_rotated(layer)) {
        byte_block *block = out;
        block->excess = (bits == 4 ? OFFSET : BYTE_OFFSET) * write_inputs(8, spread, stored, factor, block->values);
    } else {
        write_inputs(16, spread, stored, factor, out);
    }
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
            const int64_t left = layer->inputs - k, stored = round_up(stored_inputs(layer, k), PANEL);
            void *block = x->blocks + at * x->block_bytes;
            x->scales[at] = left >= BLOCK ? round_inputs(layer, inputs, k, BLOCK, BLOCK, &centred, block)
                                          : round_inputs(layer, inputs, k, left, stored, &centred, block);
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
                             ? p.rows >= UNPACK_NIBBLES_FROM_ROWS && (p.tiles >= UNPACK_FROM_TILES || !SHIFTS_ARE_FREE)
                             : layer->bits == 12 && p.tiles >= UNPACK_FROM_TILES && !SHIFTS_ARE_FREE;
    // The first of several passes runs through the whole block, so all of it must have come by then.
    const bool reads_in_order = p.tiles == 1 && takes_one_pass((int)p.rows) && layer->bits != 4;
    const int64_t distance = reads_in_order ? ONE_PASS_AHEAD : BLOCK / BUNDLE * bytes;
    const byte_weights kind = layer->bits == 8 ? BYTES_OF_8_BITS : unpacks ? BYTES_OF_4_BITS : NIBBLES;
    _Alignas(CACHE_LINE) float sums[BLOCK_ROWS * GROUP];
    _Alignas(CACHE_LINE) int16_t unpacked[BLOCK * GROUP];
    _Alignas(CACHE_LINE) char gathered[BLOCK * GROUP * 12 / 8];
    _Alignas(CACHE_LINE) float gathered_scales[GROUP];
    if (x->job->picks) expect_picks(x->job, p.group);
    for (int64_t r = 0; r < p.rows; r++)
        for (int c = 0; c < GROUP; c += LANES)
            put(sums + r * GROUP + c, splat(x->centred[p.first_row + r]));

    integer_tile t = {.ahead_bytes = pieces(bytes, p.tiles)};
    for (int64_t k = 0, at = p.first_row; k < layer->inputs; k += BLOCK, at += x->job->rows) {
        const bool is_last = k + BLOCK >= layer->inputs;
        t.bundles = stored_inputs(layer, k) / BUNDLE;
        t.weights = bundle_at(layer, p.group, k);
        t.scales = scales_at(layer, p.group, k);
        t.ahead = (uintptr_t)t.weights + distance;
        fetch(t.scales + GROUP, GROUP * sizeof(float), false);
        if (layer->is_row_major) {
            gather_block(x->job, p.group, k, gathered, gathered_scales);
            t.weights = gathered, t.scales = gathered_scales;
            t.ahead = (uintptr_t)(x->job->picks ? gathered : bundle_at(layer, p.group + 1, k));
        }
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
            if (is_rotated(layer)) multiply_bytes(&t, kind, (int)(end - row));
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
    x.block_bytes = is_rotated(&job->layer) ? sizeof(byte_block) : sizeof(integer_block);
    x.blocks = thread_scratch(blocks * x.block_bytes + (blocks + job->rows) * sizeof(float));
    if (!x.blocks) return false;
    x.scales = (float *)(x.blocks + blocks * x.block_bytes);
    x.centred = x.scales + blocks;
    narrow_rows(job, threads);
    run_tasks(round_rows, &x, pieces(job->rows, ROWS_AT_ONCE), threads);
    return run_patches(integer_patch, &x, job, x.row_blocks, threads);
}
