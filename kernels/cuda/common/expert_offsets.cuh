// Running totals over the experts, which the sort and the grouped product both need.
#pragma once

#include "kernels/cuda/common/vectors.cuh"

// One whole warp: before[e] = size_of(0) + ... + size_of(e - 1), for e from 0 to count inclusive.
template <typename Size>
DEVICE void store_running_totals(int *before, int count, Size size_of) {
    const int lane = threadIdx.x % WARP;
    for (int first = 0, total = 0; first <= count; first += WARP) {
        const int e = first + lane, size = e < count ? size_of(e) : 0;
        int sum = size;
        UNROLLED for (int distance = 1; distance < WARP; distance *= 2) {
            const int lower = __shfl_up_sync(~0u, sum, distance);
            if (lane >= distance) sum += lower;
        }
        if (e <= count) before[e] = total + sum - size;
        total += __shfl_sync(~0u, sum, WARP - 1);
    }
}
