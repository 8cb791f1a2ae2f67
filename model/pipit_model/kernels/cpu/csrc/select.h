// Finds the cut-offs of top-k and top-p without sorting the vocabulary.
#pragma once

#include "vec.h"

// Some of the tokens, in order of id.
typedef struct {
    int64_t count;
    int32_t *ids;
    float *scores;
} shortlist;

// Keeps the tokens of a padded row whose score is finite and at least `floor`.
static void gather(shortlist *list, const float *scores, int64_t count, float floor) {
    floor = floor > -FLT_MAX ? floor : -FLT_MAX;
    int64_t kept = 0;
    for (int64_t at = 0; at < count; at += LANES) {
        if (!any_at_least(load(scores + at), splat(floor))) continue;
        for (int64_t id = at; id < at + LANES; id++) {
            list->ids[kept] = (int32_t)id;
            list->scores[kept] = scores[id];
            kept += scores[id] >= floor;
        }
    }
    list->count = kept;
}

// Gathers the k best and a few more. It splits the row into at least k disjoint sets: the worst
// of their maxima cannot be above the k-th best score.
static void gather_best(shortlist *list, const float *scores, int64_t count, int64_t k) {
    const int64_t span = round_up(k, PANEL), padded = round_up(count, PANEL);
    float *maxima = list->scores, floor = INFINITY;
    memcpy(maxima, scores, span * sizeof *scores);
    for (int64_t first = span; first < padded; first += span)
        for (int64_t i = 0; i < smaller(span, padded - first); i += LANES)
            put(maxima + i, larger(load(maxima + i), load(scores + first + i)));
    for (int64_t i = 0; i < span; i++) floor = maxima[i] < floor ? maxima[i] : floor;
    gather(list, scores, count, floor);
}

// An integer that sorts as the float does.
INLINE uint32_t sort_key(float score) {
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// In fixed point, so that a sum of weights does not depend on their order.
INLINE uint64_t mass_of(float weight) { return (uint64_t)(int64_t)(weight * 0x1p38f); }

// The highest score at which the tokens from there up have a mass of `wanted`, found a few bits
// at a time. Without weights, each token has a mass of 1.
static float cut_off(const shortlist *list, const float *weights, uint64_t wanted) {
    enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };
    uint64_t found = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint64_t mass[DIGITS] = {0}, digit = 0;
        for (int64_t i = 0; i < list->count; i++) {
            const uint64_t key = sort_key(list->scores[i]) >> shift;
            if (key / DIGITS != found) continue;
            mass[key % DIGITS] += weights ? mass_of(weights[i]) : 1;
            digit = key % DIGITS > digit ? key % DIGITS : digit;
        }
        for (; mass[digit] < wanted; digit--) {
            if (digit == 0) return -INFINITY;  // all of them together are not enough
            wanted -= mass[digit];
        }
        found = found * DIGITS + digit;
    }
    const uint32_t bits = (uint32_t)(found >> 31 ? found & 0x7fffffffu : ~found);
    float score;
    memcpy(&score, &bits, sizeof score);
    return score;
}

static void drop_below(shortlist *list, float floor) {
    int64_t kept = 0;
    for (int64_t i = 0; i < list->count; i++) {
        list->ids[kept] = list->ids[i];
        list->scores[kept] = list->scores[i];
        kept += list->scores[i] >= floor;
    }
    list->count = kept;
}

// The k best tokens of a padded row, and any that tie with the last of them.
static void keep_best(shortlist *list, const float *scores, int64_t count, int64_t k) {
    gather_best(list, scores, count, k);
    drop_below(list, cut_off(list, NULL, k));
}
