// --profile: where a step's time went.
#pragma once

#include "kernels/profile.h"
#include "lib/state/arena.h"

BEGIN_C_LINKAGE

// Call it between steps: it measures the copy bandwidth in the arena's scratch.
void profile_print(Profile profile, const Device *device, const Arena *arena);

double profile_waited_seconds(const Profile *profile);  // by compute, for the collective stream

END_C_LINKAGE
