/* LoRA: output += expand(shrink(input)), where each token has its own adapter, or none.
 *
 * The matrices are too thin for linear.c, which would spend longer on copying the input. */
#include "simd.h"

enum { TASK_PANELS = 32 };

/* sums[row] = input[row] x `depth` strips. */
INLINE void multiply(int rows, const float *input, int64_t stride, const char *strips, int64_t depth, Format format,
                     Strip *restrict sums) {
    Strip own[TILE_ROWS] = {0};
    for (int64_t k = 0; k < depth; k++, strips += strip_bytes(format)) {
        __builtin_prefetch(strips + 2048);
        Strip weights = widen(strips, format);
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int part = 0; part < PARTS; part++)
            own[row].part[part] = add_product(own[row].part[part], weights.part[part], splat(input[row * stride + k]));
    }
    UNROLLED for (int row = 0; row < rows; row++) sums[row] = own[row];
}

INLINE void multiply_any(int rows, const float *input, int64_t stride, const char *strips, int64_t depth,
                         Format format, Strip *sums) {
    if (format == FP16) WITH_CONSTANT_ROWS(rows, TILE_ROWS, multiply, input, stride, strips, depth, FP16, sums);
    else WITH_CONSTANT_ROWS(rows, TILE_ROWS, multiply, input, stride, strips, depth, FP32, sums);
}

INLINE int64_t segments_of(const Adapt *a) { return divide_up(a->input.width, LOW_RANK_SEGMENT); }

INLINE float *partial_sums(const Adapt *a, int64_t token, int64_t projection, int64_t segment) {
    return a->scratch + ((token * a->projections + projection) * segments_of(a) + segment) * a->most_rank;
}

static void shrink(const Adapt *a, LowRank matrices, int64_t first, int rows, int64_t projection, int64_t segment) {
    int64_t from = segment * LOW_RANK_SEGMENT, depth = smaller(LOW_RANK_SEGMENT, a->input.width - from);
    for (int64_t column = 0; column < matrices.rank; column += PANEL) {
        Strip sums[TILE_ROWS];
        const char *strips = matrices.shrink + (column / PANEL * a->input.width + from) * strip_bytes(a->format);
        multiply_any(rows, row_of(a->input, first) + from, a->input.stride, strips, depth, a->format, sums);
        for (int row = 0; row < rows; row++)
            store_strip(partial_sums(a, first + row, projection, segment) + column, sums[row]);
    }
}

static void expand(const Adapt *a, LowRank matrices, int64_t first, int rows, int64_t projection, int64_t piece) {
    Matrix output = a->outputs[projection];
    int64_t end = smaller(divide_up(output.width, PANEL), (piece + 1) * TASK_PANELS);
    if (piece * TASK_PANELS >= end) return;
    float low[rows * a->most_rank];
    for (int row = 0; row < rows; row++) for (int64_t i = 0; i < matrices.rank; i += LANES) {
        Vector sum = splat(0);
        for (int64_t s = 0; s < segments_of(a); s++) sum += load(partial_sums(a, first + row, projection, s) + i);
        store(low + row * a->most_rank + i, sum);
    }
    for (int64_t panel = piece * TASK_PANELS; panel < end; panel++) {
        Strip sums[TILE_ROWS];
        const char *strips = matrices.expand + panel * matrices.rank * strip_bytes(a->format);
        multiply_any(rows, low, a->most_rank, strips, matrices.rank, a->format, sums);
        for (int row = 0; row < rows; row++) UNROLLED for (int part = 0; part < PARTS; part++) {
            int64_t column = panel * PANEL + part * LANES, count = output.width - column;
            float *at = row_of(output, first + row) + column;
            store_some(at, load_some(at, count) + sums[row].part[part], count);
        }
    }
}

typedef void Half(const Adapt *a, LowRank matrices, int64_t first, int rows, int64_t projection, int64_t piece);

/* A task is one piece of one projection, for a tile. Neighbours with the same adapter go together. */
static void run_half(Half *half, const Adapt *a, int64_t tokens, int64_t pieces, Team *team) {
    int64_t for_tile = a->projections * pieces;
    FOR_TASKS(task, team, divide_up(tokens, TILE_ROWS) * for_tile, 1, INT64_MAX) {
        int64_t first = task / for_tile * TILE_ROWS, end = smaller(first + TILE_ROWS, tokens);
        int64_t projection = task % for_tile / pieces;
        for (int64_t next = first; first < end; first = next) {
            while (next < end && a->adapters[next] == a->adapters[first]) next++;
            if (a->adapters[first] < 0) continue;
            LowRank matrices = a->matrices[a->adapters[first] * a->projections + projection];
            if (matrices.rank) half(a, matrices, first, next - first, projection, task % pieces);
        }
    }
}

void run_adapt(const Adapt *a, int64_t tokens, Team *team) {
    int64_t widest = 0, adapted = 0;
    for (int64_t token = 0; token < tokens && !adapted; token++) adapted = a->adapters[token] >= 0;
    if (!adapted) return;
    for (int64_t p = 0; p < a->projections; p++) widest = larger(widest, a->outputs[p].width);
    run_half(shrink, a, tokens, segments_of(a), team);
    run_half(expand, a, tokens, divide_up(widest, TASK_PANELS * PANEL), team);
}
