// Maxima, casts to FP8 and transposes. The casts run from the end of their input, which the op before has left in L2.
#include "kernels/cuda/e4m3.cuh"

static constexpr int THREADS = 256;
static constexpr int BATCH = 4;  // vectors that a thread of a flat kernel loads at once
static constexpr int BLOCK_ELEMENTS = THREADS * BATCH * VECTOR;
static constexpr int MAX_MEASURING_BLOCKS = 8192;

static constexpr int SIDE = 16, TILE = SIDE * VECTOR;  // a block's threads, and its elements, each way
static constexpr int BAND = 8;                         // tiles above one another that start together

struct FlatBatch {
    Packed vectors[BATCH] = {};
    size_t first;

    __device__ FlatBatch(const bf16 *x, size_t n, size_t block) : first(block * BLOCK_ELEMENTS + threadIdx.x * VECTOR) {
        UNROLLED for (int b = 0; b < BATCH; b++) if (at(b) < n) vectors[b] = load_packed(x + at(b));
    }
    __device__ size_t at(int b) const { return first + b * THREADS * VECTOR; }
};

static __global__ void measure_maximum_kernel(float *maximum, const bf16 *x, size_t n) {
    Maximum largest;
    for (size_t block = blockIdx.x; block * BLOCK_ELEMENTS < n; block += gridDim.x) {
        FlatBatch batch(x, n, block);
        UNROLLED for (int b = 0; b < BATCH; b++) largest.see(batch.vectors[b]);
    }
    largest.raise_as_block(maximum);
}

static __global__ void cast_kernel(uint8_t *out, float *scale, const bf16 *x, const float *maximum, size_t n) {
    FlatBatch batch(x, n, gridDim.x - 1 - blockIdx.x);
    float multiplier = e4m3_multiplier(*maximum);
    if (scale && batch.first == 0) *scale = e4m3_scale(*maximum);
    UNROLLED for (int b = 0; b < BATCH; b++) {
        if (batch.at(b) < n) *(Bytes *)(out + batch.at(b)) = pack_e4m3(unpack(batch.vectors[b]) * multiplier);
    }
}

// Thread (x, y) holds the 8 x 8 square at that place in its block's tile.
struct Square {
    int tile_row, tile_column, rows, columns;
    size_t first;  // element
    bool exists;
    Bytes lines[VECTOR] = {};

    __device__ Square(int rows, int columns) : rows(rows), columns(columns) {
        tile_row = ((gridDim.z - 1 - blockIdx.z) * BAND + blockIdx.x) * TILE, tile_column = blockIdx.y * TILE;
        int row = tile_row + threadIdx.y * VECTOR, column = tile_column + threadIdx.x * VECTOR;
        first = (size_t)row * columns + column, exists = row < rows && column < columns;
    }
    __device__ size_t at(int line) const { return first + (size_t)line * columns; }

    // Column c of the square, from four of its lines.
    __device__ uint32_t gather(int c, int line) const {
        auto word = [&](int i) { return c < 4 ? lines[line + i].x : lines[line + i].y; };
        int pairs = c % 4 < 2 ? 0x5140 : 0x7362;
        return __byte_perm(__byte_perm(word(0), word(1), pairs), __byte_perm(word(2), word(3), pairs),
                           c % 2 ? 0x7632 : 0x5410);
    }

    // Transposes the square in registers, and swaps it with thread (y, x)'s.
    __device__ void store_transposed(uint8_t *out) const {
        __shared__ Bytes swap[VECTOR][SIDE][SIDE + 1];
        FOR_VECTOR(c) swap[c][threadIdx.x][threadIdx.y] = {gather(c, 0), gather(c, 4)};
        __syncthreads();
        int row = tile_row + threadIdx.x * VECTOR, column = tile_column + threadIdx.y * VECTOR;
        if (row >= rows || column >= columns) return;
        FOR_VECTOR(c) * (Bytes *)(out + (size_t)(column + c) * rows + row) = swap[c][threadIdx.y][threadIdx.x];
    }
};

static __global__ void __launch_bounds__(THREADS, 4)
    cast_transposing_kernel(uint8_t *out, uint8_t *out_transposed, float *scale, const bf16 *x, const float *maximum,
                            int rows, int columns) {
    Square square(rows, columns);
    if (square.exists) {
        Packed packed[VECTOR];
        FOR_VECTOR(i) packed[i] = load_packed(x + square.at(i));
        float multiplier = e4m3_multiplier(*maximum);
        if (scale && square.first == 0) *scale = e4m3_scale(*maximum);
        FOR_VECTOR(i) {
            square.lines[i] = pack_e4m3(unpack(packed[i]) * multiplier);
            if (out) *(Bytes *)(out + square.at(i)) = square.lines[i];
        }
    }
    square.store_transposed(out_transposed);
}

static __global__ void __launch_bounds__(THREADS, 6)
    transpose_bytes_kernel(uint8_t *out, const uint8_t *x, int rows, int columns) {
    Square square(rows, columns);
    FOR_VECTOR(i) if (square.exists) square.lines[i] = *(const Bytes *)(x + square.at(i));
    square.store_transposed(out);
}

static dim3 tiles_of(int rows, int columns) { return dim3(BAND, CEIL_DIV(columns, TILE), CEIL_DIV(rows, BAND * TILE)); }

void measure_maximum(float *maximum, const floatX *x, size_t n) {
    OpScope scope("measure_maximum", 0, (double)n * sizeof(bf16));
    device_zero(maximum, sizeof *maximum, STREAM_COMPUTE);
    launch(measure_maximum_kernel, MIN(n / BLOCK_ELEMENTS + 1, MAX_MEASURING_BLOCKS), THREADS, 0, maximum, x, n);
}

void cast_e4m3(uint8_t *out, uint8_t *out_transposed, float *scale, const floatX *x, const float *maximum, int rows,
               int columns) {
    size_t n = out || out_transposed ? (size_t)rows * columns : 0;
    OpScope scope("cast_e4m3", 0, (double)n * (sizeof(bf16) + (out != nullptr) + (out_transposed != nullptr)));
    if (out_transposed && n > 0) {
        launch(cast_transposing_kernel, tiles_of(rows, columns), dim3(SIDE, SIDE), 0, out, out_transposed, scale, x,
               maximum, rows, columns);
    } else {
        launch(cast_kernel, MAX(CEIL_DIV(n, BLOCK_ELEMENTS), 1), THREADS, 0, out, scale, x, maximum, n);
    }
}

void transpose_bytes(uint8_t *out, const uint8_t *x, int rows, int columns) {
    OpScope scope("transpose_bytes", 0, 2.0 * rows * columns);
    launch(transpose_bytes_kernel, tiles_of(rows, columns), dim3(SIDE, SIDE), 0, out, x, rows, columns);
}
