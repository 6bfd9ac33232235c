// How much more of the host's memory this job may take.
#pragma once

#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// The least of what the kernel has available, and of what the control groups (Slurm's, a container's) still allow.
uint64_t host_available_bytes(void);

END_C_LINKAGE
