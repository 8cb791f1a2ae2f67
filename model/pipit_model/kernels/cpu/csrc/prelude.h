// What a variant includes before it switches the compiler to its instruction set.
#pragma once

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "pool.h"

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
// Given a count, clang unrolls before it knows the bounds, and the sums stay in memory.
#define UNROLLED PRAGMA(clang loop unroll(full))
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define UNROLLED PRAGMA(GCC unroll 16)
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

// An older compiler builds the other variants.
#if !defined(KNOWS_AVX_VNNI) && defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define KNOWS_AVX_VNNI 1
#endif
