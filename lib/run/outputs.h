// What a run leaves: out/model/, or with LoRA out/adapter/ and the merged model. `trained` reads the trained table.
#pragma once

#include "lib/hf/model_files.h"
#include "lib/run/options.h"
#include "lib/state/adapters.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const ModelFiles *source;
    const Adapters *adapters;
} Outputs;

uint64_t outputs_bytes(const Outputs *outputs);

// Every rank calls these.
void outputs_write(const Outputs *outputs, Source trained);
void outputs_dump_gradients(const Outputs *outputs, Source trained);

END_C_LINKAGE
