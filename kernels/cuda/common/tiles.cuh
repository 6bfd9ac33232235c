// Matrix tiles for a warpgroup: four consecutive warps, of which warp w holds rows 16 w to 16 w + 15 of a result.
// Products are wgmma on Hopper and mma.sync elsewhere. Both lay their results out alike, so a kernel is written once.
#pragma once

#include <type_traits>

#include "kernels/cuda/common/tile_instructions.cuh"
#include "kernels/numbers.h"

constexpr int WARPGROUP = 128;  // threads
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_first_row() { return threadIdx.x % WARPGROUP / 32 * 16; }

// The shuffle tells the compiler that a warp agrees on it, which keeps tiles' addresses in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, (int)threadIdx.x / WARPGROUP, 0); }

DEVICE float pair_first(uint32_t pair) { return float_of_bits(pair << 16); }
DEVICE float pair_second(uint32_t pair) { return float_of_bits(pair & 0xffff0000u); }

// ---------------------------------------------------------------------------------------------------------------
// Tiles in shared memory

// bf16, in panels of 64 columns. A panel's row is 128 bytes, whose 16-byte pieces are permuted by the row's number
// (wgmma's 128-byte swizzle), so that neither rows nor columns meet bank conflicts.
template <int ROWS_, int COLUMNS_, int PANEL_ROWS = ROWS_>
struct alignas(1024) SharedTile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, PANEL_BYTES = PANEL_ROWS * 128;
    static constexpr bool TRANSPOSED = false;
    static_assert(ROWS % 8 == 0 && COLUMNS % 64 == 0);
    char bytes[(COLUMNS / 64 - 1) * PANEL_BYTES + ROWS * 128];

    // Eight elements from a column that is a multiple of 8 are contiguous.
    template <typename T = bf16>
    DEVICE T *at(unsigned row, unsigned column) {
        return reinterpret_cast<T *>(bytes + column / 64 * PANEL_BYTES + row * 128 + (column % 64 * 2 ^ row % 8 * 16));
    }
    template <int N>  // `first` is a multiple of 8
    DEVICE SharedTile<N, COLUMNS, PANEL_ROWS> &rows(int first) {
        return *reinterpret_cast<SharedTile<N, COLUMNS, PANEL_ROWS> *>(bytes + first * 128);
    }
    template <int N>  // `first` is a multiple of 64
    DEVICE SharedTile<ROWS, N, PANEL_ROWS> &columns(int first) {
        return *reinterpret_cast<SharedTile<ROWS, N, PANEL_ROWS> *>(bytes + first / 64 * PANEL_BYTES);
    }
};

// A tile read the other way round. Nothing moves.
template <typename Stored>
struct Transposed {
    static constexpr int ROWS = Stored::COLUMNS, COLUMNS = Stored::ROWS;
    static constexpr bool TRANSPOSED = true;
    Stored &stored;
};

template <int ROWS, int COLUMNS, int PANEL_ROWS>
DEVICE Transposed<SharedTile<ROWS, COLUMNS, PANEL_ROWS>> transposed(SharedTile<ROWS, COLUMNS, PANEL_ROWS> &tile) {
    return {tile};
}
template <typename Stored>
DEVICE Stored &transposed(Transposed<Stored> view) {
    return view.stored;
}

// Shares a tile's 16-byte pieces among THREADS consecutive threads, eight to a row. Calls visit(piece, row, offset) for
// each of this thread's; `offset` is the piece's place in a matrix whose rows lie `stride` elements apart.
template <int THREADS, typename Stored, typename Visit>
DEVICE void for_each_piece(Stored &tile, int stride, Visit visit) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    static_assert(Stored::ROWS % ROWS_AT_ONCE == 0);
    int first_row = threadIdx.x % THREADS / 8, first_column = threadIdx.x % 8 * 8;
    uint4 *first = tile.template at<uint4>(first_row, first_column);
#pragma unroll
    for (int row = 0; row < Stored::ROWS; row += ROWS_AT_ONCE) {
        ptrdiff_t offset = (first_row + row) * stride + first_column;
#pragma unroll
        for (int panel = 0; panel < Stored::COLUMNS / 64; panel++) {
            visit(first[row * 8 + panel * Stored::PANEL_BYTES / 16], first_row + row, offset + panel * 64);
        }
    }
}

