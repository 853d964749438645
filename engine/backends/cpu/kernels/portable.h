/* What simd.h needs of a CPU, in the vector types that GCC and Clang have on all of them. */
#pragma once

#include <math.h>

enum {
    TILE_PANELS = 1,      /* across a register tile of a linear */
    ATTENTION_PANELS = 1, /* and of attention */
    INTEGER_ROWS = 4,     /* of a tile of integer products */
};

INLINE Vector splat(float value) { return (Vector){value, value, value, value}; }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; } /* fused where it can be */
INLINE Vector add_product(Vector sum, Vector a, Vector b) { return multiply_add(a, b, sum); }
INLINE Vector choose(Integers which, Vector a, Vector b) {
    return (Vector)((which & (Integers)a) | (~which & (Integers)b));
}
INLINE Vector maximum(Vector a, Vector b) { return choose(a > b, a, b); }
INLINE Vector minimum(Vector a, Vector b) { return choose(a < b, a, b); }
INLINE float sum_of(Vector v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float maximum_of(Vector v) { return maximum(maximum(v, splat(v[1])), maximum(splat(v[2]), splat(v[3])))[0]; }

/* These two touch only `count` floats, which is under LANES and may be negative. */
INLINE Vector load_first(const float *from, int64_t count) {
    Vector value = {0};
    memcpy(&value, from, larger(count, 0) * sizeof(float));
    return value;
}

INLINE void store_first(float *to, Vector value, int64_t count) {
    memcpy(to, &value, larger(count, 0) * sizeof(float));
}

INLINE Integers load_bytes(const void *from) {
    const int8_t *bytes = from;
    return (Integers){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE void store_bytes(void *to, Integers value) {
    memcpy(to, (int8_t[]){value[0], value[1], value[2], value[3]}, LANES);
}

INLINE Bits load_shorts(const void *from) {
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (Bits){shorts[0], shorts[1], shorts[2], shorts[3]};
}

#ifdef __aarch64__
#include "neon.h"
#else
INLINE Vector load_halves(const void *from) {
    Bits bits = load_shorts(from), size = bits & 0x7fff;
    Vector normal = (Vector)((size << 13) + ((127 - 15) << 23));
    Vector tiny = __builtin_convertvector((Integers)size, Vector) * 0x1p-24f;
    Bits not_finite = (Bits)(size >= 0x7c00) & 0x7f800000;
    return (Vector)((Bits)choose(size < 0x400, tiny, normal) | not_finite | (bits & 0x8000) << 16);
}

/* To the nearest, ties to even. */
static inline uint16_t to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (isnan(value)) return 0x7e00;
    if (fabsf(value) >= 65520) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | lrintf(fabsf(value) * 0x1p24f);
    return sign | (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

INLINE void store_halves(void *to, Vector value) {
    for (int lane = 0; lane < LANES; lane++) ((uint16_t *)to)[lane] = to_half(value[lane]);
}

/* Each byte, of 0 to 15, is replaced by that entry of the table. */
static inline Bits look_up(const uint8_t *table, Bits indexes) {
    uint8_t bytes[sizeof indexes];
    memcpy(bytes, &indexes, sizeof bytes);
    for (unsigned i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    memcpy(&indexes, bytes, sizeof bytes);
    return indexes;
}
#endif

/* The sign, exponent and fraction of an E4M3 number, moved into an fp16, give 1/256 of its value. */
INLINE Vector load_fp8_as_halves(const void *from) {
    Bits bits = (Bits)load_bytes(from) << 7 & 0xbfff;
    return load_halves((uint16_t[]){bits[0], bits[1], bits[2], bits[3]});
}

#ifndef SIGNED_DOT
/* Multiplies signed bytes, and adds each two neighbours' products. No byte of `b` is -128. */
INLINE Shorts pair_products(Bits a, Bits b) {
    Shorts even_a = (Shorts)((ShortBits)a << 8) >> 8, even_b = (Shorts)((ShortBits)b << 8) >> 8;
    return even_a * even_b + ((Shorts)a >> 8) * ((Shorts)b >> 8);
}

/* The same, for codes from 0 to 127. */
INLINE Shorts small_pair_products(Bits codes, Bits bytes) { return pair_products(codes, bytes); }
INLINE Integers add_pairs(Shorts pairs) { return ((Integers)((Bits)pairs << 16) >> 16) + ((Integers)pairs >> 16); }
#endif
