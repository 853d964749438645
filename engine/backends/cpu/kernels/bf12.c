/* bf16 weights in 12 bits, for CPUs that multiply bf16 as it is. bf12.py writes them.
 *
 * Each 16 steps of BF16 take 12: four with a 4-bit code for each high byte, then eight of low
 * bytes. A step's bytes alternate with those of the step 8 after it. */
#include "tiles.h"

enum { UNIT_STEPS = 16, PACKED_BYTES = 12 * STEP_BYTES, EXPANDED_BYTES = UNIT_STEPS * STEP_BYTES };

typedef struct {
    const char *packed;
    const int32_t *exception; /* the next one */
    int32_t place;            /* among the panel's bytes in BF16 */
} Reader;

INLINE Reader reader_at(const Layout *layout, const char *packed, int64_t panel, int64_t from) {
    Reader reader = {packed, layout->exceptions + layout->exceptions[panel], from * strip_bytes(BF16)};
    __builtin_prefetch(layout->exceptions + panel + 32); /* for the panels that follow */
    __builtin_prefetch(reader.exception + 32);
    while (*reader.exception >> 8 < reader.place) reader.exception++;
    return reader;
}

INLINE void read_unit(Reader *reader, const uint8_t *table, Strip *steps) {
    UNROLLED for (int i = 0; i < UNIT_STEPS / 2; i++) UNROLLED for (int part = 0; part < PARTS; part++) {
        const char *packed = reader->packed + part * sizeof(Bits);
        ShortBits high = (ShortBits)look_up(table, (Bits)load(packed + i % 4 * STEP_BYTES) >> i / 4 * 4 & 0x0f0f0f0f);
        ShortBits low = (ShortBits)load(packed + (4 + i) * STEP_BYTES);
        steps[i].part[part] = (Vector)(high << 8 | (low & 0x00ff));
        steps[i + UNIT_STEPS / 2].part[part] = (Vector)((high & 0xff00) | low >> 8);
    }
    int32_t start = reader->place;
    reader->packed += PACKED_BYTES, reader->place += EXPANDED_BYTES;
    if (__builtin_expect(*reader->exception >> 8 < reader->place, 0)) {
        Strip patched[UNIT_STEPS]; /* apart, so that `steps` can stay in registers */
        UNROLLED for (int i = 0; i < UNIT_STEPS; i++) patched[i] = steps[i];
        for (; *reader->exception >> 8 < reader->place; reader->exception++)
            ((uint8_t *)patched)[(*reader->exception >> 8) - start] = *reader->exception;
        UNROLLED for (int i = 0; i < UNIT_STEPS; i++) steps[i] = patched[i];
    }
}

void expand_bf12(const Layout *layout, const char *packed, int64_t panel, int64_t from, int64_t depth,
                 Strip *restrict steps) {
    Reader reader = reader_at(layout, packed, panel, from);
    for (int64_t k = 0; k < depth; k += DEPTH_UNIT, steps += UNIT_STEPS) read_unit(&reader, layout->table, steps);
}

#if HAS_AMX
/* Each unit is expanded a turn before its product, since the matrix unit would wait for fresh stores. */
void multiply_bf12(const Tile *tile, const Layout *layout) {
    Reader readers[STREAMS];
    Strip steps[2][STREAMS][UNIT_STEPS];
    UNROLLED for (int p = 0; p < STREAMS; p++) readers[p] = reader_at(layout, tile->weights[p], tile->panels[p], 0);
    load_amx_sums(tile->sums);
    for (int64_t unit = 0, units = tile->depth / DEPTH_UNIT; unit <= units; unit++) {
        if (unit < units) UNROLLED for (int p = 0; p < STREAMS; p++) {
            UNROLLED for (int line = 0; line < PACKED_BYTES; line += LINE_BYTES)
                prefetch_stream(readers[p].packed + STREAM_AHEAD / STREAMS + line, 0);
            read_unit(readers + p, layout->table, steps[unit % 2][p]);
        }
        if (unit) add_amx_bf16(tile->input + (unit - 1) * tile->rows * STEP_BYTES, steps[~unit & 1][0],
                               steps[~unit & 1][1]);
    }
    store_amx_sums(tile->sums);
}
#elif defined(BF16_DOT)
INLINE void multiply(int rows, const Tile *tile, const Layout *layout) {
    int past_caches = streams_past_caches();
    const char *input = tile->input;
    Reader readers[STREAMS];
    Vector sums[TILE_ROWS][STREAMS] = {0};
    UNROLLED for (int p = 0; p < STREAMS; p++) readers[p] = reader_at(layout, tile->weights[p], tile->panels[p], 0);
    for (int64_t k = 0; k < tile->depth; k += DEPTH_UNIT, input += rows * STEP_BYTES) {
        UNROLLED for (int p = 0; p < STREAMS; p++) {
            const char *ahead = readers[p].packed + STREAM_AHEAD / STREAMS;
            Strip steps[UNIT_STEPS];
            read_unit(readers + p, layout->table, steps);
            UNROLLED for (int i = 0; i < UNIT_STEPS; i++) {
                if (i * LINE_BYTES < PACKED_BYTES) prefetch_stream(ahead + i * LINE_BYTES, past_caches);
                UNROLLED for (int row = 0; row < rows; row++)
                    sums[row][p] = add_bf16_dot(sums[row][p], (Bits)steps[i].part[0],
                                                splat_word(input + row * STEP_BYTES + i * 4));
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int p = 0; p < STREAMS; p++) tile->sums[row * STREAMS + p].part[0] = sums[row][p];
}

void multiply_bf12(const Tile *tile, const Layout *layout) {
    WITH_CONSTANT_ROWS(tile->rows, TILE_ROWS, multiply, tile, layout);
}
#endif
