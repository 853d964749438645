/* Runs a recorded list of operations. */
#include "kernels.h"

static void run_operation(const Operation *operation, const Batch *batch, Team *team) {
    switch (operation->kind) {
    case LINEAR: run_linear(operation->arguments, batch->tokens, team); break;
    case RMS_NORM: run_rms_norm(operation->arguments, batch->tokens, team); break;
    case ROTARY: run_rotary(operation->arguments, batch->tokens, team); break;
    case ACTIVATION: run_activation(operation->arguments, batch->tokens, team); break;
    case ADD: run_add(operation->arguments, batch->tokens, team); break;
    case ATTENTION: run_attention(operation->arguments, batch, team); break;
    case ROUTE: run_route(operation->arguments, batch->tokens, team); break;
    case COMBINE: run_combine(operation->arguments, batch->tokens, team); break;
    case CONVOLUTION: run_convolution(operation->arguments, batch, team); break;
    case RECURRENCE: run_recurrence(operation->arguments, batch, team); break;
    case ADAPT: run_adapt(operation->arguments, batch->tokens, team); break;
    }
}

/* OpenMP only lends the threads, which are the ones that torch uses, and once for the whole list. */
void tokenlane_run(const Operation *operations, int64_t count, const Batch *batch, int threads) {
    Progress progress = {0};
#pragma omp parallel num_threads(threads)
    {
        Team team = {.progress = &progress, .threads = threads};
        for (int64_t i = 0; i < count; i++) run_operation(operations + i, batch, &team);
    }
}
