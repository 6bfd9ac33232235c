// One checkpoint: a folder with checkpoint.json and a file from each rank. docs/formats.md has the format.
#pragma once

#include "lib/base/json.h"
#include "lib/formats/safetensors.h"
#include "lib/state/state.h"

BEGIN_C_LINKAGE

typedef struct {
    int step;       // steps done, which is also the data's cursor
    int updates;    // those of them that changed the weights
    int bad_steps;  // the latest ones in a row whose loss or gradient was not finite
} Progress;

typedef struct {
    char *folder;
    Json *manifest;
    Progress progress;
    const Json *run;     // as given to checkpoint_write()
    Safetensors *files;  // (n_files)
    int n_files;
} Checkpoint;

// Every rank calls it. When it returns on rank 0, all is on the disk. `run_json` is an object that describes the run.
void checkpoint_write(const char *folder, const State *state, Progress progress, const char *run_json);
uint64_t checkpoint_bytes(const ParameterTable *table);  // a little more than it takes

// Checks the manifest and the files' sizes and headers; then the checksums of every `ranks`-th file.
Checkpoint checkpoint_open(const char *folder);
void checkpoint_verify(const Checkpoint *checkpoint, int rank, int ranks);
void checkpoint_close(Checkpoint *checkpoint);

// Whether the manifest is whole and of a later format. Such a checkpoint cannot be opened, but is not damaged.
bool checkpoint_is_from_later_release(const char *folder);

Source checkpoint_as_source(const Checkpoint *checkpoint);

END_C_LINKAGE
