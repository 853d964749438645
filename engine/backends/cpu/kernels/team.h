/* Shares tasks out among threads.
 *
 * Every thread goes through the same loops, and leaves each once all its tasks are done. Unlike
 * with a barrier, nobody waits for a thread that holds no task, so the server's own process can
 * take a core for a moment without stalling the others. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* Counts of tasks over all loops so far, each in a cache line of its own. */
typedef struct {
    _Alignas(64) _Atomic int64_t taken;
    _Alignas(64) _Atomic int64_t done;
} Progress;

/* One thread's view of it. */
typedef struct {
    Progress *progress;
    int64_t threads;
    int64_t begin, end;     /* of the current loop, in those counts */
    int64_t least, most;    /* tasks that are taken at once */
    int64_t held, held_end; /* how many it has taken, and the number in the loop that they end before */
} Team;

/* The first of a run of tasks, or -1 when the loop is over. */
int64_t take_tasks(Team *team);

static inline int64_t begin_loop(Team *team, int64_t count, int64_t least, int64_t most) {
    team->begin = team->end, team->end += count, team->least = least, team->most = most;
    return take_tasks(team);
}

/* A thread gets ascending tasks, in long runs at first and in short ones near the end. */
#define FOR_TASKS(task, team, count, least, most)                  \
    for (int64_t task = begin_loop(team, count, least, most); task >= 0; \
         task = task + 1 < (team)->held_end ? task + 1 : take_tasks(team))

/* For light tasks, of about `floats` numbers each. Taking a run costs as much as a few thousand. */
#define FOR_LIGHT_TASKS(task, team, count, floats) FOR_TASKS(task, team, count, 1 + 4096 / (floats), INT64_MAX)
