// The source checkpoint's tensors, matched with the table of parameters.
#pragma once

#include "lib/state/source.h"

BEGIN_C_LINKAGE

typedef struct {
    const char *folder;
    const ParameterTable *table;
    Safetensors files;
    const StoredTensor **tensors;  // (parameters)
} ModelFiles;

// Reads headers only. Every parameter must be there, with its shape, in BF16, F16 or F32.
ModelFiles model_files_open(const char *folder, const ParameterTable *table);

Source model_files_as_source(const ModelFiles *model);

// The parameter that a stored tensor holds, or NULL for what is not trained: the vision tower, the MTP block.
const Parameter *model_files_parameter(const ModelFiles *model, const StoredTensor *tensor);

// Tells one model from another, wherever it lies: from config.json and a few values of each tensor. All ranks call it.
uint32_t model_files_fingerprint(const ModelFiles *model);

// For any file of weights. Checkpoints put one of a few prefixes between `outer_prefix` and a parameter's name.
const StoredTensor *find_under_any_prefix(const Safetensors *files, const char *outer_prefix, const char *name);
bool is_float_tensor(const StoredTensor *tensor);
void read_finite(float *out, const Safetensors *files, const StoredTensor *tensor, Range range);

END_C_LINKAGE
