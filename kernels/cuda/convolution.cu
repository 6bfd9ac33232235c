// The causal convolution with SiLU and the L2 norms of q and k. A thread walks down one segment of the rows with a
// vector of channels, holding its weights and the last four rows in registers; 16 lanes make a head. All blocks run
// at once. Segments ignore where examples begin: a tap counts only if the row's position reaches back that far.
#include "kernels/cuda/vectors.cuh"

static constexpr int LANES = 128 / VECTOR;  // delta_rule_requirement() allows no other head size
static constexpr int TAPS = CONVOLUTION_WIDTH;
static constexpr int THREADS = 128;
static constexpr int FORWARD_BLOCKS_PER_SM = 4, BACKWARD_BLOCKS_PER_SM = 3;
static constexpr int QUEUE_ROWS = 8;

static_assert(TAPS == 4, "a channel's weights are a float4, and a turn's positions an int4");

// A thread's own queue of its vector of the coming rows. Asynchronous copies keep them in flight without registers.
struct RowQueue {
    Packed (*slots)[THREADS];  // QUEUE_ROWS of them, in shared memory
    const bf16 *column;
    int stride, end;

    __device__ void request(int row) const {
        if (row >= end) return;
        auto slot = (uint32_t)__cvta_generic_to_shared(&slots[(unsigned)row % QUEUE_ROWS][threadIdx.x]);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(slot), "l"(column + (size_t)row * stride)
                     : "memory");
    }
    __device__ Floats take(int row) const { return unpack(slots[(unsigned)row % QUEUE_ROWS][threadIdx.x]); }
};

template <typename... Queues>
static __device__ void request_row(int row, const Queues &...queues) {
    (queues.request(row), ...);
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for `row`, and gives the slot of the row before it to the first row not yet requested.
template <typename... Queues>
static __device__ void advance_to(int row, const Queues &...queues) {
    request_row(row + QUEUE_ROWS - 1, queues...);
    asm volatile("cp.async.wait_group %0;" ::"n"(QUEUE_ROWS - 1) : "memory");
}

// Loops take TAPS rows a turn, so that row r's place in the window, r % TAPS, is known at compile time.
struct Window {
    Floats weights[TAPS];  // by how many rows back the tap reaches
    Floats inputs[TAPS];

    __device__ Window(const float *weight, const bf16 *column, int stride, int first_row) {
        FOR_VECTOR(i) {
            float4 w = ((const float4 *)weight)[i];
            weights[3][i] = w.x, weights[2][i] = w.y, weights[1][i] = w.z, weights[0][i] = w.w;
        }
        UNROLLED for (int back = 1; back < TAPS; back++) {
            inputs[TAPS - back] = first_row > 0 ? load(column + (size_t)(first_row - back) * stride) : Floats{};
        }
    }

    __device__ Floats convolve(int place, int position) const {
        Floats sum = weights[0] * inputs[place];
        UNROLLED for (int back = 1; back < TAPS; back++) {
            if (back <= position) add_product(sum, weights[back], inputs[(place - back + TAPS) % TAPS]);
        }
        return sum;
    }
};

static __device__ float inverse_length(const Floats &c) { return rsqrtf(lane_sum<LANES>(dot(c, c)) + L2_NORM_EPS); }

static __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS_PER_SM)
    convolution_forward_kernel(bf16 *qkv, const bf16 *qkvz, const float *weight, const int *positions, DeltaShape shape,
                               int rows, int segment_rows) {
    __shared__ Packed slots[QUEUE_ROWS][THREADS];
    int column = (blockIdx.x * THREADS + threadIdx.x) * VECTOR, width = delta_qkv_width(shape);
    if (column >= width) return;
    bool normalized = column < 2 * delta_key_width(shape);  // an even number of heads, so whole warps agree
    int begin = blockIdx.y * segment_rows, end = min(begin + segment_rows, rows);

    RowQueue inputs = {slots, qkvz + column, delta_qkvz_width(shape), end};
    for (int row = begin; row < begin + QUEUE_ROWS - 1; row++) request_row(row, inputs);
    Window window(weight + column * TAPS, inputs.column, inputs.stride, begin);
    int4 next = *(const int4 *)(positions + begin);
    for (int first_row = begin; first_row < end; first_row += TAPS) {
        int position[TAPS] = {next.x, next.y, next.z, next.w};
        if (first_row + TAPS < end) next = *(const int4 *)(positions + first_row + TAPS);
        UNROLLED for (int place = 0; place < TAPS; place++) {
            int row = first_row + place;
            advance_to(row, inputs);
            window.inputs[place] = inputs.take(row);
            Floats c = window.convolve(place, position[place]);
            FOR_VECTOR(i) c[i] *= sigmoid(c[i]);
            if (normalized) c = c * inverse_length(c);
            store(qkv + (size_t)row * width + column, c);
        }
    }
}

// The gradient of the convolution's sum, given that of its result.
static __device__ Floats through_activation(Floats d, const Floats &sum, bool normalized) {
    Floats c, slope;
    FOR_VECTOR(i) {
        float s = sigmoid(sum[i]);
        c[i] = sum[i] * s;
        slope[i] = fmaf(c[i], 1 - s, s);
    }
    if (normalized) {
        float inverse = inverse_length(c), along = lane_sum<LANES>(dot(d, c)) * inverse * inverse;
        d = through_norm(d, c, along, inverse);
    }
    return d * slope;
}

