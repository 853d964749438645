/* Products on the matrix unit. It always takes AMX_ROWS rows: those past a tile's own read whatever
 * follows its input, and their sums are never used. */
#include "rounding.h"
#include "tiles.h"

#if HAS_AMX
INLINE void fetch_upcoming(const char **upcoming, int64_t pace) {
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
        for (int64_t line = 0; line < pace; line += LINE_BYTES) __builtin_prefetch(upcoming[p] + line, 0, 2);
        upcoming[p] += pace;
    }
}

/* It rounds otherwise than the vector instruction does, so even a single row comes here. */
void multiply_amx_bf16(Tile *tile, int direct) {
    enum { UNIT_BYTES = DEPTH_UNIT * PANEL * 2 };
    const char *input = tile->input, *upcoming[TILE_PANELS];
    UNROLLED for (int p = 0; p < TILE_PANELS; p++)
        upcoming[p] = direct ? tile->weights[p] + STREAM_AHEAD / TILE_PANELS : tile->upcoming[p];
    load_amx_sums(tile->sums);
    for (int64_t at = 0; at < tile->depth * PANEL * 2; at += UNIT_BYTES, input += tile->rows * LINE_BYTES) {
        fetch_upcoming(upcoming, direct ? UNIT_BYTES : tile->pace);
        add_amx_bf16(input, tile->weights[0] + at, tile->weights[1] + at);
    }
    store_amx_sums(tile->sums);
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) tile->upcoming[p] = upcoming[p];
}

enum { RUN_GROUPS = 4 }; /* that are summed before any is scaled: the unit and the vectors do not overlap */

typedef Integers Dots[TILE_PANELS][AMX_ROWS];

#define SUM_GROUP(first, second, rounded, input, codes, at)          \
    do {                                                             \
        AMX_LOAD(rounded, input, DEPTH_UNIT);                        \
        AMX_LOAD(5, codes[0] + (at), STEP_BYTES);                    \
        AMX_ZERO(first);                                             \
        AMX_ADD(tdpbssd, first, rounded, 5);                         \
        AMX_LOAD(7, codes[1] + (at), STEP_BYTES);                    \
        AMX_ZERO(second);                                            \
        AMX_ADD(tdpbssd, second, rounded, 7);                        \
    } while (0)

INLINE void sum_groups(const Tile *tile, int64_t from, int count, const char *input, int64_t stride, Dots *dots) {
    enum { GROUP_BYTES = DEPTH_UNIT * PANEL };
    for (int g = 0; g < count; g += 2) {
        int next = smaller(g + 1, count - 1);
        SUM_GROUP(0, 1, 4, input + g * stride, tile->weights, (from + g) * GROUP_BYTES);
        SUM_GROUP(2, 3, 6, input + next * stride, tile->weights, (from + next) * GROUP_BYTES);
        AMX_STORE(0, dots[g][0], sizeof(Integers));
        AMX_STORE(1, dots[g][1], sizeof(Integers));
        AMX_STORE(2, dots[g + 1][0], sizeof(Integers));
        AMX_STORE(3, dots[g + 1][1], sizeof(Integers));
    }
}

/* The same operations in the same order as in integer_tiles.c, so both give the same bits. */
INLINE void scale_groups(int rows, const Tile *tile, int64_t from, int count, const char *input, int64_t stride,
                         int has_offsets, const Dots *dots) {
    for (int p = 0; p < TILE_PANELS; p++) {
        Vector sums[AMX_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) sums[row] = tile->sums[row * TILE_PANELS + p].part[0];
        for (int g = 0; g < count; g++) {
            Scaling scaling = tile->scalings[p * (STRETCH / SLICE) + from + g];
            const Rounding *roundings = (const Rounding *)(input + g * stride);
            UNROLLED for (int row = 0; row < rows; row++) {
                if (has_offsets)
                    sums[row] = add_product(sums[row], scaling.offset.part[0], splat(roundings[row].total));
                sums[row] = add_product(sums[row], to_floats(dots[g][p][row]),
                                        scaling.scale.part[0] * roundings[row].scale);
            }
        }
        UNROLLED for (int row = 0; row < rows; row++) tile->sums[row * TILE_PANELS + p].part[0] = sums[row];
    }
}

INLINE void multiply(int rows, Tile *tile, int has_offsets) {
    int64_t stride = rows * (sizeof(Rounding) + DEPTH_UNIT), groups = tile->depth / DEPTH_UNIT;
    const char *input = tile->input;
    for (int64_t from = 0; from < groups; from += RUN_GROUPS, input += RUN_GROUPS * stride) {
        int count = smaller(RUN_GROUPS, groups - from);
        Dots dots[RUN_GROUPS];
        fetch_upcoming(tile->upcoming, count * tile->pace);
        sum_groups(tile, from, count, input + rows * sizeof(Rounding), stride, dots);
        scale_groups(rows, tile, from, count, input, stride, has_offsets, dots);
    }
}

void multiply_amx_codes(Tile *tile, const Layout *layout) {
#define CASE(rows) case rows: return layout->has_offsets ? multiply(rows, tile, 1) : multiply(rows, tile, 0)
    switch (tile->rows) {
        CASE(7); CASE(8); CASE(9); CASE(10); CASE(11); CASE(12); CASE(13); CASE(14); CASE(15); CASE(16);
    }
#undef CASE
}
#endif
