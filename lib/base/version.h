#pragma once

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

const char *version_text(void);  // "train_qwen 0.1.0 (commit 0123456789ab)"

END_C_LINKAGE
