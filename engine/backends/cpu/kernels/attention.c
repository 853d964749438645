/* Causal attention of ragged sequences over a paged cache, with an online softmax.
 *
 * A row is one query head of one token. The rows that share a KV head go through the register
 * tile together, so their keys and values are read and widened once. */
#include <float.h>
#include <math.h>

#include "simd.h"

enum {
    TASK_ROWS = 48,
    SPAN_TOKENS = 256, /* of context, kept in cache while all of a task's rows go over it */
    QUERY_STRIDE = MAX_HEAD_SIZE + 16, /* fixed, to spare registers, and off the cache's own period */
};

typedef Strip Sums[TILE_ROWS][ATTENTION_PANELS];

typedef struct {
    int64_t group; /* query heads per KV head */
    int64_t key_size, value_size, padded_value_size;
} Shape;

typedef struct {
    int64_t first, end; /* the positions that it sees */
    float peak, total;  /* its highest score so far, and the sum of e^(score - peak) */
} Row;

/* One KV head of one sequence. */
typedef struct {
    const Attention *attention;
    Shape shape;
    const int64_t *blocks, *reaches;
    int64_t head;
    int64_t end; /* of the positions that it has */
} Context;

INLINE uint16_t *keys_in(const Attention *a, Shape shape, int64_t block, int64_t head) {
    return a->key_cache + (block * a->kv_heads + head) * shape.key_size * BLOCK_TOKENS;
}

INLINE uint16_t *values_in(const Attention *a, Shape shape, int64_t block, int64_t head) {
    return a->value_cache + (block * a->kv_heads + head) * BLOCK_TOKENS * shape.padded_value_size;
}

INLINE void write_cache(const Attention *a, Shape shape, const int64_t *slots, int64_t tokens, Team *team) {
    /* The cache is cold, so each number costs several times as much as elsewhere. */
    FOR_LIGHT_TASKS(task, team, a->kv_heads * tokens, 32 * shape.key_size) {
        int64_t head = task / tokens, token = task % tokens;
        int64_t block = slots[token] / BLOCK_TOKENS, place = slots[token] % BLOCK_TOKENS;
        const float *key = row_of(a->keys, token) + head * shape.key_size;
        const float *value = row_of(a->values, token) + head * shape.value_size;
        uint16_t *keys = keys_in(a, shape, block, head) + place, halves[MAX_HEAD_SIZE];
        uint16_t *values = values_in(a, shape, block, head) + place * PANEL;
        for (int64_t i = 0; i < shape.key_size; i += LANES)
            store_halves(halves + i, load_some(key + i, shape.key_size - i));
        for (int64_t i = 0; i < shape.key_size; i++) keys[i * BLOCK_TOKENS] = halves[i];
        for (int64_t i = 0; i < shape.value_size; i += LANES)
            store_halves(values + i / PANEL * PANEL * BLOCK_TOKENS + i % PANEL,
                         load_some(value + i, shape.value_size - i));
    }
}

/* sums[row][panel] += factors[row * stride] * halves[panel][at...]. `rows` must be a constant. */
INLINE void accumulate(Sums sums, int rows, const float *factors, int64_t stride, const uint16_t *const *halves,
                       int64_t at) {
    Strip strips[ATTENTION_PANELS];
    UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) strips[p] = widen(halves[p] + at, FP16);
    UNROLLED for (int row = 0; row < rows; row++) {
        Vector factor = splat(factors[row * stride]);
        UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) UNROLLED for (int part = 0; part < PARTS; part++)
            sums[row][p].part[part] = add_product(sums[row][p].part[part], factor, strips[p].part[part]);
    }
}

