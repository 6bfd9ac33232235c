// Products of any size and alignment, in tiles of 64 x 64, with the instructions of sm_80. They are the experts' on
// GPUs other than Hopper, and on every GPU those of the experts' adapters and of the router, which memory bounds.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/cuda/matmul/own_products.cuh"

static constexpr int TILE = 64, LINE_BYTES = 128, STAGES = 3, THREADS = 4 * WARP;  // a warp has a quarter of the tile
static_assert(EXPERT_ROW_MULTIPLE % TILE == 0, "no tile of sorted rows spans two experts");

// An operand as it lies. Its lines run along the sum, or across it if the operand is STRIDED, which only bf16 can be.
struct Matrix {
    const char *data;
    const float *scales;
    int lines, line_bytes;

    DEVICE Matrix part(size_t first_line, int count) const {
        return {data + first_line * line_bytes, scales + (scales ? first_line : 0), count, line_bytes};
    }
};

// LINE_BYTES of the sum, for TILE rows or columns of the result.
template <bool STRIDED>
struct Panel {
    uint4 chunks[TILE][LINE_BYTES / 16];

    DEVICE uint4 *at(int line, int chunk) { return &chunks[line][chunk ^ (line % 8)]; }  // against bank conflicts

    DEVICE void start_loading(const Matrix &x, int first, int turn) {
        const int chunk = threadIdx.x % 8, byte = (STRIDED ? first * 2 : turn * LINE_BYTES) + chunk * 16;
        const bool aligned = ((size_t)x.data | x.line_bytes) % 16 == 0;
        UNROLLED for (int i = 0; i < TILE; i += THREADS / 8) {
            const int own = i + threadIdx.x / 8, line = (STRIDED ? turn * TILE : first) + own;
            const int bytes = line < x.lines ? x.line_bytes - byte : 0;
            const char *from = x.data + (bytes > 0 ? (size_t)line * x.line_bytes + byte : 0);
            if (aligned) {
                copy_async<16>(at(own, chunk), from, bytes > 0);
            } else {
                *(Elements<bf16> *)at(own, chunk) = load_elements<false>((const bf16 *)from, max(bytes, 0) / 2);
            }
        }
    }

    // 16 rows or columns from `first` on, at a step of 32 bytes: 0-7 and 8-15, then the same of the step's second half.
    DEVICE void load(uint32_t *fragment, int first, int step) {
        const int lane = threadIdx.x % WARP;
        load_matrices<STRIDED>(fragment, STRIDED ? at(16 * step + lane / 16 * 8 + lane % 8, first / 8 + lane / 8 % 2)
                                                 : at(first + lane % 16, 2 * step + lane / 16));
    }
};

