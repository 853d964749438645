/* What 64-bit Arm does better than portable.h, with its dot products if they are on. */
#pragma once

#include <arm_neon.h>

INLINE Vector load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(void *to, Vector value) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(value))); }
INLINE Bits look_up(const uint8_t *table, Bits indexes) {
    return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
}

#ifdef __ARM_FEATURE_DOTPROD
#define SIGNED_DOT
INLINE Integers add_dot(Integers sum, Bits a, Bits b) {
    return (Integers)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}
#endif