// Each row hands its gradient back to the rows that it read, so a row is complete three rows later, and a segment
// runs one turn past its end. `partials` is (segments, qkv width, TAPS), or NULL.
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    convolution_backward_kernel(Operand d_qkvz, float *partials, const bf16 *d_qkv, const bf16 *qkvz,
                                const float *weight, const int *positions, DeltaShape shape, int rows,
                                int segment_rows) {
    __shared__ Packed slots[2][QUEUE_ROWS][THREADS];
    int column = (blockIdx.x * THREADS + threadIdx.x) * VECTOR, width = delta_qkv_width(shape);
    if (column >= width) return;
    bool normalized = column < 2 * delta_key_width(shape);
    int begin = blockIdx.y * segment_rows, end = min(begin + segment_rows, rows), last = min(end + TAPS, rows);

    RowQueue inputs = {slots[0], qkvz + column, delta_qkvz_width(shape), last};
    RowQueue gradients = {slots[1], d_qkv + column, width, last};
    for (int row = begin; row < begin + QUEUE_ROWS - 1; row++) request_row(row, inputs, gradients);
    Window window(weight + column * TAPS, inputs.column, inputs.stride, begin);
    Floats d_weights[TAPS] = {}, d_inputs[TAPS] = {};
    Maximum maximum;
    auto store_row = [&](int row, const Floats &d) {
        store(d_qkvz.data + (size_t)row * inputs.stride + column, d, maximum);
    };

    int4 next = *(const int4 *)(positions + begin);
    for (int first_row = begin; first_row < last; first_row += TAPS) {
        int position[TAPS] = {next.x, next.y, next.z, next.w};
        if (first_row + TAPS < last) next = *(const int4 *)(positions + first_row + TAPS);
        UNROLLED for (int place = 0; place < TAPS; place++) {
            int row = first_row + place, oldest = row - (TAPS - 1);
            advance_to(row, inputs, gradients);
            window.inputs[place] = inputs.take(row);
            Floats d = through_activation(gradients.take(row), window.convolve(place, position[place]), normalized);
            d_inputs[place] = window.weights[0] * d;
            UNROLLED for (int back = 0; back < TAPS; back++) {
                int source = (place - back + TAPS) % TAPS;
                bool counts = back == 0 || back <= position[place];
                if (counts && back > 0) add_product(d_inputs[source], window.weights[back], d);
                if (counts && first_row < end) add_product(d_weights[back], window.inputs[source], d);
            }
            if (oldest >= begin && oldest < end) store_row(oldest, d_inputs[(place + 1) % TAPS]);
        }
    }
    if (end == rows) {
        UNROLLED for (int place = 1; place < TAPS; place++) store_row(rows - TAPS + place, d_inputs[place]);
    }
    maximum.raise(d_qkvz.maximum);
    if (!partials) return;
    float4 *out = (float4 *)partials + (size_t)blockIdx.y * width + column;
    FOR_VECTOR(i) out[i] = {d_weights[3][i], d_weights[2][i], d_weights[1][i], d_weights[0][i]};
}

struct Segments {
    dim3 grid;
    int rows;  // of each but the last; a multiple of TAPS
};

static Segments cut_into_segments(DeltaShape shape, int rows, int blocks_per_sm) {
    int column_blocks = CEIL_DIV(delta_qkv_width(shape), THREADS * VECTOR);
    int most = MAX(usable_sms() * blocks_per_sm / column_blocks, 1);
    int segment_rows = MAX(ROUND_UP(CEIL_DIV(rows, most), TAPS), 4 * TAPS);
    return {dim3(column_blocks, CEIL_DIV(rows, segment_rows)), segment_rows};
}

void convolution_forward(floatX *qkv, const floatX *qkvz, const float *weight, DeltaShape shape,
                         const PackLayout *pack) {
    OpScope scope("convolution_forward", 0, 2.0 * pack->rows * delta_qkv_width(shape) * sizeof(bf16));
    Segments segments = cut_into_segments(shape, pack->rows, FORWARD_BLOCKS_PER_SM);
    launch(convolution_forward_kernel, segments.grid, THREADS, 0, qkv, qkvz, weight, pack->positions, shape, pack->rows,
           segments.rows);
}

void convolution_backward(const Operand *d_qkvz, float *d_weight, const floatX *d_qkv, const floatX *qkvz,
                          const float *weight, DeltaShape shape, const PackLayout *pack) {
    OpScope scope("convolution_backward", 0, 3.0 * pack->rows * delta_qkv_width(shape) * sizeof(bf16));
    Segments segments = cut_into_segments(shape, pack->rows, BACKWARD_BLOCKS_PER_SM);
    int n_weights = delta_qkv_width(shape) * TAPS, n_segments = segments.grid.y;
    float *partials = d_weight ? (float *)workspace((size_t)n_segments * n_weights * sizeof(float)) : nullptr;
    launch(convolution_backward_kernel, segments.grid, THREADS, 0, *d_qkvz, partials, d_qkv, qkvz, weight,
           pack->positions, shape, pack->rows, segments.rows);
    add_column_sums(n_weights, {d_weight, partials, n_segments});
}
