// --out: who may write there, and whether there is room.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// Makes the folder and locks it for as long as rank 0 lives. Refuses one that is in use, that the ranks do not share,
// or where writing would harm the model's or the data's folder. Every rank calls it.
void out_folder_claim(const char *out, const char *model, const char *data);

bool out_folder_has(const char *out, const char *entry);
bool out_folder_holds_run(const char *out);
bool out_folder_holds_export(const char *out);

// Removes all that a run writes, or only what an interrupted export left; never anything else.
void out_folder_clear(const char *out, bool whole_run);
uint64_t out_folder_bytes_to_clear(const char *out, bool whole_run);

uint64_t out_folder_free_bytes(const char *out);

END_C_LINKAGE
