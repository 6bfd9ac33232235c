// The norms of q and k, and RoPE. The threads (., y) of a block hold a head, one vector each. A block takes a few
// neighbouring heads of q or of k, which share a row's angles and are loaded together.
#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 256;
static constexpr int BLOCK_HEADS = 4;
static constexpr int BACKWARD_BLOCKS_PER_SM = 2;

// A thread's part in RoPE: turned = x * cosines + (its partner lane's x) * sines.
struct Rotation {
    Floats cosines, sines;
    int partner;
    bool turns;
};

static __device__ Rotation load_rotation(const float *angles, int rotary_size, bool inverse) {
    int column = threadIdx.x * VECTOR, half = rotary_size / 2, pair = column < half ? column : column - half;
    Rotation rotation = {{}, {}, (column < half ? column + half : pair) / VECTOR, column < rotary_size};
    if (rotation.turns) {
        rotation.cosines = load(angles + pair);
        rotation.sines = load(angles + half + pair) * ((column < half) != inverse ? -1.0f : 1.0f);
    }
    return rotation;
}

template <int LANES>
static __device__ Floats turn(Floats x, const Rotation &rotation) {
    FOR_VECTOR(i) {
        float other = __shfl_sync(~0u, x[i], rotation.partner, LANES);
        if (rotation.turns) x[i] = fmaf(x[i], rotation.cosines[i], other * rotation.sines[i]);
    }
    return x;
}

// A block's heads, and where this thread's vector of the first one lies in a row.
struct Heads {
    Norm norm;
    int count, projected_column, projected_stride, qk_column;
};

static __host__ __device__ int blocks_in_row(AttentionShape shape) {
    return CEIL_DIV(shape.heads, BLOCK_HEADS) + CEIL_DIV(shape.kv_heads, BLOCK_HEADS);
}

static __device__ Heads heads_of_block(int block, AttentionShape shape, const Norm &q_norm, const Norm &k_norm) {
    int first = block * BLOCK_HEADS, column = threadIdx.x * VECTOR, size = shape.head_size;
    int stride = attention_query_stride(shape);
    if (first < shape.heads)
        return {q_norm, shape.heads - first, first * stride + column, stride, first * size + column};
    first -= ROUND_UP(shape.heads, BLOCK_HEADS);
    column += first * size;
    return {k_norm, shape.kv_heads - first, attention_key_column(shape) + column, size, shape.heads * size + column};
}

template <int LANES>
static __global__ void __launch_bounds__(THREADS)
    qk_norm_rope_forward_kernel(bf16 *qk, const bf16 *projected, Norm q_norm, Norm k_norm, const float *rope,
                                const int *positions, AttentionShape shape) {
    const unsigned per_row = blocks_in_row(shape);  // the grid is flat: its y would end at 65,535
    Heads heads = heads_of_block(blockIdx.x % per_row, shape, q_norm, k_norm);
    size_t row = blockIdx.x / per_row * blockDim.y + threadIdx.y;
    projected += row * attention_projected_width(shape) + heads.projected_column;
    qk += row * attention_qk_width(shape) + heads.qk_column;
    Packed packed[BLOCK_HEADS];
    UNROLLED for (int h = 0; h < BLOCK_HEADS; h++) {
        if (h < heads.count) packed[h] = load_packed(projected + h * heads.projected_stride);
    }
    Rotation rotation = load_rotation(rope + (size_t)positions[row] * shape.rotary_size, shape.rotary_size, false);
    Floats scale = heads.norm.weight ? load_scale(heads.norm, threadIdx.x * VECTOR) : Floats{};
    UNROLLED for (int h = 0; h < BLOCK_HEADS; h++) {
        if (h >= heads.count) break;
        Floats x = unpack(packed[h]);
        if (heads.norm.weight) x = x * inverse_rms(lane_sum<LANES>(dot(x, x)), LANES * VECTOR, heads.norm.eps) * scale;
        store(qk + h * LANES * VECTOR, turn<LANES>(x, rotation));
    }
}

