/* Which builds of the kernels this CPU can run. Only the portable build is asked. */
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

/* A process must ask for the matrix unit's registers, which Linux grants from 5.16 on. */
static int obtain_amx(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}
#else
static int obtain_amx(void) { return 0; }
#endif

int tokenlane_can_run(const char *build) {
    /* The builtin also asks whether the system saves the registers, but old compilers' lack the newer names. */
    unsigned eax = 0, ecx = 0, edx = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &ecx, &edx);
    __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* All of them have F16C. */
    int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    int vnni = avx512 && ecx >> 11 & 1, bf16 = vnni && eax >> 5 & 1;
    int amx = edx >> 22 & edx >> 24 & edx >> 25 & 1; /* its bf16 products, its registers and its int8 products */
    if (!strcmp(build, "avx2")) return avx2;
    if (!strcmp(build, "avx2_vnni")) return avx2 && eax >> 4 & 1;
    if (!strcmp(build, "avx512")) return avx512;
    if (!strcmp(build, "avx512_vnni")) return vnni;
    if (!strcmp(build, "avx512_bf16")) return bf16;
    return !strcmp(build, "amx_bf16") && bf16 && amx && obtain_amx();
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

int tokenlane_can_run(const char *build) { return !strcmp(build, "arm_dot") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
int tokenlane_can_run(const char *build) { return !strcmp(build, "arm_dot"); }
#else
int tokenlane_can_run(const char *build) { return (void)build, 0; }
#endif

/* Intel's vector instruction for bf16 is at best as fast as fp32's, and on recent cores half as fast. */
int tokenlane_is_slow(const char *build) {
#ifdef __x86_64__
    return !strcmp(build, "avx512_bf16") && __builtin_cpu_is("intel");
#else
    return (void)build, 0;
#endif
}
