// Runs the first epoch's packs through the model as it stands, and keeps their pairs' log-probabilities as the
// reference's. A pair that has none yet holds NaN, so a pass that was stopped, or made for a shorter run, can go on.
#pragma once

#include "dataloader.h"
#include "lib/state/weights.h"

BEGIN_C_LINKAGE

// What this needs of the model: forward() runs `pack`, and leaves each target's log-probability in `device_log_p`.
typedef struct {
    void (*forward)(void *model);
    void *model;
    Weights *weights;
    Pack *pack;
    const float *device_log_p;
} Scorer;

typedef struct {
    DataLoader *loader;
    int *packs;  // (n_packs) of the first epoch, that have a pair without values
    int n_packs, n_done;
    int64_t own_tokens;  // that this rank has run
} ReferencePass;

void reference_forget(Dataset *data);  // makes room for the values, all unknown

// Finds what the loader's first `n_steps` steps lack. The caller frees `packs`.
ReferencePass reference_pass_plan(DataLoader *loader, int n_steps);

// Each rank runs one more pack, and all get the results. Returns the number of packs: 0 at the end.
int reference_pass_advance(ReferencePass *pass, Scorer scorer);

END_C_LINKAGE
