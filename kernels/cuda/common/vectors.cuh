// What the memory-bound kernels share: 16-byte vectors of 8 bf16, fast exponentials, and sums in a fixed order.
#pragma once

#include "kernels/cuda/common/maximum.cuh"
#include "kernels/cuda/common/tile_instructions.cuh"

constexpr int VECTOR = 8;
constexpr int WARP = 32;
constexpr float LOG2_E = 1.4426950408889634f;

#define UNROLLED _Pragma("unroll")
#define FOR_VECTOR(i) UNROLLED for (int i = 0; i < VECTOR; i++)

using Packed = uint4;  // a vector as it lies in memory

struct Floats {
    float values[VECTOR];
    __device__ float &operator[](int i) { return values[i]; }
    __device__ float operator[](int i) const { return values[i]; }
};

static __device__ inline Floats unpack(Packed packed) {
    uint32_t pairs[] = {packed.x, packed.y, packed.z, packed.w};
    Floats x;
    FOR_VECTOR(i) x[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16);
    return x;
}

static __device__ inline Packed pack(const Floats &x) {
    uint32_t pairs[VECTOR / 2];
    UNROLLED for (int i = 0; i < VECTOR / 2; i++) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(x[2 * i + 1]), "f"(x[2 * i]));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

static __device__ inline Packed load_packed(const bf16 *from) { return *(const Packed *)from; }
static __device__ inline Floats load(const bf16 *from) { return unpack(load_packed(from)); }
static __device__ inline void store(bf16 *to, const Floats &x) { *(Packed *)to = pack(x); }

static __device__ inline void store(bf16 *to, Packed packed, Maximum &maximum) {
    maximum.see(packed);
    *(Packed *)to = packed;
}

static __device__ inline void store(bf16 *to, const Floats &x, Maximum &maximum) { store(to, pack(x), maximum); }

static __device__ inline Floats load(const float *from) {
    float4 low = *(const float4 *)from, high = *(const float4 *)(from + 4);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

static __device__ inline void store(float *to, const Floats &x) {
    *(float4 *)to = {x[0], x[1], x[2], x[3]};
    *(float4 *)(to + 4) = {x[4], x[5], x[6], x[7]};
}

// Eight elements of an array of any length. Unless the array is WHOLE (aligned vectors only), they are moved one by
// one, and only the first `count` exist.
template <typename T>
struct alignas(VECTOR * sizeof(T)) Elements {
    T values[VECTOR];
};

template <bool WHOLE, typename T>
__device__ inline Elements<T> load_elements(const T *from, size_t count) {
    Elements<T> x = {};
    if constexpr (WHOLE) {
        x = *(const Elements<T> *)from;
    } else {
        FOR_VECTOR(i) if (i < count) x.values[i] = from[i];
    }
    return x;
}

template <bool WHOLE, typename T>
__device__ inline void store_elements(T *to, const Elements<T> &x, size_t count) {
    if constexpr (WHOLE) {
        *(Elements<T> *)to = x;
    } else {
        FOR_VECTOR(i) if (i < count) to[i] = x.values[i];
    }
}

// ---------------------------------------------------------------------------------------------------------------
// Arithmetic. Results that must keep their bits from kernel to kernel use products and fmaf() alone, which leaves the
// compiler nothing to fuse.

static __device__ inline float sigmoid(float x) {
    float result = 1 + fast_exp2(-LOG2_E * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
}

static __device__ inline float silu_slope(float x, float sigmoid_x) { return sigmoid_x * fmaf(x, 1 - sigmoid_x, 1); }

static __device__ inline float dot(const Floats &a, const Floats &b) {
    float sum = 0;
    FOR_VECTOR(i) sum = fmaf(a[i], b[i], sum);
    return sum;
}

static __device__ inline Floats operator+(Floats a, const Floats &b) {
    FOR_VECTOR(i) a[i] += b[i];
    return a;
}

static __device__ inline Floats operator*(Floats a, const Floats &b) {
    FOR_VECTOR(i) a[i] *= b[i];
    return a;
}

static __device__ inline Floats operator*(Floats a, float b) {
    FOR_VECTOR(i) a[i] *= b;
    return a;
}

static __device__ inline void add_product(Floats &sum, const Floats &a, const Floats &b) {
    FOR_VECTOR(i) sum[i] = fmaf(a[i], b[i], sum[i]);
}

static __device__ inline Floats load_scale(const Norm &norm, int column) {
    Floats scale = load(norm.weight + column);
    FOR_VECTOR(i) scale[i] += norm.offset;
    return scale;
}

static __device__ inline float inverse_rms(float sum_squares, int width, float eps) {
    return rsqrtf(fmaf(sum_squares, 1.0f / width, eps));
}

// The gradient of x, given that of unit = x * inverse_norm. `along` is d_unit . unit, over the width for an RMS norm.
static __device__ inline Floats through_norm(Floats d_unit, const Floats &unit, float along, float inverse_norm) {
    FOR_VECTOR(i) d_unit[i] = fmaf(-along, unit[i], d_unit[i]) * inverse_norm;
    return d_unit;
}

// ---------------------------------------------------------------------------------------------------------------
// Sums

// Over each aligned group of LANES lanes; every lane gets it. The whole warp must call it.
template <int LANES = WARP, typename T>
__device__ inline T lane_sum(T x) {
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// Two at once, so that their shuffles overlap.
template <int LANES = WARP>
__device__ inline float2 lane_sums(float x, float y) {
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) {
        float other_x = __shfl_xor_sync(~0u, x, distance), other_y = __shfl_xor_sync(~0u, y, distance);
        x += other_x, y += other_y;
    }
    return {x, y};
}

// Over a block of whole warps; every thread gets it. Once in a kernel.
template <typename T>
__device__ inline T block_sum(T x) {
    __shared__ T warp_sums[WARP];
    x = lane_sum(x);
    if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = x;
    __syncthreads();
    return lane_sum(threadIdx.x % WARP < blockDim.x / WARP ? warp_sums[threadIdx.x % WARP] : T(0));
}

// In a block of at most THREADS, thread (x, y) holds sums for the columns of vector x. Writes their totals over y.
template <int THREADS>
__device__ inline void store_column_totals(float *out, const Floats &sums, int width) {
    __shared__ float4 staging[THREADS * VECTOR / 4];
    float *all = (float *)staging;
    int thread = threadIdx.y * blockDim.x + threadIdx.x;
    store(all + thread * VECTOR, sums);
    __syncthreads();
    for (int column = thread; column < width; column += blockDim.x * blockDim.y) {
        float total = 0;
        for (int y = 0; y < blockDim.y; y++) total += all[y * blockDim.x * VECTOR + column];
        out[column] = total;
    }
}

// Blocks leave partial sums in the workspace, and one more launch (sums.cu) adds them up.
struct ColumnSums {
    float *total;           // (width) +=, or NULL for none
    const float *partials;  // (count, width)
    int count, width;
};

void add_column_sums(ColumnSums first, ColumnSums second = {}, ColumnSums third = {});
void sum_partials(double *total, const double *partials, int count, bool accumulate, Stream stream);

// A kernel whose blocks all run at once sizes its grid by this.
inline int usable_sms() { return gpu_properties().multiProcessorCount - sms_left_to_collectives(); }
