// Stands before the real one in the include path: the little of CUDA that NCCL's start-up uses.
#pragma once

#include "kernels/kernels.h"
#include "kernels/profile.h"

typedef void *cudaStream_t;
enum cudaError_t { cudaSuccess };
enum cudaMemoryType { cudaMemoryTypeUnregistered, cudaMemoryTypeDevice };
struct cudaPointerAttributes {
    cudaMemoryType type;
};

#define CUDA_CHECK(call) (void)(call)
cudaError_t cudaDriverGetVersion(int *version);
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaStream_t cuda_stream(Stream) { return nullptr; }
int sms_left_to_collectives();
void leave_sms_to_collectives(int sms);

struct OpScope {
    OpScope(const char *name, double flops, double bytes, Stream stream) { op_begin(name, stream, flops, bytes); }
    ~OpScope() { op_end(); }
};
