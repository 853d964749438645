/* The layout of packed weights, which packing.py writes.
 *
 * A matrix is cut into panels of 16 outputs, and a panel into steps of 64 bytes, which hold one
 * 32-bit word for each output: an fp32 weight, two bf16 ones or four 8-bit codes. So a step meets
 * one word of the input, and nothing is ever summed across a vector. FP16 and FP8 have no dot
 * product, and lie plainly as [input][output].
 *
 * A quantized panel is a row of superblocks: its scales, its offsets, then its codes. Scales and
 * offsets are each a coarse strip, if there is one, and a fine strip for each group.
 *
 * Codes are unsigned. A weight is scale * code + offset, or with no offsets, scale * (code - half
 * of the codes' range). Two steps of narrower codes share their bytes for the low 4 bits. The high
 * bits follow in a step of their own, after each 8 steps of INT5 or 4 of INT6. */
#pragma once

#include "simd.h"

enum { STEP_BYTES = PANEL * 4, STEP_CODES = 4 };

/* A weight is scale * (code - half of the codes' range) + offset. */
typedef struct {
    Strip scale, offset;
} Scaling;

INLINE int is_quantized(Format format) { return format >= FP8; }
INLINE int stored_bits(Format format) { return format == INT5 ? 5 : format == INT6 ? 6 : format >= INT4 ? 4 : 8; }
INLINE int half_range(Format format) { return format == TABLE4 ? 128 : 1 << (stored_bits(format) - 1); }
INLINE int64_t code_bytes(Format format, int64_t depth) { return depth * PANEL / 8 * stored_bits(format); }

/* The inputs that are summed as integers and scaled together. */
INLINE int64_t summed_depth(const Layout *layout) { return smaller(layout->group, DEPTH_UNIT); }

/* A step's codes, one in each byte. `codes` is the start of a summed group. */
INLINE Bits codes_at(const char *codes, int step, int part, Format format, const uint8_t *table) {
    codes += part * sizeof(Bits);
    if (format == INT8) return (Bits)load(codes + step * STEP_BYTES);
    Bits low = (Bits)load(codes + step / 2 * STEP_BYTES) >> step % 2 * 4 & 0x0f0f0f0f;
    if (format == INT4 || format == TABLE4) return format == INT4 ? low : look_up(table, low);
    int extra = stored_bits(format) - 4, place = step * extra;
    Bits high = (Bits)load(codes + 4 / extra * STEP_BYTES);
    high = place > 4 ? high >> (place - 4) : high << (4 - place);
    return low | (high & (format == INT5 ? 0x10101010 : 0x30303030));
}

/* Each of these reads one superblock of `depth` inputs. */

/* Gives one for each summed group, and returns where the codes begin. */
const char *read_scalings(const Layout *layout, const char *superblock, int64_t depth, Scaling *scalings);
/* To INT8's layout. */
void unpack_codes(const Layout *layout, const char *codes, int64_t depth, char *steps);
/* To FP32's layout. */
void dequantize(const Layout *layout, const char *superblock, int64_t depth, Strip *weights);
