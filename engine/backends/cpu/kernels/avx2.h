/* What simd.h needs of a CPU, for x86-64 with AVX2, FMA and F16C, and with AVX-VNNI if it is on.
 * portable.h says what each function does. */
#pragma once

#include <immintrin.h>

enum { TILE_PANELS = 1, ATTENTION_PANELS = 1, INTEGER_ROWS = 4 };

INLINE __m128i load_64(const void *from) { return _mm_loadl_epi64(from); }
INLINE __m128i load_128(const void *from) { return _mm_loadu_si128(from); }
INLINE __m256i first_lanes(int64_t count) { return (__m256i)((Integers){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count); }

INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return _mm256_min_ps(a, b); }

INLINE float sum_of(Vector v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

INLINE float maximum_of(Vector v) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

INLINE Vector load_first(const float *from, int64_t count) { return _mm256_maskload_ps(from, first_lanes(count)); }
INLINE void store_first(float *to, Vector value, int64_t count) { _mm256_maskstore_ps(to, first_lanes(count), value); }
INLINE Integers load_bytes(const void *from) { return (Integers)_mm256_cvtepi8_epi32(load_64(from)); }
INLINE Bits load_shorts(const void *from) { return (Bits)_mm256_cvtepu16_epi32(load_128(from)); }
INLINE Vector load_halves(const void *from) { return _mm256_cvtph_ps(load_128(from)); }
INLINE void store_halves(void *to, Vector value) { _mm_storeu_si128(to, _mm256_cvtps_ph(value, 0)); }

INLINE void store_bytes(void *to, Integers value) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                     _mm256_extracti128_si256((__m256i)value, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE Vector load_fp8_as_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(load_64(from)), 7) & _mm_set1_epi16(~0x4000));
}

INLINE Bits look_up(const uint8_t *table, Bits indexes) {
    return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), (__m256i)indexes);
}

/* Left to itself, GCC interleaves a tile's steps until its sums spill, or moves them about. */
#define ACCUMULATE(instruction, sum, a, b) __asm__ volatile(instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

INLINE Vector add_product(Vector sum, Vector a, Vector b) {
    ACCUMULATE("vfmadd231ps", sum, a, b);
    return sum;
}

#ifdef __AVXVNNI__
#define UNSIGNED_DOT
INLINE Integers add_dot(Integers sum, Bits codes, Bits bytes) {
    ACCUMULATE("%{vex%} vpdpbusd", sum, codes, bytes);
    return sum;
}
#else
INLINE Shorts small_pair_products(Bits codes, Bits bytes) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)bytes);
}
INLINE Integers add_pairs(Shorts pairs) { return (Integers)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1)); }

INLINE Shorts pair_products(Bits a, Bits b) {
    return (Shorts)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)a), _mm256_sign_epi8((__m256i)b, (__m256i)a));
}
#endif
