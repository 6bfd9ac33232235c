// Writes trained values into safetensors files. One rank begins them; then every rank fills in its own part, with no
// word to the others, and syncs it.
#pragma once

#include "lib/hf/model_files.h"
#include "lib/hf/peft.h"

BEGIN_C_LINKAGE

// The source's own files of weights, with the same headers, in `folder`. A tensor that trains comes from `trained`, one
// that `adapter` adapts is merged with it, and any other is copied. `adapter` may be NULL. FP8 becomes BF16, so the
// first function may rewrite side files, which must have been copied already.
void export_model_begin(const char *folder, const ModelFiles *model);
void export_model_fill(const char *folder, const ModelFiles *model, Source trained, const PeftFiles *adapter);
uint64_t export_model_bytes(const ModelFiles *model);

// One array of every parameter that trains, in fp32.
typedef struct {
    const char *path;
    const ParameterTable *table;
    char **names;  // (parameters), or NULL
    Array array;
    const ModelFiles *model;  // without `names`: the file has this one's names and shapes
} ArrayFile;

#define GRADIENTS_CONTENT "gradients"  // marks a file of ARRAY_GRADIENT
void export_array_begin(const ArrayFile *file);
void export_array_fill(const ArrayFile *file, Source trained);

END_C_LINKAGE
