// The delta rule's output norm and gate. The 16 threads (., y) of a block hold one head of one row.
#include "kernels/cuda/common/strips.cuh"
#include "kernels/cuda/common/transposer.cuh"

static constexpr int HEAD_SIZE = TILE;  // delta_rule_requirement() allows no other
static constexpr int LANES = HEAD_SIZE / VECTOR;
static constexpr int THREADS = 256, BLOCK_HEADS = THREADS / LANES;
static constexpr int BACKWARD_BLOCKS_PER_SM = 3;

// A thread's part of a head. Whole warps make it together.
struct Gated {
    Floats unit, silu, slope;
    float inverse;

    __device__ Gated(Packed packed_x, Packed packed_z, float eps) {
        Floats x = unpack(packed_x), z = unpack(packed_z);
        inverse = inverse_rms(lane_sum<LANES>(dot(x, x)), HEAD_SIZE, eps);
        unit = x * inverse;
        FOR_VECTOR(i) {
            float s = sigmoid(z[i]);
            silu[i] = z[i] * s;
            slope[i] = silu_slope(z[i], s);
        }
    }
    __device__ Packed result(const Floats &scale) const { return pack(unit * scale * silu); }
};

static __device__ size_t z_offset(DeltaShape shape, int row) { return (size_t)(row + 1) * delta_qkv_width(shape); }

static __global__ void __launch_bounds__(THREADS, 6)
    gated_norm_forward_kernel(Tensor out, const bf16 *x, const bf16 *qkvz, Norm norm, DeltaShape shape, int rows) {
    unsigned head = blockIdx.x * BLOCK_HEADS + threadIdx.y, row = head / shape.value_heads;
    size_t at = (size_t)head * HEAD_SIZE + threadIdx.x * VECTOR;
    Packed packed_x = {}, packed_z = {};
    if (row < rows) packed_x = load_packed(x + at), packed_z = load_packed(qkvz + at + z_offset(shape, row));
    Packed result = Gated(packed_x, packed_z, norm.eps).result(load_scale(norm, threadIdx.x * VECTOR));
    Maximum maximum;
    if (row < rows) store(out.plain + at, result, maximum);
    maximum.raise_as_block(out.maximum);
}

// To cast by rows, a block takes a whole row instead.
static constexpr int ROW_VECTORS = 4;  // of a thread
static __global__ void __maxnreg__(64)
    gated_norm_casting_kernel(Tensor out, const bf16 *x, const bf16 *qkvz, Norm norm, DeltaShape shape) {
    const size_t first = (size_t)blockIdx.x * out.columns;
    auto column = [](int v) { return (int)(threadIdx.x + v * blockDim.x) * VECTOR; };
    Packed vectors[ROW_VECTORS] = {}, z[ROW_VECTORS] = {};
    UNROLLED for (int v = 0; v < ROW_VECTORS; v++) {
        if (column(v) >= out.columns) continue;
        vectors[v] = load_packed(x + first + column(v));
        z[v] = load_packed(qkvz + first + column(v) + z_offset(shape, blockIdx.x));
    }
    const Floats scale = load_scale(norm, threadIdx.x % LANES * VECTOR);
    UNROLLED for (int v = 0; v < ROW_VECTORS; v++) {
        vectors[v] = Gated(vectors[v], z[v], norm.eps).result(scale);
        if (column(v) < out.columns && (out.ready & FORM_PLAIN))
            *(Packed *)(out.plain + first + column(v)) = vectors[v];
    }
    cast_row((int8_t *)out.by_rows.data + first, out.by_rows.scales + blockIdx.x, vectors, out.columns, false);
}

// The backward op's arguments, and its work on one vector.
struct Backward {
    bf16 *d_x;
    Tensor d_qkvz, again;
    const bf16 *d_out, *x, *qkvz;
    DeltaShape shape;
    Norm norm;

    struct Sums {
        Floats d_weight;
        Maximum of_d_z;
    };

