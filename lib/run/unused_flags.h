// People add --bench or --eval-only to a training command, so the flags that these have no use for are no error.
#pragma once

#include "lib/base/flags.h"

// Names them in one warning. `mode` is a flag's name. `typed` are the flags before --config was read, since a run's
// file has them all.
void warn_of_unused_flags(const char *mode, const Flag *typed, int n_flags);
