// Which of the model's tensors --freeze names.
#pragma once

#include "lib/run/options.h"

BEGIN_C_LINKAGE

// (parameters) to be freed. Prints how many tensors each pattern matched, and refuses one that matches none.
bool *freeze_choose(const Options *options, const ParameterTable *table);

END_C_LINKAGE
