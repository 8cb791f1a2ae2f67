#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx2,fma,f16c")

#include "avx2.h"

INLINE vec add_pair_products(vec a, vec b, vec sum) {
    sum = (vec)_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    __asm__("" : "+x"(sum));  // as in add_product
    return sum;
}

INLINE vec add_quad_products(vec x, vec w, vec sum) {
    sum = (vec)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)w, (__m256i)x));
    __asm__("" : "+x"(sum));
    return sum;
}

// The ones come from memory, because a tile has no register to spare.
INLINE vec add_byte_products(vec x, vec w, vec sum) {
    static const __m256i ones = {0x0001000100010001, 0x0001000100010001, 0x0001000100010001, 0x0001000100010001};
    __m256i pairs = _mm256_maddubs_epi16((__m256i)w, (__m256i)x);
    __asm__("vpmaddwd %2, %1, %1\n vpaddd %1, %0, %0" : "+x"(sum), "+x"(pairs) : "m"(ones));
    return sum;
}

#include "variant.h"

END_TARGET

const variant avx2_variant = VARIANT("avx2");
#endif
