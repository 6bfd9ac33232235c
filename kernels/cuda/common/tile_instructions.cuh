// The PTX under kernels/cuda/common/tiles.cuh, one instruction a function. Pointers named `shared` point to shared
// memory.
#pragma once

#include <stdint.h>

// -DPORTABLE_KERNELS gives a Hopper the other GPUs' instructions, so that one card can test both.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(PORTABLE_KERNELS)
#define HOPPER_INSTRUCTIONS 1
#else
#define HOPPER_INSTRUCTIONS 0
#endif

#define DEVICE __device__ __forceinline__

DEVICE uint32_t shared_address(const void *shared) { return (uint32_t)__cvta_generic_to_shared(shared); }

// The block's dynamic shared memory, laid out as a struct. Launch with sizeof(Layout).
template <typename Layout>
DEVICE Layout &shared_memory() {
    extern __shared__ __align__(1024) char tile_memory[];
    return *reinterpret_cast<Layout *>(tile_memory);
}

// Two values rounded to bf16, the first in the low half.
DEVICE uint32_t pack_pair(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// 2^x within 2 ulp; 0 for x below -126, and for -inf.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// 1 / x within 1 ulp.
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Starts copying 4 or 16 bytes, or filling them with zeros if not `valid`.
template <int BYTES>
DEVICE void copy_async(void *shared, const void *global, bool valid) {
    static_assert(BYTES == 4 || BYTES == 16);
    uint32_t address = shared_address(shared), size = valid ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(size) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(global), "r"(size) : "memory");
    }
}

// Closes a group of this thread's copies; waits for all of its groups but the last PENDING.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING = 0>
DEVICE void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Whoever wrote a tile calls this before the barrier after which a product reads it.
DEVICE void publish_tiles() {
#if HOPPER_INSTRUCTIONS
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Barriers 1 to 15 (0 is __syncthreads). `threads` counts those that wait and those that only arrive.
DEVICE void barrier_wait(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void barrier_arrive(int barrier, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
DEVICE void load_matrices(uint32_t *r, const void *shared) {
    if constexpr (TRANSPOSE) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(shared))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(shared))
                     : "memory");
    }
}

// One warp: d (16, 8) += a (16, 16) b (16, 8).
DEVICE void warp_product(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// One warp: d (16, 8) += a (16, 32) b (32, 8).
DEVICE void warp_product_int8(int *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if HOPPER_INSTRUCTIONS

DEVICE void store_matrices(void *shared, const uint32_t *r) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared)),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// Keeps the compiler from moving a register's reads and writes across the instructions around it.
DEVICE void pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(uint32_t &x) { asm volatile("" : "+r"(x)::"memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// wgmma names each of its N / 2 accumulator registers. The operands after them are numbered from N / 2.
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D16(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12)
#define REGISTERS_32 D16(0)
#define REGISTERS_64 REGISTERS_32, D16(16)
#define REGISTERS_128 REGISTERS_64, D16(32), D16(48)
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128                                                                                \
    NAMES_64                                                                                     \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
    ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(N, ADD, OPERANDS, ...)                                                                   \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
                 "k16.f32.bf16.bf16 {" NAMES_##N "}, " OPERANDS "; }"                                  \
                 : REGISTERS_##N                                                                       \
                 : __VA_ARGS__)

// One warpgroup: d (64, N) = or += a (64, 16) b (16, N), for N of 32, 64 or 128. An operand in shared memory is a
// descriptor; it is STRIDED if its 16 summed elements lie in 16 rows of the tile instead of one.
template <int N, bool A_STRIDED, bool B_STRIDED>
DEVICE void wgmma(float *d, uint64_t a, uint64_t b, bool add) {
#define INPUTS "l"(a), "l"(b), "r"((int)add), "n"((int)A_STRIDED), "n"((int)B_STRIDED)
    if constexpr (N == 32) WGMMA(32, "%18", "%16, %17, add, 1, 1, %19, %20", INPUTS);
    if constexpr (N == 64) WGMMA(64, "%34", "%32, %33, add, 1, 1, %35, %36", INPUTS);
    if constexpr (N == 128) WGMMA(128, "%66", "%64, %65, add, 1, 1, %67, %68", INPUTS);
#undef INPUTS
}

template <int N, bool B_STRIDED>
DEVICE void wgmma(float *d, const uint32_t *a, uint64_t b, bool add) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add), "n"((int)B_STRIDED)
    if constexpr (N == 32) WGMMA(32, "%21", "{%16, %17, %18, %19}, %20, add, 1, 1, %22", INPUTS);
    if constexpr (N == 64) WGMMA(64, "%37", "{%32, %33, %34, %35}, %36, add, 1, 1, %38", INPUTS);
    if constexpr (N == 128) WGMMA(128, "%69", "{%64, %65, %66, %67}, %68, add, 1, 1, %70", INPUTS);
#undef INPUTS
}

#undef D4
#undef D16
#undef WGMMA

#endif
