// The delta rule's output norm and gate. The 16 threads (., y) of a block hold one head of one row.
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

// Blocks stride over tiles, which are one head wide.
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    gated_norm_backward_kernel(bf16 *d_x, Tensor d_qkvz, Tensor again, float *partials, const bf16 *d_out,
                               const bf16 *x, const bf16 *qkvz, Norm norm, DeltaShape shape, int rows) {
    __shared__ Transposer transposer;
    const int heads = shape.value_heads;
    const bool casts = again.ready == FORM_BY_COLUMNS, writes_plain = again.plain && !casts;
    Floats scale = load_scale(norm, threadIdx.x * VECTOR), d_weight = {};
    float multiplier = casts ? e4m3_multiplier(*again.maximum) : 0;
    Maximum of_again, of_d_z;
    for (int tile = blockIdx.x; tile < CEIL_DIV(rows, TILE) * heads; tile += gridDim.x) {
        Square square = {tile / heads * TILE, tile % heads * TILE, rows, heads * TILE};
#pragma unroll 1
        for (int line = 0; line < VECTOR; line++) {
            bool exists = square.row() + line < rows;
            size_t at = square.at(line), z_at = at + z_offset(shape, square.row() + line);
            Packed packed_x = {}, packed_z = {}, packed_d = {};
            if (exists)
                packed_x = load_packed(x + at), packed_z = load_packed(qkvz + z_at), packed_d = load_packed(d_out + at);

            Gated head(packed_x, packed_z, norm.eps);
            if (exists && writes_plain) store(again.plain + at, head.result(scale), of_again);
            if (casts) transposer.put(line, cast_vector(head.result(scale), multiplier));
            Floats d = unpack(packed_d), d_normed = d * head.silu, d_unit = d_normed * scale;
            float along = lane_sum<LANES>(dot(d_unit, head.unit)) / HEAD_SIZE;
            if (!exists) continue;
            store(d_qkvz.plain + z_at, head.unit * scale * d * head.slope, of_d_z);
            store(d_x + at, through_norm(d_unit, head.unit, along, head.inverse));
            add_product(d_weight, d_normed, head.unit);
        }
        if (!casts) continue;
        if (square.is_first()) *again.by_columns.scales = e4m3_scale(*again.maximum);
        __syncthreads();
        transposer.store((uint8_t *)again.by_columns.data, square);
        __syncthreads();
    }
    if (writes_plain) of_again.raise_as_block(again.maximum);
    of_d_z.raise_as_block(d_qkvz.maximum);
    store_column_totals<THREADS>(partials + blockIdx.x * HEAD_SIZE, d_weight, HEAD_SIZE);
}

void gated_norm_forward(Tensor *out, const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = out->rows;
    OpScope scope("gated_norm_forward", 0, 3.0 * rows * delta_value_width(shape) * sizeof(bf16));
    launch(gated_norm_forward_kernel, CEIL_DIV(rows * shape.value_heads, BLOCK_HEADS), dim3(LANES, BLOCK_HEADS), 0,
           to_fill(out), x, qkvz, *norm, shape, rows);
}

void gated_norm_backward(floatX *d_x, Tensor *d_qkvz, Tensor *out_again, const floatX *d_out, const floatX *x,
                         const floatX *qkvz, const Norm *norm, DeltaShape shape) {
    const int rows = d_qkvz->rows;
    bool casts = casts_by_columns_to(out_again, FORMAT_E4M3);
    if (casts) out_again->ready = FORM_BY_COLUMNS;
    double element_bytes = 5.0 * sizeof(bf16) + (casts ? 1 : out_again ? sizeof(bf16) : 0);
    OpScope scope("gated_norm_backward", 0, element_bytes * rows * delta_value_width(shape));
    int blocks = MIN(CEIL_DIV(rows, TILE) * shape.value_heads, usable_sms() * BACKWARD_BLOCKS_PER_SM);
    float *partials = (float *)workspace(blocks * HEAD_SIZE * sizeof(float));
    launch(gated_norm_backward_kernel, blocks, dim3(SIDE, SIDE), 0, d_x, to_fill(d_qkvz),
           casts ? *out_again : to_fill(out_again), partials, d_out, x, qkvz, *norm, shape, rows);
    add_column_sums({norm->gradient, partials, blocks, HEAD_SIZE});
}