/* scores[row][position - from], in whole tiles. `from` is the start of a block. */
INLINE void score(int rows, const Context *c, const float *queries, int64_t from, int64_t to, float *scores, int cold) {
    enum { TOKENS = ATTENTION_PANELS * BLOCK_TOKENS };
    int64_t size = c->shape.key_size;
    for (int64_t position = from; position < to; position += TOKENS) {
        const uint16_t *keys[ATTENTION_PANELS], *next_keys[ATTENTION_PANELS], *values[ATTENTION_PANELS];
        UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) {
            int64_t at = position + p * BLOCK_TOKENS, block = c->blocks[smaller(at, to - 1) / BLOCK_TOKENS];
            keys[p] = keys_in(c->attention, c->shape, block, c->head);
            values[p] = values_in(c->attention, c->shape, block, c->head);
            int64_t next = c->blocks[smaller(at + TOKENS, c->end - 1) / BLOCK_TOKENS];
            next_keys[p] = keys_in(c->attention, c->shape, next, c->head);
        }
        Sums sums = {0};
        int64_t i = 0;
        for (; i + 2 <= size; i += 2) {
            /* Blocks are scattered, so the hardware cannot guess what comes next. */
            if (cold) UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) {
                __builtin_prefetch(next_keys[p] + i * BLOCK_TOKENS, 0, 2);
                __builtin_prefetch(values[p] + i * BLOCK_TOKENS, 0, 2);
            }
            UNROLLED for (int k = 0; k < 2; k++)
                accumulate(sums, rows, queries + i + k, QUERY_STRIDE, keys, (i + k) * BLOCK_TOKENS);
        }
        if (i < size) accumulate(sums, rows, queries + i, QUERY_STRIDE, keys, i * BLOCK_TOKENS);
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++)
            store_strip(scores + row * SPAN_TOKENS + position - from + p * BLOCK_TOKENS, sums[row][p]);
    }
}

/* Turns a row's scores into weights. Returns the factor by which its earlier sums shrink. */
static float weigh(Row *row, float *scores, int64_t from, int64_t to, float soft_cap) {
    int64_t count = divide_up(to - from, BLOCK_TOKENS) * BLOCK_TOKENS;
    for (int64_t i = 0; soft_cap && i < count; i += LANES) {
        Vector tanh = 1 - 2 / (exponential(minimum(splat(80), load(scores + i) * (2 / soft_cap))) + 1);
        store(scores + i, tanh * soft_cap);
    }
    for (int64_t i = 0; i < smaller(row->first - from, count); i++) scores[i] = -INFINITY;
    for (int64_t i = larger(smaller(row->end, to) - from, 0); i < count; i++) scores[i] = -INFINITY;

    Vector peaks = splat(row->peak), totals = splat(0);
    for (int64_t i = 0; i < count; i += LANES) peaks = maximum(peaks, load(scores + i));
    float peak = maximum_of(peaks);
    for (int64_t i = 0; i < count; i += LANES) {
        Vector weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        totals += weights;
    }
    float shrink = exponential(splat(row->peak - peak))[0];
    row->total = row->total * shrink + sum_of(totals);
    row->peak = peak;
    return shrink;
}

/* Never reads a value past `to`: what an earlier owner left in the block may not be finite. */
INLINE void mix_values(int rows, const Context *c, const float *weights, const float *shrink,
                       int64_t from, int64_t to, float *mixed) {
    int64_t size = c->shape.padded_value_size;
    for (int64_t first = 0; first < size; first += ATTENTION_PANELS * PANEL) {
        int64_t columns[ATTENTION_PANELS]; /* Past the last, its work is repeated. */
        Sums sums;
        UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) {
            columns[p] = smaller(first + p * PANEL, size - PANEL);
            UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int part = 0; part < PARTS; part++)
                sums[row][p].part[part] = load(mixed + row * size + columns[p] + part * LANES) * shrink[row];
        }
        for (int64_t position = from; position < to; position += BLOCK_TOKENS) {
            const uint16_t *block = values_in(c->attention, c->shape, c->blocks[position / BLOCK_TOKENS], c->head);
            const uint16_t *values[ATTENTION_PANELS];
            UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++) values[p] = block + columns[p] * BLOCK_TOKENS;
            const float *factors = weights + position - from;
            int64_t i = 0, count = smaller(BLOCK_TOKENS, to - position);
            for (; i + 2 <= count; i += 2)
                UNROLLED for (int k = 0; k < 2; k++)
                    accumulate(sums, rows, factors + i + k, SPAN_TOKENS, values, (i + k) * PANEL);
            if (i < count) accumulate(sums, rows, factors + i, SPAN_TOKENS, values, i * PANEL);
        }
        UNROLLED for (int row = 0; row < rows; row++) UNROLLED for (int p = 0; p < ATTENTION_PANELS; p++)
            store_strip(mixed + row * size + columns[p], sums[row][p]);
    }
}

