#include "lib/version.h"

#ifndef COMMIT
#define COMMIT "unknown"
#endif

const char *version_text(void) { return "train_qwen 0.1.0 (commit " COMMIT ")"; }
