/* output = input x weights (+ bias) (+ output). Each output is summed in the order of its inputs
 * on every path, so a token's result does not depend on what it is batched with. */
#include <omp.h>

#include "simd.h"

enum {
    STREAM_ROWS = 3,     /* up to this many, memory is the limit rather than arithmetic */
    STREAMS = 4,         /* One stream of reads cannot use all of a core's memory bandwidth. */
    STREAM_AHEAD = 2048, /* bytes prefetched, over all streams */
    BLOCK_ROWS = 96,     /* with BLOCK_DEPTH, a block of input that stays in the L2 cache */
    BLOCK_DEPTH = 768,   /* a stretch of a 16-bit panel that stays in the L1 cache */
    TASK_PANELS = 6,
};

/* Of `depth` rows of a panel. INT8 comes in whole groups, each led by its fp16 scales. */
INLINE int64_t panel_bytes(int64_t depth, Format format) {
    if (format != INT8) return depth * strip_bytes(format);
    return divide_up(depth, GROUP) * (strip_bytes(FP16) + GROUP * strip_bytes(INT8));
}

INLINE const char *panel_at(const Linear *linear, int64_t panel, int64_t depth, Format format) {
    return (const char *)linear->panels + panel * panel_bytes(linear->input.width, format) +
           panel_bytes(depth, format);
}

/* For the last panel, which may reach past the output. */
static __attribute__((noinline)) void copy_rows(float *to, int64_t to_stride, const float *from,
                                                int64_t from_stride, int rows, int64_t columns) {
    for (int i = 0; i < rows; i++) memcpy(to + i * to_stride, from + i * from_stride, columns * sizeof(float));
}

INLINE void begin_sums(Strip *sums, int rows, const Linear *linear, int64_t row, int64_t panel,
                       int resume) {
    int64_t columns = linear->output.width - panel * PANEL;
    Strip bias = {0};
    if (linear->bias && !resume) bias = widen(linear->bias + panel * PANEL, FP32);
    UNROLLED for (int i = 0; i < rows; i++) sums[i] = bias;
    if (!resume && !linear->add) return;
    const float *earlier = row_of(linear->output, row) + panel * PANEL;
    int64_t stride = linear->output.stride;
    float spare[TILE_ROWS * PANEL];
    if (columns < PANEL) {
        memset(spare, 0, sizeof spare);
        copy_rows(spare, PANEL, earlier, stride, rows, columns);
        earlier = spare, stride = PANEL;
    }
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int part = 0; part < PARTS; part++)
        sums[i].part[part] = bias.part[part] + load(earlier + i * stride + part * LANES);
}

INLINE void store_sums(const Strip *sums, int rows, const Linear *linear, int64_t row, int64_t panel) {
    int64_t columns = linear->output.width - panel * PANEL;
    float spare[TILE_ROWS * PANEL], *output = row_of(linear->output, row) + panel * PANEL;
    float *to = columns < PANEL ? spare : output;
    int64_t stride = columns < PANEL ? PANEL : linear->output.stride;
    UNROLLED for (int i = 0; i < rows; i++) store_strip(to + i * stride, sums[i]);
    if (columns < PANEL) copy_rows(output, linear->output.stride, spare, PANEL, rows, columns);
}

/* A group of a panel's rows, being read. Formats without scales have one group. */
typedef struct {
    const char *rows;
    Strip scales;
} Group;

INLINE Group group_at(const char *panel, int64_t from, Format format) {
    if (format != INT8) return (Group){.rows = panel};
    const char *start = panel + panel_bytes(from, INT8);
    return (Group){start + strip_bytes(FP16) - from * strip_bytes(INT8), widen(start, FP16)};
}

INLINE Strip weights_at(const Group *group, int64_t k, Format format) {
    Strip weights = widen(group->rows + k * strip_bytes(format), format);
    return format == INT8 ? scaled(weights, group->scales) : weights;
}

INLINE int streams_for(int rows) { return rows == 1 ? STREAMS : TILE_ROWS / rows; }

