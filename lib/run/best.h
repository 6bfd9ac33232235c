// The rules of --keep-best and --patience. All ranks call these.
//
// The best weights are an ordinary checkpoint, which pruning spares. Those of step 0 need none.
#pragma once

#include "lib/run/history.h"
#include "lib/run/options.h"
#include "lib/state/checkpoint.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    History *history;
    const char *checkpoints;  // the folder
    int eval_every;           // 0: before the first step and after the last only
    Source first_weights;     // set by whoever loads them
    Checkpoint exported;      // for the caller to close
} Best;

// Refuses the two flags without validation data, and forgets a best step whose weights are gone.
Best best_start(const Options *options, History *history, const char *checkpoints, int n_steps);

int best_step_to_keep(const Best *best);  // -1 for none
bool best_ends_run(const Best *best);     // after an evaluation; it says so

typedef struct {
    Source weights;
    Score score;
} ChosenWeights;

// With --keep-best, this replaces the last weights by the best, whose save must have ended. It talks to no other rank.
void best_choose_export(Best *best, ChosenWeights *chosen);

END_C_LINKAGE
