#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c,prfchw")

#include "avx512.h"

INLINE vec add_pair_products(vec a, vec b, vec sum) {
    sum = (vec)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
    __asm__("" : "+v"(sum));  // or gcc regroups the sums of an unrolled loop, and spills them
    return sum;
}

INLINE vec add_quad_products(vec x, vec w, vec sum) {
    sum = (vec)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)w, (__m512i)x));
    __asm__("" : "+v"(sum));
    return sum;
}

INLINE vec add_byte_products(vec x, vec w, vec sum) {
    return add_pair_products((vec)_mm512_maddubs_epi16((__m512i)w, (__m512i)x), (vec)_mm512_set1_epi16(1), sum);
}

#include "variant.h"

END_TARGET

const variant avx512_variant = VARIANT("avx512");
#endif
