// The export of an FP8 checkpoint is in BF16, and its two files that describe the weights must say so.
#pragma once

#include "lib/hf/model_files.h"

BEGIN_C_LINKAGE

// Rewrites config.json and the index in `folder`, where they speak of quantisation or of its scales.
void describe_as_unquantised(const char *folder, const ModelFiles *model);

END_C_LINKAGE
