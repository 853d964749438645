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

enum {
    STEP_BYTES = PANEL * 4,
    STEP_CODES = 4,
    SLICE = 16, /* inputs. A group that is summed as integers, and scaled together, has one or two. */
    SLICE_STEPS = SLICE / STEP_CODES,
    MOST_PANELS = 2, /* that are read side by side */
};

/* A weight is scale * (code - half of the codes' range) + offset. */
typedef struct {
    Strip scale, offset;
} Scaling;

INLINE int is_quantized(Format format) { return format >= FP8; }
INLINE int is_plain(Format format) { return format < BF12; }
INLINE Format unpacked_format(Format format) { return is_quantized(format) ? FP32 : format == BF12 ? BF16 : format; }
INLINE int stored_bits(Format format) { return format == INT5 ? 5 : format == INT6 ? 6 : format >= INT4 ? 4 : 8; }
INLINE int half_range(Format format) { return format == TABLE4 ? 128 : 1 << (stored_bits(format) - 1); }
INLINE int64_t code_bytes(Format format, int64_t depth) { return depth * PANEL / 8 * stored_bits(format); }

/* Where a panel's weights begin for the inputs `from` on. Unless plain, that starts a superblock. */
INLINE const char *stretch_at(const char *panels, const Layout *layout, int64_t panel, int64_t from) {
    int64_t skipped =
        is_plain(layout->format) ? from * strip_bytes(layout->format) : from / SUPERBLOCK * layout->superblock_bytes;
    return panels + panel * layout->panel_bytes + skipped;
}

INLINE int64_t summed_depth(const Layout *layout) { return smaller(layout->group, 2 * SLICE); }

/* Of two slices. INT5 comes only with those and INT6 never, which spares their loops a test. */
INLINE int has_long_groups(const Layout *layout, Format format) {
    return format == INT5 || (format != INT6 && layout->group > SLICE);
}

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

/* For weights that are read once. AMD's cores then go faster past the outer caches, where Intel's
 * need the L2 cache's prefetcher. */
INLINE int streams_past_caches(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

INLINE void prefetch_stream(const char *at, int past_caches) {
    if (past_caches) __builtin_prefetch(at, 0, 0);
    else __builtin_prefetch(at, 0, 3);
}

/* Of a superblock's scales, or of its offsets. */
INLINE int64_t levels_bytes(const Layout *layout, int64_t depth) {
    int64_t groups = ((depth - 1) >> __builtin_ctz(layout->group)) + 1;
    return strip_bytes(layout->coarse) + groups * strip_bytes(layout->fine);
}

/* The strip `at` bytes into each of `count` panels. The format need not be a constant. */
INLINE void widen_each(int count, const char *const *panels, int64_t at, Format format, Strip *strips) {
#define WIDEN_EACH(known) UNROLLED for (int p = 0; p < count; p++) strips[p] = widen(panels[p] + at, known)
    if (format == INT8) WIDEN_EACH(INT8);
    else if (format == FP16) WIDEN_EACH(FP16);
    else if (format == FP32) WIDEN_EACH(FP32);
    else if (format == BF16) WIDEN_EACH(BF16);
    else WIDEN_EACH(FP8);
#undef WIDEN_EACH
}

/* Reads the scalings of the same superblock in a few panels. */
typedef struct {
    const char *starts[MOST_PANELS];
    Strip coarse_scales[MOST_PANELS], coarse_offsets[MOST_PANELS];
    int64_t first_fine, fine_bytes, offsets, codes; /* in bytes */
    int group_bits, has_coarse;
    Format fine;
} Header;

/* The superblocks are `at` bytes into the panels. */
INLINE void read_header(Header *header, int count, const char *const *panels, int64_t at, const Layout *layout,
                        int64_t depth) {
    UNROLLED for (int p = 0; p < count; p++) header->starts[p] = panels[p] + at;
    header->first_fine = strip_bytes(layout->coarse), header->fine_bytes = strip_bytes(layout->fine);
    header->offsets = layout->has_offsets * levels_bytes(layout, depth);
    header->codes = header->offsets + levels_bytes(layout, depth);
    header->group_bits = __builtin_ctz(layout->group), header->fine = layout->fine;
    UNROLLED for (int p = 0; p < count; p++) header->coarse_scales[p] = header->coarse_offsets[p] = (Strip){0};
    if ((header->has_coarse = layout->coarse)) {
        Format coarse = layout->coarse == FP16 ? FP16 : FP32;
        widen_each(count, header->starts, 0, coarse, header->coarse_scales);
        widen_each(count, header->starts, header->offsets, coarse, header->coarse_offsets);
    }
}

INLINE void read_levels(const Header *header, int count, int64_t at, const Strip *coarse, Strip *levels) {
    widen_each(count, header->starts, at, header->fine, levels);
    if (header->has_coarse) UNROLLED for (int p = 0; p < count; p++)
        UNROLLED for (int part = 0; part < PARTS; part++) levels[p].part[part] *= coarse[p].part[part];
}

/* Of the group that holds the superblock's input `k`. */
INLINE void read_scalings(const Header *header, int count, int64_t k, Format format, int has_offsets,
                          Scaling *scalings) {
    int64_t at = header->first_fine + (k >> header->group_bits) * header->fine_bytes;
    Strip scales[MOST_PANELS], offsets[MOST_PANELS];
    read_levels(header, count, at, header->coarse_scales, scales);
    UNROLLED for (int p = 0; p < count; p++) scalings[p].scale = scales[p];
    if (!has_offsets) return;
    read_levels(header, count, at + header->offsets, header->coarse_offsets, offsets);
    UNROLLED for (int p = 0; p < count; p++) UNROLLED for (int part = 0; part < PARTS; part++)
        scalings[p].offset.part[part] = multiply_add(scales[p].part[part], splat(half_range(format)),
                                                     offsets[p].part[part]);
}

/* These read one superblock of `depth` inputs. */

/* To BF16's layout. `from` is the first of those inputs. */
void expand_bf12(const Layout *layout, const char *packed, int64_t panel, int64_t from, int64_t depth, Strip *steps);
/* To INT8's layout, with a scaling for each summed group. `centre` takes off half of the codes' range. */
void unpack(const Layout *layout, const char *superblock, int64_t depth, int centre, char *steps, Scaling *scalings);
/* To FP32's layout. */
void dequantize(const Layout *layout, const char *superblock, int64_t depth, Strip *weights);
