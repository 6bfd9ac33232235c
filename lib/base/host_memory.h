// The host's memory: how much more of it this job may take, and large blocks for the device to copy.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// The least of what the kernel has available, and of what the control groups (Slurm's, a container's) still allow.
uint64_t host_available_bytes(void);

#define SMALLEST_PAGE_BYTES 4096
void *host_map(size_t bytes);  // zeroed, in huge pages where the system gives them; NULL if it refuses

// host_pin() for mapped memory that has not been used yet.
bool host_pin_fresh(char *memory, size_t bytes);

END_C_LINKAGE
