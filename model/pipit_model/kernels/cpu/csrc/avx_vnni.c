// AVX2's integer products, with the multiplication and the addition in one instruction.
#include "prelude.h"

#if KNOWS_AVX_VNNI
#include <immintrin.h>

BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "avx2.h"

// Without the prefix, this would be the encoding that needs AVX-512.
INLINE vec add_pair_products(vec a, vec b, vec sum) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec add_byte_products(vec x, vec w, vec sum) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
    return sum;
}

#define BYTES_SUM_TO_32_BITS true
#define add_quad_products add_byte_products

#include "integer_kernels.h"

END_TARGET

const integer_kernels avx_vnni_kernels = INTEGER_KERNELS;
#endif
