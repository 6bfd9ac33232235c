// A matrix product as cuBLASLt sees it. library.cu runs these, and dev/tune_matmul.cu times their algorithms.
#pragma once

#include <cublasLt.h>

#include <optional>
#include <vector>

#include "kernels/cuda/common/runtime.cuh"

enum Inputs { IN_BF16, IN_E4M3, IN_E4M3_FAST };  // the last accumulates in less than fp32

struct ProductShape {  // a transposed operand is stored the other way round
    int m, n, k;
    bool a_transposed, b_transposed, accumulate;
    Inputs inputs = IN_BF16;

    double flops() const { return 2.0 * m * n * k; }

    // An adapter's products, and those of the delta rule's gates, are bound by memory.
    bool is_narrow() const { return inputs == IN_BF16 && MIN(MIN(m, n), k) <= 256; }
    double bytes() const { return ((double)m * k + (double)k * n + (1.0 + accumulate) * m * n) * sizeof(floatX); }
};

// The settings that name one of cuBLASLt's algorithms.
struct Algorithm {
    int id, tile, stages, cluster, custom_option, swizzle, inner_shape, splits;
};

struct LibraryProduct {
    // `alignment` is that of the three pointers, in bytes and at most 16.
    LibraryProduct(ProductShape shape, int alignment);

    std::vector<cublasLtMatmulAlgo_t> suggestions(int most) const;  // the heuristic's, best first
    std::optional<cublasLtMatmulAlgo_t> configure(
        const Algorithm &settings) const;  // none if it cannot do this product
    void run(floatX *out, const Operand &a, const Operand &b, const cublasLtMatmulAlgo_t &algorithm) const;

    ProductShape shape;
    int alignment;
    cublasLtMatmulDesc_t operation;  // these last as long as the program
    cublasLtMatrixLayout_t a_layout, b_layout, out_layout;
};

void run_in_library(floatX *out, Operand a, Operand b, ProductShape shape);

Algorithm settings_of(const cublasLtMatmulAlgo_t &algorithm);
