/* What simd.h needs of a CPU, for x86-64 with AVX2, FMA and F16C. */
#pragma once

#include <immintrin.h>

INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return _mm256_min_ps(a, b); }
INLINE Vector load_halves(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

/* Left to itself, GCC interleaves a tile's steps until its sums spill, or moves them about. */
INLINE Vector add_product(Vector sum, Vector a, Vector b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE Vector load_bytes(const char *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}

INLINE __m256i first_lanes(int64_t count) {
    return (__m256i)((Integers){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count);
}

INLINE Vector load_first(const float *from, int64_t count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_first(float *to, Vector value, int64_t count) {
    _mm256_maskstore_ps(to, first_lanes(count), value);
}
