// Asked of the portable build only: the others may not run on this processor at all.
#include "kernels.h"

EXPORT int32_t supports(const char *isa) {
#if defined(__x86_64__)
    // These checks include the operating system's support for the wider registers. Every AVX2 chip has F16C.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(isa, "avx2")) return avx2;
    if (!strcmp(isa, "avx512"))
        return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vnni");
#endif
    return !strcmp(isa, "generic");
}
