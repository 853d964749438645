/* Unpacking quantized panels. */
#include "panels.h"

INLINE void widen_fine(Format format, const char *fine, Strip coarse, int shift, int64_t count, Strip *out) {
    for (int64_t i = 0; i < count; i++) {
        Strip value = widen(fine + (i >> shift) * strip_bytes(format), format);
        UNROLLED for (int part = 0; part < PARTS; part++) out[2 * i].part[part] = value.part[part] * coarse.part[part];
    }
}

/* The scales or the offsets, into every other strip of `out`. Returns where they end. */
INLINE const char *read_levels(const Layout *layout, const char *from, int64_t depth, Strip *out) {
    Strip coarse;
    UNROLLED for (int part = 0; part < PARTS; part++) coarse.part[part] = splat(1);
    if (layout->coarse) coarse = layout->coarse == FP16 ? widen(from, FP16) : widen(from, FP32);
    from += strip_bytes(layout->coarse);
    int summed = __builtin_ctz(summed_depth(layout)), shift = __builtin_ctz(layout->group) - summed;
    int64_t count = depth >> summed;
    switch (layout->fine) {
    case INT8: widen_fine(INT8, from, coarse, shift, count, out); break;
    case FP8: widen_fine(FP8, from, coarse, shift, count, out); break;
    case FP16: widen_fine(FP16, from, coarse, shift, count, out); break;
    case BF16: widen_fine(BF16, from, coarse, shift, count, out); break;
    default: widen_fine(FP32, from, coarse, shift, count, out); break;
    }
    return from + (((count - 1) >> shift) + 1) * strip_bytes(layout->fine);
}

const char *read_scalings(const Layout *layout, const char *superblock, int64_t depth, Scaling *scalings) {
    const char *next = read_levels(layout, superblock, depth, &scalings->scale);
    if (!layout->has_offsets) return next;
    next = read_levels(layout, next, depth, &scalings->offset);
    Vector half = splat(half_range(layout->format));
    for (Scaling *each = scalings; each < scalings + (depth >> __builtin_ctz(summed_depth(layout))); each++)
        UNROLLED for (int part = 0; part < PARTS; part++)
            each->offset.part[part] = multiply_add(each->scale.part[part], half, each->offset.part[part]);
    return next;
}

INLINE void unpack(Format format, const uint8_t *table, const char *codes, int64_t depth, char *restrict steps) {
    int run = format == INT5 ? 8 : 4;
    for (int64_t k = 0; k < depth; k += run * STEP_CODES) {
        UNROLLED for (int step = 0; step < run; step++) UNROLLED for (int part = 0; part < PARTS; part++)
            store(steps + (step * PARTS + part) * sizeof(Bits), (Vector)codes_at(codes, step, part, format, table));
        codes += code_bytes(format, run * STEP_CODES), steps += run * STEP_BYTES;
    }
}

void unpack_codes(const Layout *layout, const char *codes, int64_t depth, char *steps) {
    switch (layout->format) {
    case INT4: unpack(INT4, NULL, codes, depth, steps); break;
    case TABLE4: unpack(TABLE4, layout->table, codes, depth, steps); break;
    case INT5: unpack(INT5, NULL, codes, depth, steps); break;
    case INT6: unpack(INT6, NULL, codes, depth, steps); break;
    default: unpack(INT8, NULL, codes, depth, steps); break;
    }
}

void dequantize(const Layout *layout, const char *superblock, int64_t depth, Strip *weights) {
    Scaling scalings[SUPERBLOCK / 16];
    const char *codes = read_scalings(layout, superblock, depth, scalings);
    int shift = __builtin_ctz(summed_depth(layout)), half = half_range(layout->format);
    if (layout->format == FP8) {
        for (int64_t k = 0; k < depth; k++) UNROLLED for (int part = 0; part < PARTS; part++)
            weights[k].part[part] = widen(codes + k * PANEL, FP8).part[part] * scalings[k >> shift].scale.part[part];
        return;
    }
    Strip steps[SUPERBLOCK / STEP_CODES];
    unpack_codes(layout, codes, depth, (char *)steps);
    for (int64_t k = 0; k < depth; k += STEP_CODES) UNROLLED for (int part = 0; part < PARTS; part++) {
        Bits words = (Bits)steps[k / STEP_CODES].part[part];
        Vector scale = scalings[k >> shift].scale.part[part];
        Vector offset = layout->has_offsets ? scalings[k >> shift].offset.part[part] : splat(0);
        UNROLLED for (int i = 0; i < STEP_CODES; i++)
            weights[k + i].part[part] = multiply_add(to_floats((Integers)(words >> 8 * i & 255) - half), scale, offset);
    }
}

static float plain_weight(const char *panel, int64_t k, int64_t column, Format format) {
    if (format == FP32) return ((const float *)panel)[k * PANEL + column];
    if (format == FP16) return widen(panel + k * strip_bytes(FP16), FP16).part[column / LANES][column % LANES];
    return ((Vector)(splat_word(panel + k / 2 * STEP_BYTES + column * 4) >> k % 2 * 16 << 16))[0];
}

/* The original matrix's rows: `rows` gets one for each id. */
void tokenlane_lookup(const char *panels, const Layout *layout, const int64_t *ids, int64_t count, const Matrix *rows) {
    int64_t padded = divide_up(rows->width, DEPTH_UNIT) * DEPTH_UNIT;
    for (int64_t row = 0; row < count; row++) {
        const char *panel = panels + ids[row] / PANEL * layout->panel_bytes;
        int64_t column = ids[row] % PANEL;
        Strip weights[SUPERBLOCK];
        for (int64_t k = 0; k < rows->width; k++) {
            int quantized = is_quantized(layout->format);
            if (quantized && k % SUPERBLOCK == 0)
                dequantize(layout, panel + k / SUPERBLOCK * layout->superblock_bytes, smaller(SUPERBLOCK, padded - k), weights);
            row_of(*rows, row)[k] = quantized ? weights[k % SUPERBLOCK].part[column / LANES][column % LANES]
                                              : plain_weight(panel, k, column, layout->format);
        }
    }
}