/* `cold`: it is the first to read this span. */
INLINE void attend_tile(int count, const Context *c, Row *rows, const float *queries, int64_t span,
                        float *mixed, int cold) {
    int64_t from = larger(span, rows[0].first / BLOCK_TOKENS * BLOCK_TOKENS);
    int64_t to = smaller(span + SPAN_TOKENS, rows[count - 1].end);
    if (from >= to) return;
    _Alignas(LINE_BYTES) float scores[TILE_ROWS * SPAN_TOKENS], shrink[TILE_ROWS];
    score(count, c, queries, from, to, scores, cold);
    for (int row = 0; row < count; row++)
        shrink[row] = weigh(rows + row, scores + row * SPAN_TOKENS, from, to, c->attention->soft_cap);
    mix_values(count, c, scores, shrink, from, to, mixed);
}

/* Row r stands for token r / group of the batch, and query head r % group of this KV head. */
static void attend_rows(const Context *c, const Batch *batch, int64_t first_row, int64_t count) {
    const Attention *a = c->attention;
    Shape shape = c->shape;
    Row rows[TASK_ROWS] = {0};
    _Alignas(LINE_BYTES) float queries[TASK_ROWS * QUERY_STRIDE], mixed[TASK_ROWS * MAX_HEAD_SIZE];
    memset(mixed, 0, count * shape.padded_value_size * sizeof(float));
    for (int64_t r = 0; r < count; r++) {
        int64_t token = (first_row + r) / shape.group;
        int64_t head = c->head * shape.group + (first_row + r) % shape.group;
        int64_t first = a->window ? larger(batch->positions[token] + 1 - a->window, 0) : 0;
        rows[r] = (Row){.first = first, .end = c->reaches[token] + 1,
                        .peak = a->sinks ? a->sinks[head] : -FLT_MAX, .total = a->sinks ? 1 : 0};
        const float *query = row_of(a->queries, token) + head * shape.key_size;
        copy_scaled(queries + r * QUERY_STRIDE, query, shape.key_size, a->scale);
    }
    for (int64_t span = rows[0].first / SPAN_TOKENS * SPAN_TOKENS; span < rows[count - 1].end;
         span += SPAN_TOKENS) {
        for (int64_t r = 0; r < count; r += TILE_ROWS)
            WITH_CONSTANT_ROWS(count - r, TILE_ROWS, attend_tile, c, rows + r, queries + r * QUERY_STRIDE,
                               span, mixed + r * shape.padded_value_size, !r);
    }
    for (int64_t r = 0; r < count; r++) {
        int64_t head = c->head * shape.group + (first_row + r) % shape.group;
        float *output = row_of(a->output, (first_row + r) / shape.group) + head * shape.value_size;
        copy_scaled(output, mixed + r * shape.padded_value_size, shape.value_size, 1 / rows[r].total);
    }
}

INLINE int64_t pieces_of(const Batch *batch, int64_t sequence, Shape shape) {
    return divide_up((batch->starts[sequence + 1] - batch->starts[sequence]) * shape.group, TASK_ROWS);
}

void run_attention(const Attention *a, const Batch *batch, Team *team) {
    Shape shape = {.group = a->queries.width / a->keys.width,
                   .key_size = a->keys.width / a->kv_heads,
                   .value_size = a->values.width / a->kv_heads,
                   .padded_value_size = divide_up(a->values.width / a->kv_heads, PANEL) * PANEL};
    Paging paging = a->window ? batch->windowed : batch->whole;
    const int64_t *reaches = a->causal ? batch->positions : batch->reaches;
    if (a->keys.data) write_cache(a, shape, paging.slots, batch->tokens, team);
    int64_t tasks = 0, sequence = 0, earlier = 0; /* the tasks of the sequences before it */
    for (int64_t each = 0; each < batch->sequences; each++) tasks += pieces_of(batch, each, shape) * a->kv_heads;
    FOR_TASKS(task, team, tasks, 1, 1) {
        while (task - earlier >= pieces_of(batch, sequence, shape) * a->kv_heads)
            earlier += pieces_of(batch, sequence++, shape) * a->kv_heads;
        int64_t pieces = pieces_of(batch, sequence, shape), own = task - earlier, end = batch->starts[sequence + 1];
        Context context = {a, shape, paging.tables + sequence * batch->table_width, reaches, own / pieces,
                           reaches[end - 1] + 1};
        /* The longest go first. */
        int64_t row = batch->starts[sequence] * shape.group + (pieces - 1 - own % pieces) * TASK_ROWS;
        attend_rows(&context, batch, row, smaller(TASK_ROWS, end * shape.group - row));
    }
}