    // For the vector at `at` of x and at `z_at` of qkvz. Whole warps call it.
    __device__ void store_gradients(Sums &sums, const Gated &head, Packed packed_d, const Floats &scale, size_t at,
                                    size_t z_at, bool exists) const {
        const Floats d = unpack(packed_d), d_normed = d * head.silu, d_unit = d_normed * scale;
        const float along = lane_sum<LANES>(dot(d_unit, head.unit)) / HEAD_SIZE;
        if (!exists) return;
        store(d_qkvz.plain + z_at, head.unit * scale * d * head.slope, sums.of_d_z);
        store(d_x + at, through_norm(d_unit, head.unit, along, head.inverse));
        add_product(sums.d_weight, d_normed, head.unit);
    }
};

// Blocks stride over tiles, which are one head wide.
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    gated_norm_backward_kernel(const __grid_constant__ Backward op, float *partials) {
    __shared__ Transposer transposer;
    const Tensor &again = op.again;
    const int heads = op.shape.value_heads, rows = op.d_qkvz.rows;
    const bool casts = again.ready == FORM_BY_COLUMNS, writes_plain = again.ready == FORM_PLAIN;
    const Floats scale = load_scale(op.norm, threadIdx.x * VECTOR);
    const float multiplier = casts ? e4m3_multiplier(*again.maximum) : 0;
    Backward::Sums sums = {};
    Maximum of_again;
    for (int tile = blockIdx.x; tile < CEIL_DIV(rows, TILE) * heads; tile += gridDim.x) {
        Square square = {tile / heads * TILE, tile % heads * TILE, rows, heads * TILE};
#pragma unroll 1
        for (int line = 0; line < VECTOR; line++) {
            const bool exists = square.row() + line < rows;
            const size_t at = square.at(line), z_at = at + z_offset(op.shape, square.row() + line);
            Packed x = {}, z = {}, d = {};
            if (exists) x = load_packed(op.x + at), z = load_packed(op.qkvz + z_at), d = load_packed(op.d_out + at);
            const Gated head(x, z, op.norm.eps);
            if (exists && writes_plain) store(again.plain + at, head.result(scale), of_again);
            if (casts) transposer.put(line, cast_vector(head.result(scale), multiplier));
            op.store_gradients(sums, head, d, scale, at, z_at, exists);
        }
        if (!casts) continue;
        if (square.is_first()) *again.by_columns.scales = e4m3_scale(*again.maximum);
        __syncthreads();
        transposer.store((uint8_t *)again.by_columns.data, square);
        __syncthreads();
    }
    if (writes_plain) of_again.raise_as_block(again.maximum);
    sums.of_d_z.raise_as_block(op.d_qkvz.maximum);
    store_column_totals<THREADS>(partials + blockIdx.x * HEAD_SIZE, sums.d_weight, HEAD_SIZE);
}

