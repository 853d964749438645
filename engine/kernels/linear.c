/* output = input x weights (+ bias) (+ output). Each output is summed in the order of its inputs
 * on every path, so a token's result does not depend on what it is batched with. */
#include "simd.h"

enum {
    STREAM_ROWS = 2,    /* up to this many rows, memory is the limit rather than arithmetic */
    STREAM_AHEAD = 1024, /* bytes to prefetch ahead of each stream */
    BLOCK_ROWS = 96,    /* with BLOCK_DEPTH, a block of input that stays in the L2 cache */
    BLOCK_DEPTH = 768,  /* a stretch of a 16-bit panel that stays in the L1 cache */
    TASK_PANELS = 6,
};

INLINE const char *panel_at(const Linear *linear, int64_t panel, int64_t depth, Format format) {
    return (const char *)linear->panels + (panel * linear->input.width + depth) * strip_bytes(format);
}

INLINE void begin_sums(Strip *sums, int rows, const Linear *linear, int64_t row, int64_t panel,
                       int resume) {
    int64_t columns = linear->output.width - panel * PANEL;
    Strip bias = {splat(0), splat(0)};
    if (linear->bias && !resume) bias = widen((const char *)(linear->bias + panel * PANEL), FP32);
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        sums[i] = bias;
        if (resume || linear->add) {
            const float *output = row_of(linear->output, row + i) + panel * PANEL;
            sums[i].low += load_some(output, columns);
            sums[i].high += load_some(output + LANES, columns - LANES);
        }
    }
}

INLINE void store_sums(const Strip *sums, int rows, const Linear *linear, int64_t row, int64_t panel) {
    int64_t columns = linear->output.width - panel * PANEL;
#pragma GCC unroll 6
    for (int i = 0; i < rows; i++) {
        float *output = row_of(linear->output, row + i) + panel * PANEL;
        store_some(output, sums[i].low, columns);
        store_some(output + LANES, sums[i].high, columns - LANES);
    }
}

/* Two panels at once: one stream of reads cannot use all of a core's memory bandwidth. */
INLINE void stream_panels(int rows, const Linear *linear, int64_t first, int64_t second, Format format) {
    Strip first_sums[STREAM_ROWS], second_sums[STREAM_ROWS];
    begin_sums(first_sums, rows, linear, 0, first, 0);
    begin_sums(second_sums, rows, linear, 0, second, 0);
    const char *a = panel_at(linear, first, 0, format), *b = panel_at(linear, second, 0, format);
    Matrix input = linear->input;
    for (int64_t k = 0; k < input.width; k++, a += strip_bytes(format), b += strip_bytes(format)) {
        __builtin_prefetch(a + STREAM_AHEAD);
        __builtin_prefetch(b + STREAM_AHEAD);
        accumulate(first_sums, rows, input.data + k, input.stride, widen(a, format));
        accumulate(second_sums, rows, input.data + k, input.stride, widen(b, format));
    }
    store_sums(first_sums, rows, linear, 0, first);
    store_sums(second_sums, rows, linear, 0, second);
}

INLINE void multiply_streaming(int rows, const Linear *linear, Format format) {
    int64_t panels = divide_up(linear->output.width, PANEL), half = divide_up(panels, 2);
#pragma omp for schedule(static)
    for (int64_t panel = 0; panel < half; panel++) {
        /* With an odd count, the middle panel is its own partner. */
        int64_t partner = panel + half < panels ? panel + half : panel;
        stream_panels(rows, linear, panel, partner, format);
    }
}

/* Meanwhile prefetches `upcoming`, `pace` bytes further at each step. */
INLINE void multiply_tile(int rows, const Linear *linear, int64_t row, int64_t panel, int64_t from,
                          int64_t depth, const char *upcoming, int64_t pace, Format format) {
    Strip sums[TILE_ROWS];
    begin_sums(sums, rows, linear, row, panel, from > 0);
    const float *input = row_of(linear->input, row) + from;
    const char *weights = panel_at(linear, panel, from, format);
    int64_t stride = linear->input.stride;
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; k++, upcoming += pace) {
        __builtin_prefetch(upcoming, 0, 2);
        accumulate(sums, rows, input + k, stride, widen(weights + k * strip_bytes(format), format));
    }
    store_sums(sums, rows, linear, row, panel);
}

INLINE void multiply_block(const Linear *linear, int64_t first_row, int64_t rows,
                           int64_t first_panel, int64_t end_panel, Format format) {
    int64_t width = linear->input.width;
    int64_t stretch = divide_up(width, divide_up(width, BLOCK_DEPTH));
    int64_t tiles = divide_up(rows, TILE_ROWS);
    /* The tiles share the fetching of the next panel, so that memory stays evenly busy. */
    int64_t pace = divide_up(strip_bytes(format), tiles);
    for (int64_t from = 0; from < width; from += stretch) {
        int64_t depth = smaller(stretch, width - from);
        for (int64_t panel = first_panel; panel < end_panel; panel++) {
            const char *upcoming = panel_at(linear, panel + 1, from, format);
            if (panel + 1 == end_panel)
                upcoming = from + depth < width ? panel_at(linear, first_panel, from + depth, format)
                                                : panel_at(linear, end_panel, 0, format);
            /* Even tiles: 16 rows go faster as 5 + 5 + 6 than as 6 + 6 + 4. */
            for (int64_t tile = 0, row = 0; tile < tiles; tile++) {
                int64_t end = rows * (tile + 1) / tiles;
                WITH_CONSTANT_ROWS(end - row, multiply_tile, linear, first_row + row, panel, from,
                                   depth, upcoming + tile * pace * depth, pace, format)
                row = end;
            }
        }
    }
}

INLINE void multiply(const Linear *linear, int64_t tokens, Format format) {
    if (tokens == 1) return multiply_streaming(1, linear, format);
    if (tokens == STREAM_ROWS) return multiply_streaming(STREAM_ROWS, linear, format);
    int64_t panels = divide_up(linear->output.width, PANEL);
    int64_t groups = divide_up(panels, TASK_PANELS);
    /* Guided: long runs of neighbouring panels, yet a thread that lost its core holds up little. */
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < divide_up(tokens, BLOCK_ROWS) * groups; task++) {
        int64_t row = task / groups * BLOCK_ROWS, panel = task % groups * TASK_PANELS;
        multiply_block(linear, row, smaller(BLOCK_ROWS, tokens - row), panel,
                       smaller(panel + TASK_PANELS, panels), format);
    }
}

KERNEL void run_linear(const Linear *linear, int64_t tokens) {
    switch (linear->format) {
    case BF16: return multiply(linear, tokens, BF16);
    case FP16: return multiply(linear, tokens, FP16);
    case FP32: return multiply(linear, tokens, FP32);
    }
}
