// One checkpoint: a folder with checkpoint.json and a file from each rank. docs/formats.md has the format.
#pragma once

#include "lib/base/json.h"
#include "lib/state/source.h"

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
    const Json *run;     // as given to checkpoint_write_manifest()
    Safetensors *files;  // (n_files)
    int n_files;
} Checkpoint;

#define N_SAVED_ARRAYS (ARRAY_SECOND_MOMENT + 1)
const char *checkpoint_array_name(Array array);
char *checkpoint_file_path(const char *folder, int rank);  // to be freed

typedef struct {
    uint64_t bytes, checksum;
} FileSummary;

// Makes a checkpoint of the ranks' files (rank_file.h), and syncs it. `run_json` is an object that describes the run.
void checkpoint_write_manifest(const char *folder, Progress progress, const char *run_json, const FileSummary *files,
                               int n_files);

// A little more than it takes, in a build whose floatX has that size.
uint64_t checkpoint_bytes(const ParameterTable *table, size_t floatx_bytes, int ranks);

// Checks the manifest and the files' sizes and headers; then the checksums of every `ranks`-th file.
Checkpoint checkpoint_open(const char *folder);
void checkpoint_verify(const Checkpoint *checkpoint, int rank, int ranks);
void checkpoint_close(Checkpoint *checkpoint);

// Whether the manifest is whole and of a later format. Such a checkpoint cannot be opened, but is not damaged.
bool checkpoint_is_from_later_release(const char *folder);

Json *checkpoint_read_manifest(const char *folder);  // alone; NULL if it does not match its checksum

Source checkpoint_as_source(const Checkpoint *checkpoint);

END_C_LINKAGE
