/* Layers that keep a fixed-size state for each sequence. A sequence at position 0 starts from zeros.
 *
 * Tokens go through one at a time, so a result does not depend on where a prompt is cut. */
#include <math.h>

#include "simd.h"

enum {
    TASK_CHANNELS = 512,
    RUN_TOKENS = 16, /* whose queries and keys stay in the L1 cache, beside a strip of the state */
};

static void convolve(const Convolution *c, float *state, int64_t first, int64_t end, int64_t from, int64_t to) {
    int64_t channels = c->input.width, kept = c->taps - 1;
    const float *inputs[c->taps];
    for (int64_t row = first; row < end; row++) {
        for (int64_t tap = 0, at = row - kept; tap <= kept; tap++, at++)
            inputs[tap] = at < first ? state + (at - first + kept) * channels : row_of(c->input, at);
        float *output = row_of(c->output, row);
        for (int64_t i = from; i < to; i += LANES) {
            Vector sum = c->bias ? load_some(c->bias + i, to - i) : splat(0);
            for (int64_t tap = 0; tap <= kept; tap++)
                sum = multiply_add(load_some(inputs[tap] + i, to - i),
                                   load_some(c->weights + tap * channels + i, to - i), sum);
            store_some(output + i, c->silu ? times_sigmoid(sum, sum) : sum, to - i);
        }
    }
    for (int64_t tap = 0; tap < kept; tap++)
        memcpy(state + tap * channels + from, inputs[tap + 1] + from, (to - from) * sizeof(float));
}

void run_convolution(const Convolution *c, const Batch *batch, Team *team) {
    int64_t channels = c->input.width, kept = c->taps - 1, pieces = divide_up(channels, TASK_CHANNELS);
    FOR_TASKS(task, team, batch->sequences * pieces, 1, 4) {
        int64_t sequence = task / pieces, first = batch->starts[sequence];
        int64_t from = task % pieces * TASK_CHANNELS, to = smaller(from + TASK_CHANNELS, channels);
        float *state = c->states + batch->states[sequence] * kept * channels;
        for (int64_t tap = 0; !batch->positions[first] && tap < kept; tap++)
            memset(state + tap * channels + from, 0, (to - from) * sizeof(float));
        convolve(c, state, first, batch->starts[sequence + 1], from, to);
    }
}

/* What a few tokens bring to one head. */
typedef struct {
    int64_t first, count;
    float decays[RUN_TOKENS], rates[RUN_TOKENS];
    float *queries, *keys; /* [count][key size]. After the keys, one more row can be read. */
} Run;

static void normalize(float *x, int64_t size, float extra) {
    Vector squares = splat(0);
    for (int64_t i = 0; i < size; i += LANES) {
        Vector some = load_some(x + i, size - i);
        squares = multiply_add(some, some, squares);
    }
    copy_scaled(x, x, size, 1 / sqrtf((sum_of(squares) + 1e-6f) * extra));
}

static void prepare(const Recurrence *r, int64_t head, Run *run) {
    int64_t size = r->key_size, column = head * (r->keys.width / size) / r->steps.width * size;
    for (int64_t t = 0; t < run->count; t++) {
        int64_t row = run->first + t;
        float step = row_of(r->steps, row)[head] + r->step_bias[head];
        step = step > 20 ? step : log1pf(expf(step));
        step = step < r->least_step ? r->least_step : step > r->most_step ? r->most_step : step;
        run->decays[t] = exponential(splat(r->decays[head] * step))[0];
        run->rates[t] = r->rates.data ? times_sigmoid(splat(1), splat(row_of(r->rates, row)[head]))[0] : step;
        memcpy(run->queries + t * size, row_of(r->queries, row) + column, size * sizeof(float));
        memcpy(run->keys + t * size, row_of(r->keys, row) + column, size * sizeof(float));
        if (r->rates.data) normalize(run->queries + t * size, size, size), normalize(run->keys + t * size, size, 1);
    }
    memset(run->keys + run->count * size, 0, size * sizeof(float));
}

/* Of `count` values from `column` on. Each token's pass also recalls what the state has for the next key. */
INLINE void advance(const Recurrence *r, const Run *run, Strip *restrict state, int64_t column, int64_t count,
                    float skip, int delta_rule) {
    int64_t size = r->key_size;
    Strip recalled = {0};
    for (int64_t k = 0; delta_rule && k < size; k++) UNROLLED for (int part = 0; part < PARTS; part++)
        recalled.part[part] = multiply_add(state[k].part[part], splat(run->keys[k]), recalled.part[part]);
    for (int64_t t = 0; t < run->count; t++) {
        const float *query = run->queries + t * size, *key = run->keys + t * size;
        Vector decay = splat(run->decays[t]);
        Strip written, result;
        UNROLLED for (int part = 0; part < PARTS; part++) {
            Vector value = load_some(row_of(r->values, run->first + t) + column + part * LANES, count - part * LANES);
            result.part[part] = value * skip;
            written.part[part] = multiply_add(recalled.part[part], -decay, value) * run->rates[t];
            recalled.part[part] = splat(0);
        }
        for (int64_t k = 0; k < size; k++) {
            __builtin_prefetch(state + size + k);
            UNROLLED for (int part = 0; part < PARTS; part++) {
                Vector updated = multiply_add(written.part[part], splat(key[k]), state[k].part[part] * decay);
                state[k].part[part] = updated;
                result.part[part] = multiply_add(updated, splat(query[k]), result.part[part]);
                if (delta_rule) recalled.part[part] = multiply_add(updated, splat(key[size + k]), recalled.part[part]);
            }
        }
        UNROLLED for (int part = 0; part < PARTS; part++)
            store_some(row_of(r->output, run->first + t) + column + part * LANES, result.part[part],
                       count - part * LANES);
    }
}

static void run_head(const Recurrence *r, const Batch *batch, int64_t sequence, int64_t head) {
    int64_t heads = r->steps.width, value_size = r->values.width / heads, strips = divide_up(value_size, PANEL);
    Strip *state = (Strip *)r->states + (batch->states[sequence] * heads + head) * strips * r->key_size;
    float queries[RUN_TOKENS * r->key_size], keys[(RUN_TOKENS + 1) * r->key_size], skip = r->skip ? r->skip[head] : 0;
    Run run = {.first = batch->starts[sequence], .queries = queries, .keys = keys};
    if (!batch->positions[run.first]) memset(state, 0, strips * r->key_size * sizeof(Strip));
    for (; (run.count = smaller(RUN_TOKENS, batch->starts[sequence + 1] - run.first)); run.first += run.count) {
        prepare(r, head, &run);
        for (int64_t s = 0; s < strips; s++) {
            int64_t column = head * value_size + s * PANEL, count = smaller(PANEL, value_size - s * PANEL);
            if (r->rates.data) advance(r, &run, state + s * r->key_size, column, count, skip, 1);
            else advance(r, &run, state + s * r->key_size, column, count, skip, 0);
        }
    }
}

void run_recurrence(const Recurrence *r, const Batch *batch, Team *team) {
    int64_t heads = r->steps.width;
    FOR_TASKS(task, team, batch->sequences * heads, 1, 2) run_head(r, batch, task / heads, task % heads);
}
