// The source checkpoint's tensors, matched with the table of parameters. Only here is it known that a tensor may be
// stored in FP8, and that a layer's experts may be stored one by one.
#pragma once

#include "lib/state/source.h"

BEGIN_C_LINKAGE

// What a stored tensor is to the model.
typedef struct {
    const StoredTensor *stored;
    const StoredTensor *scales;  // if it is in FP8: see block_scales.h
    bool is_scales;              // of another tensor
    Dtype dtype;                 // in which it is read and exported: BF16 for FP8, else its own
    const Parameter *parameter;  // NULL for what is never trained: the vision tower, the MTP block
    size_t first;                // the parameter's element at which it starts
} ModelTensor;

// The tensors, all of one size, that make up a parameter when they are laid end to end. Only experts have several.
typedef struct {
    const ModelTensor **tensors;
    int count;
    const ModelTensor *copy;  // a tied head that is stored too, or NULL. Loading checks that it is equal
} ParameterParts;

typedef struct {
    const char *folder;
    const ParameterTable *table;
    Safetensors files;
    ModelTensor *tensors;       // (files.n_tensors)
    ParameterParts *parts;      // (parameters)
    const char *module_prefix;  // in front of the layers' names, once transformers has loaded the folder
} ModelFiles;

// Reads headers only. Every parameter must be there, with its shape, in BF16, F16, F32 or FP8 with block scales.
ModelFiles model_files_open(const char *folder, const ParameterTable *table);
void model_files_close(ModelFiles *model);

Source model_files_as_source(const ModelFiles *model);

// A range of the tensor's own elements, in its `dtype`.
void model_tensor_read(void *out, const ModelFiles *model, const ModelTensor *tensor, Range range);

// Tells one model from another, wherever it lies: from config.json and a few values of each tensor. All ranks call it.
uint32_t model_files_fingerprint(const ModelFiles *model);

// What transformers puts in front of the layers' names, in the class that the folder's config.json is for.
const char *prefix_for_config(const char *folder);

// That of a part of experts that are stored one by one, to be freed. NULL past the last, and for other parameters.
char *split_expert_name(const Parameter *parameter, int part);

// For any file of weights. Checkpoints put one of a few prefixes between `outer_prefix` and a parameter's name.
const StoredTensor *find_under_any_prefix(const Safetensors *files, const char *outer_prefix, const char *name);
void read_finite(float *out, const Safetensors *files, const StoredTensor *tensor, Range range);

END_C_LINKAGE
