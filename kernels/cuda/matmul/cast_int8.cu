// Rotations and casts to INT8.
#include "kernels/cuda/common/rotation.cuh"

static constexpr int ROW_VECTORS = 4;  // of a thread
static_assert(1024 * ROW_VECTORS * VECTOR == INT8_WIDEST_ROW);

// One block a row, from the last, which the op before has left in L2. Two blocks of the 27B's widest row fit an SM.
static __global__ void __maxnreg__(56)
    cast_rows_kernel(int8_t *out, float *scales, const bf16 *x, Stretch stretch, size_t last_row, bool known) {
    const size_t row = last_row - blockIdx.x, begin = MAX(row * stretch.columns, stretch.first);
    const int count = (int)(MIN((row + 1) * stretch.columns, stretch.first + stretch.count) - begin);
    Packed vectors[ROW_VECTORS] = {};
    UNROLLED for (int v = 0; v < ROW_VECTORS; v++) {
        const int column = (threadIdx.x + v * blockDim.x) * VECTOR;
        if (column < count) vectors[v] = load_packed(x + (begin - stretch.first) + column);
    }
    cast_row(out ? out + (begin - stretch.first) : nullptr, scales + row, vectors, count, known);
}

void cast_int8_rows(int8_t *out, float *scales, const floatX *x, Stretch stretch, bool scales_are_known) {
    OpScope scope("cast_int8_rows", 0, (double)stretch.count * (sizeof(bf16) + (out != nullptr)));
    const size_t first_row = stretch.first / stretch.columns,
                 last_row = (stretch.first + stretch.count - 1) / stretch.columns;
    launch(cast_rows_kernel, last_row - first_row + 1, ROUND_UP(stretch.columns / (ROW_VECTORS * VECTOR), WARP), 0, out,
           scales, x, stretch, last_row, scales_are_known);
}

static constexpr int TILES = 2;  // of a block, side by side

template <Sweep SWEEP>
static __global__ void __launch_bounds__(ROTATING_THREADS, SWEEP == MEASURE ? 6 : 4)
    from_plain_kernel(Tensor x, unsigned forms) {
    __shared__ RotationTile tiles[TILES];
    const TilePlace place(SWEEP, TILES * ROTATION);
    if (place.row >= x.rows) return;
    UNROLLED for (int i = 0; i < TILES * FILL_TURNS; i++) {
        const int row = place.row + fill_row(i / TILES),
                  column = place.column + i % TILES * ROTATION + fill_vector() * VECTOR;
        const bool exists = row < x.rows && column < x.columns;
        copy_async<16>(&tiles[i % TILES].at(fill_row(i / TILES), fill_vector()),
                       x.plain + (exists ? (size_t)row * x.columns + column : 0), exists);
    }
    commit_copies();
    wait_copies();
    __syncthreads();
    UNROLLED for (int t = 0; t < TILES; t++) {
        const int column = place.column + t * ROTATION;
        if (column >= x.columns) break;
        if (forms & FORM_BY_ROWS) tiles[t].by_rows<SWEEP>(x, place.row, column);
        if (forms & FORM_BY_COLUMNS) tiles[t].by_columns<SWEEP>(x, place.row, column);
    }
}

// A warp takes a square of ROTATION rows and columns, and needs no shared memory. H is its own inverse, so H times the
// bytes, transposed, is the square turned back and transposed. An integer product gives that in the layout of Lines.
static constexpr int SQUARES_ACROSS = 4;  // in a block, which has two such rows

template <Sweep SWEEP>
static __global__ void __launch_bounds__(ROTATING_THREADS, SWEEP == MEASURE ? 3 : 2)
    from_rows_kernel(Tensor x, unsigned) {
    const TilePlace place(SWEEP, SQUARES_ACROSS * ROTATION);
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, c = threadIdx.x % 4;
    const int top = place.row + warp / SQUARES_ACROSS * ROTATION,
              left = place.column + warp % SQUARES_ACROSS * ROTATION;
    if (top >= x.rows || left >= x.columns) return;
    // Product i gives lane c the rows 16 c + 2 i and the next.
    uint4 bytes[8];
    UNROLLED for (int i = 0; i < 8; i++) {
        const size_t row = top + g / 2 * 16 + 2 * i + g % 2;
        bytes[i] = *(const uint4 *)((const int8_t *)x.by_rows.data + row * x.columns + left + 16 * c);
    }
    const Floats scales[] = {load(x.by_rows.scales + top + 16 * c) * 0.125f,
                             load(x.by_rows.scales + top + 16 * c + 8) * 0.125f};

    // Word w of a lane's bytes meets 8 H[16 group + 8 half + g][16 c + 4 w + 0..3].
    constexpr uint32_t NEGATE = 0xfefefefe;
    const uint32_t by_low_bits = 0x01010101 ^ (g & 1 ? 0xfe00fe00 : 0) ^ (g & 2 ? 0xfefe0000 : 0);
    UNROLLED for (int group = 0; group < 4; group++) {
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
        lines.finish<SWEEP, FORM_BY_COLUMNS>(x, left + 16 * group, top);
    }
}

void cast_int8(const Tensor *x, unsigned forms) {
    const bool plain = x->ready & FORM_PLAIN;
    OpScope scope(plain ? "cast_int8" : "cast_int8_weight", 0,
                  (double)elements_of(x) * ((plain ? 4 : 2) + __builtin_popcount(forms)));
    clear_scales(*x, forms);
    const dim3 grid = TilePlace::grid(x->rows, x->columns, (plain ? TILES : SQUARES_ACROSS) * ROTATION);
    auto cast = !plain       ? from_rows_kernel<CAST>
                : x->dithers ? from_plain_kernel<CAST_WITH_DITHER>
                             : from_plain_kernel<CAST>;
    launch(plain ? from_plain_kernel<MEASURE> : from_rows_kernel<MEASURE>, grid, ROTATING_THREADS, 0, *x, forms);
    launch(cast, grid, ROTATING_THREADS, 0, *x, forms);
}

static __global__ void largest_kernel(float *out, const float *pieces, int n_pieces, size_t n) {
    const size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    uint32_t largest = 0;
    for (int p = 0; p < n_pieces; p++) largest = max(largest, magnitude_bits(pieces[p * n + i]));
    out[i] = __uint_as_float(largest);
}

void largest_of_pieces(float *out, const float *pieces, int n_pieces, size_t n, Stream stream) {
    OpScope scope("largest_of_pieces", 0, (n_pieces + 1.0) * n * sizeof(float), stream);
    launch_on(stream, largest_kernel, CEIL_DIV(n, 256), 256, 0, out, pieces, n_pieces, n);
}