// Blocks stride over the rows. `partials` is (gridDim.x, gridDim.y, head size).
template <int LANES>
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    qk_norm_rope_backward_kernel(Tensor d_projected, float *partials, const bf16 *d_qk, const bf16 *projected,
                                 Norm q_norm, Norm k_norm, const float *rope, const int *positions,
                                 AttentionShape shape, int rows) {
    constexpr int HEAD_SIZE = LANES * VECTOR;
    Heads heads = heads_of_block(blockIdx.x, shape, q_norm, k_norm);
    bool has_norm = heads.norm.weight;
    Floats scale = has_norm ? load_scale(heads.norm, threadIdx.x * VECTOR) : Floats{}, d_weight = {};
    Maximum maximum;
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += gridDim.y * blockDim.y) {
        size_t at = (size_t)row * attention_projected_width(shape) + heads.projected_column;
        size_t qk_at = (size_t)row * attention_qk_width(shape) + heads.qk_column;
        int position = positions[row];
        Packed packed_d[BLOCK_HEADS], packed_x[BLOCK_HEADS];
        UNROLLED for (int h = 0; h < BLOCK_HEADS; h++) {
            if (h < heads.count) packed_d[h] = load_packed(d_qk + qk_at + h * HEAD_SIZE);
            if (h < heads.count && has_norm) packed_x[h] = load_packed(projected + at + h * heads.projected_stride);
        }
        Rotation rotation = load_rotation(rope + (size_t)position * shape.rotary_size, shape.rotary_size, true);
        UNROLLED for (int h = 0; h < BLOCK_HEADS; h++) {
            if (h >= heads.count) break;
            Floats d = turn<LANES>(unpack(packed_d[h]), rotation);
            if (has_norm) {
                Floats x = unpack(packed_x[h]), d_unit = d * scale;
                float2 sums = lane_sums<LANES>(dot(x, x), dot(d_unit, x));
                float inverse = inverse_rms(sums.x, HEAD_SIZE, heads.norm.eps), along = sums.y * inverse / HEAD_SIZE;
                add_product(d_weight, d, x * inverse);
                d = through_norm(d_unit, x * inverse, along, inverse);
            }
            store(d_projected.plain + at + h * heads.projected_stride, d, maximum);
        }
    }
    maximum.raise_as_block(d_projected.maximum);
    store_column_totals<THREADS>(partials + (blockIdx.x * gridDim.y + blockIdx.y) * HEAD_SIZE, d_weight, HEAD_SIZE);
}

const char *rope_requirement(AttentionShape shape) { return shape.rotary_size % 16 ? "a multiple of 16" : nullptr; }

template <typename Kernel>
static Kernel kernel_for(AttentionShape shape, Kernel for_64, Kernel for_128, Kernel for_256) {
    return shape.head_size == 64 ? for_64 : shape.head_size == 128 ? for_128 : for_256;
}

// A pack's rows are a multiple of every such block's.
static dim3 block_for(AttentionShape shape) {
    return dim3(shape.head_size / VECTOR, THREADS * VECTOR / shape.head_size);
}

void qk_norm_rope_forward(floatX *qk, const floatX *projected, const Norm *q_norm, const Norm *k_norm,
                          const float *rope, AttentionShape shape, const PackLayout *pack) {
    OpScope scope("qk_norm_rope_forward", 0, 2.0 * pack->rows * attention_qk_width(shape) * sizeof(bf16));
    auto kernel = kernel_for(shape, qk_norm_rope_forward_kernel<8>, qk_norm_rope_forward_kernel<16>,
                             qk_norm_rope_forward_kernel<32>);
    dim3 block = block_for(shape);
    launch(kernel, pack->rows / block.y * blocks_in_row(shape), block, 0, qk, projected, *q_norm, *k_norm, rope,
           pack->positions, shape);
}

void qk_norm_rope_backward(Tensor *d_projected, const floatX *d_qk, const floatX *projected, const Norm *q_norm,
                           const Norm *k_norm, const float *rope, AttentionShape shape, const PackLayout *pack) {
    bool has_norms = q_norm->weight || k_norm->weight;
    OpScope scope("qk_norm_rope_backward", 0,
                  (2.0 + has_norms) * pack->rows * attention_qk_width(shape) * sizeof(bf16));
    auto kernel = kernel_for(shape, qk_norm_rope_backward_kernel<8>, qk_norm_rope_backward_kernel<16>,
                             qk_norm_rope_backward_kernel<32>);
    dim3 block = block_for(shape);
    int q_blocks = CEIL_DIV(shape.heads, BLOCK_HEADS), k_blocks = CEIL_DIV(shape.kv_heads, BLOCK_HEADS);
    int row_blocks = MAX(usable_sms() * BACKWARD_BLOCKS_PER_SM / (q_blocks + k_blocks), 1);
    row_blocks = MIN(row_blocks, pack->rows / (int)block.y);
    size_t partials_per_block = (size_t)row_blocks * shape.head_size;
    float *partials = (float *)workspace((q_blocks + k_blocks) * partials_per_block * sizeof(float));
    launch(kernel, dim3(q_blocks + k_blocks, row_blocks), block, 0, *d_projected, partials, d_qk, projected, *q_norm,
           *k_norm, rope, pack->positions, shape, pack->rows);
    add_column_sums({q_norm->weight ? q_norm->gradient : nullptr, partials, q_blocks * row_blocks, shape.head_size},
                    {k_norm->weight ? k_norm->gradient : nullptr, partials + q_blocks * partials_per_block,
                     k_blocks * row_blocks, shape.head_size});
}
