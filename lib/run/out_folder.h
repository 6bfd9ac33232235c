// --out: who may write there, and what may be written over.
#pragma once

#include "lib/run/inputs.h"
#include "lib/run/options.h"

BEGIN_C_LINKAGE

#define REFERENCE_FOLDER "reference_log_p"

// Makes the folder and locks it for as long as rank 0 lives. Refuses one that is in use, that the ranks do not share,
// or where writing would harm an input. Every rank calls it.
void out_folder_claim(const Options *options);

// Refuses a --dump-grads that would replace an input, a file of the run, or unasked anything but an earlier dump.
void out_folder_check_dump(const Options *options, const Inputs *const *inputs, int count);

bool out_folder_has(const char *out, const char *entry);
bool out_folder_holds_run(const char *out);
bool out_folder_holds_export(const char *out);

// Removes all that a run writes, or only what an interrupted export left; never anything else. A link
// named checkpoints stays.
void out_folder_clear(const char *out, bool whole_run);
uint64_t out_folder_bytes_to_clear(const char *out, bool whole_run);

END_C_LINKAGE
