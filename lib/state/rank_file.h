// One rank's file of a checkpoint. It is written straight from the device, or from a snapshot: the whole file in host
// memory, which frees the device as soon as it is taken.
#pragma once

#include "lib/state/checkpoint.h"

BEGIN_C_LINKAGE

typedef struct {
    TensorHeader header;
    StoredTensor *pieces;
    const char **addresses;  // (n_pieces) on the device
    int n_pieces;
    char *snapshot;   // (header.file_bytes), or NULL
    bool *is_pinned;  // for each of its chunks
} RankFile;

RankFile rank_file_lay_out(const State *state);

// All of it is on the disk when these return. The first is the main thread's, while the device is idle.
FileSummary rank_file_write(const RankFile *file, const char *folder);
FileSummary rank_file_write_snapshot(const RankFile *file, const char *folder);

// In this order, from any thread. Only the first is quick, and it returns false if the system refuses.
bool snapshot_reserve(RankFile *file);
void snapshot_prepare(RankFile *file);     // takes the memory, and pins it
void snapshot_take(const RankFile *file);  // as often as needed; meanwhile no op may write the state
void snapshot_release(RankFile *file);

END_C_LINKAGE
