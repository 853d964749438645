/* What the machine can do at best: memory's bandwidth, and the peak rate of each kind of product.
 * It is built for the machine by limits.py, on the kernels' own headers, and prints JSON. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "simd.h"

enum { CHAINS = 12, ROUNDS = 5, STEPS = 20000000, STREAMS = 4, BYTES = 1 << 30 };

static volatile float kept; /* so that no loop is optimized away */

static double read_memory(const char *memory) {
    int64_t share = BYTES / omp_get_num_threads() / STREAMS / LINE_BYTES * LINE_BYTES;
    const char *own = memory + omp_get_thread_num() * STREAMS * share;
    Bits seen = {0};
    for (int64_t at = 0; at < share; at += LINE_BYTES) UNROLLED for (int s = 0; s < STREAMS; s++) {
        __builtin_prefetch(own + s * share + at + 1024);
        seen |= (Bits)load(own + s * share + at);
    }
    kept = seen[0];
    return share * STREAMS;
}

/* Defines a function that runs independent chains of `step`, and returns its operations. */
#define PEAK(name, Sum, step, products)                                      \
    static double name(const char *memory) {                                 \
        Sum sums[CHAINS] = {0};                                              \
        Vector a = load(memory), b = load(memory + LINE_BYTES);              \
        for (int i = 0; i < CHAINS; i++) sums[i] += (Sum)load(memory + i);   \
        for (int64_t i = 0; i < STEPS; i++)                                  \
            _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) sums[c] = step; \
        _Pragma("GCC unroll 12") for (int c = 0; c < CHAINS; c++) kept = sums[c][0]; \
        return 2.0 * STEPS * CHAINS * LANES * products;                      \
    }

PEAK(fp32, Vector, add_product(sums[c], a, b), 1)
#ifdef BF16_DOT
PEAK(bf16, Vector, add_bf16_dot(sums[c], (Bits)a, (Bits)b), 2)
#endif
#if defined(UNSIGNED_DOT) || defined(SIGNED_DOT)
PEAK(int8, Integers, add_dot(sums[c], (Bits)a, (Bits)b), 4)
#endif

/* Billions a second on all threads, in the best round. */
static double rate_of(double (*work)(const char *), const char *memory) {
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double done = 0, start = omp_get_wtime();
#pragma omp parallel reduction(+ : done)
        done += work(memory);
        double rate = done / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    return best;
}

int main(void) {
    char *memory = aligned_alloc(1 << 21, BYTES);
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 0x3c, BYTES);
    printf("{\"memory, GB/s\": %.0f, \"fp32, GFLOP/s\": %.0f", rate_of(read_memory, memory), rate_of(fp32, memory));
#ifdef BF16_DOT
    printf(", \"bf16, GFLOP/s\": %.0f", rate_of(bf16, memory));
#endif
#if defined(UNSIGNED_DOT) || defined(SIGNED_DOT)
    printf(", \"int8, GOP/s\": %.0f", rate_of(int8, memory));
#endif
    puts("}");
}
