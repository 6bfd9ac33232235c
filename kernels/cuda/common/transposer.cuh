// Writing FP8 by columns. A block takes a tile, and its thread (x, y) the 8 x 8 square at that place in it.
#pragma once

#include "kernels/cuda/common/e4m3.cuh"

constexpr int SIDE = 16, TILE = SIDE * VECTOR;  // a block's threads, and its elements, each way
constexpr int BAND = 8;                         // tiles above one another that start together

struct Square {
    int tile_row, tile_column, rows, columns;

    __device__ int row() const { return tile_row + threadIdx.y * VECTOR; }
    __device__ int column() const { return tile_column + threadIdx.x * VECTOR; }
    __device__ bool exists() const { return row() < rows && column() < columns; }
    __device__ bool is_first() const { return row() == 0 && column() == 0; }
    __device__ size_t at(int line) const { return (size_t)(row() + line) * columns + column(); }
};

inline dim3 tiles_of(int rows, int columns) { return dim3(BAND, CEIL_DIV(columns, TILE), CEIL_DIV(rows, BAND * TILE)); }

// In a grid of tiles_of(). The end is what the kernel before has left in L2.
static __device__ inline Square square_of_thread(int rows, int columns, bool from_the_end = true) {
    int band = from_the_end ? gridDim.z - 1 - blockIdx.z : blockIdx.z;
    return {(band * BAND + (int)blockIdx.x) * TILE, (int)blockIdx.y * TILE, rows, columns};
}

// Column c of eight lines.
static __device__ inline Bytes column_of(const Bytes *lines, int c) {
    auto word = [&](int line) { return c < 4 ? lines[line].x : lines[line].y; };
    auto pairs = [&](int line) { return __byte_perm(word(line), word(line + 1), c % 4 < 2 ? 0x5140 : 0x7362); };
    auto four = [&](int line) { return __byte_perm(pairs(line), pairs(line + 2), c % 2 ? 0x7632 : 0x5410); };
    return {four(0), four(4)};
}

// In shared memory. Every thread puts its square's lines; after a barrier, store() takes that of thread (y, x).
struct Transposer {
    Bytes slots[VECTOR][SIDE][SIDE];  // permuted against bank conflicts

    __device__ void put(int line, Bytes bytes) { slots[line][threadIdx.x][threadIdx.x ^ threadIdx.y] = bytes; }

    // `out` is (columns, rows).
    __device__ void store(uint8_t *out, const Square &own) const {
        int row = own.tile_row + threadIdx.x * VECTOR, column = own.tile_column + threadIdx.y * VECTOR;
        if (row >= own.rows || column >= own.columns) return;
        Bytes lines[VECTOR];
        FOR_VECTOR(i) lines[i] = slots[i][threadIdx.y][threadIdx.x ^ threadIdx.y];
        FOR_VECTOR(c) store_bytes(out + (size_t)(column + c) * own.rows + row, column_of(lines, c));
    }
};
