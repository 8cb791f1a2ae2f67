// Asks the processor which variants it can run.
#include <pthread.h>

#include "prelude.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

extern const variant avx512_variant, avx2_variant, neon_variant;
bool avx512_vnni_linear(const linear_job *, int threads);
bool avx_vnni_linear(const linear_job *, int threads);

static variant runnable[4];
static int count;

#if defined(__x86_64__)
// VNNI changes only the integer products.
static void add_vnni(const char *name, variant base, bool (*linear)(const linear_job *, int)) {
    base.name = name;
    base.integer_linear = linear;
    runnable[count++] = base;
}

static void find_variants(void) {
    // These also check that the operating system saves the registers. AVX2 implies F16C.
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    if (__builtin_cpu_supports("avx512bw")) {
        if (__builtin_cpu_supports("avx512vnni"))
            add_vnni("avx512-vnni", avx512_variant, avx512_vnni_linear);
        runnable[count++] = avx512_variant;
    }
#if KNOWS_AVX_VNNI
    unsigned features, unused;  // clang's __builtin_cpu_supports does not know this one
    if (__get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1)
        add_vnni("avx-vnni", avx2_variant, avx_vnni_linear);
#endif
    runnable[count++] = avx2_variant;
}
#else
static void find_variants(void) {
#if defined(__aarch64__)
    runnable[count++] = neon_variant;
#endif
}
#endif

const variant *runnable_variant(int index) {
    static pthread_once_t found = PTHREAD_ONCE_INIT;
    pthread_once(&found, find_variants);
    return index >= 0 && index < count ? &runnable[index] : NULL;
}
