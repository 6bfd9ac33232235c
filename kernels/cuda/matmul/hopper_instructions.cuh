// The PTX under matmul_hopper.cu: barriers in shared memory, the copy engine for tiles (TMA), and the widest wgmma.
#pragma once

#include <cuda.h>

#include "kernels/cuda/common/tile_instructions.cuh"
#include "kernels/tensor.h"

#if HOPPER_INSTRUCTIONS

// A round of a barrier ends when it has its arrivals, and all the bytes that were announced to it.
struct Barrier {
    uint64_t state;

    DEVICE void start(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }
    // For the round with this parity. The round before the first counts as ended, with parity 1.
    DEVICE void wait(int parity) {
        asm volatile(
            "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                shared_address(this)),
            "r"(parity)
            : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }
    DEVICE void arrive_in_block(int block_in_cluster) {
        asm volatile(
            "{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }" ::"r"(
                shared_address(this)),
            "r"(block_in_cluster)
            : "memory");
    }
    DEVICE void arrive_and_announce(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
};

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

template <int REGISTERS>
DEVICE void lower_registers_to() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void raise_registers_to() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Starts copying the map's box at `corner`, with zeros for what lies outside. TO_BOTH blocks of the cluster, it lands
// at the same address in each, and counts at each one's barrier.
template <bool TO_BOTH>
DEVICE void copy_box(void *shared, const CUtensorMap *map, int2 corner, Barrier *barrier) {
#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(shared)), "l"(map), "r"(corner.x), "r"(corner.y), "r"(shared_address(barrier))
    if constexpr (TO_BOTH) {
        asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS, "h"((uint16_t)3)
                     : "memory");
    } else {
        asm volatile(COPY " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
    }
#undef COPY
#undef OPERANDS
}

// clang-format off
#define D4(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define D32(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12), D4(i + 16), D4(i + 20), D4(i + 24), D4(i + 28)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define WIDE_WGMMA(TYPES, OPTIONS)                                                                           \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256" TYPES    \
                 " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)   \
                 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, add" OPTIONS "; }"                   \
                 : D32(0), D32(32), D32(64), D32(96)                                                         \
                 : "l"(a), "l"(b), "r"((int)add), "n"((int)A_STRIDED), "n"((int)B_STRIDED))
// clang-format on

// As wgmma(), for 256 columns and 32 bytes of the sum. d holds floats, or in INT8 integers. Only bf16 can be STRIDED.
template <Format FORMAT, bool A_STRIDED, bool B_STRIDED>
DEVICE void wide_wgmma(uint32_t (&d)[128], uint64_t a, uint64_t b, bool add) {
    if constexpr (FORMAT == FORMAT_FLOATX) WIDE_WGMMA("k16.f32.bf16.bf16", ", 1, 1, %131, %132");
    if constexpr (FORMAT == FORMAT_E4M3) WIDE_WGMMA("k32.f32.e4m3.e4m3", ", 1, 1");
    if constexpr (FORMAT == FORMAT_INT8) WIDE_WGMMA("k32.s32.s8.s8", "");
}

#undef D4
#undef D32
#undef TEN
#undef WIDE_WGMMA

#endif
