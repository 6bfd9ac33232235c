// The INT8 product for GPUs without Hopper's instructions. A block computes 128 x 128, and each of its 8 warps 64 x 32.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static constexpr int TILE = 128, LINE_BYTES = 128, STAGES = 3, THREADS = 256;
static constexpr int BAND = 8;  // tiles above one another that start together, and share b in L2

// LINE_BYTES of the sum, for TILE rows of an operand.
struct OperandTile {
    uint4 chunks[TILE][LINE_BYTES / 16];

    DEVICE uint4 *at(int row, int chunk) { return &chunks[row][chunk ^ (row % 8)]; }  // against bank conflicts

    DEVICE void start_loading(const Operand &x, int rows, int k, int first_row, int turn) {
        const int chunk = threadIdx.x % 8, column = turn * LINE_BYTES + chunk * 16;
        UNROLLED for (int i = 0; i < TILE; i += THREADS / 8) {
            const int row = i + threadIdx.x / 8;
            const bool exists = first_row + row < rows && column < k;
            const size_t offset = exists ? (size_t)(first_row + row) * k + column : 0;
            copy_async<16>(at(row, chunk), (const int8_t *)x.data + offset, exists);
        }
    }
};

struct Stages {
    OperandTile a[STAGES], b[STAGES];
};

static __global__ void __launch_bounds__(THREADS, 2)
    int8_product_kernel(bf16 *out, Operand a, Operand b, int m, int n, int k, bool accumulate) {
    Stages &s = shared_memory<Stages>();
    const int top = (blockIdx.z * BAND + blockIdx.x) * TILE, left = blockIdx.y * TILE, turns = CEIL_DIV(k, LINE_BYTES);
    const int lane = threadIdx.x % WARP, warp_top = threadIdx.x / 128 * 64, warp_left = threadIdx.x / WARP % 4 * 32;
    if (top >= m) return;
    auto start_loading = [&](int turn) {
        if (turn < turns) s.a[turn % STAGES].start_loading(a, m, k, top, turn);
        if (turn < turns) s.b[turn % STAGES].start_loading(b, n, k, left, turn);
        commit_copies();
    };
    for (int turn = 0; turn < STAGES - 1; turn++) start_loading(turn);

    int d[4][4][4] = {};
    for (int turn = 0; turn < turns; turn++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        start_loading(turn + STAGES - 1);
        UNROLLED for (int chunk = 0; chunk < LINE_BYTES / 16; chunk += 2) {
            uint32_t left_rows[4][4], right_rows[2][4];  // of 16 rows each: 0-7, 8-15, and the same of the next chunk
            UNROLLED for (int i = 0; i < 4; i++) {
                load_matrices<false>(left_rows[i],
                                     s.a[turn % STAGES].at(warp_top + 16 * i + lane % 16, chunk + lane / 16));
            }
            UNROLLED for (int j = 0; j < 2; j++) {
                load_matrices<false>(right_rows[j],
                                     s.b[turn % STAGES].at(warp_left + 16 * j + lane % 16, chunk + lane / 16));
            }
            UNROLLED for (int i = 0; i < 16; i++) {
                const uint32_t *right = right_rows[i % 4 / 2] + i % 2;
                warp_product_int8(d[i / 4][i % 4], left_rows[i / 4], right[0], right[2]);
            }
        }
    }

    UNROLLED for (int i = 0; i < 32; i++) {
        const int row = top + warp_top + i / 8 * 16 + i % 2 * 8 + lane / 4,
                  column = left + warp_left + i / 2 % 4 * 8 + lane % 4 * 2;
        if (row >= m || column >= n) continue;
        const int *sums = d[i / 8][i / 2 % 4] + i % 2 * 2;
        uint32_t *to = (uint32_t *)(out + (size_t)row * n + column);
        uint32_t pair = pack_pair((float)sums[0] * a.scales[row] * b.scales[column],
                                  (float)sums[1] * a.scales[row] * b.scales[column + 1]);
        if (accumulate) {
            const Floats both = unpack({pair, *to, 0, 0});
            pair = pack_pair(both[0] + both[2], both[1] + both[3]);
        }
        *to = pair;
    }
}

void portable_int8_product(floatX *out, Operand a, Operand b, int m, int n, int k, bool accumulate) {
    launch(int8_product_kernel, dim3(BAND, CEIL_DIV(n, TILE), CEIL_DIV(m, BAND * TILE)), THREADS, sizeof(Stages), out,
           a, b, m, n, k, accumulate);
}
