/* Arithmetic on vectors of floats, and the register tile behind every matrix product. */
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

#ifdef TOKENLANE_AVX2
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(LANES * 4)));
typedef int32_t Integers __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));

#ifdef TOKENLANE_AVX2
#include "avx2.h"
#else
#include "portable.h"
#endif

enum {
    PARTS = PANEL / LANES,
    TILE_ROWS = 6,   /* Its sums take 12 of AVX2's 16 registers, or 24 of Arm's 32. */
    RUN = LANES / 2, /* steps of a product between two tests of its loop */
    LINE_BYTES = 64,
};

/* Sixteen columns: one panel's worth. */
typedef struct {
    Vector part[PARTS];
} Strip;

typedef struct {
    const float *row[TILE_ROWS];
} Tile;

INLINE Vector load(const void *from) {
    Vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, Vector value) { memcpy(to, &value, sizeof value); }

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

INLINE Vector only_where(Integers kept, Vector value) { return (Vector)(kept & (Integers)value); }

INLINE float sum_of(Vector v) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES / 2; lane++) sum += v[lane] + v[lane + LANES / 2];
    return sum;
}

INLINE float maximum_of(Vector v) {
    float peak = v[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) peak = peak > v[lane] ? peak : v[lane];
    return peak;
}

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

INLINE int64_t strip_bytes(Format format) { return PANEL * (format == FP32 ? 4 : format == INT8 ? 1 : 2); }

/* bf16 is packed as columns 0, 8, 1, 9, ..., so that a shift and a mask widen it in order. */
INLINE Strip widen(const void *from, Format format) {
    Strip strip;
    if (format == BF16) UNROLLED for (int part = 0; part < PARTS / 2; part++) {
        Bits pairs = (Bits)load((const float *)from + part * LANES);
        strip.part[part] = (Vector)(pairs << 16);
        strip.part[part + PARTS / 2] = (Vector)(pairs & 0xffff0000);
    }
    else UNROLLED for (int part = 0; part < PARTS; part++) {
        const char *at = (const char *)from + part * strip_bytes(format) / PARTS;
        strip.part[part] = format == FP16 ? load_halves(at) : format == INT8 ? load_bytes(at) : load(at);
    }
    return strip;
}

/* The compiler must not see that the rows are evenly spaced, or it recomputes their addresses at
 * every step to save registers that are not short. */
INLINE Tile tile_at(const float *first, int64_t stride, int rows) {
    Tile tile;
    UNROLLED for (int row = 0; row < rows; row++) {
        tile.row[row] = first + row * stride;
        __asm__("" : "+r"(tile.row[row]));
    }
    return tile;
}

/* sums[row] += tile[row][k] * weights. `rows` must be a constant, to stay in registers. */
INLINE void accumulate(Strip *sums, int rows, const Tile *tile, int64_t k, Strip weights) {
    UNROLLED for (int row = 0; row < rows; row++) {
        Vector value = splat(tile->row[row][k]);
        UNROLLED for (int part = 0; part < PARTS; part++)
            sums[row].part[part] = add_product(sums[row].part[part], value, weights.part[part]);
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
