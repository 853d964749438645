/* The operations that work on each token by itself. */
#include <math.h>

#include "simd.h"

void run_rms_norm(const RmsNorm *norm, int64_t tokens, Team *team) {
    int64_t size = norm->size;
    FOR_LIGHT_TASKS(token, team, tokens, norm->input.width) {
        for (int64_t start = 0; start < norm->input.width; start += size) {
            const float *input = row_of(norm->input, token) + start;
            float *output = row_of(norm->output, token) + start;
            Vector squares = splat(0);
            for (int64_t i = 0; i < size; i += LANES) {
                Vector x = load_some(input + i, size - i);
                squares = multiply_add(x, x, squares);
            }
            float scale = 1 / sqrtf(sum_of(squares) / size + (float)norm->epsilon);
            for (int64_t i = 0; i < size; i += LANES) {
                Vector x = load_some(input + i, size - i) * scale;
                store_some(output + i, x * load_some(norm->weight + i, size - i), size - i);
            }
        }
    }
}

/* Dimension i of a head is paired with dimension i + half. */
void run_rotary(const Rotary *rotary, int64_t tokens, Team *team) {
    int64_t half = rotary->cos.width;
    FOR_LIGHT_TASKS(token, team, tokens, rotary->heads.width) {
        for (int64_t start = 0; start < rotary->heads.width; start += rotary->head_size) {
            float *head = row_of(rotary->heads, token) + start;
            for (int64_t i = 0; i < half; i += LANES) {
                Vector cos = load_some(row_of(rotary->cos, token) + i, half - i);
                Vector sin = load_some(row_of(rotary->sin, token) + i, half - i);
                Vector x = load_some(head + i, half - i), y = load_some(head + half + i, half - i);
                store_some(head + i, x * cos - y * sin, half - i);
                store_some(head + half + i, y * cos + x * sin, half - i);
            }
        }
    }
}

INLINE void activate_row(const Activation *a, int64_t row, Function function) {
    const float *input = row_of(a->input, row), *factors = a->factor.data ? row_of(a->factor, row) : NULL;
    float *output = row_of(a->output, row), steepness = a->steepness, limit = a->limit;
    int64_t width = a->output.width, spread = a->input.width < width;
    for (int64_t i = 0; i < width; i += LANES) {
        Vector x = spread ? splat(*input) : load_some(input + i, width - i);
        Vector factor = factors ? load_some(factors + i, width - i) : splat(1);
        switch (function) {
        case IDENTITY: break;
        case SILU: x = times_sigmoid(x, x); break;
        case GELU: x = times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); break; /* the form with tanh */
        case SIGMOID: x = times_sigmoid(splat(1), x); break;
        case RELU2: x = only_where(~(x < 0), x * x); break;
        case CLAMPED_SILU:
            x = minimum(splat(limit), x), x = times_sigmoid(x, x * steepness);
            factor = maximum(splat(-limit), minimum(splat(limit), factor)) + 1;
        }
        store_some(output + i, x * factor, width - i);
    }
}

void run_activation(const Activation *a, int64_t tokens, Team *team) {
    FOR_LIGHT_TASKS(row, team, tokens * a->rows_per_token, a->output.width) {
        if (a->function == SILU) activate_row(a, row, SILU);
        else activate_row(a, row, a->function);
    }
}

void run_add(const Add *add, int64_t tokens, Team *team) {
    int64_t width = add->output.width;
    Vector scale = splat((float)add->scale);
    FOR_LIGHT_TASKS(token, team, tokens, width) {
        const float *input = row_of(add->input, token);
        float *output = row_of(add->output, token);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector x = load_some(input + i, width - i), sum = load_some(output + i, width - i);
            store_some(output + i, multiply_add(x, scale, sum), width - i);
        }
    }
}
