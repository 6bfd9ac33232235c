// Rotations and casts to INT8.
#include "kernels/cuda/common/strips.cuh"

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

template <Sweep SWEEP, typename Tiles>
static __global__ void __launch_bounds__(ROTATING_THREADS, sizeof(Tiles) > 49152 ? 3 : 4) strips_from_plain_kernel(Tensor x) {
    Tiles &tiles = shared_memory<Tiles>();
    tiles.load(x, x.plain);
    tiles.template cast<SWEEP>(x);
}

template <typename Tiles>
static bool try_strips(const Tensor &x) {
    auto joined = x.dithers ? strips_from_plain_kernel<CAST_WITH_DITHER, Tiles> : strips_from_plain_kernel<CAST, Tiles>;
    if (!strips_fit(joined, Tiles::grid(x), sizeof(Tiles))) return false;
    launch(joined, Tiles::grid(x), ROTATING_THREADS, sizeof(Tiles), x);
    return true;
}
static int knob(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

static void cast_from_plain(const Tensor &x, unsigned forms) {
    static int v = knob("XP");
    if (forms == FORM_BY_COLUMNS && (v == 0 ? try_strips<StripTiles<2, 2>>(x) : v == 1 ? try_strips<StripTiles<1, 2>>(x) : v == 2 ? try_strips<StripTiles<3, 1>>(x) : v == 3 ? try_strips<StripTiles<1, 3>>(x) : false)) return;
    const dim3 grid = TilePlace::grid(x.rows, x.columns, TILES * ROTATION);
    launch(from_plain_kernel<MEASURE>, grid, ROTATING_THREADS, 0, x, forms);
    launch(x.dithers ? from_plain_kernel<CAST_WITH_DITHER> : from_plain_kernel<CAST>, grid, ROTATING_THREADS, 0, x, forms);
}

// A ByteSquare's bytes, in shared memory between the sweeps. A lane reads only what it has loaded.
struct HeldSquare {
    uint4 bytes[8][WARP];

    __device__ void start_loading(const Tensor &x, int top, int left) {
        UNROLLED for (int i = 0; i < 8; i++) copy_async<16>(&bytes[i][threadIdx.x % WARP], ByteSquare::source(x, top, left, i), true);
    }

    template <Sweep SWEEP>
    __device__ void sweep(const Tensor &x, int top, int left) const {
        ByteSquare square;
        square.load_scales(x, top);
#pragma unroll 1
        for (int group = 0; group < 4; group++) {
            UNROLLED for (int i = 0; i < 8; i++) square.bytes[i] = bytes[i][threadIdx.x % WARP];
            square.columns(group).finish<SWEEP, FORM_BY_COLUMNS, true>(x, left + 16 * group, top);
        }
    }
};

template <int ACROSS, int SQUARES, int BLOCKS>
static __global__ void __launch_bounds__(ROTATING_THREADS, BLOCKS) from_rows_kernel(Tensor x, bool measures, bool casts) {
    constexpr int WARPS = ROTATING_THREADS / WARP;
    const int warp = threadIdx.x / WARP, left = (blockIdx.y * ACROSS + warp % ACROSS) * ROTATION;
    const int top = (blockIdx.x * (WARPS / ACROSS) + warp / ACROSS) * SQUARES * ROTATION;
    const int count = left < x.columns ? min(SQUARES, (x.rows - top) / ROTATION) : 0;
    HeldSquare *squares = shared_memory<HeldSquare[WARPS][SQUARES]>()[warp];
    for (int s = 0; s < count; s++) squares[s].start_loading(x, top + s * ROTATION, left);
    commit_copies();
    wait_copies();
#pragma unroll 1
    for (int s = 0; measures && s < count; s++) squares[s].sweep<MEASURE>(x, top + s * ROTATION, left);
    if (measures && casts) wait_for_strip();
#pragma unroll 1
    for (int s = 0; casts && s < count; s++) squares[s].sweep<CAST>(x, top + s * ROTATION, left);
}

template <int ACROSS, int SQUARES, int BLOCKS>
static void cast_from_rows(const Tensor &x) {
    constexpr int WARPS = ROTATING_THREADS / WARP;
    constexpr size_t SHARED_BYTES = WARPS * SQUARES * sizeof(HeldSquare);
    auto kernel = from_rows_kernel<ACROSS, SQUARES, BLOCKS>;
    const dim3 grid(CEIL_DIV(x.rows, WARPS / ACROSS * SQUARES * ROTATION), CEIL_DIV(x.columns, ACROSS * ROTATION));
    const bool joined = strips_fit(kernel, grid, SHARED_BYTES);
    if (!joined) launch(kernel, grid, ROTATING_THREADS, SHARED_BYTES, x, true, false);
    launch(kernel, grid, ROTATING_THREADS, SHARED_BYTES, x, joined, true);
}

void cast_int8(const Tensor *x, unsigned forms) {
    const bool plain = x->ready & FORM_PLAIN;
    const int bytes_read = !plain ? 1 : forms == FORM_BY_COLUMNS ? 2 : 4;
    OpScope scope(plain ? "cast_int8" : "cast_int8_weight", 0,
                  (double)elements_of(x) * (bytes_read + __builtin_popcount(forms)));
    clear_scales(*x, forms);
    if (plain) return cast_from_plain(*x, forms);
    static int v = knob("XW");
    (v == 0 ? cast_from_rows<2, 2, 3> : v == 1 ? cast_from_rows<2, 1, 4> : v == 2 ? cast_from_rows<4, 2, 3> : v == 3 ? cast_from_rows<2, 3, 2> : cast_from_rows<1, 2, 3>)(*x);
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
