/* Chooses a token from each row of logits, as engine/sampling/sampler.py does in torch. */
#include <math.h>
#include <omp.h>

#include "simd.h"

enum { SUMMED_TOGETHER = 64 }; /* in fp32. These partial sums add up in fp64. */
static const float LEAST = 0x1p-120f; /* Below all that `exponential` gives, but for 0. */

/* The first of the highest, or -1 if that is not finite or there is a NaN. */
static int64_t best_of(const float *logits, int64_t size) {
    Vector peaks = splat(-INFINITY);
    Integers not_numbers = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        Vector values = load(logits + i);
        peaks = maximum(peaks, values);
        not_numbers |= values != values;
    }
    float peak = maximum_of(peaks);
    for (; i < size; i++) {
        peak = fmaxf(peak, logits[i]);
        not_numbers[0] |= isnan(logits[i]);
    }
    if (!isfinite(peak) || sum_of(only_where(not_numbers != 0, splat(1)))) return -1;
    for (i = 0; logits[i] != peak;) i++;
    return i;
}

/* The sum of the weights that reach `floor`, which is above 0; with `counted`, their number. */
INLINE double measure(const float *weights, int64_t size, float floor, int counted) {
    double total = 0;
    for (int64_t start = 0; start < size; start += SUMMED_TOGETHER) {
        Vector sums = splat(0);
        UNROLLED for (int64_t i = start; i < start + SUMMED_TOGETHER; i += LANES) {
            Vector values = load_some(weights + i, size - i);
            sums += only_where(values >= floor, counted ? splat(1) : values);
        }
        total += sum_of(sums);
    }
    return total;
}

/* The highest floor whose measure reaches `goal`. Sorting a vocabulary would take milliseconds, so
 * this gathers the few weights that can matter and bisects over the bits of the floor. */
INLINE float floor_for(const float *weights, int64_t size, double goal, int counted, float *scratch) {
    union { float value; uint32_t bits; } low = {0x1p-6f}, high = {1}, middle;
    while (measure(weights, size, low.value, counted) < goal) {
        if (low.value == LEAST) return LEAST;
        high = low;
        low.value = low.value > 0x1p-30f ? low.value * 0x1p-6f : LEAST;
    }
    int64_t count = 0;
    for (int64_t i = 0; i < size; i++) {
        scratch[count] = weights[i];
        count += weights[i] >= low.value;
    }
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits + 1) / 2;
        if (measure(scratch, count, middle.value, counted) >= goal) low = middle;
        else high.bits = middle.bits - 1;
    }
    return low.value;
}

static int64_t draw(float *weights, int64_t size, const Choice *choice, int64_t best, float *scratch) {
    float peak = weights[best], floor = LEAST, inverse = 1 / choice->temperature;
    for (int64_t i = 0; i < size; i += LANES)
        store_some(weights + i, exponential((load_some(weights + i, size - i) - peak) * inverse), size - i);
    if (choice->top_k) floor = floor_for(weights, size, choice->top_k, 1, scratch);
    if (choice->top_p < 1) {
        double goal = choice->top_p * measure(weights, size, floor, 0);
        floor = fmaxf(floor, floor_for(weights, size, goal, 0, scratch));
    }
    floor = fmaxf(floor, choice->min_p);

    double left = choice->share * measure(weights, size, floor, 0);
    int64_t start = 0, last = best;
    for (int64_t at = 0; at < size; at += SUMMED_TOGETHER) {
        double part = measure(weights + at, smaller(SUMMED_TOGETHER, size - at), floor, 0);
        if (part) start = at;
        if (part && part >= left) break;
        left -= part;
    }
    /* If rounding leaves something over, the last token that may be drawn gets it. */
    for (int64_t i = start; i < smaller(start + SUMMED_TOGETHER, size); i++) {
        if (weights[i] < floor) continue;
        last = i;
        if ((left -= weights[i]) <= 0) break;
    }
    return last;
}

/* Overwrites the rows of `logits` that it uses. `scratch` has a row for each thread. */
void tokenlane_sample(const Matrix *logits, Choice *choices, int64_t count, float *scratch, int threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > 1)
    for (int64_t i = 0; i < count; i++) {
        Choice *choice = choices + i;
        float *row = row_of(*logits, choice->row);
        choice->token = best_of(row, logits->width);
        if (choice->token >= 0 && choice->temperature)
            choice->token = draw(row, logits->width, choice, choice->token,
                                 scratch + omp_get_thread_num() * logits->width);
    }
}