// Starts copying rows that lie `stride` elements apart. Those from `valid_rows` on are not read, and become zeros.
// Follow it with commit_copies(), wait_copies(), publish_tiles() and a barrier.
template <int THREADS, typename Stored>
DEVICE void load_tile_async(Stored &tile, const bf16 *source, int stride, int valid_rows) {
    for_each_piece<THREADS>(tile, stride, [&](uint4 &piece, int row, ptrdiff_t offset) {
        copy_async<16>(&piece, source + offset, row < valid_rows);
    });
}

template <int THREADS, typename Stored>
DEVICE void store_tile(bf16 *destination, int stride, Stored &tile, int valid_rows) {
    for_each_piece<THREADS>(tile, stride, [&](uint4 piece, int row, ptrdiff_t offset) {
        if (row < valid_rows) *reinterpret_cast<uint4 *>(destination + offset) = piece;
    });
}

// ---------------------------------------------------------------------------------------------------------------
// Tiles in registers

// fp32 (64, N). A thread holds parts of two rows, its halves 0 and 1; four neighbouring lanes hold the whole of both.
// Index it with constants only, in unrolled loops.
template <int N>
struct Accumulator {
    static constexpr int SIZE = N / 2;
    float values[SIZE];

    DEVICE float &operator[](int i) { return values[i]; }
    DEVICE float operator[](int i) const { return values[i]; }
    static DEVICE int half(int i) { return i / 2 % 2; }
    static DEVICE int row_of_half(int half) { return warp_first_row() + lane_index() / 4 + 8 * half; }
    static DEVICE int row(int i) { return row_of_half(half(i)); }
    static DEVICE int column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }
};

// Over the four lanes that share a row; all four get the result.
DEVICE float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}
DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// bf16 (64, N), a product's left operand. pairs[j] holds what an Accumulator has at 2 j and 2 j + 1.
template <int N>
struct RegisterTile {
    static constexpr int ROWS = 64, COLUMNS = N;
    uint32_t pairs[N / 4];

    DEVICE float operator[](int i) const { return i % 2 ? pair_second(pairs[i / 2]) : pair_first(pairs[i / 2]); }
};

template <int N>
DEVICE RegisterTile<N> rounded(const Accumulator<N> &x) {
    RegisterTile<N> result;
#pragma unroll
    for (int j = 0; j < N / 4; j++) result.pairs[j] = pack_pair(x[2 * j], x[2 * j + 1]);
    return result;
}

// One warp: the 16 x 16 block at (row, column), as four of a RegisterTile's pairs.
template <int ROWS, int COLUMNS, int PANEL_ROWS>
DEVICE void load_block(uint32_t *pairs, SharedTile<ROWS, COLUMNS, PANEL_ROWS> &tile, int row, int column) {
    load_matrices<false>(pairs, tile.at(row + lane_index() % 16, column + lane_index() / 16 * 8));
}
template <typename Stored>
DEVICE void load_block(uint32_t *pairs, Transposed<Stored> view, int row, int column) {
    int lane = lane_index();
    load_matrices<true>(pairs, view.stored.at(column + lane / 16 * 8 + lane % 8, row + lane / 8 % 2 * 8));
}

// Columns from `first_column` (a multiple of 16) of a tile of 64 rows, or of a transposed one.
template <int N, typename View>
DEVICE RegisterTile<N> load_registers(View &&view, int first_column = 0) {
    RegisterTile<N> result;
#pragma unroll
    for (int n = 0; n < N; n += 16) load_block(result.pairs + n / 4, view, warp_first_row(), first_column + n);
    return result;
}

// Each warp writes its own 16 rows. Follow it with publish_tiles() if a product is to read them, and a barrier.
template <int N, typename Stored>
DEVICE void store_registers(Stored &tile, const RegisterTile<N> &x, int first_column = 0) {
#if HOPPER_INSTRUCTIONS
#pragma unroll
    for (int n = 0; n < N; n += 16) {
        int lane = lane_index();
        store_matrices(tile.at(warp_first_row() + lane % 16, first_column + n + lane / 16 * 8), x.pairs + n / 4);
    }
#else
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) {
        *tile.template at<uint32_t>(Accumulator<N>::row(i), first_column + Accumulator<N>::column(i)) = x.pairs[i / 2];
    }
#endif
}

// ---------------------------------------------------------------------------------------------------------------
// Products
//
// multiply(d, a, b, add) starts d (64, N) = or += a (64, K) b (K, N). b is a SharedTile or transposed() of one; so is
// a, or it is a RegisterTile. K is a multiple of 16, and so is N, which on Hopper is 32, 64 or a multiple of 128. All
// 128 threads call it. Leave d and the operands alone until wait_products<PENDING>(d, ...), which returns once all of
// this warp's products but the last PENDING are done. Further products may add to d meanwhile. A shared operand may be
// overwritten after that wait and a barrier.

