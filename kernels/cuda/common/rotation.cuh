// Casting a matrix to INT8 by rows and by columns, a tile at a time. No tile knows the scale of a row or a column, so
// there are two sweeps: to MEASURE, which raises the scales, and then to CAST. Each is a launch, unless strips.cuh can
// join them. Tensor cores do most of the rotation.
#pragma once

#include "kernels/cuda/common/int8.cuh"

enum Sweep { MEASURE, CAST, CAST_WITH_DITHER };

constexpr int ROTATING_THREADS = 256, TALL = 2 * ROTATION;  // a block's threads, and a tile's rows

// Where a block's tiles start. The first sweep runs from the end, which the kernel before has left in L2.
struct TilePlace {
    static constexpr int STACK = 8;  // tiles above one another that start together
    int row, column;

    static dim3 grid(int rows, int columns, int block_columns) {
        return dim3(STACK, CEIL_DIV(columns, block_columns), CEIL_DIV(rows, STACK * TALL));
    }
    __device__ TilePlace(Sweep sweep, int block_columns)
        : row(((sweep == MEASURE ? gridDim.z - 1 - blockIdx.z : blockIdx.z) * STACK + blockIdx.x) * TALL),
          column(blockIdx.y * block_columns) {}

    // Single tiles, row by row, for blocks that take one after another. Past the last, `row` is past x's end.
    __device__ TilePlace(Sweep sweep, const Tensor &x, unsigned number) {
        const unsigned across = x.columns / ROTATION, count = CEIL_DIV(x.rows, TALL) * across;
        if (sweep == MEASURE && number < count) number = count - 1 - number;
        row = number / across * TALL, column = number % across * ROTATION;
    }
};

// A warp's 16 lines, one block of each, in bf16. Lane 4 g + c holds values [16 c, 16 c + 16) of the lines g and g + 8.
struct Lines {
    uint32_t pairs[2][8];

    __device__ void put(int i, Packed vector) {
        uint32_t *to = pairs[i / 2] + 4 * (i % 2);
        to[0] = vector.x, to[1] = vector.y, to[2] = vector.z, to[3] = vector.w;
    }

    // The tensor cores take 8 values of one line as they lie. Bit 1 of their index selects between d[0..1] and d[2..3].
    __device__ void times(float *d, int line, int bit_3, uint32_t b0, uint32_t b1, uint32_t mask = ~0u) const {
        const uint32_t *own = pairs[line] + 4 * bit_3,
                       a[] = {own[0] & mask, own[1] & mask, own[2] & mask, own[3] & mask};
        warp_product(d, a, b0, b1);
    }

    // H is a product of smaller such matrices, one for each group of an index's bits. The tensor cores take bits 0, 2,
    // 4 and 5, and sums and differences take bits 1 and 3.
    __device__ void rotate(float (&values)[16], int line) const {
        const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
        const float eighth = __popc(c & g / 2) % 2 ? -0.125f : 0.125f;
        const uint32_t h = pack_pair(eighth, g % 2 ? -eighth : eighth);
        UNROLLED for (int bit_2 = 0; bit_2 < 2; bit_2++) {
            float d[2][4] = {};
            UNROLLED for (int bit_3 = 0; bit_3 < 2; bit_3++)
                times(d[bit_3], line, bit_3, h, bit_2 ? h ^ 0x80008000 : h);
            UNROLLED for (int i = 0; i < 2; i++) {
                const float sums[] = {d[0][i] + d[0][i + 2], d[1][i] + d[1][i + 2]};
                const float differences[] = {d[0][i] - d[0][i + 2], d[1][i] - d[1][i + 2]};
                float *out = values + 4 * bit_2 + i;
                out[0] = sums[0] + sums[1], out[2] = differences[0] + differences[1];
                out[8] = sums[0] - sums[1], out[10] = differences[0] - differences[1];
            }
        }
    }

    // The magnitude_bits() of the scale that this block needs: of line g where c is 0, and else of line g + 8.
    __device__ uint32_t scale_bits() const {
        constexpr uint32_t EIGHTHS = 0x3e003e00, MAGNITUDES = 0x7fff7fff;
        float d[2][4] = {};
        UNROLLED for (int i = 0; i < 4; i++) times(d[i % 2], i % 2, i / 2, EIGHTHS, EIGHTHS, MAGNITUDES);
        return magnitude_bits(int8_scale(threadIdx.x % 4 ? d[1][0] + d[1][2] : d[0][0] + d[0][2]));
    }

