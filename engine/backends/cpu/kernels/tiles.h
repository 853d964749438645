/* A linear's innermost loops: a few rows of input against a stretch of a few panels.
 *
 * The input is first copied, in the precision that it is multiplied in, so that each tile reads
 * its rows as one stream. Each output is summed in the order of its inputs whatever the tile's
 * shape, so a token's result does not depend on what it is batched with. */
#pragma once

#include "amx.h"
#include "panels.h"

enum {
    STREAMS = MOST_PANELS,    /* panels that one row reads at once */
    STREAM_AHEAD = 8192,      /* bytes prefetched, over all of them */
    STRETCH = 2 * SUPERBLOCK, /* inputs of a panel that stay in the L1 cache while the tiles go by */
    DIRECT_ROWS = 4,          /* Up to this many, codes are unpacked in registers. */
};

typedef struct {
    int rows;
    int64_t depth; /* a multiple of DEPTH_UNIT */
    const char *input;
    int64_t panels[STREAMS];
    const char *weights[STREAMS];
    const Scaling *scalings; /* [panels][STRETCH / SLICE], of unpacked codes */
    Strip *sums; /* [rows][panels], added to */
    /* The tiles share the fetching of the next stretch, so that memory stays evenly busy. */
    const char *upcoming[STREAMS];
    int64_t pace; /* bytes, for each DEPTH_UNIT */
} Tile;

/* One stream of reads cannot use all of a core's memory bandwidth. */
INLINE int panels_for(int tokens) { return tokens == 1 ? STREAMS : TILE_PANELS; }

/* Writes `count` inputs of one of a tile's rows. `to` is where the first row has them. */
void copy_floats(const float *input, int64_t count, Format precision, int row, int rows, char *to);

/* `direct`: it is the only tile, and its weights come straight from memory. */
void multiply_floats(Tile *tile, Format weights, Format precision, int direct);
/* Their weights are in the layout's own format. */
void multiply_bf12(const Tile *tile, const Layout *layout);
void multiply_codes(const Tile *tile, const Layout *layout);
/* They have been through `unpack`. */
void multiply_unpacked_codes(Tile *tile, const Layout *layout);

void multiply_amx_bf16(Tile *tile, int direct);
/* More than INTEGER_ROWS rows, against long groups that were unpacked as signed codes. */
void multiply_amx_codes(Tile *tile, const Layout *layout);
