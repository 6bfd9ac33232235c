// Algorithms that clearly beat cuBLASLt's first suggestion. dev/tune_matmul.cu prints the entries, with
// the TFLOP/s (GB/s for a narrow product) of each before and after.
#pragma once

#include "kernels/cuda/matmul.cuh"

struct TunedProducts {
    const char *gpu;
    size_t cublas;  // cublasLtGetVersion()
    std::vector<std::pair<ProductShape, Algorithm>> rows;

    bool applies() const { return strcmp(gpu, gpu_properties().name) == 0 && cublas == cublasLtGetVersion(); }
};

static const std::vector<TunedProducts> TUNED_PRODUCTS = {
    {"NVIDIA H100 80GB HBM3",
     130100,
     {
         {{8192, 5120, 34816, 0, 0, 0}, {66, 23, 35, 3, 4, 0, 0, 1}},   // 27B gate_up d_input: 696 -> 708
         {{8192, 17408, 5120, 0, 0, 0}, {66, 23, 35, 3, 5, 0, 0, 1}},   // 27B down d_input: 678 -> 716
         {{5120, 17408, 8192, 1, 0, 0}, {66, 23, 35, 3, 7, 0, 0, 1}},   // 27B down d_weight: 688 -> 706
         {{8192, 16384, 5120, 0, 1, 0}, {66, 197, 35, 5, 2, 0, 0, 1}},  // 27B qkvz forward: 680 -> 692
         {{16384, 5120, 8192, 1, 0, 0}, {66, 176, 35, 3, 7, 0, 0, 1}},  // 27B qkvz d_weight: 695 -> 710
     }}};
