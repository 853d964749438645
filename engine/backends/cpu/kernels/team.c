#include <sched.h>

#include "kernels.h"

enum { SPINS = 1000 }; /* before a waiting thread offers its core to others */

static void wait_for_loop(const Team *team) {
    for (int spins = 0; atomic_load_explicit(&team->progress->done, memory_order_acquire) < team->end;) {
        if (spins == SPINS) sched_yield();
        else spins++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

int64_t take_tasks(Team *team) {
    Progress *progress = team->progress;
    if (team->held) atomic_fetch_add_explicit(&progress->done, team->held, memory_order_release);
    int64_t taken = atomic_load_explicit(&progress->taken, memory_order_relaxed);
    for (int64_t left; (left = team->end - taken) > 0;) {
        int64_t share = smaller(left / (team->threads + team->threads / 2), team->most);
        team->held = smaller(larger(share, team->least), left);
        if (atomic_compare_exchange_weak(&progress->taken, &taken, taken + team->held)) {
            team->held_end = taken + team->held - team->begin;
            return taken - team->begin;
        }
    }
    team->held = 0;
    wait_for_loop(team);
    return -1;
}