/* A few rows against several panels at once. */
INLINE void stream_panels(int rows, const Linear *linear, const int64_t *panels, Format format) {
    int streams = streams_for(rows);
    int64_t width = linear->input.width, stride = format == INT8 ? GROUP : width;
    Tile input = tile_at(linear->input.data, linear->input.stride, rows);
    Strip sums[STREAMS][STREAM_ROWS];
    const char *starts[STREAMS];
    UNROLLED for (int s = 0; s < streams; s++) {
        begin_sums(sums[s], rows, linear, 0, panels[s], 0);
        starts[s] = panel_at(linear, panels[s], 0, format);
    }
    for (int64_t from = 0; from < width; from += stride) {
        Group groups[STREAMS];
        UNROLLED for (int s = 0; s < streams; s++) groups[s] = group_at(starts[s], from, format);
        for (int64_t k = from, end = smaller(from + stride, width); k < end; k++) {
            UNROLLED for (int s = 0; s < streams; s++) {
                __builtin_prefetch(groups[s].rows + k * strip_bytes(format) + STREAM_AHEAD / streams);
                accumulate(sums[s], rows, &input, k, weights_at(groups + s, k, format));
            }
        }
    }
    UNROLLED for (int s = 0; s < streams; s++) store_sums(sums[s], rows, linear, 0, panels[s]);
}

INLINE void multiply_streaming(int rows, const Linear *linear, Format format) {
    int64_t all = divide_up(linear->output.width, PANEL), thread = omp_get_thread_num();
    int64_t first = all * thread / omp_get_num_threads(), end = all * (thread + 1) / omp_get_num_threads();
    int64_t spacing = divide_up(end - first, streams_for(rows));
    for (int64_t panel = first; panel < first + spacing; panel++) {
        int64_t panels[STREAMS]; /* A stream that has run out repeats the first one's work. */
        for (int s = 0; s < STREAMS; s++) panels[s] = panel + s * spacing < end ? panel + s * spacing : panel;
        stream_panels(rows, linear, panels, format);
    }
#pragma omp barrier
}

/* A stretch of one panel, and the one to prefetch meanwhile. */
typedef struct {
    int64_t panel, from, depth;
    const char *weights, *upcoming;
    int64_t half, pace; /* It is fetched in two streams, so many bytes further in each run. */
} Stretch;

INLINE void multiply_tile(int rows, const Linear *linear, int64_t row, Stretch *stretch, Format format) {
    Strip sums[TILE_ROWS];
    begin_sums(sums, rows, linear, row, stretch->panel, stretch->from > 0);
    Tile input = tile_at(row_of(linear->input, row) + stretch->from, linear->input.stride, rows);
    const char *upcoming = stretch->upcoming;
    int64_t half = stretch->half;
    int64_t depth = stretch->depth, pace = stretch->pace, stride = format == INT8 ? GROUP : depth;
    for (int64_t from = 0; from < depth; from += stride) {
        int64_t k = from, end = smaller(from + stride, depth);
        Group group = group_at(stretch->weights, from, format);
        for (; k + RUN <= end; k += RUN, upcoming += pace) {
            __builtin_prefetch(upcoming, 0, 2);
            __builtin_prefetch(upcoming + half, 0, 2);
            UNROLLED for (int i = 0; i < RUN; i++)
                accumulate(sums, rows, &input, k + i, weights_at(&group, k + i, format));
        }
        for (; k < end; k++) accumulate(sums, rows, &input, k, weights_at(&group, k, format));
    }
    stretch->upcoming = upcoming;
    store_sums(sums, rows, linear, row, stretch->panel);
}

INLINE void multiply_tiles(const Linear *linear, int64_t first_row, int64_t rows, Stretch *stretch,
                           Format format) {
    /* Even tiles: 16 rows go faster as 5 + 5 + 6 than as 6 + 6 + 4. */
    for (int64_t tiles = divide_up(rows, TILE_ROWS), row = first_row; tiles; tiles--) {
        int64_t count = rows == tiles * TILE_ROWS ? TILE_ROWS : rows / tiles;
        WITH_CONSTANT_ROWS(count, multiply_tile, linear, row, stretch, format)
        row += count, rows -= count;
    }
}

