/* Products of integer codes and an input that rounding.c has rounded to int8. */
#include "rounding.h"
#include "tiles.h"

INLINE Integers accumulate(Integers sum, Bits codes, Bits input, int wide) {
#if defined(UNSIGNED_DOT)
    return (void)wide, add_dot(sum, codes, input);
#elif defined(SIGNED_DOT)
    return add_dot(sum, wide ? codes ^ 0x80808080 : codes, input);
#else
    sum = wide ? sum + add_pairs(pair_products(codes ^ 0x80808080, input))
               : (Integers)((ShortBits)sum + (ShortBits)small_pair_products(codes, input));
#ifdef __AVX2__
    __asm__ volatile("" : "+v"(sum)); /* Or GCC reorders the additions until the sums spill. */
#endif
    return sum;
#endif
}

INLINE Vector finished(Integers sum, int wide) {
#ifdef HALF_SUMS
    if (!wide) sum = add_pairs((Shorts)sum);
#endif
    return (void)wide, to_floats(sum);
}

typedef struct {
    Integers part[TILE_ROWS][STREAMS][PARTS];
} Dots;

/* The codes are `at` bytes into each panel. */
INLINE void add_slice(Dots *dots, int rows, int panels, const char *const *codes, int64_t at, int slice,
                      const char *input, Format format, int wide, const uint8_t *table) {
    UNROLLED for (int step = 0; step < SLICE_STEPS; step++) {
        Bits words[STREAMS][PARTS];
        UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++)
            words[p][part] = codes_at(codes[p] + at, slice * SLICE_STEPS + step, part, format, table);
        UNROLLED for (int row = 0; row < rows; row++) {
            Bits value = splat_word(input + (slice * rows + row) * SLICE + step * STEP_CODES);
            UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++)
                dots->part[row][p][part] = accumulate(dots->part[row][p][part], words[p][part], value, wide);
        }
    }
}

INLINE void sum_group(Dots *dots, int rows, int panels, const char *const *codes, int64_t at, const Rounding *input,
                      Format format, int wide, int long_groups, const uint8_t *table) {
    UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int part = 0; part < PARTS; part++)
            dots->part[row][p][part] = (Integers)splat_word(&input[row].start);
    add_slice(dots, rows, panels, codes, at, 0, (const char *)(input + rows), format, wide, table);
    if (long_groups) add_slice(dots, rows, panels, codes, at, 1, (const char *)(input + rows), format, wide, table);
}

INLINE void add_scaled(const Dots *dots, int rows, int panels, const Scaling *scalings, int64_t stride,
                       const Rounding *input, int wide, Strip *restrict sums) {
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++) {
            Vector scale = scalings[p * stride].scale.part[part] * input[row].scale;
            Vector *sum = sums[row * panels + p].part + part;
            *sum = add_product(*sum, finished(dots->part[row][p][part], wide), scale);
        }
}

/* Before the group's products, when more registers are free. */
INLINE void add_offsets(int rows, int panels, const Scaling *scalings, int64_t stride, const Rounding *input,
                        Strip *restrict sums) {
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++) {
            Vector *sum = sums[row * panels + p].part + part;
            *sum = add_product(*sum, scalings[p * stride].offset.part[part], splat(input[row].total));
        }
}

/* As many lines as a group has, and one for its share of the scales. */
INLINE void prefetch_group(int panels, const char *const *weights, int64_t at, Format format, int long_groups,
                           int past_caches) {
    int lines = code_bytes(format, SLICE) / LINE_BYTES;
    UNROLLED for (int p = 0; p < panels; p++) {
        UNROLLED for (int line = 0; line <= lines; line++)
            prefetch_stream(weights[p] + at + line * LINE_BYTES, past_caches);
        if (long_groups) UNROLLED for (int line = lines + 1; line <= code_bytes(format, 2 * SLICE) / LINE_BYTES; line++)
            prefetch_stream(weights[p] + at + line * LINE_BYTES, past_caches);
    }
}

