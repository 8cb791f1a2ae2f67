// NEON's integer products, with Armv8.2's dot product of bytes.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "prelude.h"

#include "neon.h"

INLINE vec add_byte_products(vec x, vec w, vec sum) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (vec)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
#else
    // In assembly, since compilers disagree on how one file switches this extension on.
    __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w));
    return sum;
#endif
}

#define BYTES_SUM_TO_32_BITS true
#define add_quad_products add_byte_products

#include "integer_kernels.h"

const integer_kernels neon_dot_kernels = INTEGER_KERNELS;
#endif
