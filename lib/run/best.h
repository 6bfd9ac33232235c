// What a run makes of its evaluations: --keep-best and --patience. All ranks call these.
//
// The best weights are an ordinary checkpoint, which pruning spares. Those of step 0 need none.
#pragma once

#include "lib/run/run.h"

BEGIN_C_LINKAGE

// Once the run's length is known. Refuses the two flags without validation data.
void best_start(Run *run);

// With validation data: before the first step, after every so many, and after the last.
bool evaluation_is_due(const Run *run);

// Reports an evaluation of the present weights, and saves them if they are to be kept. Returns false if patience has
// run out.
bool best_take_evaluation(Run *run, Score score);

typedef struct {
    Source weights;
    Score score;
} ChosenWeights;

// With --keep-best, this replaces the last weights by the best, whose save must have ended. It talks to no other rank.
void best_choose_export(Run *run, ChosenWeights *chosen);

END_C_LINKAGE
