// The processes of a run: who they are, what they tell each other on the host, and how one ends them all.
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

BEGIN_C_LINKAGE

void ranks_start(void);
void ranks_split(int shard_ranks);  // consecutive ranks form a shard group
void ranks_finish(void);
double seconds_since_start(void);

static inline int this_rank(void) { return group_rank(GROUP_WORLD); }
static inline int rank_count(void) { return group_size(GROUP_WORLD); }
int rank_on_node(void);
int ranks_on_node(void);

void ranks_barrier(void);
void ranks_sum(double *values, int count, Group group);  // in rank order, so every rank gets the same bits
double ranks_minimum(double value);

// try_call() on every rank. If it fails on any, all return false with the lowest such rank's failure. `function` must
// not wait for another rank.
bool ranks_try(void (*function)(void *context), void *context, Failure *failure);

// One line on standard output, or a warning on standard error, from rank 0 alone.
void say(const char *format, ...) PRINTF_LIKE(1);
void warn(const char *format, ...) PRINTF_LIKE(1);

// From now on those lines also go into the bug report, and a failure prints that.
void ranks_keep_bug_report(void);

END_C_LINKAGE