INLINE void multiply_packed(int rows, const Tile *tile, const Layout *layout, Format format) {
    int panels = panels_for(rows), wide = is_wide(format), long_groups = has_long_groups(layout, format);
    int64_t group = SLICE << long_groups, pace = divide_up(layout->superblock_bytes * group, SUPERBLOCK);
    int past_caches = streams_past_caches();
    const char *input = tile->input;
    Strip sums[DIRECT_ROWS * STREAMS] = {0};
    for (int64_t from = 0, start = 0; from < tile->depth; from += SUPERBLOCK, start += layout->superblock_bytes) {
        int64_t depth = smaller(SUPERBLOCK, tile->depth - from), ahead = start + STREAM_AHEAD / panels;
        Header header;
        read_header(&header, panels, tile->weights, start, layout, depth);
        for (int64_t k = 0, at = header.codes; k < depth; k += group, at += code_bytes(format, group)) {
            if (past_caches) prefetch_group(panels, tile->weights, ahead, format, long_groups, 1);
            else prefetch_group(panels, tile->weights, ahead, format, long_groups, 0);
            ahead += pace;
            const Rounding *roundings = (const Rounding *)input;
            Dots dots;
            Scaling scalings[STREAMS] = {0};
            read_scalings(&header, panels, k, format, header.offsets != 0, scalings);
            if (header.offsets) add_offsets(rows, panels, scalings, 1, roundings, sums);
            sum_group(&dots, rows, panels, header.starts, at, roundings, format, wide, long_groups, layout->table);
            add_scaled(&dots, rows, panels, scalings, 1, roundings, wide, sums);
            input += rows * (sizeof(Rounding) + group);
        }
    }
    UNROLLED for (int i = 0; i < rows * panels; i++) tile->sums[i] = sums[i];
}

INLINE void multiply_unpacked(int rows, Tile *tile, const Layout *layout, int wide) {
    int long_groups = layout->group > SLICE, has_offsets = layout->has_offsets;
    int64_t group = SLICE << long_groups, pace = divide_up(tile->pace << long_groups, DEPTH_UNIT / SLICE);
    const char *input = tile->input, *codes[TILE_PANELS], *upcoming[TILE_PANELS];
    const Scaling *scalings = tile->scalings;
    Strip sums[TILE_ROWS * TILE_PANELS];
    UNROLLED for (int i = 0; i < rows * TILE_PANELS; i++) sums[i] = tile->sums[i];
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) codes[p] = tile->weights[p], upcoming[p] = tile->upcoming[p];
    for (int64_t at = 0, end = code_bytes(INT8, tile->depth); at < end; at += code_bytes(INT8, group), scalings++) {
        const Rounding *roundings = (const Rounding *)input;
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
            for (int64_t line = 0; line < pace; line += LINE_BYTES) __builtin_prefetch(upcoming[p] + line, 0, 2);
            upcoming[p] += pace;
        }
        Dots dots;
        if (has_offsets) add_offsets(rows, TILE_PANELS, scalings, STRETCH / SLICE, roundings, sums);
        sum_group(&dots, rows, TILE_PANELS, codes, at, roundings, INT8, wide, long_groups, NULL);
        add_scaled(&dots, rows, TILE_PANELS, scalings, STRETCH / SLICE, roundings, wide, sums);
        input += rows * (sizeof(Rounding) + group);
    }
    UNROLLED for (int i = 0; i < rows * TILE_PANELS; i++) tile->sums[i] = sums[i];
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) tile->upcoming[p] = upcoming[p];
}

void multiply_codes(const Tile *tile, const Layout *layout) {
    switch (layout->format) {
    case INT4: WITH_CONSTANT_ROWS(tile->rows, DIRECT_ROWS, multiply_packed, tile, layout, INT4); break;
    case TABLE4: WITH_CONSTANT_ROWS(tile->rows, DIRECT_ROWS, multiply_packed, tile, layout, TABLE4); break;
    case INT5: WITH_CONSTANT_ROWS(tile->rows, DIRECT_ROWS, multiply_packed, tile, layout, INT5); break;
    case INT6: WITH_CONSTANT_ROWS(tile->rows, DIRECT_ROWS, multiply_packed, tile, layout, INT6); break;
    default: WITH_CONSTANT_ROWS(tile->rows, DIRECT_ROWS, multiply_packed, tile, layout, INT8); break;
    }
}

void multiply_unpacked_codes(Tile *tile, const Layout *layout) {
    int rows = larger(tile->rows, 2);
#ifndef UNSIGNED_DOT
    if (!is_wide(layout->format)) WITH_CONSTANT_ROWS(rows, INTEGER_ROWS, multiply_unpacked, tile, layout, 0);
    else
#endif
        WITH_CONSTANT_ROWS(rows, INTEGER_ROWS, multiply_unpacked, tile, layout, 1);
}
