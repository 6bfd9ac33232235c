// Tensors move between files and the device in blocks. Several threads each take one at a time, through a pinned buffer
// of their own, so that one reads or writes the disk while another copies.
#pragma once

#include "lib/formats/safetensors.h"
#include "lib/state/state.h"

BEGIN_C_LINKAGE

#define BLOCK_ELEMENTS ((size_t)1 << 21)
#define BLOCK_BYTES (BLOCK_ELEMENTS * sizeof(float))

// BLOCK_BYTES for a worker of work_in_parallel(), when the main thread has called that.
void *block_buffer(int worker);

// Where values come from: a model's files, a checkpoint, or the device. Any thread may call the two functions.
typedef struct {
    void (*read)(float *out, const void *context, const Parameter *parameter, Array array, Range range);
    // The bytes themselves, if they are stored in `dtype`; else it returns false. BF16 weights come without their low
    // bits. It may be NULL.
    bool (*read_stored)(void *out, Dtype dtype, const void *context, const Parameter *parameter, Array array,
                        Range range);
    const void *context;
    const State *state;  // if set, this rank can read only the elements that it holds of it
} Source;

Source state_as_source(const State *state);  // waits for the device
Dtype state_dtype(const Parameter *parameter, Array array);

END_C_LINKAGE
