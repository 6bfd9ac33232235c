// The reference's log-probabilities on the disk, one file for each split. docs/formats.md describes it.
#pragma once

#include "lib/formats/dataset.h"

BEGIN_C_LINKAGE

// All that decides the values.
typedef struct {
    uint32_t reference, data;         // fingerprints
    uint32_t floatx_bytes, format;    // the precision
    uint32_t tokens, seed, batching;  // the packs
} ReferenceKey;

// Fills data->reference_log_p on every rank, if the file is whole and has this key. Otherwise it says why not, and
// leaves them as they are.
void reference_file_read(const char *path, ReferenceKey key, Dataset *data);

void reference_file_write(const char *path, ReferenceKey key, const Dataset *data);  // whole, or not at all

END_C_LINKAGE
