// Where the launcher has put each rank: on which host, which cores and which GPU.
#pragma once

#include "kernels/backend.h"

BEGIN_C_LINKAGE

// Refuses ranks that share a GPU unless `share_gpu`, warns of what will be slow, and sets a GPU's `sharers`. Every rank
// calls it.
void placement_check(Device *device, bool share_gpu);

// Adds a line for each rank to the bug report. Every rank calls it.
void placement_report(const Device *device);

END_C_LINKAGE
