// Asks the processor which variants it can run.
#include "kernels.h"

extern const variant avx512_variant, avx2_variant, neon_variant;

const variant *runnable_variant(int index) {
    const variant *runnable[2] = {NULL, NULL};
    int count = 0;
#if defined(__x86_64__)
    // These also check that the operating system saves the registers. AVX2 implies F16C.
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512bw")) runnable[count++] = &avx512_variant;
        runnable[count++] = &avx2_variant;
    }
#elif defined(__aarch64__)
    runnable[count++] = &neon_variant;
#endif
    return index >= 0 && index < count ? runnable[index] : NULL;
}
