// A run's checkpoints/: a name of the form step_00000012 is given only to a checkpoint that is whole.
#pragma once

#include "lib/state/checkpoint.h"

BEGIN_C_LINKAGE

// Every rank calls these two.
void checkpoints_save(const char *folder, const State *state, Progress progress, const char *run_json, int keep);

// Opens the newest checkpoint that passes every check, and reports newer ones that do not. Its `folder` is NULL if
// there is no checkpoint at all; damaged ones only are an error, and so is one that the system refuses to read.
Checkpoint checkpoints_open_newest(const char *folder);

// Before a run goes on from `step`: removes what an interrupted save left, and sets damaged, later checkpoints aside.
void checkpoints_tidy(const char *folder, int step);
uint64_t checkpoints_leftover_bytes(const char *folder);

int checkpoints_count(const char *folder, int last_step);

END_C_LINKAGE
