/* What simd.h needs of a CPU, for x86-64 with AVX-512, and with its VNNI and BF16 if they are on.
 * portable.h says what each function does. */
#pragma once

#include <immintrin.h>

enum { TILE_PANELS = 2, ATTENTION_PANELS = 4, INTEGER_ROWS = 6 };

INLINE __m128i load_128(const void *from) { return _mm_loadu_si128(from); }
INLINE __mmask16 first_lanes(int64_t count) { return (1u << larger(count, 0)) - 1; }

INLINE Vector splat(float value) { return _mm512_set1_ps(value); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector maximum(Vector a, Vector b) { return _mm512_max_ps(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return _mm512_min_ps(a, b); }
INLINE float sum_of(Vector v) { return _mm512_reduce_add_ps(v); }
INLINE float maximum_of(Vector v) { return _mm512_reduce_max_ps(v); }

INLINE Vector load_first(const float *from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
INLINE void store_first(float *to, Vector value, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
}
INLINE Integers load_bytes(const void *from) { return (Integers)_mm512_cvtepi8_epi32(load_128(from)); }
INLINE void store_bytes(void *to, Integers value) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)value)); }
INLINE Bits load_shorts(const void *from) { return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE Vector load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_halves(void *to, Vector value) { _mm256_storeu_si256(to, _mm512_cvtps_ph(value, 0)); }

INLINE Vector load_fp8_as_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7) & _mm256_set1_epi16(~0x4000));
}

INLINE Bits look_up(const uint8_t *table, Bits indexes) {
    return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), (__m512i)indexes);
}

/* Left to itself, GCC interleaves a tile's steps until its sums spill, or moves them about. */
#define ACCUMULATE(instruction, sum, a, b) __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INLINE Vector add_product(Vector sum, Vector a, Vector b) {
    ACCUMULATE("vfmadd231ps", sum, a, b);
    return sum;
}

#ifdef __AVX512VNNI__
#define UNSIGNED_DOT
INLINE Integers add_dot(Integers sum, Bits codes, Bits bytes) {
    ACCUMULATE("vpdpbusd", sum, codes, bytes);
    return sum;
}
#else
INLINE Shorts small_pair_products(Bits codes, Bits bytes) {
    return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)bytes);
}
INLINE Integers add_pairs(Shorts pairs) { return (Integers)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1)); }

INLINE Shorts pair_products(Bits a, Bits b) {
    __m512i moved = _mm512_mask_sub_epi8((__m512i)b, _mm512_movepi8_mask((__m512i)a), _mm512_setzero_si512(),
                                         (__m512i)b);
    return (Shorts)_mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)a), moved);
}
#endif

#ifdef __AVX512BF16__
#define BF16_DOT
INLINE Bits to_bf16(Vector first, Vector second) { return (Bits)_mm512_cvtne2ps_pbh(second, first); }

INLINE Vector add_bf16_dot(Vector sum, Bits a, Bits b) {
    ACCUMULATE("vdpbf16ps", sum, a, b);
    return sum;
}
#endif
