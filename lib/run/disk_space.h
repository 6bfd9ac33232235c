// How much disk a run needs, and whether it has that.
#pragma once

#include "lib/run/outputs.h"

BEGIN_C_LINKAGE

typedef struct {
    uint64_t checkpoint_bytes, output_bytes;
    int first_step, n_steps;
    int checkpoints_before;  // that count towards --keep-checkpoints
} DiskUse;

// For --plan: prints the most that a fresh run holds at any time, and returns those bytes. `n_steps` is 0 if unknown.
uint64_t disk_print_plan(const Outputs *outputs, size_t floatx_bytes, int ranks, int n_steps);

// Refuses a run that would find the disk full. What it will clear first counts as free.
void disk_check_run(const Options *options, DiskUse use, bool replaces_run);
void disk_check_export(const char *out, uint64_t bytes);

END_C_LINKAGE
