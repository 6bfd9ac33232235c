// Writes trained values under the source checkpoint's names. All ranks call these, and rank 0 streams to the disk.
#pragma once

#include "lib/hf/model_files.h"

BEGIN_C_LINKAGE

// `out`/model becomes a copy of the source folder, file for file, with the weights replaced. It appears whole or not
// at all. Copies of the weights in other formats are left out: they would be the untrained model.
void export_model(const char *out, const ModelFiles *model, Source weights);
uint64_t export_bytes(const char *out, const ModelFiles *model);

// A folder appears whole or not at all. The first makes an empty `out`/`name`.partial and returns that path, to be
// freed. Once rank 0 has filled it with synced files, the second puts it in the place of `out`/`name`.
char *export_begin_folder(const char *out, const char *name);
void export_publish_folder(const char *out, const char *name);

// One array of every parameter, as an fp32 safetensors file that appears whole. `names` is (parameters).
void export_tensors(const char *path, const ParameterTable *table, const char *const *names, Array array,
                    Source source);

END_C_LINKAGE