#if HOPPER_INSTRUCTIONS

// wgmma's description of the operand that starts at (row, column) of a tile: the address, the distances between panels
// and between groups of 8 rows, all in units of 16 bytes, and the swizzle.
template <int ROWS, int COLUMNS, int PANEL_ROWS>
DEVICE uint64_t descriptor(SharedTile<ROWS, COLUMNS, PANEL_ROWS> &tile, int row, int column) {
    constexpr uint32_t PANEL = PANEL_ROWS * 8;
    uint32_t start = shared_address(&tile) / 16 % 0x4000 + (column / 64 * PANEL + row * 8 + column % 64 / 8);
    return (uint64_t)(1u << 30 | 64) << 32 | (start + (PANEL << 16));
}
template <typename Stored>
DEVICE uint64_t descriptor(Transposed<Stored> view, int row, int column) {
    return descriptor(view.stored, column, row);
}

template <int N>
DEVICE void pin(Accumulator<N> &x) {
#pragma unroll
    for (int i = 0; i < x.SIZE; i++) pin(x[i]);
}

template <int N, typename A, typename B>
DEVICE void product_step(float *d, A &a, B &b, int k, int n, bool add) {
    wgmma<N, A::TRANSPOSED, !B::TRANSPOSED>(d, descriptor(a, 0, k), descriptor(b, k, n), add);
}
template <int N, int K, typename B>
DEVICE void product_step(float *d, RegisterTile<K> &a, B &b, int k, int n, bool add) {
    wgmma<N, !B::TRANSPOSED>(d, a.pairs + k / 4, descriptor(b, k, n), add);
}

// Registers must have their values before the fence that opens a product.
template <typename View>
DEVICE void settle(View &) {}
template <int K>
DEVICE void settle(RegisterTile<K> &a) {
#pragma unroll
    for (uint32_t &pair : a.pairs) pin(pair);
}

template <int N, typename A, typename B>
DEVICE void start_product(Accumulator<N> &d, A &a, B &b, bool add) {
    constexpr int WIDTH = N < 128 ? N : 128;
    static_assert(WIDTH == 32 || WIDTH == 64 || N % 128 == 0);
    settle(a);
    pin(d);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < A::COLUMNS; k += 16) {
#pragma unroll
        for (int n = 0; n < N; n += WIDTH) product_step<WIDTH>(d.values + n / 2, a, b, k, n, add || k > 0);
    }
    wgmma_commit();
}

template <int PENDING = 0, typename... Accumulators>
DEVICE void wait_products(Accumulators &...finished) {
    wgmma_wait<PENDING>();
    (pin(finished), ...);
}

#else

template <int K>
DEVICE void load_block(uint32_t *pairs, RegisterTile<K> &a, int, int column) {
#pragma unroll
    for (int j = 0; j < 4; j++) pairs[j] = a.pairs[column / 4 + j];
}

template <int N, typename A, typename B>
DEVICE void start_product(Accumulator<N> &d, A &a, B &b, bool add) {
    if (!add) d = {};
#pragma unroll
    for (int k = 0; k < A::COLUMNS; k += 16) {
        uint32_t left[4], right[4];
        load_block(left, a, warp_first_row(), k);
#pragma unroll
        for (int n = 0; n < N; n += 16) {
            load_block(right, transposed(b), n, k);
            warp_product(d.values + n / 2, left, right[0], right[2]);
            warp_product(d.values + n / 2 + 4, left, right[1], right[3]);
        }
    }
}

template <int PENDING = 0, typename... Accumulators>
DEVICE void wait_products(Accumulators &...) {}

#endif

template <int N, typename A, typename B>
DEVICE void multiply(Accumulator<N> &d, A &&a, B &&b, bool add = false) {
    using Left = std::remove_reference_t<A>;
    using Right = std::remove_reference_t<B>;
    static_assert(Left::ROWS == 64 && Left::COLUMNS == Right::ROWS && Right::COLUMNS == N, "the shapes do not fit");
    static_assert(Right::ROWS % 16 == 0 && N % 16 == 0);
    start_product(d, a, b, add);
}

template <int N, typename A, typename B>
DEVICE void multiply_add(Accumulator<N> &d, A &&a, B &&b) {
    multiply(d, a, b, true);
}
