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

using PlainTiles = StripTiles<2, 2>;

template <Sweep SWEEP>
static __global__ void __launch_bounds__(ROTATING_THREADS, 3) strips_kernel(Tensor x) {
    PlainTiles &tiles = shared_memory<PlainTiles>();
    tiles.load(x, x.plain);
    tiles.cast<SWEEP>(x);
}

void cast_int8(const Tensor *x, unsigned forms) {
    auto in_strips = x->dithers ? strips_kernel<CAST_WITH_DITHER> : strips_kernel<CAST>;
    const bool joined = forms == FORM_BY_COLUMNS && strips_fit(in_strips, PlainTiles::grid(*x), sizeof(PlainTiles));
    OpScope scope("cast_int8", 0, (double)elements_of(x) * ((joined ? 1 : 2) * sizeof(bf16) + bytes_of(forms)));
    clear_scales(*x, forms);
    if (joined) return launch(in_strips, PlainTiles::grid(*x), ROTATING_THREADS, sizeof(PlainTiles), *x);
    for (auto kernel :
         {from_plain_kernel<MEASURE>, x->dithers ? from_plain_kernel<CAST_WITH_DITHER> : from_plain_kernel<CAST>}) {
        launch(kernel, TilePlace::grid(x->rows, x->columns, TILES * ROTATION), ROTATING_THREADS, 0, *x, forms);
    }
}

// A warp takes a ByteSquare, and needs no shared memory.
template <Sweep SWEEP>
static __device__ void sweep_square(const Tensor &x, int top, int left) {
    ByteSquare square;
    square.load_from(x, top, left);
#pragma unroll 1
    for (int group = 0; group < 4; group++) {
        const LinesPlace<SWEEP, FORM_BY_COLUMNS> lines(x, left + 16 * group, top);
        lines.take(square.columns(group));
    }
}

static __host__ __device__ unsigned squares_of(const Tensor &x) { return x.rows / ROTATION * (x.columns / ROTATION); }

struct MeasuredWeights {
    Tensor all[MAX_MEASURED_WEIGHTS];
};

static __global__ void __launch_bounds__(ROTATING_THREADS, 3)
    measure_weights_kernel(const __grid_constant__ MeasuredWeights weights) {
    unsigned square = (blockIdx.x * ROTATING_THREADS + threadIdx.x) / WARP, i = 0;
    for (; square >= squares_of(weights.all[i]); i++) {
        if (i + 1 == MAX_MEASURED_WEIGHTS) return;
        square -= squares_of(weights.all[i]);
    }
    const unsigned across = weights.all[i].columns / ROTATION;
    sweep_square<MEASURE>(weights.all[i], square / across * ROTATION, square % across * ROTATION);
}

void measure_weight_columns(const Tensor *weights, int count) {
    MeasuredWeights measured = {};
    size_t squares = 0;
    for (int i = 0; i < count; i++) measured.all[i] = weights[i], squares += squares_of(weights[i]);
    OpScope scope("measure_weight_columns", 0, (double)squares * ROTATION * ROTATION);
    if (squares > 0)
        launch(measure_weights_kernel, CEIL_DIV(squares * WARP, ROTATING_THREADS), ROTATING_THREADS, 0, measured);
}

static constexpr int SQUARES_ACROSS = 4;  // in a block, which has two such rows

static __global__ void __launch_bounds__(ROTATING_THREADS, 2) cast_weight_kernel(Tensor x) {
    const TilePlace place(CAST, SQUARES_ACROSS * ROTATION);
    const int warp = threadIdx.x / WARP;
    const int top = place.row + warp / SQUARES_ACROSS * ROTATION,
              left = place.column + warp % SQUARES_ACROSS * ROTATION;
    if (top < x.rows && left < x.columns) sweep_square<CAST>(x, top, left);
}

void cast_weight_columns(const Tensor *x) {
    OpScope scope("cast_weight_columns", 0, 2.0 * elements_of(x));
    launch(cast_weight_kernel, TilePlace::grid(x->rows, x->columns, SQUARES_ACROSS * ROTATION), ROTATING_THREADS, 0,
           *x);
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
