// Rotary position embeddings (RoPE).
#pragma once

// `cos` and `sin` are one position's.
static void apply_rope(float *x, int64_t dim, const float *cos, const float *sin) {
    for (int64_t d = 0, half = dim / 2; d < half; d++) {
        const float low = x[d], high = x[half + d];
        x[d] = low * cos[d] - high * sin[d];
        x[half + d] = high * cos[d] + low * sin[d];
    }
}
