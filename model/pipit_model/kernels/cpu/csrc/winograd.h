// Winograd's F(2x2, 3x3) and F(4x4, 3x3), as Lavin and Gray give them in "Fast Algorithms for
// Convolutional Neural Networks".
//
// A square of 2 by 2 outputs takes 16 products in place of 36, and one of 4 by 4 takes 36 in place
// of 144. Its pixels are mixed before them, and their results after. filters.py mixes the weights.
#pragma once

#include "linear.h"
#include "windows.h"

INLINE int64_t count_squares(const convolution_job *job) {
    const windows *from = &job->from;
    return from->pictures * pieces(from->down.outputs, job->side) * pieces(from->across.outputs, job->side);
}

// By its first output.
INLINE place find_square(const windows *from, const int side, int64_t index) {
    const place at = find_place(index, pieces(from->down.outputs, side), pieces(from->across.outputs, side));
    return (place){at.picture, at.row * side, at.column * side};
}

#define X(i) x[(i) * step]
INLINE void mix_inputs(const int side, vec *x, const int step) {
    const vec a = X(0), b = X(1), c = X(2), d = X(3);
    if (side == 2) {
        X(0) = a - c, X(1) = b + c, X(2) = c - b, X(3) = b - d;
        return;
    }
    const vec e = X(4), even = fused(c, splat(-4), e), odd = fused(b, splat(-4), d);
    X(0) = fused(a - c, splat(4), e - c), X(5) = fused(d - b, splat(-4), X(5) - d);
    X(1) = even + odd, X(2) = even - odd;
    X(3) = fused(d - b, splat(2), e - c), X(4) = fused(d - b, splat(-2), e - c);
}

// The results take the first places.
INLINE void mix_products(const int side, vec *x, const int step) {
    const vec sum = X(1) + X(2), difference = X(1) - X(2);
    if (side == 2) {
        X(0) += sum, X(1) = difference - X(3);
        return;
    }
    const vec far_sum = X(3) + X(4), far_difference = X(3) - X(4);
    X(0) += sum + far_sum, X(1) = fused(far_difference, splat(2), difference);
    X(2) = fused(far_sum, splat(4), sum), X(3) = fused(far_difference, splat(8), difference) + X(5);
}
#undef X

#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

// Writes a row for each product, `stride` apart.
INLINE void spread_square(const convolution_job *job, const int side, int64_t index, float *to, int64_t stride) {
    const windows *from = &job->from;
    const int span = side + 2;
    const place at = find_square(from, side, index);
    const float *pixels[MOST_PRODUCTS];
    for (int p = 0; p < span * span; p++)
        pixels[p] = pixel_at(from, at.picture, tap(&from->down, at.row, p / span),
                             tap(&from->across, at.column, p % span));
    for (int64_t c = 0, first = job->first_channel, end = job->channels; c < end; c += LANES) {
        vec x[MOST_PRODUCTS];
        EACH(j, span) {
            EACH(i, span) x[i * span + j] = pixels[i * span + j] ? load(pixels[i * span + j] + first + c) : splat(0);
            mix_inputs(side, x + j, span);
        }
        EACH(i, span) {
            mix_inputs(side, x + i * span, 1);
            EACH(j, span) put(to + (i * span + j) * stride + c, x[i * span + j]);
        }
    }
}

INLINE void finish_square(const convolution_job *job, const int side, int64_t index, const float *products,
                          int64_t stride) {
    const int64_t height = job->from.down.outputs, width = job->from.across.outputs;
    const int64_t outputs = job->product.layer.outputs, span = side + 2;
    const place at = find_square(&job->from, side, index);
    const int64_t corner = (at.picture * height + at.row) * width + at.column;
    const int64_t rows = smaller(side, height - at.row), columns = smaller(side, width - at.column);
    for (int64_t first = 0; first < outputs; first += GROUP) {
        _Alignas(CACHE_LINE) float sums[4][4][GROUP];
        if (outputs - first < GROUP) memset(sums, 0, sizeof sums);
        for (int64_t i = 0; i < rows; i++) expect_rows(&job->product, first / GROUP, corner + i * width, columns);
        for (int64_t c = 0; c < smaller(GROUP, outputs - first); c += LANES) {
            vec x[MOST_PRODUCTS];
            EACH(j, span) {
                EACH(i, span) x[i * span + j] = load(products + (i * span + j) * stride + first + c);
                mix_products(side, x + j, span);
            }
            EACH(i, side) {
                mix_products(side, x + i * span, 1);
                EACH(j, side) put(sums[i][j] + c, x[i * span + j]);
            }
        }
        for (int64_t i = 0; i < rows; i++)
            finish_rows(&job->product, first / GROUP, corner + i * width, columns, sums[i][0]);
    }
}
#undef EACH

// The channels and the outputs are multiples of PANEL.
static bool multiply_squares(const convolution_job *job, int64_t first, int64_t count, int threads) {
    const int64_t outputs = job->product.layer.outputs, products = (job->side + 2) * (job->side + 2);
    // Each product overwrites the inputs of the one before, which are still in the cache. An odd
    // number of cache lines keeps a square's rows out of each other's sets.
    const int64_t stride = (count * (job->channels > outputs ? job->channels : outputs) / PANEL | 1) * PANEL;
    float *rows = outer_scratch((products + 1) * stride * sizeof *rows);
    if (!rows) return false;
    for (int64_t s = 0; s < count; s++) {
        if (job->side == 2) spread_square(job, 2, first + s, rows + stride + s * job->channels, stride);
        else spread_square(job, 4, first + s, rows + stride + s * job->channels, stride);
    }
    for (int64_t p = 0; p < products; p++) {
        const linear_job product = {count, rows + (p + 1) * stride, job->winograd[p], .out = rows + p * stride};
        if (!job->multiply(&product, threads)) return false;
    }
    for (int64_t s = 0; s < count; s++) {
        if (job->side == 2) finish_square(job, 2, first + s, rows + s * outputs, stride);
        else finish_square(job, 4, first + s, rows + s * outputs, stride);
    }
    return true;
}