// To cast to INT8, the blocks of a head form a strip. The tiles hold x at first, and each result replaces its own.
using HeadTiles = StripTiles<2, HEAD_SIZE / ROTATION>;
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    gated_norm_rotating_kernel(const __grid_constant__ Backward op, float *partials) {
    HeadTiles &tiles = shared_memory<HeadTiles>();
    const int lane = threadIdx.x % LANES, column = tiles.left() + lane * VECTOR;
    const Floats scale = load_scale(op.norm, lane * VECTOR);
    Backward::Sums sums = {};
    const int first = threadIdx.x / LANES, lines = min(2 * TALL, op.again.rows - tiles.top());
    auto at = [&](int line) { return (size_t)(tiles.top() + line) * op.again.columns + column; };
    auto z_at = [&](int line) { return at(line) + z_offset(op.shape, tiles.top() + line); };
    Packed next_z, next_d;
    auto load_line = [&](int line) {
        next_z = load_packed(op.qkvz + z_at(line));
        next_d = load_packed(op.d_out + at(line));
    };
    load_line(first);
    tiles.load(op.again, op.x);
    __syncthreads();
#pragma unroll 1
    for (int line = first; line < lines; line += BLOCK_HEADS) {
        const Packed z = next_z, d = next_d;
        if (line + BLOCK_HEADS < lines) load_line(line + BLOCK_HEADS);
        Packed &vector = tiles.tiles[line / TALL][lane / 8].at(line % TALL, lane % 8);
        const Gated head(vector, z, op.norm.eps);
        vector = head.result(scale);
        if (op.again.ready & FORM_PLAIN) *(Packed *)(op.again.plain + at(line)) = vector;
        op.store_gradients(sums, head, d, scale, at(line), z_at(line), true);
    }
    tiles.cast(op.again);

    // The tiles' memory is free now, and serves to add up the threads' sums.
    float(&staging)[BLOCK_HEADS][HEAD_SIZE] = shared_memory<float[BLOCK_HEADS][HEAD_SIZE]>();
    __syncthreads();
    store(&staging[0][0] + threadIdx.x * VECTOR, sums.d_weight);
    __syncthreads();
    if (threadIdx.x >= HEAD_SIZE) return;
    float total = 0;
    UNROLLED for (int y = 0; y < BLOCK_HEADS; y++) total += staging[y][threadIdx.x];
    partials[((size_t)blockIdx.y * gridDim.x + blockIdx.x) * HEAD_SIZE + threadIdx.x] = total;
}

void gated_norm_forward(Tensor *out, const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = out->rows;
    const unsigned forms = forms_to_write(out, FORM_BY_ROWS);
    OpScope scope("gated_norm_forward", 0, (2.0 * sizeof(bf16) + bytes_of(forms)) * rows * out->columns);
    if (forms & FORM_BY_ROWS) {
        launch(gated_norm_casting_kernel, rows, ROUND_UP(out->columns / (ROW_VECTORS * VECTOR), WARP), 0,
               to_fill(out, forms), x, qkvz, *norm, shape);
    } else {
        launch(gated_norm_forward_kernel, CEIL_DIV(rows * shape.value_heads, BLOCK_HEADS), dim3(LANES, BLOCK_HEADS), 0,
               to_fill(out), x, qkvz, *norm, shape, rows);
    }
}

void gated_norm_backward(floatX *d_x, Tensor *d_qkvz, Tensor *out_again, const floatX *d_out, const floatX *x,
                         const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = d_qkvz->rows;
    unsigned forms = forms_to_write(out_again, FORM_BY_COLUMNS);
    const dim3 strips = forms & FORM_BY_COLUMNS ? HeadTiles::grid(*out_again) : dim3();
    const bool rotates = (forms & FORM_BY_COLUMNS) && strips_fit(gated_norm_rotating_kernel, strips, sizeof(HeadTiles));
    const bool e4m3 = casts_by_columns_to(out_again, FORMAT_E4M3);  // by the forward op's maximum, which must stay
    if (!rotates && forms) forms = e4m3 ? FORM_BY_COLUMNS : FORM_PLAIN;
    OpScope scope("gated_norm_backward", 0, (5.0 * sizeof(bf16) + bytes_of(forms)) * rows * delta_value_width(shape));
    if (e4m3) out_again->ready = forms;
    const Backward op = {d_x,  to_fill(d_qkvz), e4m3 ? *out_again : to_fill(out_again, forms), d_out, x, qkvz, shape,
                         *norm};

    const int blocks = rotates ? strips.x * strips.y
                               : MIN(CEIL_DIV(rows, TILE) * shape.value_heads, usable_sms() * BACKWARD_BLOCKS_PER_SM);
    float *partials = (float *)workspace(blocks * HEAD_SIZE * sizeof(float));
    if (rotates) {
        clear_scales(op.again, FORM_BY_COLUMNS);
        launch(gated_norm_rotating_kernel, strips, THREADS, sizeof(HeadTiles), op, partials);
    } else {
        launch(gated_norm_backward_kernel, blocks, dim3(SIDE, SIDE), 0, op, partials);
    }
    add_column_sums({norm->gradient, partials, blocks, HEAD_SIZE});
}
