// --self-check's parts that need no model. Every rank calls them; a wrong result ends the run with status 1.
#pragma once

#include "lib/hf/config.h"
#include "lib/report/profile_table.h"
#include "lib/run/options.h"

BEGIN_C_LINKAGE

// device_start(), and the start of the block for a bug report.
Device self_check_start(const Options *options);

// A model that is large enough to time on a GPU of one's own, else a tiny one. Sets --tokens to suit, unless given.
Config self_check_config(Options *options, const Device *device);

// Checks and times each collective in each group. Uses the arena's slots, and leaves them zeroed.
void self_check_collectives(const Arena *arena);

// `alone` holds the whole gradient of the packs that `shared` was given over all ranks.
void self_check_gradients(const State *shared, const State *alone);

// Prints how long compute waited for collectives in a step, and the block for a bug report.
void self_check_finish(const Profile *profile, const Device *device);

END_C_LINKAGE
