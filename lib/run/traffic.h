// What --plan says of a step's collectives. It is an estimate from the layout; --bench counts and measures.
#pragma once

#include "lib/run/plan.h"
#include "lib/state/weights.h"

BEGIN_C_LINKAGE

// `weights` is laid out as planned. Returns further members for the plan's JSON, to be freed.
char *traffic_print(const Weights *weights, const Plan *plan);

END_C_LINKAGE
