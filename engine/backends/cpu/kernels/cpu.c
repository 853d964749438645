/* Which builds of the kernels this CPU can run. Only the portable build is asked. */
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

int tokenlane_can_run(const char *build) {
    /* The builtin also asks whether the system saves the registers, but old compilers' lack the newer names. */
    unsigned eax = 0, ecx = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &ecx, &unused);
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* All of them have F16C. */
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    int vnni = avx512 && ecx >> 11 & 1;
    if (!strcmp(build, "avx2")) return avx2;
    if (!strcmp(build, "avx2_vnni")) return avx2 && eax >> 4 & 1;
    if (!strcmp(build, "avx512")) return avx512;
    if (!strcmp(build, "avx512_vnni")) return vnni;
    return !strcmp(build, "avx512_bf16") && vnni && eax >> 5 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

int tokenlane_can_run(const char *build) { return !strcmp(build, "arm_dot") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
int tokenlane_can_run(const char *build) { return !strcmp(build, "arm_dot"); }
#else
int tokenlane_can_run(const char *build) { return (void)build, 0; }
#endif
