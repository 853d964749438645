/* Unpacking quantized panels. */
#include "amx.h"
#include "panels.h"

typedef uint8_t Bytes __attribute__((vector_size(sizeof(Bits))));

INLINE void unpack_as(Format format, const Layout *layout, const char *superblock, int64_t depth, int centre,
                      char *restrict steps, Scaling *restrict scalings) {
    Header header;
    read_header(&header, 1, &superblock, 0, layout, depth);
    const char *codes = superblock + header.codes;
    int long_groups = has_long_groups(layout, format), has_offsets = layout->has_offsets;
    uint8_t half = HAS_AMX && centre ? half_range(format) : 0;
    for (int64_t k = 0, group = SLICE << long_groups; k < depth; k += group) {
        read_scalings(&header, 1, k, format, has_offsets, scalings++);
        UNROLLED for (int step = 0; step < 2 * SLICE_STEPS; step++) {
            if (step == SLICE_STEPS && !long_groups) break;
            UNROLLED for (int part = 0; part < PARTS; part++, steps += sizeof(Bits))
                store(steps, (Vector)((Bytes)codes_at(codes, step, part, format, layout->table) - half));
        }
        codes += code_bytes(format, group);
    }
}

void unpack(const Layout *layout, const char *superblock, int64_t depth, int centre, char *steps, Scaling *scalings) {
    switch (layout->format) {
    case INT4: unpack_as(INT4, layout, superblock, depth, centre, steps, scalings); break;
    case TABLE4: unpack_as(TABLE4, layout, superblock, depth, centre, steps, scalings); break;
    case INT5: unpack_as(INT5, layout, superblock, depth, centre, steps, scalings); break;
    case INT6: unpack_as(INT6, layout, superblock, depth, centre, steps, scalings); break;
    default: unpack_as(INT8, layout, superblock, depth, centre, steps, scalings); break;
    }
}

static void dequantize_fp8(const Layout *layout, const char *superblock, int64_t depth, Strip *restrict weights) {
    Header header;
    read_header(&header, 1, &superblock, 0, layout, depth);
    for (int64_t k = 0; k < depth; k += SLICE) {
        Scaling scaling;
        read_scalings(&header, 1, k, FP8, 0, &scaling);
        UNROLLED for (int64_t i = k; i < k + SLICE; i++) {
            weights[i] = widen(superblock + header.codes + i * PANEL, FP8);
            UNROLLED for (int part = 0; part < PARTS; part++) weights[i].part[part] *= scaling.scale.part[part];
        }
    }
}

void dequantize(const Layout *layout, const char *superblock, int64_t depth, Strip *weights) {
    if (layout->format == FP8) return dequantize_fp8(layout, superblock, depth, weights);
    Scaling scalings[SUPERBLOCK / SLICE];
    Strip steps[SUPERBLOCK / STEP_CODES];
    unpack(layout, superblock, depth, 0, (char *)steps, scalings);
    int shift = __builtin_ctz(summed_depth(layout)), half = half_range(layout->format);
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
    Format format = layout->format, read = unpacked_format(format);
    for (int64_t row = 0; row < count; row++) {
        int64_t panel = ids[row] / PANEL;
        for (int64_t from = 0; from < rows->width; from += SUPERBLOCK) {
            const char *weights = stretch_at(panels, layout, panel, from);
            int64_t depth = smaller(SUPERBLOCK, padded - from);
            Strip unpacked[SUPERBLOCK];
            if (format == BF12) expand_bf12(layout, weights, panel, from, depth, unpacked);
            else if (is_quantized(format)) dequantize(layout, weights, depth, unpacked);
            if (!is_plain(format)) weights = (const char *)unpacked;
            for (int64_t k = 0; k < smaller(SUPERBLOCK, rows->width - from); k++)
                row_of(*rows, row)[from + k] = plain_weight(weights, k, ids[row] % PANEL, read);
        }
    }
}
