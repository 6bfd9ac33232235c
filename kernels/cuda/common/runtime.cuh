// What every CUDA op shares on the host: streams, the workspace, checked launches and the profile's hooks.
#pragma once

#include <cuda_runtime.h>

#include "kernels/kernels.h"
#include "kernels/profile.h"

#define CUDA_CHECK(call)                                                                                  \
    do {                                                                                                  \
        cudaError_t error_ = (call);                                                                      \
        if (error_ != cudaSuccess) fail_run("%s:%d: %s", __FILE__, __LINE__, cudaGetErrorString(error_)); \
    } while (0)

cudaStream_t cuda_stream(Stream stream);
cudaStream_t stream_of_this_thread();  // nullptr if the back end has not been started
const cudaDeviceProp &gpu_properties();
void limit_shared_memory(size_t bytes);  // of a block, to test the forms that kernels take on a smaller GPU

// Every GPU from compute capability 8.0 on has this much shared memory for a block.
constexpr size_t LEAST_SHARED_BYTES = 99 << 10;

// SMs that matrix products leave to NCCL's kernels; 0 when collectives need none.
int sms_left_to_collectives();
void leave_sms_to_collectives(int sms);

// Memory that one op may use until it ends: 63 MiB on the compute stream, 1 MiB on the other. Fails beyond that.
void *workspace(size_t bytes, Stream stream = STREAM_COMPUTE);

// Names an op in --profile and in Nsight, for as long as it is in scope.
struct OpScope {
    OpScope(const char *name, double flops, double bytes, Stream stream = STREAM_COMPUTE);
    ~OpScope();
};

// Raises a kernel's limit of dynamic shared memory, or says that this GPU has too little.
void allow_shared_memory(const void *kernel, size_t bytes);

template <typename... Parameters, typename... Arguments>
void launch_on(Stream stream, void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes,
               Arguments... arguments) {
    if (shared_bytes > 0) allow_shared_memory((const void *)kernel, shared_bytes);
    kernel<<<blocks, threads, shared_bytes, cuda_stream(stream)>>>(arguments...);
    CUDA_CHECK(cudaGetLastError());
    count_launch();
}

template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, size_t shared_bytes, Arguments... arguments) {
    launch_on(STREAM_COMPUTE, kernel, blocks, threads, shared_bytes, arguments...);
}
