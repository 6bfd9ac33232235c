// The GPU's own clock, for kernels that hold SMs for some time.
#pragma once

#include "kernels/cuda/common/runtime.cuh"

static __device__ inline uint64_t nanoseconds_now() {
    uint64_t now = 0;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
