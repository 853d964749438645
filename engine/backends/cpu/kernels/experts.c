/* What goes before and after the experts' linears: choosing them, and summing their results. */
#include <math.h>

#include "simd.h"

static void score(const Route *route, const float *logits, float *scores) {
    int64_t experts = route->groups->experts;
    float peak = -INFINITY, total = 0;
    for (int64_t i = 0; i < experts; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int64_t i = 0; i < experts; i += LANES) {
        Vector x = load_some(logits + i, experts - i);
        store_some(scores + i, route->sigmoid ? times_sigmoid(splat(1), x) : exponential(x - peak), experts - i);
    }
    if (route->sigmoid || route->normalize) return;
    for (int64_t i = 0; i < experts; i++) total += scores[i];
    copy_scaled(scores, scores, experts, 1 / total);
}

/* Leaves the experts in `places`. They are distinct even if the logits are NaN. */
static void choose_experts(const Route *route, int64_t token) {
    const Groups *groups = route->groups;
    const float *logits = row_of(route->logits, token);
    int32_t *best = groups->places + token * groups->chosen;
    float scores[groups->experts], ranks[groups->chosen], total = 0;
    score(route, logits, scores);
    for (int64_t expert = 0; expert < groups->experts; expert++) {
        float rank = route->bias ? scores[expert] + route->bias[expert] : logits[expert];
        int64_t at = smaller(expert, groups->chosen);
        for (; at && rank > ranks[at - 1]; at--)
            if (at < groups->chosen) ranks[at] = ranks[at - 1], best[at] = best[at - 1];
        if (at < groups->chosen) ranks[at] = rank, best[at] = expert;
    }
    for (int64_t i = 0; i < groups->chosen; i++) total += scores[best[i]];
    float factor = route->normalize ? 1 / (total + 1e-20f) : 1;
    for (int64_t i = 0; i < groups->chosen; i++)
        groups->shares[token * groups->chosen + i] = scores[best[i]] * factor * route->scales[best[i]];
}

static void sort_by_expert(const Groups *groups, int64_t choices) {
    int32_t next[groups->experts];
    memset(next, 0, sizeof next);
    for (int64_t choice = 0; choice < choices; choice++) next[groups->places[choice]]++;
    for (int64_t expert = 0; expert < groups->experts; expert++) {
        groups->bounds[expert + 1] = groups->bounds[expert] + next[expert];
        next[expert] = groups->bounds[expert];
    }
    for (int64_t choice = 0; choice < choices; choice++) {
        groups->places[choice] = next[groups->places[choice]]++;
        groups->order[groups->places[choice]] = choice;
    }
}

void run_route(const Route *route, int64_t tokens, Team *team) {
    FOR_LIGHT_TASKS(token, team, tokens, 16 * route->groups->experts) choose_experts(route, token);
    FOR_TASKS(only, team, 1, 1, 1) sort_by_expert(route->groups, tokens * route->groups->chosen);
}

void run_combine(const Combine *combine, int64_t tokens, Team *team) {
    int64_t width = combine->output.width, chosen = combine->groups->chosen;
    FOR_LIGHT_TASKS(token, team, tokens, width * chosen) {
        const int32_t *places = combine->groups->places + token * chosen;
        const float *shares = combine->groups->shares + token * chosen;
        float *output = row_of(combine->output, token);
        for (int64_t i = 0; i < width; i += LANES) {
            Vector sum = combine->add ? load_some(output + i, width - i) : splat(0);
            for (int64_t c = 0; c < chosen; c++) {
                Vector result = load_some(row_of(combine->results, places[c]) + i, width - i);
                sum = multiply_add(result, splat(shares[c]), sum);
            }
            store_some(output + i, sum, width - i);
        }
    }
}
