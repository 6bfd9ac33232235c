// A run's checkpoints/: a name of the form step_00000012 is given only to a checkpoint that is whole.
#pragma once

#include "lib/state/checkpoint.h"

BEGIN_C_LINKAGE

char *checkpoints_path(const char *folder, int step, const char *suffix);  // to be freed

// Gives that step's .partial its name. Then only the newest `keep` stay, and that of `spared_step`.
void checkpoints_publish(const char *folder, int step, int keep, int spared_step);

Json *checkpoints_newest_manifest(const char *folder);  // of those that match their checksums; or NULL

// Opens the newest checkpoint that passes every check, and reports newer ones that do not. Its `folder` is NULL if
// there is no checkpoint at all; damaged ones only are an error, and so is one that the system refuses to read. Every
// rank calls it.
Checkpoint checkpoints_open_newest(const char *folder);

// Before a run goes on from `step`: removes what an interrupted save left, and sets damaged, later checkpoints aside.
// A run that replaces another removes its checkpoints.
void checkpoints_tidy(const char *folder, int step, bool replaces_run);
uint64_t checkpoints_bytes_to_tidy(const char *folder, bool replaces_run);

int checkpoints_count(const char *folder, int last_step);

END_C_LINKAGE