    // By scale_bits(). `scales` are those of the 16 lines.
    static __device__ void raise_scales(float *scales, uint32_t bits) {
        const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
        if (c < 2) atomicMax((unsigned *)scales + g + 8 * c, bits);
    }

    // To the lines from `first_line` on of a copy in FORM, from `position` on. `scales` are those of the lane's lines.
    template <Sweep SWEEP, unsigned FORM>
    __device__ void cast(void *copy, int length, int first_line, int position, const float (&scales)[2]) const {
        const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
        UNROLLED for (int line = 0; line < 2; line++) {
            const size_t index = (size_t)(first_line + g + 8 * line) * length + (position + 16 * c);
            float multiplier = inverse_of_scale(scales[line]), v[16];
            rotate(v, line);
            if constexpr (SWEEP == CAST_WITH_DITHER) {
                uint32_t draw = random_bits(FORM, index / 16);
                UNROLLED for (int i = 0; i < 16; i++) v[i] = fmaf(v[i], multiplier, next_dither(&draw));
                multiplier = 1;
            }
            *(uint4 *)((int8_t *)copy + index) = {four_int8(v, multiplier), four_int8(v + 4, multiplier),
                                                  four_int8(v + 8, multiplier), four_int8(v + 12, multiplier)};
        }
    }
};

// Where a warp's Lines belong: those from `first_line` on of x's copy in FORM, from `position` on. It starts loading
// their scales, so the earlier it is made, the less a cast waits.
template <Sweep SWEEP, unsigned FORM>
struct LinesPlace {
    const Tensor &x;
    int first_line, position;
    float scales[2];

    __device__ const Operand &copy() const { return FORM == FORM_BY_ROWS ? x.by_rows : x.by_columns; }

    __device__ LinesPlace(const Tensor &x, int first_line, int position, bool exists = true)
        : x(x), first_line(first_line), position(position), scales() {
        const float *own = copy().scales + first_line + threadIdx.x % WARP / 4;
        if (SWEEP != MEASURE && exists) scales[0] = own[0], scales[1] = own[8];
    }

    __device__ void take(const Lines &lines) const {
        if constexpr (SWEEP == MEASURE) {
            Lines::raise_scales(copy().scales + first_line, lines.scale_bits());
        } else {
            lines.cast<SWEEP, FORM>(copy().data, FORM == FORM_BY_ROWS ? x.columns : x.rows, first_line, position,
                                    scales);
        }
    }
};

// A warp's square of ROTATION rows and columns of a copy by rows. H is its own inverse, so H times the bytes,
// transposed, is the square turned back and transposed. An integer product gives that in the layout of Lines.
struct ByteSquare {
    uint4 bytes[8];
    Floats scales[2];

    __device__ void load_from(const Tensor &x, int top, int left) {
        const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
        // Product i gives lane c the rows 16 c + 2 i and the next.
        UNROLLED for (int i = 0; i < 8; i++) {
            const size_t row = top + g / 2 * 16 + 2 * i + g % 2;
            bytes[i] = *(const uint4 *)((const int8_t *)x.by_rows.data + row * x.columns + left + 16 * c);
        }
        UNROLLED for (int i = 0; i < 2; i++) scales[i] = load(x.by_rows.scales + top + 16 * c + 8 * i) * 0.125f;
    }

