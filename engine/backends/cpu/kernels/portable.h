/* What simd.h needs of a CPU, in the vector types that GCC and Clang have on all of them. */
#pragma once

#include <math.h>

INLINE Vector splat(float value) { return (Vector){value, value, value, value}; }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; } /* fused where it can be */
INLINE Vector add_product(Vector sum, Vector a, Vector b) { return multiply_add(a, b, sum); }
INLINE Vector choose(Integers which, Vector a, Vector b) {
    return (Vector)((which & (Integers)a) | (~which & (Integers)b));
}
INLINE Vector maximum(Vector a, Vector b) { return choose(a > b, a, b); }
INLINE Vector minimum(Vector a, Vector b) { return choose(a < b, a, b); }

INLINE Vector load_bytes(const char *from) {
    const int8_t *bytes = (const int8_t *)from;
    return __builtin_convertvector((Integers){bytes[0], bytes[1], bytes[2], bytes[3]}, Vector);
}

#if defined(__aarch64__)
#include <arm_neon.h>

INLINE Vector load_halves(const char *from) { return vcvt_f32_f16(vld1_f16((const __fp16 *)from)); }
INLINE uint16_t to_half(float value) { return vreinterpret_u16_f16(vcvt_f16_f32(splat(value)))[0]; }
#else
INLINE Vector load_halves(const char *from) {
    const uint16_t *halves = (const uint16_t *)from;
    Bits bits = {halves[0], halves[1], halves[2], halves[3]}, size = bits & 0x7fff;
    Vector normal = (Vector)((size << 13) + ((127 - 15) << 23));
    Vector tiny = __builtin_convertvector((Integers)size, Vector) * 0x1p-24f;
    Bits not_finite = (Bits)(size >= 0x7c00) & 0x7f800000;
    return (Vector)((Bits)choose(size < 0x400, tiny, normal) | not_finite | (bits & 0x8000) << 16);
}

/* To the nearest, ties to even. */
INLINE uint16_t to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (isnan(value)) return 0x7e00;
    if (fabsf(value) >= 65520) return sign | 0x7c00;
    if (fabsf(value) < 0x1p-14f) return sign | lrintf(fabsf(value) * 0x1p24f);
    return sign | (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}
#endif

INLINE Vector load_first(const float *from, int64_t count) {
    Vector value = {0};
    memcpy(&value, from, larger(count, 0) * sizeof(float));
    return value;
}

INLINE void store_first(float *to, Vector value, int64_t count) {
    memcpy(to, &value, larger(count, 0) * sizeof(float));
}
