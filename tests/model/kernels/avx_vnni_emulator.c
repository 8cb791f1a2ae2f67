// Lets the driver run the AVX-VNNI variant, as it is built, on a processor that has only AVX2.
//
// The two instructions that such a processor lacks raise SIGILL, and the handler carries them out
// on the saved registers. Anything else that is illegal aborts.
#define _GNU_SOURCE
#include <signal.h>
#include <ucontext.h>

#define runnable_variant emulated_variant
#include "driver.c"

extern const variant avx2_variant;
extern const integer_kernels avx_vnni_kernels;

// Places in the XSAVE area, and the bits there that say which halves are not all zeros.
enum { LOW_HALVES = 160, IN_USE = 512, HIGH_HALVES = 576, LOW_BIT = 2, HIGH_BIT = 4 };

static void emulate(int number, siginfo_t *info, void *context) {
    mcontext_t *saved = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *code = (const uint8_t *)saved->gregs[REG_RIP];
    // VEX.256.66.0F38.W0 52 /r and 50 /r, between registers: vpdpwssd and vpdpbusd.
    if (code[0] != 0xc4 || (code[1] & 0x1f) != 2 || (code[2] & 0x87) != 5 || (code[3] | 2) != 0x52 ||
        code[4] >> 6 != 3)
        abort();
    const int sum = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), a = ~code[2] >> 3 & 15;
    const int b = (code[4] & 7) | (~code[1] >> 2 & 8);
    char *area = (char *)saved->fpregs;
    for (int high = 0; high < 2; high++) {
        char *halves = area + (high ? HIGH_HALVES : LOW_HALVES);
        if (!(area[IN_USE] & (high ? HIGH_BIT : LOW_BIT))) continue;  // zeros give zeros
        int16_t x[8], y[8];
        int32_t sums[4];
        memcpy(x, halves + 16 * a, 16), memcpy(y, halves + 16 * b, 16);
        memcpy(sums, halves + 16 * sum, 16);
        for (int i = 0; i < 8 && code[3] == 0x52; i++) sums[i / 2] += x[i] * y[i];
        for (int i = 0; i < 16 && code[3] == 0x50; i++)
            sums[i / 4] += ((uint8_t *)x)[i] * ((int8_t *)y)[i];
        memcpy(halves + 16 * sum, sums, 16);
    }
    saved->gregs[REG_RIP] += 5;
}

const variant *emulated_variant(int index) {
    static variant emulated;
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
    emulated = avx2_variant;
    emulated.name = "avx-vnni";
    emulated.integers = avx_vnni_kernels;
    return index ? NULL : &emulated;
}