    // The 16 columns from 16 * group on.
    __device__ Lines columns(int group) const {
        // Word w of a lane's bytes meets 8 H[16 group + 8 half + g][16 c + 4 w + 0..3].
        constexpr uint32_t NEGATE = 0xfefefefe;
        const int g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
        const uint32_t by_low_bits = 0x01010101 ^ (g & 1 ? 0xfe00fe00 : 0) ^ (g & 2 ? 0xfefe0000 : 0);
        const uint32_t even = by_low_bits ^ (__popc(group & c) % 2 ? NEGATE : 0), odd = even ^ (g & 4 ? NEGATE : 0);
        const uint32_t first_words[] = {even, even, odd, odd}, last_words[] = {even, even ^ NEGATE, odd, odd ^ NEGATE};
        Lines lines;
        UNROLLED for (int i = 0; i < 8; i++) {
            int d[4] = {};
            warp_product_int8(d, first_words, bytes[i].x, bytes[i].y);
            warp_product_int8(d, last_words, bytes[i].z, bytes[i].w);
            const float upper = scales[i / 4][2 * i % 8], lower = scales[i / 4][2 * i % 8 + 1];
            lines.pairs[0][i] = pack_pair((float)d[0] * upper, (float)d[1] * lower);
            lines.pairs[1][i] = pack_pair((float)d[2] * upper, (float)d[3] * lower);
        }
        return lines;
    }
};

// (TALL, ROTATION) in bf16, in shared memory. The block fills it, passes a barrier, and takes it either way or both.
struct RotationTile {
    Packed vectors[TALL][ROTATION / VECTOR];

    // Permuted so that neither way of reading meets a bank conflict.
    __device__ Packed &at(int row, int vector) { return vectors[row][vector ^ (row % 2 + row / 16 % 4 * 2)]; }

    // A warp takes 16 whole rows, and 16 columns of the upper or the lower half.
    static __device__ int first_row() { return threadIdx.x / WARP * 16; }
    static __device__ int first_column() { return threadIdx.x / WARP % 4 * 16; }
    static __device__ int top_of_half() { return threadIdx.x / WARP / 4 * ROTATION; }

    // Vector i of the lane's part of the warp's rows. It is Lines::pairs[i / 2] from 4 (i % 2) on.
    __device__ Packed &in_rows(int i) {
        return at(first_row() + threadIdx.x % WARP / 4 + 8 * (i / 2), 2 * (threadIdx.x % 4) + i % 2);
    }

    __device__ Lines rows() {
        Lines lines;
        UNROLLED for (int i = 0; i < 4; i++) lines.put(i, in_rows(i));
        return lines;
    }

    // A transposed 8 x 8 matrix gives lane 4 g + c its rows 2 c and 2 c + 1. Those of matrix p are the tile's rows
    // 16 c + 2 p and the next.
    __device__ Lines columns() {
        const int lane = threadIdx.x % WARP;
        Lines lines;
        UNROLLED for (int i = 0; i < 4; i++) {
            const int p = 4 * (i % 2) + lane / 8, row = top_of_half() + lane % 8 / 2 * 16 + 2 * p + lane % 2;
            load_matrices<true>(lines.pairs[i / 2] + 4 * (i % 2), &at(row, first_column() / VECTOR + i / 2));
        }
        return lines;
    }

    // The tile lies at (row, column) of x.
    template <Sweep SWEEP>
    __device__ void by_rows(const Tensor &x, int row, int column) {
        if (row + first_row() < x.rows) LinesPlace<SWEEP, FORM_BY_ROWS>(x, row + first_row(), column).take(rows());
    }

    template <Sweep SWEEP>
    __device__ void by_columns(const Tensor &x, int row, int column) {
        if (row + top_of_half() >= x.rows) return;
        LinesPlace<SWEEP, FORM_BY_COLUMNS>(x, column + first_column(), row + top_of_half()).take(columns());
    }
};

// The thread's vectors in a tile that is filled in order: FILL_TURNS of them, FILL_ROWS apart.
constexpr int FILL_ROWS = ROTATING_THREADS * VECTOR / ROTATION, FILL_TURNS = TALL / FILL_ROWS;
DEVICE int fill_row(int turn) { return turn * FILL_ROWS + threadIdx.x / (ROTATION / VECTOR); }
DEVICE int fill_vector() { return threadIdx.x % (ROTATION / VECTOR); }

// Before the sweep that measures.
inline void clear_scales(const Tensor &x, unsigned forms) {
    if (forms & FORM_BY_ROWS) device_zero(x.by_rows.scales, x.rows * sizeof(float), STREAM_COMPUTE);
    if (forms & FORM_BY_COLUMNS) device_zero(x.by_columns.scales, x.columns * sizeof(float), STREAM_COMPUTE);
}