// Calls finish(row, column, sum) for each element of the tile at (top, left) that a b has.
template <typename Sum, bool A_STRIDED, bool B_STRIDED, typename Finish>
DEVICE void multiply_tile(const Matrix &a, const Matrix &b, int top, int left, Finish finish) {
    __shared__ Panel<A_STRIDED> a_panels[STAGES];
    __shared__ Panel<B_STRIDED> b_panels[STAGES];
    const int turns = A_STRIDED ? CEIL_DIV(a.lines, TILE) : CEIL_DIV(a.line_bytes, LINE_BYTES);
    const int m = A_STRIDED ? a.line_bytes / 2 : a.lines, n = B_STRIDED ? b.line_bytes / 2 : b.lines;
    const int lane = threadIdx.x % WARP, warp_top = threadIdx.x / 64 * 32, warp_left = threadIdx.x / WARP % 2 * 32;
    auto start_loading = [&](int turn) {
        if (turn < turns) a_panels[turn % STAGES].start_loading(a, top, turn);
        if (turn < turns) b_panels[turn % STAGES].start_loading(b, left, turn);
        commit_copies();
    };
    for (int turn = 0; turn < STAGES - 1; turn++) start_loading(turn);

    Sum d[2][4][4] = {};
    for (int turn = 0; turn < turns; turn++) {
        wait_copies<STAGES - 2>();
        __syncthreads();
        start_loading(turn + STAGES - 1);
        if (top + warp_top >= m || left + warp_left >= n) continue;
        UNROLLED for (int step = 0; step < LINE_BYTES / 32; step++) {
            uint32_t rows[2][4], columns[2][4];
            UNROLLED for (int i = 0; i < 2; i++) {
                a_panels[turn % STAGES].load(rows[i], warp_top + 16 * i, step);
                b_panels[turn % STAGES].load(columns[i], warp_left + 16 * i, step);
            }
            UNROLLED for (int i = 0; i < 8; i++) {
                const uint32_t *right = columns[i % 4 / 2] + i % 2;
                if constexpr (std::is_same_v<Sum, int>) {
                    warp_product_int8(d[i / 4][i % 4], rows[i / 4], right[0], right[2]);
                } else {
                    warp_product(d[i / 4][i % 4], rows[i / 4], right[0], right[2]);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < 32; i++) {
        const int row = top + warp_top + i / 16 * 16 + i / 2 % 2 * 8 + lane / 4;
        const int column = left + warp_left + i / 4 % 4 * 8 + lane % 4 * 2 + i % 2;
        if (row < m && column < n) finish(row, column, d[i / 16][i / 4 % 4][i % 4]);
    }
}

DEVICE void store_or_add(bf16 *to, float product, bool accumulate) {
    const bf16 rounded = bf16_nearest(product);
    *to = accumulate ? bf16_nearest(bf16_to_float(*to) + bf16_to_float(rounded)) : rounded;
}

// PRODUCT_FORWARD and PRODUCT_D_INPUT. b is the first expert's matrix.
template <typename Sum, bool B_STRIDED>
static __global__ void __launch_bounds__(THREADS, 4)
    sorted_rows_kernel(bf16 *out, Matrix a, Matrix b, int n, bool accumulate, Experts experts) {
    const int top = blockIdx.x / CEIL_DIV(n, TILE) * TILE, left = blockIdx.x % CEIL_DIV(n, TILE) * TILE;
    if (top >= experts.first_row[experts.count]) return;
    int expert = 0;  // the last one that starts at `top` or before
    for (int step = MAX_EXPERTS / 2; step > 0; step /= 2) {
        if (expert + step < experts.count && experts.first_row[expert + step] <= top) expert += step;
    }
    b = b.part((size_t)expert * b.lines, b.lines);
    multiply_tile<Sum, false, B_STRIDED>(a, b, top, left, [&](int row, int column, Sum sum) {
        const float product = std::is_same_v<Sum, int> ? (float)sum * a.scales[row] * b.scales[column] : sum;
        store_or_add(out + (size_t)row * n + column, product, accumulate);
    });
}

static __global__ void __launch_bounds__(THREADS, 4)
    d_weight_kernel(bf16 *out, Matrix a, Matrix b, int m, int n, bool accumulate, Experts experts) {
    const int top = blockIdx.x / CEIL_DIV(n, TILE) * TILE, left = blockIdx.x % CEIL_DIV(n, TILE) * TILE;
    const int first = experts.first_row[blockIdx.y], rows = experts.first_row[blockIdx.y + 1] - first;
    multiply_tile<float, true, true>(
        a.part(first, rows), b.part(first, rows), top, left, [&](int row, int column, float sum) {
            store_or_add(out + ((size_t)blockIdx.y * m + row) * n + column, sum, accumulate);
        });
}

static __global__ void __launch_bounds__(THREADS, 4) fp32_kernel(float *out, Matrix a, Matrix b) {
    const int n = b.lines, top = blockIdx.x / CEIL_DIV(n, TILE) * TILE, left = blockIdx.x % CEIL_DIV(n, TILE) * TILE;
    multiply_tile<float, false, false>(a, b, top, left,
                                       [&](int row, int column, float sum) { out[(size_t)row * n + column] = sum; });
}

static Matrix matrix_of(Operand x, int across, int k, bool strided) {
    const int element_bytes = x.format == FORMAT_FLOATX ? sizeof(bf16) : 1;
    return {(const char *)x.data, x.scales, strided ? k : across, (strided ? across : k) * element_bytes};
}

static int tiles_in(int m, int n) { return CEIL_DIV(m, TILE) * CEIL_DIV(n, TILE); }

void portable_grouped_product(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction,
                              bool accumulate, Experts experts) {
    const bool plain = a.format == FORMAT_FLOATX, b_strided = plain && direction != PRODUCT_FORWARD;
    const Matrix left = matrix_of(a, m, k, direction == PRODUCT_D_WEIGHT), right = matrix_of(b, n, k, b_strided);
    if (direction == PRODUCT_D_WEIGHT) {
        launch(d_weight_kernel, dim3(tiles_in(m, n), experts.count), THREADS, 0, out, left, right, m, n, accumulate,
               experts);
    } else {
        auto kernel = !plain      ? sorted_rows_kernel<int, false>
                      : b_strided ? sorted_rows_kernel<float, true>
                                  : sorted_rows_kernel<float, false>;
        launch(kernel, tiles_in(m, n), THREADS, 0, out, left, right, n, accumulate, experts);
    }
}

void multiply_into_fp32(float *out, const floatX *a, const floatX *b, int m, int n, int k) {
    OpScope scope("router_logits", 2.0 * m * n * k, 0);
    const int line_bytes = k * (int)sizeof(bf16);
    launch(fp32_kernel, tiles_in(m, n), THREADS, 0, out, Matrix{(const char *)a, nullptr, m, line_bytes},
           Matrix{(const char *)b, nullptr, n, line_bytes});
}
