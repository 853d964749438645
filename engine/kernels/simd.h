/* Arithmetic on vectors of eight floats, and the register tile behind every matrix product. */
#pragma once

#include <immintrin.h>

#include "kernels.h"

typedef __m256 Vector;

enum {
    LANES = 8,
    TILE_ROWS = 6, /* 12 sums, 2 weights, an input and a mask fill the 16 registers */
};

/* Sixteen columns: one panel's worth. */
typedef struct {
    Vector low, high;
} Strip;

INLINE Vector splat(float value) { return _mm256_set1_ps(value); }
INLINE Vector load(const float *from) { return _mm256_loadu_ps(from); }
INLINE void store(float *to, Vector value) { _mm256_storeu_ps(to, value); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector maximum(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

INLINE __m256i first_lanes(int64_t count) {
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count), lanes);
}

/* For the ragged end of a row: only the first `count` floats are touched. */
INLINE Vector load_some(const float *from, int64_t count) {
    return count >= LANES ? load(from) : _mm256_maskload_ps(from, first_lanes(count));
}

INLINE void store_some(float *to, Vector value, int64_t count) {
    if (count >= LANES) store(to, value);
    else _mm256_maskstore_ps(to, first_lanes(count), value);
}

INLINE float sum_of(Vector v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float maximum_of(Vector v) {
    v = maximum(v, _mm256_permute2f128_ps(v, v, 1));
    v = maximum(v, _mm256_permute_ps(v, _MM_SHUFFLE(1, 0, 3, 2)));
    return maximum(v, _mm256_permute_ps(v, _MM_SHUFFLE(2, 3, 0, 1)))[0];
}

/* e^x = 2^n e^r with |r| <= ln(2)/2, and e^r by its Taylor series: relative error below 3e-7.
 * Exactly 0 under -80, which keeps slow denormals out of later products. NaN stays NaN. */
INLINE Vector exponential(Vector x) {
    Vector underflow = _mm256_cmp_ps(x, splat(-80), _CMP_LT_OQ);
    x = _mm256_min_ps(splat(80), x);
    Vector n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    Vector r = multiply_add(n, splat(-0.693147182f), x);
    Vector series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(r, series, splat(1.0f / 24));
    series = multiply_add(r, series, splat(1.0f / 6));
    series = multiply_add(r, series, splat(0.5f));
    series = multiply_add(r, series, splat(1));
    series = multiply_add(r, series, splat(1));
    __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
    return _mm256_andnot_ps(underflow, series * _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23)));
}

INLINE int64_t strip_bytes(Format format) { return PANEL * (format == FP32 ? 4 : 2); }

/* bf16 is packed as columns 0, 8, 1, 9, ..., so that a shift and a mask widen it in order. */
INLINE Strip widen(const char *from, Format format) {
    if (format == BF16) {
        __m256i pairs = _mm256_loadu_si256((const __m256i *)from);
        return (Strip){_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
                       _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(~0xffff)))};
    }
    if (format == FP16) {
        const __m128i *halves = (const __m128i *)from;
        return (Strip){_mm256_cvtph_ps(_mm_loadu_si128(halves)),
                       _mm256_cvtph_ps(_mm_loadu_si128(halves + 1))};
    }
    return (Strip){load((const float *)from), load((const float *)from + LANES)};
}

/* sums[row] += input[row * stride] * weights. `rows` must be a constant, to stay in registers. */
INLINE void accumulate(Strip *sums, int rows, const float *input, int64_t stride, Strip weights) {
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        Vector value = _mm256_broadcast_ss(input + row * stride);
        sums[row].low = multiply_add(value, weights.low, sums[row].low);
        sums[row].high = multiply_add(value, weights.high, sums[row].high);
    }
}

/* Calls `function(N, ...)` with the run-time `rows` turned into a constant N. */
#define WITH_CONSTANT_ROWS(rows, function, ...)  \
    switch (rows) {                              \
    case 1: function(1, __VA_ARGS__); break;     \
    case 2: function(2, __VA_ARGS__); break;     \
    case 3: function(3, __VA_ARGS__); break;     \
    case 4: function(4, __VA_ARGS__); break;     \
    case 5: function(5, __VA_ARGS__); break;     \
    default: function(6, __VA_ARGS__); break;    \
    }
