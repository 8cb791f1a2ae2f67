#if defined(__x86_64__)
#include <immintrin.h>

#include "prelude.h"

BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")

#define LANES 16
#define REGISTERS 32
typedef __m512 vec;

INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any_at_least(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE vec load_float16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vec load_bfloat16(const void *p) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)), 16);
}
INLINE vec load_pairs(const void *p) { return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(p)); }
INLINE vec add_product(vec a, vec b, vec sum) { return fused(a, b, sum); }
INLINE vec add_pair_products(vec a, vec b, vec sum) {
    return (vec)_mm512_add_epi32((__m512i)sum, _mm512_madd_epi16((__m512i)a, (__m512i)b));
}
INLINE void store_float16(void *p, vec x) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#include "variant.h"

END_TARGET

const variant avx512_variant = VARIANT("avx512");
#endif
