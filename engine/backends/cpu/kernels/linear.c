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

/* Of the group that holds row k, in a format that has groups. */
INLINE Strip scales_at(const char *panel, int64_t k) { return widen(panel + panel_bytes(k / GROUP * GROUP, INT8), FP16); }

/* Where row 0 would be, if all rows lay like those from `from` on. */
INLINE const char *rows_at(const char *panel, int64_t from, Format format) {
    return format == INT8 ? panel + (from / GROUP + 1) * strip_bytes(FP16) : panel;
}

/* An INT8 group is summed by itself, so that its scale takes one product instead of 32. */
INLINE void open_group(Strip *group, const Strip *sums, int rows, Format format) {
    UNROLLED for (int i = 0; i < rows; i++) group[i] = format == INT8 ? (Strip){0} : sums[i];
}

INLINE void close_group(const Strip *group, Strip *sums, int rows, const char *panel, int64_t from,
                        Format format) {
    Strip scales = format == INT8 ? scales_at(panel, from) : (Strip){0};
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int part = 0; part < PARTS; part++) {
        Vector sum = group[i].part[part];
        sums[i].part[part] = format == INT8 ? multiply_add(sum, scales.part[part], sums[i].part[part]) : sum;
    }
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
        int64_t k = from, end = smaller(from + stride, width), bytes = strip_bytes(format);
        int run = larger(LINE_BYTES / bytes, 1);
        Strip groups[STREAMS][STREAM_ROWS];
        UNROLLED for (int s = 0; s < streams; s++) open_group(groups[s], sums[s], rows, format);
        for (; k + run <= end; k += run) {
            UNROLLED for (int i = 0; i < run; i++) UNROLLED for (int s = 0; s < streams; s++) {
                const char *weights = rows_at(starts[s], from, format) + (k + i) * bytes;
                if (!i) __builtin_prefetch(weights + STREAM_AHEAD / streams);
                accumulate(groups[s], rows, &input, k + i, widen(weights, format));
            }
        }
        for (; k < end; k++) UNROLLED for (int s = 0; s < streams; s++)
            accumulate(groups[s], rows, &input, k, widen(rows_at(starts[s], from, format) + k * bytes, format));
        UNROLLED for (int s = 0; s < streams; s++) close_group(groups[s], sums[s], rows, starts[s], from, format);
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
        const char *weights = rows_at(stretch->weights, from, format);
        Strip group[TILE_ROWS];
        open_group(group, sums, rows, format);
        for (; k + RUN <= end; k += RUN, upcoming += pace) {
            __builtin_prefetch(upcoming, 0, 2);
            __builtin_prefetch(upcoming + half, 0, 2);
            UNROLLED for (int i = 0; i < RUN; i++)
                accumulate(group, rows, &input, k + i, widen(weights + (k + i) * strip_bytes(format), format));
        }
        for (; k < end; k++) accumulate(group, rows, &input, k, widen(weights + k * strip_bytes(format), format));
        close_group(group, sums, rows, stretch->weights, from, format);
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
            multiply_tiles(linear, first_row, rows, &stretch, format);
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
            float strip[PANEL], scales[PANEL];
            int64_t column = ids[row] % PANEL;
            store_strip(strip, widen(rows_at(panel, k, format) + k * strip_bytes(format), format));
            if (format == INT8) store_strip(scales, scales_at(panel, k));
            row_of(linear->output, row)[k] = strip[column] * (format == INT8 ? scales[column] : 1);
        }
    }
}
