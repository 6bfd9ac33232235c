// Makes an export prompt and stop as it was trained. The shards' renderings (docs/formats.md) say how that was.
#pragma once

#include "lib/base/json.h"
#include "lib/formats/dataset.h"

BEGIN_C_LINKAGE

#define MAX_SERVING_CHANGES 8

typedef struct {
    const char *file;  // in the model's folder
    char *contents;    // NULL: it is left out
    char *reason;
} ServingChange;

typedef struct {
    ServingChange changes[MAX_SERVING_CHANGES];
    int n_changes;
    char *template_text;            // NULL where the source's will do
    const char *generation_config;  // the same; the contents of one of the changes
} Serving;

// The distinct renderings of the shards, as a JSON array, to be freed.
char *serving_renderings(const Dataset *train);

// What must change in the files of `model_folder`. `renderings` is that array, or NULL for a checkpoint that has none.
Serving serving_plan(const Json *renderings, const char *model_folder);
void serving_free(Serving *serving);

// Each prints what it does. The first changes a copy of the model's files. An adapter is served with its base's
// files, so the second only puts the two that a server needs beside it.
void serving_change_model(const Serving *serving, const char *folder);
void serving_add_to_adapter(const Serving *serving, const char *folder);

END_C_LINKAGE
