// Asked of the portable build only: the others may not run on this processor at all.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_all(uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; }

static bool has_instructions(const char *isa) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };  // the registers that the operating system must save
    uint32_t a, b, basic, d, more_b = 0, more_c = 0, saved;
    __cpuid(1, a, b, basic, d);
    if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return false;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 0, &a, &more_b, &more_c, &d);

    const bool avx = has_all(saved, YMM_STATE);
    const bool avx2 = avx && has_all(basic, bit_FMA | bit_F16C) && has_all(more_b, bit_AVX2);
    const bool avx512 = avx2 && has_all(saved, ZMM_STATE) && has_all(more_c, bit_AVX512VNNI) &&
                        has_all(more_b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
    return (avx && !strcmp(isa, "avx")) || (avx2 && !strcmp(isa, "avx2")) || (avx512 && !strcmp(isa, "avx512"));
}

#elif defined(__aarch64__)

#if defined(__APPLE__)
#include <sys/sysctl.h>
static bool has_dot_product(void) {
    int32_t answer = 0;
    return !sysctlbyname("hw.optional.arm.FEAT_DotProd", &answer, &(size_t){sizeof answer}, NULL, 0) && answer;
}
#elif defined(_WIN32)
#include <windows.h>
static bool has_dot_product(void) { return IsProcessorFeaturePresent(43); }  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
#elif defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; }  // HWCAP_ASIMDDP
#else
static bool has_dot_product(void) { return false; }
#endif

static bool has_instructions(const char *isa) {
    return !strcmp(isa, "neon") || (!strcmp(isa, "neondot") && has_dot_product());
}

#else

static bool has_instructions(const char *isa) {
    (void)isa;
    return false;
}

#endif

EXPORT int32_t supports(const char *isa) { return !strcmp(isa, "generic") || has_instructions(isa); }
