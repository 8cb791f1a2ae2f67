// Loads, stores, reductions and elementary functions over the vector type.
#pragma once

typedef uint32_t uvec __attribute__((vector_size(sizeof(vec))));
typedef int32_t ivec __attribute__((vector_size(sizeof(vec))));
typedef float unaligned_vec __attribute__((vector_size(sizeof(vec)), aligned(1), may_alias));
enum { PANEL_VECS = PANEL / LANES, CACHE_LINE = 64 };
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits

INLINE vec load(const void *p) { return *(const unaligned_vec *)p; }
INLINE void put(void *p, vec x) { *(unaligned_vec *)p = x; }

INLINE ivec lane_numbers(void) {
    ivec lane;
    UNROLLED for (int i = 0; i < LANES; i++) lane[i] = i;
    return lane;
}

// The lanes of `a` and then of `b`, by their numbers, which the compiler must be able to work out.
INLINE vec pick_lanes(vec a, vec b, const ivec numbers) {
#if defined(__clang__)
    vec picked;
    UNROLLED for (int i = 0; i < LANES; i++)
        picked[i] = numbers[i] < LANES ? a[numbers[i] % LANES] : b[numbers[i] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, numbers);
#endif
}

INLINE void transpose(vec x[LANES]) {
    const ivec lane = lane_numbers();
    UNROLLED for (int half = 1; half < LANES; half *= 2) {
        const ivec low = lane + (((lane & half) != 0) & (LANES - half));
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (i & half) continue;
            const vec a = x[i], b = x[i + half];
            x[i] = pick_lanes(a, b, low), x[i + half] = pick_lanes(a, b, low + half);
        }
    }
}

// Asks for memory that is about to be read or written.
INLINE void fetch(const void *start, int64_t bytes, const bool to_write) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) {
        if (to_write) __builtin_prefetch((const char *)start + at, 1);
        else __builtin_prefetch((const char *)start + at);
    }
}

// A row's last few elements go through the same vector code as the rest, so they round alike.
// `left` is the number of elements from p to the end of the row, and negative past it.
INLINE vec load_upto(const float *p, int64_t left, float filler) {
    if (left >= LANES) return load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < left ? p[i] : filler;
    return load(lanes);
}

INLINE void put_upto(float *p, int64_t left, vec x) {
    if (left >= LANES) put(p, x);
    else for (int i = 0; i < left; i++) p[i] = x[i];
}

INLINE vec widen(item_type type, const void *p) {
    return type == FLOAT32 ? load(p) : type == FLOAT16 ? load_float16(p) : load_bfloat16(p);
}

INLINE vec choose(uvec where, vec yes, vec no) {
    return (vec)((where & (uvec)yes) | (~where & (uvec)no));
}

INLINE vec absolute(vec x) { return (vec)((uvec)x & INT32_MAX); }

// Rounds to the nearest, ties to even.
INLINE void narrow(item_type type, void *p, vec x) {
    if (type == FLOAT32) put(p, x);
    else if (type == FLOAT16) store_float16(p, x);
    else {
        uvec bits = (uvec)choose((uvec)(x == x), x, splat(NAN));
        bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        for (int i = 0; i < LANES; i++) ((uint16_t *)p)[i] = (uint16_t)bits[i];
    }
}

// Sums are kept in PANEL lanes whatever the register's width, and then folded in one fixed
// order. That is what makes every instruction set give the same bits.
typedef struct {
    vec part[PANEL_VECS];
} lane_sums;

#define FOR_EACH_VEC(at, v, count)                        \
    for (int64_t base = 0; base < (count); base += PANEL) \
        UNROLLED for (int64_t v = 0, at = base; v < PANEL_VECS; v++, at += LANES)

INLINE float fold(lane_sums sums) {
    UNROLLED for (int half = PANEL_VECS / 2; half; half /= 2)
        UNROLLED for (int v = 0; v < half; v++) sums.part[v] += sums.part[v + half];
    vec x = sums.part[0];
    UNROLLED for (int half = LANES / 2; half; half /= 2) x += pick_lanes(x, x, lane_numbers() ^ half);
    return x[0];
}

// Of lanes that are not NaN.
INLINE float largest_lane(vec x) {
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        x = larger(pick_lanes(x, x, lane_numbers() ^ half), x);
    return x[0];
}

// Of a row that is padded to a multiple of PANEL.
INLINE float row_max(const float *x, int64_t count) {
    vec best[PANEL_VECS];
    for (int v = 0; v < PANEL_VECS; v++) best[v] = splat(-INFINITY);
    FOR_EACH_VEC(at, v, count) best[v] = larger(load(x + at), best[v]);
    for (int v = 1; v < PANEL_VECS; v++) best[0] = larger(best[v], best[0]);
    return largest_lane(best[0]);
}

// The largest absolute value of `count` floats, a multiple of PANEL, leaving aside NaN.
INLINE float largest_size(const vec *x, const int64_t count) {
    vec best[PANEL_VECS] = {0};
    FOR_EACH_VEC(at, v, count) best[v] = larger(absolute(x[at / LANES]), best[v]);
    for (int v = 1; v < PANEL_VECS; v++) best[0] = larger(best[v], best[0]);
    return largest_lane(best[0]);
}

INLINE void pad_row(float *x, int64_t count) {
    for (int64_t i = count; i % PANEL; i++) x[i] = -INFINITY;
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2. Exactly 0 below -87 and 1 at 0; NaN stays NaN.
INLINE vec exponential(vec x) {
    const vec rounder = splat(ROUNDER);
    uvec vanishes = (uvec)(x < splat(-87));
    x = choose((uvec)(x > splat(88)), splat(88), x);
    vec shifted = fused(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));  // ln 2, split
    // Taylor's series to r^7. Pairing its terms halves the chain that each result waits for.
    const vec r2 = r * r, low = fused(r, splat(1 / 6.f), splat(1 / 2.f));
    const vec middle = fused(r, splat(1 / 120.f), splat(1 / 24.f));
    const vec high = fused(r, splat(1 / 5040.f), splat(1 / 720.f));
    const vec series = fused(fused(fused(high, r2, middle), r2, low), r2, r + 1.f);
    return choose(vanishes, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// The standard normal distribution function, to 1e-7 (Abramowitz and Stegun, 7.1.26).
INLINE vec normal_cdf(vec x) {
    vec z = larger(x, -x) * 0.707106781f, t = 1.f / fused(z, splat(0.3275911f), splat(1));
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec series = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    vec tail = 0.5f * series * t * exponential(-z * z);
    return choose((uvec)(x < splat(0)), tail, 1.f - tail);
}

INLINE vec activate(activation_kind kind, vec x) {
    switch (kind) {
    case GELU_TANH:  // (1 + tanh(u)) / 2 is the sigmoid of 2u
        return x / (1.f + exponential(x * fused(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case GELU: return x * normal_cdf(x);
    case RELU: return larger(splat(0), x);
    case SILU: return x / (1.f + exponential(-x));
    case TANH: return 2.f / (1.f + exponential(-2.f * x)) - 1.f;
    case SIGMOID: return 1.f / (1.f + exponential(-x));
    default: return x;
    }
}
