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
        for (int64_t start = 0; start < rotary->heads.width; start += 2 * half) {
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

void run_gated_silu(const GatedSilu *gated, int64_t tokens, Team *team) {
    int64_t width = gated->output.width;
    FOR_LIGHT_TASKS(token, team, tokens, width) {
        const float *gates = row_of(gated->gate, token), *ups = row_of(gated->up, token);
        float *output = row_of(gated->output, token);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector gate = load_some(gates + i, width - i), up = load_some(ups + i, width - i);
            store_some(output + i, gate / (1 + exponential(minimum(splat(80), -gate))) * up, width - i);
        }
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
