/* Products in floating point. A tile's input is [chunk][row][16 words], of fp32 or of bf16 pairs. */
#include "tiles.h"

enum { CHUNK_WORDS = 16, CHUNK_BYTES = 64 };

void copy_floats(const float *input, int64_t count, Format precision, int row, int rows, char *to) {
    int64_t padded = divide_up(count, DEPTH_UNIT) * DEPTH_UNIT;
    to += row * CHUNK_BYTES;
#ifdef BF16_DOT
    if (precision == BF16) {
        for (int64_t k = 0; k < padded; k += 2 * LANES, to += rows * CHUNK_BYTES) {
            Vector first = load_some(input + k, count - k), second = load_some(input + k + LANES, count - k - LANES);
            store(to, (Vector)to_bf16(first, second));
        }
        return;
    }
#endif
    (void)precision;
    for (int64_t k = 0; k < padded; k += LANES)
        store(to + k / CHUNK_WORDS * rows * CHUNK_BYTES + k % CHUNK_WORDS * 4, load_some(input + k, count - k));
}

/* The weights that meet a word of the input. */
INLINE Vector weights_for(const char *weights, int word, int part, Format format, Format precision) {
    if (format == FP16) return widen(weights + word * strip_bytes(FP16), FP16).part[part];
    if (format == precision) return load(weights + word * STEP_BYTES + part * sizeof(Vector));
    Bits pairs = (Bits)load(weights + word / 2 * STEP_BYTES + part * sizeof(Vector));
    return (Vector)(word % 2 ? pairs & 0xffff0000 : pairs << 16);
}

INLINE Vector accumulate(Vector sum, Vector weights, Bits input, Format precision) {
#ifdef BF16_DOT
    if (precision == BF16) return add_bf16_dot(sum, (Bits)weights, input);
#endif
    (void)precision;
    return add_product(sum, weights, (Vector)input);
}

INLINE void multiply(int rows, Tile *tile, Format format, Format precision, int direct) {
    enum { RUN = 4 }; /* words between two tests of the loop */
    int panels = panels_for(rows), run_depth = precision == BF16 ? 2 * RUN : RUN;
    int64_t run_bytes = run_depth * strip_bytes(format), pace = divide_up(tile->pace * run_depth, DEPTH_UNIT);
    int past_caches = direct && streams_past_caches();
    Strip sums[TILE_ROWS][STREAMS];
    const char *input = tile->input, *weights[STREAMS], *upcoming[STREAMS];
    UNROLLED for (int p = 0; p < panels; p++) {
        weights[p] = tile->weights[p], upcoming[p] = tile->upcoming[p];
        UNROLLED for (int row = 0; row < rows; row++) sums[row][p] = tile->sums[row * panels + p];
    }
    for (int64_t chunks = tile->depth / run_depth * RUN / CHUNK_WORDS; chunks; chunks--) {
        for (const char *end = input + CHUNK_BYTES; input < end; input += RUN * 4) {
            UNROLLED for (int p = 0; p < panels; p++) {
                if (direct) UNROLLED for (int line = 0; line < run_bytes; line += LINE_BYTES)
                    prefetch_stream(weights[p] + STREAM_AHEAD / panels + line, past_caches);
                else {
                    __builtin_prefetch(upcoming[p], 0, 2);
                    if (run_bytes > 2 * LINE_BYTES) __builtin_prefetch(upcoming[p] + pace / 2, 0, 2);
                    upcoming[p] += pace;
                }
            }
            UNROLLED for (int word = 0; word < RUN; word++) {
                Strip strips[STREAMS];
                UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++)
                    strips[p].part[part] = weights_for(weights[p], word, part, format, precision);
                UNROLLED for (int row = 0; row < rows; row++) {
                    Bits value = splat_word(input + row * CHUNK_BYTES + word * 4);
                    UNROLLED for (int p = 0; p < panels; p++) UNROLLED for (int part = 0; part < PARTS; part++)
                        sums[row][p].part[part] =
                            accumulate(sums[row][p].part[part], strips[p].part[part], value, precision);
                }
            }
            UNROLLED for (int p = 0; p < panels; p++) weights[p] += run_bytes;
        }
        input += (rows - 1) * CHUNK_BYTES;
    }
    UNROLLED for (int p = 0; p < panels; p++) {
        tile->upcoming[p] = upcoming[p];
        UNROLLED for (int row = 0; row < rows; row++) tile->sums[row * panels + p] = sums[row][p];
    }
}

INLINE void multiply_any_rows(Tile *tile, Format format, Format precision, int direct) {
    if (direct) WITH_CONSTANT_ROWS(tile->rows, TILE_ROWS, multiply, tile, format, precision, 1);
    else WITH_CONSTANT_ROWS(tile->rows, TILE_ROWS, multiply, tile, format, precision, 0);
}

void multiply_floats(Tile *tile, Format weights, Format precision, int direct) {
#ifdef BF16_DOT
    if (precision == BF16) return multiply_any_rows(tile, BF16, BF16, direct);
#endif
    (void)precision;
    if (weights == BF16) multiply_any_rows(tile, BF16, FP32, direct);
    else if (weights == FP16) multiply_any_rows(tile, FP16, FP32, direct);
    else multiply_any_rows(tile, FP32, FP32, direct);
}
