// Records a Tensor's maximum. It is an integer maximum, so the order of the atomics cannot change it.
#pragma once

#include "kernels/cuda/common/runtime.cuh"

// The argument for a kernel that writes these forms of a tensor, whose maximum is set to zero. No tensor gives one
// without memory.
inline Tensor to_fill(Tensor *out, unsigned forms = FORM_PLAIN) {
    if (!out) return {};
    if (out->maximum) device_zero(out->maximum, sizeof(float), STREAM_COMPUTE);
    out->ready = forms;
    return *out;
}

// Of one element in all of these forms.
inline int bytes_of(unsigned forms) { return __builtin_popcount(forms) + (forms & FORM_PLAIN); }

// The largest magnitude among the bf16 values that a thread has stored.
struct Maximum {
    uint32_t halves = 0;

    __device__ void see(uint32_t pair) { halves = __vmaxu2(halves, pair & 0x7fff7fff); }
    __device__ void see(uint4 vector) { see(vector.x), see(vector.y), see(vector.z), see(vector.w); }
    __device__ uint32_t bits() const { return max(halves << 16, halves & 0xffff0000); }

    // One atomic a warp. They all queue at one address, which is cheap up to some tens of thousands.
    __device__ void raise(float *maximum) const {
        if (!maximum) return;
        unsigned lanes = __activemask(), largest = __reduce_max_sync(lanes, bits());
        unsigned lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
        if (lane == __ffs(lanes) - 1) atomicMax((unsigned *)maximum, largest);
    }

    // One atomic a block. Every thread of a block of whole warps calls it.
    __device__ void raise_as_block(float *maximum) const {
        __shared__ unsigned of_warps[32];
        if (!maximum) return;
        unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, warps = blockDim.x * blockDim.y / 32;
        unsigned largest = __reduce_max_sync(~0u, bits());
        if (thread % 32 == 0) of_warps[thread / 32] = largest;
        __syncthreads();
        if (thread < 32) largest = __reduce_max_sync(~0u, thread < warps ? of_warps[thread] : 0);
        if (thread == 0) atomicMax((unsigned *)maximum, largest);
        __syncthreads();  // another maximum may follow
    }
};
