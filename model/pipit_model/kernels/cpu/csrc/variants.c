// Asks the processor which variants it can run.
#include <pthread.h>

#include "prelude.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const variant avx512_variant, avx2_variant, neon_variant;
extern const integer_kernels avx512_vnni_kernels, avx_vnni_kernels, neon_dot_kernels;

static variant runnable[4];
static int count;

INLINE void add_extended(const char *name, variant base, integer_kernels integers) {
    base.name = name;
    base.integers = integers;
    runnable[count++] = base;
}

#if defined(__x86_64__)
static void find_variants(void) {
    // These also check that the operating system saves the registers. AVX2 implies F16C.
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    if (__builtin_cpu_supports("avx512bw")) {
        if (__builtin_cpu_supports("avx512vnni"))
            add_extended("avx512-vnni", avx512_variant, avx512_vnni_kernels);
        runnable[count++] = avx512_variant;
    }
#if KNOWS_AVX_VNNI
    unsigned features, unused;  // clang's __builtin_cpu_supports does not know this one
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1)
        add_extended("avx-vnni", avx2_variant, avx_vnni_kernels);
#endif
    runnable[count++] = avx2_variant;
}
#else
static void find_variants(void) {
#if defined(__aarch64__)
#if defined(__ARM_FEATURE_DOTPROD)  // the compiler's target has it, as every Mac with Arm does
    add_extended("neon-dot", neon_variant, neon_dot_kernels);
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add_extended("neon-dot", neon_variant, neon_dot_kernels);
#endif
    runnable[count++] = neon_variant;
#endif
}
#endif

const variant *runnable_variant(int index) {
    static pthread_once_t found = PTHREAD_ONCE_INIT;
    pthread_once(&found, find_variants);
    return index >= 0 && index < count ? &runnable[index] : NULL;
}
