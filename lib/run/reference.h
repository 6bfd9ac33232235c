// The reference of DPO and IPO is a model that never changes, so it is evaluated once, before step 1, and only two
// numbers a pair are kept: Dataset.reference_log_p. It borrows the trained model's memory, its kernels and the first
// epoch's packs. So there is no second model, and where the two are equal they agree in every bit.
//
// All ranks call these. With an objective that has no reference they do nothing.
#pragma once

#include "lib/hf/peft.h"
#include "lib/run/reference_pass.h"
#include "lib/run/run.h"
#include "lib/run/run_data.h"

BEGIN_C_LINKAGE

typedef struct {
    const Options *options;
    RunData *data;
    Run *run;  // NULL with --eval-only, which stores nothing
    const ModelFiles *model;
    const PeftFiles *adapter;  // of --lora-from
    ModelFiles files;          // of --reference
    uint32_t fingerprint;
} Reference;

// For --plan: refuses a --reference whose config or tokenizer does not fit the model. It reads no weights.
void reference_check_config(const Options *options);

// Takes what the run has stored. Refuses a reference that does not fit the model, that is not the checkpoint's, or that
// is needed and gone. It writes nothing.
Reference reference_open(const Options *options, RunData *data, Run *run, const ModelFiles *model,
                         const PeftFiles *adapter);

// Once the weights are loaded: evaluates what is missing, stores it, and leaves the weights as they were. Returns
// false if a signal or the time limit has ended the run.
bool reference_complete(Reference *reference, Scorer scorer);

// For --bench, on the weights as they are. Returns this rank's tokens a second after `warmup` steps; 0 if it did
// nothing.
double reference_bench(const Options *options, RunData *data, Scorer scorer, int warmup);

END_C_LINKAGE
