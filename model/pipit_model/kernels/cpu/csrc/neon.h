// The vector type of NEON, and the operations on it that C cannot spell.
#pragma once

#define LANES 4
#define REGISTERS 32
typedef float32x4_t vec;

INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
// Not vmaxq_f32, which treats NaN and the sign of zero differently from x86.
INLINE vec larger(vec a, vec b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE bool any_at_least(vec a, vec b) { return vmaxvq_u32(vcgeq_f32(a, b)); }
INLINE vec load_float16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE vec load_bfloat16(const void *p) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(p), 16));
}
INLINE vec add_product(vec a, vec b, vec sum) { return fused(a, b, sum); }
INLINE vec add_pair_products(vec a, vec b, vec sum) {
    const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y)), high = vmull_high_s16(x, y);
    return (vec)vaddq_s32((int32x4_t)sum, vpaddq_s32(low, high));
}
INLINE vec look_up_bytes(const void *table, vec indices) {
    return (vec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
INLINE void store_float16(void *p, vec x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
