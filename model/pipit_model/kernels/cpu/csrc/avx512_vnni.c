// AVX-512's integer products, with the multiplication and the addition in one instruction.
#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vnni,avx2,fma,f16c,prfchw")

#include "avx512.h"

// Given the intrinsic, gcc copies each sum to another register and back.
INLINE vec add_pair_products(vec a, vec b, vec sum) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vec add_byte_products(vec x, vec w, vec sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
}

#define BYTES_SUM_TO_32_BITS true
#define add_quad_products add_byte_products
#define SHIFTS_ARE_FREE __builtin_cpu_is("amd")

#include "integer_kernels.h"

END_TARGET

const integer_kernels avx512_vnni_kernels = INTEGER_KERNELS;
#endif
