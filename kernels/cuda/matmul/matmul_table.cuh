// Algorithms that clearly beat cuBLASLt's first suggestion. dev/tune_matmul.cu prints the entries, with
// the TFLOP/s (GB/s for a narrow product) of each before and after.
#pragma once

#include "kernels/cuda/matmul/library.cuh"

struct TunedProducts {
    const char *gpu;
    size_t cublas;  // cublasLtGetVersion()
    std::vector<std::pair<ProductShape, Algorithm>> rows;

    bool applies() const { return strcmp(gpu, gpu_properties().name) == 0 && cublas == cublasLtGetVersion(); }
};

// clang-format off
static const std::vector<TunedProducts> TUNED_PRODUCTS = {
    {"NVIDIA H100 80GB HBM3", 130100, {
        {{8192, 5120, 34816, 0, 0, 0}, {66, 23, 35, 3, 4, 0, 0, 1}},  // 27B gate_up d_input: 696 -> 708
        {{5120, 17408, 8192, 1, 0, 0}, {66, 23, 35, 3, 7, 0, 0, 1}},  // 27B down d_weight: 688 -> 706
        {{8192, 16384, 5120, 0, 1, 0}, {66, 197, 35, 5, 2, 0, 0, 1}},  // 27B qkvz forward: 680 -> 692
        {{16384, 5120, 8192, 1, 0, 0}, {66, 176, 35, 3, 7, 0, 0, 1}},  // 27B qkvz d_weight: 695 -> 710
        {{8192, 5120, 6144, 0, 1, 0}, {66, 502, 35, 5, 7, 0, 0, 1}},  // 27B out forward: 725 -> 738
        {{8192, 6144, 5120, 0, 0, 0}, {66, 23, 35, 3, 5, 0, 0, 1}},  // 27B out d_input: 691 -> 719
        {{5120, 6144, 8192, 1, 0, 0}, {66, 502, 35, 5, 7, 0, 0, 1}},  // 27B out d_weight: 689 -> 715
        {{8192, 5120, 96, 0, 0, 0}, {66, 20, 35, 3, 1, 0, 0, 1}},  // 27B ba d_input: 2209 -> 2395
        {{96, 5120, 8192, 1, 0, 0}, {66, 27, 35, 7, 2, 0, 0, 1}},  // 27B ba d_weight: 2286 -> 2499
        {{8192, 2560, 18432, 0, 0, 0}, {66, 502, 35, 5, 7, 0, 0, 1}},  // 4B gate_up d_input: 725 -> 736
        {{18432, 2560, 8192, 1, 0, 0}, {66, 24, 35, 5, 6, 0, 0, 1}},  // 4B gate_up d_weight: 708 -> 733
        {{8192, 12288, 2560, 0, 1, 0}, {66, 201, 35, 5, 2, 0, 0, 1}},  // 4B qkvz forward: 669 -> 705
        {{8192, 2560, 4096, 0, 1, 0}, {66, 29, 35, 3, 1, 0, 0, 1}},  // 4B out forward: 663 -> 690
        {{8192, 4096, 2560, 0, 0, 0}, {66, 29, 35, 3, 1, 0, 0, 1}},  // 4B out d_input: 669 -> 681
        {{8192, 10240, 2560, 0, 1, 0}, {66, 197, 35, 5, 2, 0, 0, 1}},  // 4B qkv forward: 656 -> 691
        {{8192, 2560, 10240, 0, 0, 0}, {66, 502, 35, 5, 7, 0, 0, 1}},  // 4B qkv d_input: 697 -> 714
        {{248320, 2560, 4096, 1, 0, 1}, {66, 24, 35, 5, 7, 0, 0, 1}},  // 4B head d_weight +=: 684 -> 704
        {{8192, 17408, 5120, 0, 1, 0, IN_E4M3_FAST}, {66, 201, 36, 5, 2, 0, 0, 1}},  // 27B down d_input: 1274 -> 1374
        {{8192, 16384, 5120, 0, 1, 0, IN_E4M3_FAST}, {66, 197, 36, 5, 2, 0, 0, 1}},  // 27B qkvz forward: 1297 -> 1417
        {{8192, 5120, 16384, 0, 1, 1, IN_E4M3_FAST}, {66, 502, 36, 5, 7, 0, 0, 1}},  // 27B qkvz d_input: 1384 -> 1407
        {{16384, 5120, 8192, 0, 1, 0, IN_E4M3}, {66, 184, 36, 5, 6, 0, 0, 1}},  // 27B qkvz d_weight: 1235 -> 1262
        {{8192, 5120, 6144, 0, 1, 0, IN_E4M3_FAST}, {66, 29, 36, 3, 1, 0, 0, 1}},  // 27B out forward: 1308 -> 1372
        {{8192, 6144, 5120, 0, 1, 0, IN_E4M3_FAST}, {66, 201, 36, 5, 2, 0, 0, 1}},  // 27B out d_input: 1257 -> 1353
        {{8192, 14336, 5120, 0, 1, 0, IN_E4M3_FAST}, {66, 201, 36, 5, 2, 0, 0, 1}},  // 27B qkv forward: 1305 -> 1387
    }},
};
// clang-format on
