// Writes trained values under the source checkpoint's names. All ranks call these, and rank 0 streams to the disk.
#pragma once

#include "lib/model_files.h"

BEGIN_C_LINKAGE

// `out`/model becomes a copy of the source folder, file for file, with the weights replaced. It appears whole or not
// at all. Copies of the weights in other formats are left out: they would be the untrained model.
void export_model(const char *out, const ModelFiles *model, Source weights);
uint64_t export_bytes(const char *out, const ModelFiles *model);

void export_gradients(const char *path, const ModelFiles *model, Source gradients);  // as fp32 safetensors

END_C_LINKAGE
