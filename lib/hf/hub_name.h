// Where on the Hugging Face hub a model's folder came from.
#pragma once

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// Such as "Qwen/Qwen3.8-27B", to be freed. Known for a folder in the hub's cache, and for one that scripts/download.sh
// filled. Otherwise NULL.
char *hub_name_of(const char *folder);

END_C_LINKAGE
