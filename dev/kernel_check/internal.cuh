// What the harness's own files share. Cases include harness.cuh alone.
#pragma once

#include <memory>

#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/common/runtime.cuh"

// Device memory for as long as it is in scope, not cleared.
struct Temporary {
    explicit Temporary(size_t bytes) { CUDA_CHECK(cudaMalloc(&data, bytes)); }
    Temporary(const Temporary &) = delete;
    ~Temporary() { device_free(data); }
    char *data;
};

struct Storage {
    std::string name;
    Type type;
    size_t element_bytes, bytes;
    char *gpu;
    char *twin;                              // in host memory; NULL until the twin uses it
    std::unique_ptr<Temporary> twin_on_gpu;  // for comparisons, until the twin runs again
    Storage *maximum;                        // of its tensor, or NULL
    Tensor tensors[2];
};

inline bool on_twin;  // which side is running
inline bool quick;
inline uint32_t next_seed;
inline std::vector<Storage *> arrays;  // of the present case

void check_guards();
uint64_t hash_of_gpu_values(const Storage *storage);
void note_error(const std::string &name, double overall, double worst_row);  // keeps a name's largest
void *twin_function(const char *name);

inline void set_bytes(void *device, int value, size_t bytes) {
    CUDA_CHECK(cudaMemsetAsync(device, value, bytes, cuda_stream(STREAM_COMPUTE)));
}
