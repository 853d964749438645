/* Arithmetic on vectors, over one small header for each instruction set. */
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(LANES * 4)));
typedef int32_t Integers __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef int16_t Shorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t ShortBits __attribute__((vector_size(LANES * 4)));

#if LANES == 16
#include "avx512.h"
#elif LANES == 8
#include "avx2.h"
#else
#include "portable.h"
#endif

enum {
    PARTS = PANEL / LANES,
    TILE_ROWS = 6, /* of a register tile: 12 of AVX2's 16 registers, or 24 of Arm's 32 */
    LINE_BYTES = 64,
};

/* Sixteen columns: one panel's worth. */
typedef struct {
    Vector part[PARTS];
} Strip;

INLINE Vector load(const void *from) {
    Vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, Vector value) { memcpy(to, &value, sizeof value); }

/* For the ragged end of a row: only the first `count` floats are touched. */
INLINE Vector load_some(const float *from, int64_t count) {
    return count >= LANES ? load(from) : load_first(from, count);
}

INLINE void store_some(float *to, Vector value, int64_t count) {
    if (count >= LANES) store(to, value);
    else store_first(to, value, count);
}

INLINE void store_strip(float *to, Strip strip) {
    UNROLLED for (int part = 0; part < PARTS; part++) store(to + part * LANES, strip.part[part]);
}

INLINE void copy_scaled(float *to, const float *from, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES) store_some(to + i, load_some(from + i, count - i) * factor, count - i);
}

/* Four bytes, whatever they hold, in every lane. */
INLINE Bits splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (Bits){0} + word;
}

INLINE Vector only_where(Integers kept, Vector value) { return (Vector)(kept & (Integers)value); }
INLINE Vector absolute(Vector value) { return (Vector)((Bits)value & 0x7fffffff); }
INLINE Vector to_floats(Integers value) { return __builtin_convertvector(value, Vector); }

/* e^x for x <= 80, as 2^n e^r with |r| <= ln(2)/2, and e^r by its Taylor series: relative error
 * below 3e-7. Exactly 0 under -80, which keeps slow denormals out of later products. NaN stays NaN. */
INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f + 127; /* Adding it leaves n + 127 in the lowest bits. */
    Vector shifted = multiply_add(x, splat(1.44269504f), splat(rounder)), n = shifted - rounder;
    Vector r = multiply_add(n, splat(-0.693147182f), x);
    Vector series = multiply_add(r, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(r, series, splat(1.0f / 24));
    series = multiply_add(r, series, splat(1.0f / 6));
    series = multiply_add(r, series, splat(0.5f));
    series = multiply_add(r, series, splat(1));
    series = multiply_add(r, series, splat(1));
    return only_where(~(x < -80), series * (Vector)((Bits)shifted << 23));
}

/* factor / (1 + e^-x) */
INLINE Vector times_sigmoid(Vector factor, Vector x) { return factor / (1 + exponential(minimum(splat(80), -x))); }

INLINE int64_t strip_bytes(Format format) {
    return PANEL * (format == FP32 ? 4 : format == FP16 || format == BF16 ? 2 : format != ABSENT);
}

/* Sixteen numbers that lie in a row. */
INLINE Strip widen(const void *from, Format format) {
    Strip strip;
    UNROLLED for (int part = 0; part < PARTS; part++) {
        const char *at = (const char *)from + part * strip_bytes(format) / PARTS;
        strip.part[part] = format == FP16   ? load_halves(at)
                           : format == INT8 ? to_floats(load_bytes(at))
                           : format == BF16 ? (Vector)(load_shorts(at) << 16)
                           : format == FP8  ? load_fp8_as_halves(at) * 256
                                            : load(at);
    }
    return strip;
}

/* Calls `function(N, ...)` with the run-time `rows` turned into a constant N, of at most `most`. */
#define WITH_CONSTANT_ROWS(rows, most, function, ...)                   \
    do {                                                                \
        if ((rows) >= (most)) function(most, __VA_ARGS__);              \
        else if ((most) > 5 && (rows) == 5) function(5, __VA_ARGS__);   \
        else if ((most) > 4 && (rows) == 4) function(4, __VA_ARGS__);   \
        else if ((most) > 3 && (rows) == 3) function(3, __VA_ARGS__);   \
        else if ((most) > 2 && (rows) == 2) function(2, __VA_ARGS__);   \
        else function(1, __VA_ARGS__);                                  \
    } while (0)
