// Algorithms that clearly beat cuBLASLt's first suggestion. dev/tune_matmul.cu prints the entries.
#pragma once

#include "kernels/cuda/matmul.cuh"

struct TunedProducts {
    const char *gpu;
    size_t cublas;  // cublasLtGetVersion()
    std::vector<std::pair<ProductShape, Algorithm>> rows;
};

static const std::vector<TunedProducts> TUNED_PRODUCTS = {};
