// Adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.
#pragma once

#include "lib/hf/model_files.h"
#include "lib/state/adapters.h"

BEGIN_C_LINKAGE

#define ADAPTER_FILE "adapter_model.safetensors"

typedef struct {
    Safetensors file;
    LoraOptions lora;    // what it was trained with
    const char *mapped;  // the whole file, in one that is open for merging
} PeftFiles;

// Refuses what plain LoRA on `base` cannot hold.
PeftFiles peft_open(const char *folder, const ParameterTable *base);
const StoredTensor *peft_factor(const PeftFiles *peft, const Parameter *matrix, char letter);  // 'A' or 'B'; or NULL
Source peft_as_source(const PeftFiles *peft);

// For an adapter that this run has written, which is in F32.
PeftFiles peft_open_for_merging(const char *path, LoraOptions lora);
void peft_close(PeftFiles *peft);

// The factors of whole rows of `matrix`, all of one expert: a (rank, in) and b (rows, rank). Any thread may call it.
void peft_read_for_rows(float *a, float *b, const PeftFiles *peft, const Parameter *matrix, Range elements);

// Each adapter tensor's name in such a file. It spells the module as transformers does for `source`: under another
// prefix PEFT would load nothing. To be freed with its strings.
char **peft_tensor_names(const Adapters *adapters, const ModelFiles *source);

void peft_write_config(const char *folder, const Adapters *adapters, const ModelFiles *source);

END_C_LINKAGE
