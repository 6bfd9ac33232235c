// Maxima, casts to FP8 and transposes. The casts run from the end of their input, which the op before has left in L2.
#include "kernels/cuda/common/transposer.cuh"

static constexpr int THREADS = 256;
static constexpr int BATCH = 4;  // vectors that a thread of a flat kernel loads at once
static constexpr int BLOCK_ELEMENTS = THREADS * BATCH * VECTOR;
static constexpr int MAX_MEASURING_BLOCKS = 8192;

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
        if (batch.at(b) < n) store_bytes(out + batch.at(b), cast_vector(batch.vectors[b], multiplier));
    }
}

static __global__ void __launch_bounds__(THREADS, 4)
    cast_transposing_kernel(uint8_t *out, uint8_t *out_transposed, float *scale, const bf16 *x, const float *maximum,
                            int rows, int columns) {
    __shared__ Transposer transposer;
    Square square = square_of_thread(rows, columns);
    if (square.exists()) {
        Packed packed[VECTOR];
        FOR_VECTOR(i) packed[i] = load_packed(x + square.at(i));
        float multiplier = e4m3_multiplier(*maximum);
        if (scale && square.is_first()) *scale = e4m3_scale(*maximum);
        FOR_VECTOR(i) {
            Bytes line = cast_vector(packed[i], multiplier);
            if (out) store_bytes(out + square.at(i), line);
            transposer.put(i, line);
        }
    }
    __syncthreads();
    transposer.store(out_transposed, square);
}

static __global__ void __launch_bounds__(THREADS, 6)
    transpose_bytes_kernel(uint8_t *out, const uint8_t *x, int rows, int columns) {
    __shared__ Transposer transposer;
    Square square = square_of_thread(rows, columns);
    if (square.exists()) {
        Bytes lines[VECTOR];
        FOR_VECTOR(i) lines[i] = *(const Bytes *)(x + square.at(i));
        FOR_VECTOR(i) transposer.put(i, lines[i]);
    }
    __syncthreads();
    transposer.store(out, square);
}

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
