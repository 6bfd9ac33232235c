// The delta rule's output norm and gate. The 16 threads (., y) of a block hold one head of one row.
#include "kernels/cuda/vectors.cuh"

static constexpr int HEAD_SIZE = 128;  // delta_rule_requirement() allows no other
static constexpr int LANES = HEAD_SIZE / VECTOR;
static constexpr int THREADS = 256, BLOCK_HEADS = THREADS / LANES;
static constexpr int BACKWARD_BLOCKS_PER_SM = 3;

template <bool BACKWARD>
static __global__ void __launch_bounds__(THREADS, BACKWARD ? BACKWARD_BLOCKS_PER_SM : 6)
    gated_norm_kernel(bf16 *d_x, Operand d_qkvz, Operand out, float *partials, const bf16 *d_out, const bf16 *x,
                      const bf16 *qkvz, Norm norm, DeltaShape shape, int rows) {
    unsigned n_heads = rows * shape.value_heads;
    Floats scale = load_scale(norm, threadIdx.x * VECTOR), d_weight = {};
    Maximum of_out, of_d_z;
    for (unsigned first_head = blockIdx.x * BLOCK_HEADS; first_head < n_heads; first_head += gridDim.x * BLOCK_HEADS) {
        unsigned head = first_head + threadIdx.y;
        bool exists = head < n_heads;
        size_t at = (size_t)head * HEAD_SIZE + threadIdx.x * VECTOR;
        size_t z_at = at + (size_t)(head / shape.value_heads + 1) * delta_qkv_width(shape);
        Packed packed_x = {}, packed_z = {}, packed_d = {};
        if (exists) packed_x = load_packed(x + at), packed_z = load_packed(qkvz + z_at);
        if (exists && BACKWARD) packed_d = load_packed(d_out + at);

        Floats unit = unpack(packed_x), z = unpack(packed_z), silu, slope;
        float inverse = inverse_rms(lane_sum<LANES>(dot(unit, unit)), HEAD_SIZE, norm.eps);
        unit = unit * inverse;
        FOR_VECTOR(i) {
            float s = sigmoid(z[i]);
            silu[i] = z[i] * s;
            slope[i] = silu_slope(z[i], s);
        }
        if (exists && out.data) store(out.data + at, unit * scale * silu, of_out);
        if constexpr (!BACKWARD) break;  // its grid covers every head

        Floats d = unpack(packed_d), d_normed = d * silu, d_unit = d_normed * scale;
        float along = lane_sum<LANES>(dot(d_unit, unit)) / HEAD_SIZE;
        if (!exists) continue;
        store(d_qkvz.data + z_at, unit * scale * d * slope, of_d_z);
        store(d_x + at, through_norm(d_unit, unit, along, inverse));
        add_product(d_weight, d_normed, unit);
    }
    of_out.raise_as_block(out.maximum);
    if constexpr (BACKWARD) {
        of_d_z.raise_as_block(d_qkvz.maximum);
        store_column_totals<THREADS>(partials + blockIdx.x * HEAD_SIZE, d_weight, HEAD_SIZE);
    }
}

void gated_norm_forward(const Operand *out, const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape,
                        int rows) {
    OpScope scope("gated_norm_forward", 0, 3.0 * rows * delta_value_width(shape) * sizeof(bf16));
    launch(gated_norm_kernel<false>, CEIL_DIV(rows * shape.value_heads, BLOCK_HEADS), dim3(LANES, BLOCK_HEADS), 0,
           nullptr, to_fill(nullptr), to_fill(out), nullptr, nullptr, x, qkvz, *norm, shape, rows);
}

void gated_norm_backward(floatX *d_x, const Operand *d_qkvz, const Operand *out_again, const floatX *d_out,
                         const floatX *x, const floatX *qkvz, const Norm *norm, DeltaShape shape, int rows) {
    OpScope scope("gated_norm_backward", 0, (out_again ? 6.0 : 5.0) * rows * delta_value_width(shape) * sizeof(bf16));
    int blocks = MIN(CEIL_DIV(rows * shape.value_heads, BLOCK_HEADS), usable_sms() * BACKWARD_BLOCKS_PER_SM);
    float *partials = (float *)workspace(blocks * HEAD_SIZE * sizeof(float));
    launch(gated_norm_kernel<true>, blocks, dim3(LANES, BLOCK_HEADS), 0, d_x, to_fill(d_qkvz), to_fill(out_again),
           partials, d_out, x, qkvz, *norm, shape, rows);
    add_column_sums(HEAD_SIZE, {norm->gradient, partials, blocks});
}
