// What a model's folder holds besides its weights: the config, the tokenizer, pictures.
#pragma once

#include "lib/hf/model_files.h"

BEGIN_C_LINKAGE

// Copies them into the folder `to`, and syncs them. Links are followed. Copies of the weights in other formats are left
// out, since they would be the untrained model, and so are the folders of runs.
void side_files_copy(const char *to, const ModelFiles *model);
uint64_t side_files_bytes(const ModelFiles *model);

END_C_LINKAGE
