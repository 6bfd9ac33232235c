// What a run leaves: out/model/, or with LoRA out/adapter/ and the merged model. `trained` reads the trained table.
#pragma once

#include "lib/base/error.h"
#include "lib/hf/serving.h"
#include "lib/run/inputs.h"
#include "lib/run/model_card.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    const ModelFiles *source;  // NULL in a plan, which may have no weights
    const Adapters *adapters;
} Outputs;

const ParameterTable *outputs_trained_table(const Outputs *outputs);
uint64_t outputs_bytes(const Outputs *outputs);

// Every rank calls these. A folder appears whole or not at all, and an earlier one stays until then. The model is not
// published if one of `model_inputs` has changed. After a failure on any rank, all return false with it.
bool outputs_write(const Outputs *outputs, Source trained, const ModelCard *card, const Serving *serving,
                   const Inputs *model_inputs, Failure *failure);
void outputs_dump_gradients(const Outputs *outputs, Source trained);

END_C_LINKAGE