static void multiply_floats(const Linear *linear, int64_t first_row, int64_t rows, Stretch *stretch) {
    multiply_tiles(linear, first_row, rows, stretch, FP32);
}

/* INT8 costs so much to widen that several tiles had better share the result. */
static void multiply_widened(const Linear *linear, int64_t first_row, int64_t rows, Stretch *stretch) {
    _Alignas(LINE_BYTES) float widened[BLOCK_DEPTH * PANEL];
    for (int64_t from = 0; from < stretch->depth; from += GROUP) {
        Group group = group_at(stretch->weights, from, INT8);
        UNROLLED for (int64_t k = from; k < from + GROUP; k++)
            store_strip(widened + k * PANEL, weights_at(&group, k, INT8));
    }
    stretch->weights = (const char *)widened;
    multiply_floats(linear, first_row, rows, stretch);
}

INLINE void multiply_block(const Linear *linear, int64_t first_row, int64_t rows,
                           int64_t first_panel, int64_t end_panel, Format format) {
    int64_t width = linear->input.width, tiles = divide_up(rows, TILE_ROWS);
    int64_t most = divide_up(width, divide_up(width, BLOCK_DEPTH) * GROUP) * GROUP;
    /* The tiles share the fetching of the next stretch, so that memory stays evenly busy. */
    int64_t pace = divide_up(panel_bytes(GROUP, format) * RUN, 2 * GROUP * tiles);
    for (int64_t from = 0; from < width; from += most) {
        int64_t depth = smaller(most, width - from);
        for (int64_t panel = first_panel; panel < end_panel; panel++) {
            const char *upcoming = panel_at(linear, panel + 1, from, format);
            if (panel + 1 == end_panel)
                upcoming = from + depth < width ? panel_at(linear, first_panel, from + depth, format)
                                                : panel_at(linear, end_panel, 0, format);
            const char *weights = panel_at(linear, panel, from, format);
            Stretch stretch = {panel, from, depth, weights, upcoming, panel_bytes(depth, format) / 2, pace};
            if (format == FP32) multiply_floats(linear, first_row, rows, &stretch);
            else if (format == INT8 && tiles > 2) multiply_widened(linear, first_row, rows, &stretch);
            else multiply_tiles(linear, first_row, rows, &stretch, format);
        }
    }
}

INLINE void multiply(const Linear *linear, int64_t tokens, Format format) {
    if (tokens == 1) return multiply_streaming(1, linear, format);
    if (tokens == 2) return multiply_streaming(2, linear, format);
    if (tokens == STREAM_ROWS) return multiply_streaming(STREAM_ROWS, linear, format);
    int64_t panels = divide_up(linear->output.width, PANEL), groups = divide_up(panels, TASK_PANELS);
    int64_t blocks = divide_up(tokens, BLOCK_ROWS);
    int64_t block_rows = divide_up(tokens, blocks * TILE_ROWS) * TILE_ROWS;
    /* Guided: long runs of neighbouring panels, yet a thread that lost its core holds up little. */
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * groups; task++) {
        int64_t row = task / groups * block_rows, panel = task % groups * TASK_PANELS;
        multiply_block(linear, row, smaller(block_rows, tokens - row), panel,
                       smaller(panel + TASK_PANELS, panels), format);
    }
}

void run_linear(const Linear *linear, int64_t tokens) {
    switch (linear->format) {
    case BF16: multiply(linear, tokens, BF16); break;
    case FP16: multiply(linear, tokens, FP16); break;
    case FP32: multiply(linear, tokens, FP32); break;
    case INT8: multiply(linear, tokens, INT8); break;
    }
}

/* The original matrix's rows. `linear->output` gets one for each id. */
void tokenlane_lookup(const Linear *linear, const int64_t *ids, int64_t count) {
    Format format = linear->format;
    for (int64_t row = 0; row < count; row++) {
        const char *panel = panel_at(linear, ids[row] / PANEL, 0, format);
        for (int64_t k = 0; k < linear->input.width; k++) {
            float strip[PANEL];
            Group group = group_at(panel, k / GROUP * GROUP, format);
            store_strip(strip, weights_at(&group, k, format));
            row_of(linear->output, row)[k] = strip[ids[row] % PANEL];
        }
    }
}
