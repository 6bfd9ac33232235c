// Fills a rank's state: from files, or with random weights.
#pragma once

#include "lib/state/source.h"

BEGIN_C_LINKAGE

// Fills all that this rank holds of one array, asking `source` for nothing else. Only what trains has moments.
typedef enum { LOAD_TRAINED = 1, LOAD_FROZEN = 2, LOAD_ALL = 3 } LoadWhich;
void state_load(State *state, Array array, Source source, LoadWhich which);

#define RANDOM_MATRIX_BOUND 0.035f  // of uniform values: a deviation of 0.02
#define RANDOM_VECTOR_BOUND 0.5f
void state_fill_random(State *state, uint32_t seed);  // the same weights for any topology

END_C_LINKAGE
