// The vector type of AVX2, and the operations on it that C cannot spell.
#pragma once

#define LANES 8
#define REGISTERS 16
typedef __m256 vec;

INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool any_at_least(vec a, vec b) {
    return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}
INLINE vec load_float16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vec load_bfloat16(const void *p) {
    return (vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(p)), 16);
}
INLINE vec look_up_bytes(const void *table, vec indices) {
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)indices);
}
// With 16 registers a tile has none to spare, so the assembly keeps each sum in its own. Left to
// itself, gcc moves and regroups the sums of an unrolled loop, and spills them.
INLINE vec add_product(vec a, vec b, vec sum) {
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
INLINE void store_float16(void *p, vec x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
