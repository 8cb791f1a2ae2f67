#if defined(__aarch64__)
#include <arm_neon.h>

#include "prelude.h"

#include "neon.h"

INLINE vec add_quad_products(vec a, vec b, vec sum) {
    const int8x16_t x = (int8x16_t)a, w = (int8x16_t)b;
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(w)), high = vmull_high_s8(x, w);
    return (vec)vaddq_s16((int16x8_t)sum, vpaddq_s16(low, high));
}

INLINE vec add_byte_products(vec x, vec w, vec sum) {
    return (vec)vpadalq_s16((int32x4_t)sum, (int16x8_t)add_quad_products(x, w, splat(0)));
}

#include "variant.h"

const variant neon_variant = VARIANT("neon");
#endif
