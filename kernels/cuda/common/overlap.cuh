// Two kernels of the compute stream that need nothing of each other may overlap: the second gets the SMs that the first
// has no more blocks for. This is CUDA's programmatic dependent launch. Before Hopper they run one after the other.
#pragma once

#include "kernels/cuda/common/runtime.cuh"

// Every block of the first kernel begins with this.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every block of the second ends with this, so that what follows it follows both. One block's wait is enough.
__device__ inline void end_after_last_kernel() {
#if __CUDA_ARCH__ >= 900
    if (blockIdx.x == gridDim.x - 1) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <typename... Parameters, typename... Arguments>
void launch_beside_last(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
                        Arguments... arguments) {
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const unsigned n_attributes = gpu_properties().major >= 9;
    const cudaLaunchConfig_t config = {blocks,   threads,     shared_bytes, cuda_stream(STREAM_COMPUTE),
                                       &overlap, n_attributes};
    allow_shared_memory((const void *)kernel, shared_bytes);
    CUDA_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
    count_launch();
}
