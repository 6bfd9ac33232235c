// --config: flags from a JSON file, such as {"lr": 1e-4, "fp8": true}, or from a run's own run.json.
#pragma once

#include "lib/base/flags.h"

BEGIN_C_LINKAGE

// Follows the command line, and sets the flags that it did not give.
void config_file_apply(Flag *flags, int n_flags, const char *path);

// The flags that either of the two gave, as such a file.
void config_file_print(const Flag *flags, int n_flags);

END_C_LINKAGE
