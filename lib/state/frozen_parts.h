// A unit either trains or is frozen: all of its buffers are split evenly over the ranks, so only then does every rank
// save the memory. A layer with matrices of both kinds therefore becomes two units, which travel together.
#pragma once

#include "lib/state/parameters.h"

BEGIN_C_LINKAGE

// Moves each such layer's frozen matrices into a new unit, its `frozen_part`. Parameters and units keep their indices.
// Where that tears a stack apart, its matrices get a `joined_offset`.
void table_split_off_frozen(ParameterTable *table);

END_C_LINKAGE
