// What NCCL's start-up (nccl_start.cu) and its collectives (nccl_calls.cu) share.
#pragma once

#include <nccl.h>

#include "kernels/cuda/common/runtime.cuh"

#define HAS_COPY_ENGINE_PATH (NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0))

struct Communicator {
    ncclComm_t nccl;
    char advice[256];  // what to try if its links fail
#if HAS_COPY_ENGINE_PATH
    ncclWindow_t window;
#endif
};

extern Communicator communicators[N_GROUPS];

void require_success(ncclResult_t result, Group group);

ncclResult_t nccl_all_gather(void *out, const void *in, size_t bytes, Group group);
ncclResult_t nccl_all_to_all(void *out, const void *in, size_t bytes, Group group);

// Ends the group's communicator, if it has one. `failed`: without waiting for the other ranks.
void disconnect(Group group, bool failed);
