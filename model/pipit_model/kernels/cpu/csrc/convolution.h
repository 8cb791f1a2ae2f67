// A convolution as products, a few windows at a time so that they stay in the cache.
#pragma once

#include "winograd.h"

static void gather_window(const convolution_job *job, int64_t index, float *to) {
    const windows *from = &job->from;
    const axis *across = &from->across;
    const place at = find_place(index, from->down.outputs, across->outputs);
    const int64_t left = tap(across, at.column, 0), bytes = job->channels * sizeof *to;
    const bool rows_are_runs = job->channels == from->channels && across->dilation == 1 &&
                               left >= 0 && left + across->kernel <= across->size;
    const int64_t run = rows_are_runs ? across->kernel : 1;
    for (int64_t i = 0; i < from->down.kernel; i++) {
        for (int64_t j = 0; j < across->kernel; j += run, to += run * job->channels) {
            const float *pixel =
                pixel_at(from, at.picture, tap(&from->down, at.row, i), tap(across, at.column, j));
            if (pixel) memcpy(to, pixel + job->first_channel, run * bytes);
            else memset(to, 0, run * bytes);
        }
    }
}

INLINE bool takes_each_pixel(const axis *along) {
    return along->kernel == 1 && along->stride == 1 && !along->before && along->outputs == along->size;
}

static bool multiply_windows(const convolution_job *job, int64_t first, int64_t count, int threads) {
    const windows *from = &job->from;
    linear_job product = job->product;
    product.rows = count;
    product.out += row_start(&product, first);
    if (product.residual) product.residual += row_start(&product, first);
    if (takes_each_pixel(&from->down) && takes_each_pixel(&from->across) && job->channels == from->channels) {
        product.x = from->x + first * from->channels;
    } else {
        float *gathered = outer_scratch(count * product.layer.inputs * sizeof *gathered);
        if (!(product.x = gathered)) return false;
        for (int64_t row = 0; row < count; row++)
            gather_window(job, first + row, gathered + row * product.layer.inputs);
    }
    return job->multiply(&product, threads);
}

typedef struct {
    const convolution_job *job;
    int64_t rows, blocks;
    int threads;  // for each block
} convolution_plan;

static bool convolve_block(const void *context, int64_t block) {
    const convolution_plan *plan = context;
    const int64_t first = even_cut(plan->rows, plan->blocks, block);
    const int64_t count = even_cut(plan->rows, plan->blocks, block + 1) - first;
    return (plan->job->side ? multiply_squares : multiply_windows)(plan->job, first, count, plan->threads);
}

// With enough rows each thread takes whole blocks of them. With few, the threads share each block.
static bool convolve(const convolution_job *job, int threads) {
    const int64_t rows = job->side ? count_squares(job) : job->product.rows;
    const bool are_many = rows >= threads * THREAD_ROWS;
    const convolution_plan plan = {job, rows, count_row_blocks(rows, threads), are_many ? 1 : threads};
    return run_tasks(convolve_block, &plan, plan.blocks, are_many ? threads : 1);
}
