// --profile: where a step's time went.
#pragma once

#include "kernels/profile.h"
#include "lib/state/arena.h"

BEGIN_C_LINKAGE

// Call it between steps: it measures the copy bandwidth in the arena's scratch.
void profile_print(Profile profile, const Device *device, const Arena *arena);

double profile_waited_seconds(const Profile *profile);  // by compute, for the collective stream

// Prints and returns the time of a step that the slowest rank lost to collectives. Every rank calls it.
double profile_print_wait(const Profile *profile, const Device *device);

END_C_LINKAGE
