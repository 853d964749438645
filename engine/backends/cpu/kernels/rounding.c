#include "rounding.h"

#include "amx.h"

/* `totals` is the sum of a group's vectors. */
INLINE int32_t start_for(Vector totals, Format format) {
    float sum = sum_of(totals);
    if (sum != sum) return 0; /* Its scale will be NaN. */
    int32_t half = half_range(format), total = sum;
#ifndef UNSIGNED_DOT
    if (is_wide(format)) return 0;
#endif
#ifdef HALF_SUMS
    Integers second_pair;
    UNROLLED for (int lane = 0; lane < LANES; lane++) second_pair[lane] = lane & 2 ? -1 : 0;
    int32_t second = sum_of(only_where(second_pair, totals));
    return (uint32_t)(-half * second) << 16 | (uint16_t)(-half * (total - second));
#else
    return -half * total;
#endif
}

INLINE void round_groups(int group, const float *input, int64_t count, Format format, int row, int rows, char *to) {
    const float rounder = 0x1.8p23f;
    int whole_rows = HAS_AMX && rows > INTEGER_ROWS;
    for (int64_t k = 0; k < divide_up(count, DEPTH_UNIT) * DEPTH_UNIT; k += group) {
        Vector values[DEPTH_UNIT / LANES], peaks = splat(0x1p-100f), totals = splat(0);
        UNROLLED for (int i = 0; i < group / LANES; i++) {
            values[i] = load_some(input + k + i * LANES, count - k - i * LANES);
            peaks = maximum(peaks, absolute(values[i]));
        }
        float peak = maximum_of(peaks);
        char *bytes = to + rows * sizeof(Rounding) + row * (whole_rows ? group : SLICE);
        UNROLLED for (int i = 0; i < group / LANES; i++) {
            Vector rounded = multiply_add(values[i], splat(127 / peak), splat(rounder)) - rounder;
            store_bytes(bytes + i * LANES / SLICE * (whole_rows ? 1 : rows) * SLICE + i * LANES % SLICE,
                        __builtin_convertvector(rounded, Integers));
            totals += rounded;
        }
        float total = sum_of(totals), scale = peak * (1.0f / 127) + 0 * total; /* NaN stays NaN. */
        ((Rounding *)to)[row] = (Rounding){start_for(totals, format), scale, scale * total};
        to += rows * (sizeof(Rounding) + group);
    }
}

void round_to_bytes(const float *input, int64_t count, const Layout *layout, int row, int rows, char *to) {
    if (summed_depth(layout) == SLICE) round_groups(SLICE, input, count, layout->format, row, rows, to);
    else round_groups(2 * SLICE, input, count, layout->format, row, rows, to);
}
