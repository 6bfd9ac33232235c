// Watches every rank's GPU. A thread reads the sensors, so a step pays only for gathering the figures.
#pragma once

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// All ranks call both. A rank whose `bus_id` is empty, or that has no NVML, has no figures; nothing is said of that.
void health_start(const char *bus_id);

// Warns of what is wrong. Returns the figures since the last call as a JSON array in rank order, to be freed; NULL on
// ranks other than 0, and when no rank has any.
char *health_check(int step);

END_C_LINKAGE
