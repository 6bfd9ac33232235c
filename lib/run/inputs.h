// The files that a run reads. Some are read long after the start: shards at every step, and the model's by the export.
#pragma once

#include <sys/stat.h>

#include "lib/formats/dataset.h"
#include "lib/hf/model_files.h"

BEGIN_C_LINKAGE

typedef struct {
    char *path;
    struct stat status;  // at the start
    bool is_open;        // so it goes on giving the same bytes if it is removed, or another takes its name
} Input;

typedef struct {
    Input *files;
    int count;
} Inputs;

// The weights, and the files of the model's folder that decide how it is served.
void inputs_add_model(Inputs *inputs, const ModelFiles *model);

// From then on, a shard that is cut short reads as zeros instead of ending the process. `data` must outlive the run.
void inputs_add_shards(Inputs *inputs, const Dataset *data);

void inputs_add_folder(Inputs *inputs, const char *folder);  // all that lies directly in it
void inputs_add_file(Inputs *inputs, const char *path);

void inputs_require_unchanged(const Inputs *inputs);       // by size and time of change; fails as the run
bool inputs_hold(const Inputs *inputs, const char *path);  // under whatever name

END_C_LINKAGE
