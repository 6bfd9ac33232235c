#include "lib/base/version.h"

#define VERSION "0.1.0"  // the Makefile reads this line

#ifndef COMMIT
#define COMMIT "unknown"
#endif

const char *version_text(void) { return "train_qwen " VERSION " (commit " COMMIT ")"; }
