/* Runs a recorded list of operations. */
#include "kernels.h"

/* One team runs the whole list: a barrier costs far less than waking threads for each operation. */
void tokenlane_run(const Operation *operations, int64_t count, const Batch *batch, int threads) {
#pragma omp parallel num_threads(threads)
    for (const Operation *operation = operations; operation < operations + count; operation++) {
        switch (operation->kind) {
        case LINEAR: run_linear(operation->arguments, batch->tokens); break;
        case RMS_NORM: run_rms_norm(operation->arguments, batch->tokens); break;
        case ROTARY: run_rotary(operation->arguments, batch->tokens); break;
        case GATED_SILU: run_gated_silu(operation->arguments, batch->tokens); break;
        case ADD: run_add(operation->arguments, batch->tokens); break;
        case ATTENTION: run_attention(operation->arguments, batch); break;
        }
    }
}
