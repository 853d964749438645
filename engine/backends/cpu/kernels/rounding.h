/* A linear's input in int8, with a scale for each row and summed group.
 *
 * For each group, a tile's input has [row] Rounding, then [slice][row][16 bytes].
 * A tile of more than INTEGER_ROWS rows is for AMX, and has [row][32 bytes] instead. */
#pragma once

#include "panels.h"

/* Without a dot product, narrow codes are summed in two halves of 16 bits, which a group cannot overflow. */
#if !defined(UNSIGNED_DOT) && !defined(SIGNED_DOT)
#define HALF_SUMS
#endif

typedef struct {
    int32_t start; /* what the integer sum begins at, to take off half of the codes' range */
    float scale;
    float total; /* of the rounded inputs, which the weights' offset multiplies */
} Rounding;

/* Its codes fill their byte. */
INLINE int is_wide(Format format) { return half_range(format) == 128; }
INLINE int64_t rounded_bytes(const Layout *layout, int64_t depth) {
    return depth + depth / summed_depth(layout) * sizeof(Rounding);
}

/* Writes `count` inputs of one of a tile's rows. `to` is where the first row has them. */
void round_to_bytes(const float *input, int64_t count, const Layout *layout, int row, int rows, char *to);
