// The causal convolution with SiLU and the L2 norms of q and k. A thread walks down one segment of the rows with a
// vector of channels, holding its weights and the last four rows in registers; 16 lanes make a head. All blocks run
// at once. Segments ignore where examples begin: a tap counts only if the row's position reaches back that far.
// The lanes of a value head have no norm to take, so they also take that head's gates.
#include "kernels/cuda/delta_rule/delta_gates.cuh"

static constexpr int LANES = 128 / VECTOR;  // delta_rule_requirement() allows no other head size
static constexpr int TAPS = CONVOLUTION_WIDTH;
static constexpr int THREADS = 128;
static constexpr int FORWARD_BLOCKS_PER_SM = 5, BACKWARD_BLOCKS_PER_SM = 2;
static constexpr int QUEUE_TURNS = 3;

static_assert(TAPS == 4, "a channel's weights are a float4, and a turn's positions an int4");

// A thread's own queue of its vector of the coming rows. Asynchronous copies keep them in flight without registers.
struct RowQueue {
    using Slots = Packed[QUEUE_TURNS][TAPS][THREADS];
    Slots &slots;  // in shared memory
    const bf16 *next;
    int stride;

    __device__ void request(int slot) {
        UNROLLED for (int place = 0; place < TAPS; place++, next += stride) {
            auto to = (uint32_t)__cvta_generic_to_shared(&slots[slot][place][threadIdx.x]);
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(next) : "memory");
        }
    }
    __device__ Floats take(int slot, int place) const { return unpack(slots[slot][place][threadIdx.x]); }
};

// Calls turn(first_row, slot, positions) for each TAPS rows of [begin, end), once the queues hold them in that slot.
template <typename Turn, typename... Queues>
static __device__ void walk(int begin, int end, const int *positions, Turn turn, Queues &...queues) {
    auto request = [&](int first_row, int slot) {
        if (first_row < end) (queues.request(slot), ...);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    UNROLLED for (int slot = 0; slot < QUEUE_TURNS - 1; slot++) request(begin + slot * TAPS, slot);
    int4 next = *(const int4 *)(positions + begin);
    for (int first_row = begin, slot = 0, idle = QUEUE_TURNS - 1; first_row < end; first_row += TAPS) {
        int position[TAPS] = {next.x, next.y, next.z, next.w};
        if (first_row + TAPS < end) next = *(const int4 *)(positions + first_row + TAPS);
        request(first_row + (QUEUE_TURNS - 1) * TAPS, idle);
        asm volatile("cp.async.wait_group %0;" ::"n"(QUEUE_TURNS - 1) : "memory");
        turn(first_row, slot, position);
        idle = slot, slot = slot + 1 == QUEUE_TURNS ? 0 : slot + 1;
    }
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

// What a thread takes. q and k together have an even number of heads, so whole warps agree on is_value().
struct Strip {
    DeltaShape shape;
    int column, begin, end, rows;

    __device__ Strip(DeltaShape shape, int rows, int segment_rows)
        : shape(shape),
          column((blockIdx.x * THREADS + threadIdx.x) * VECTOR),
          begin(blockIdx.y * segment_rows),
          end(min(begin + segment_rows, rows)),
          rows(rows) {}
    __device__ bool exists() const { return column < delta_qkv_width(shape); }
    __device__ bool is_value() const { return column >= 2 * delta_key_width(shape); }
    __device__ int value_head() const { return column / (LANES * VECTOR) - 2 * shape.key_heads; }
    __device__ size_t first(int stride) const { return (size_t)begin * stride + column; }
};

template <bool NORMALIZED>
static __device__ void convolve_strip(bf16 *qkv, const bf16 *qkvz, const float *weight, const int *positions,
                                      const Strip &strip, RowQueue::Slots &slots) {
    int width = delta_qkv_width(strip.shape), stride = delta_qkvz_width(strip.shape);
    RowQueue inputs = {slots, qkvz + strip.first(stride), stride};
    Window window(weight + strip.column * TAPS, qkvz + strip.column, stride, strip.begin);
    bf16 *out = qkv + strip.first(width);
    auto turn = [&](int, int slot, const int *position) {
        UNROLLED for (int place = 0; place < TAPS; place++, out += width) {
            window.inputs[place] = inputs.take(slot, place);
            Floats c = window.convolve(place, position[place]);
            FOR_VECTOR(i) c[i] *= sigmoid(c[i]);
            if (NORMALIZED) c = c * rsqrtf(lane_sum<LANES>(dot(c, c)) + L2_NORM_EPS);
            store(out, c);
        }
    };
    walk(strip.begin, strip.end, positions, turn, inputs);
}

static __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS_PER_SM)
    convolution_forward_kernel(bf16 *qkv, DeltaGates gates, const bf16 *qkvz, const float *weight, const int *positions,
                               DeltaShape shape, int rows, int segment_rows) {
    __shared__ RowQueue::Slots slots;
    Strip strip(shape, rows, segment_rows);
    if (!strip.exists()) return;
    if (!strip.is_value()) return convolve_strip<true>(qkv, qkvz, weight, positions, strip, slots);
    gates_forward<LANES>(gates, strip.value_head(), shape.value_heads, strip.begin, strip.end);
    convolve_strip<false>(qkv, qkvz, weight, positions, strip, slots);
}

// The gradient of the convolution's sum, given that of its result.
template <bool NORMALIZED>
static __device__ Floats through_activation(Floats d, const Floats &sum) {
    Floats c, slope;
    FOR_VECTOR(i) {
        float s = sigmoid(sum[i]);
        c[i] = sum[i] * s;
        slope[i] = fmaf(c[i], 1 - s, s);
    }
    if (NORMALIZED) {
        float2 sums = lane_sums<LANES>(dot(c, c), dot(d, c));
        float inverse = rsqrtf(sums.x + L2_NORM_EPS);
        d = through_norm(d, c, sums.y * inverse * inverse, inverse);
    }
    return d * slope;
}

// Each row hands its gradient back to the rows that it read, so a row is complete three rows later, and a segment
// runs one turn past its end. `partials` is (segments, qkv width, TAPS), or NULL.
template <bool NORMALIZED>
static __device__ void differentiate_strip(const Tensor &d_qkvz, float *partials, const bf16 *d_qkv, const bf16 *qkvz,
                                           const float *weight, const int *positions, const Strip &strip,
                                           RowQueue::Slots *slots) {
    int width = delta_qkv_width(strip.shape), stride = delta_qkvz_width(strip.shape);
    RowQueue inputs = {slots[0], qkvz + strip.first(stride), stride};
    RowQueue gradients = {slots[1], d_qkv + strip.first(width), width};
    Window window(weight + strip.column * TAPS, qkvz + strip.column, stride, strip.begin);
    Floats d_weights[TAPS] = {}, d_inputs[TAPS] = {};
    Maximum maximum;
    bf16 *out = d_qkvz.plain + strip.first(stride);
    auto store_next_row = [&](const Floats &d) { store(out, d, maximum), out += stride; };

    auto turn = [&](int first_row, int slot, const int *position) {
        bool is_own = first_row < strip.end;
        UNROLLED for (int place = 0; place < TAPS; place++) {
            window.inputs[place] = inputs.take(slot, place);
            Floats d =
                through_activation<NORMALIZED>(gradients.take(slot, place), window.convolve(place, position[place]));
            d_inputs[place] = window.weights[0] * d;
            UNROLLED for (int back = 0; back < TAPS; back++) {
                int source = (place - back + TAPS) % TAPS;
                bool counts = back == 0 || back <= position[place];
                if (counts && back > 0) add_product(d_inputs[source], window.weights[back], d);
                if (counts && is_own) add_product(d_weights[back], window.inputs[source], d);
            }
            if (place == TAPS - 1 ? is_own : first_row > strip.begin) store_next_row(d_inputs[(place + 1) % TAPS]);
        }
    };
    walk(strip.begin, min(strip.end + TAPS, strip.rows), positions, turn, inputs, gradients);
    if (strip.end == strip.rows) {
        UNROLLED for (int place = 1; place < TAPS; place++) store_next_row(d_inputs[place]);
    }
    maximum.raise(d_qkvz.maximum);
    if (!partials) return;
    float4 *sums = (float4 *)partials + (size_t)blockIdx.y * width + strip.column;
    FOR_VECTOR(i) sums[i] = {d_weights[3][i], d_weights[2][i], d_weights[1][i], d_weights[0][i]};
}

// `gate_partials` is (2, segments, value heads): for a_log, then for dt_bias.
static __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS_PER_SM)
    convolution_backward_kernel(Tensor d_qkvz, float *partials, float *gate_partials, DeltaGates gates,
                                const bf16 *d_qkv, const bf16 *qkvz, const float *weight, const int *positions,
                                DeltaShape shape, int rows, int segment_rows) {
    __shared__ RowQueue::Slots slots[2];
    Strip strip(shape, rows, segment_rows);
    if (!strip.is_value())
        return differentiate_strip<true>(d_qkvz, partials, d_qkv, qkvz, weight, positions, strip, slots);
    int head = strip.value_head(), heads = shape.value_heads;
    float2 sums = strip.exists() ? gates_backward<LANES>(gates, head, heads, strip.begin, strip.end) : float2{};
    sums = lane_sums<LANES>(sums.x, sums.y);
    if (!strip.exists()) return;
    if (threadIdx.x % LANES == 0) {
        gate_partials[blockIdx.y * heads + head] = sums.x;
        gate_partials[(gridDim.y + blockIdx.y) * heads + head] = sums.y;
    }
    differentiate_strip<false>(d_qkvz, partials, d_qkv, qkvz, weight, positions, strip, slots);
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

void convolution_and_gates_forward(floatX *qkv, const DeltaGates *gates, const floatX *qkvz, const float *weight,
                                   DeltaShape shape, const PackLayout *pack) {
    OpScope scope("convolution_forward", 0,
                  pack->rows * (2.0 * delta_qkv_width(shape) * sizeof(bf16) +
                                2.0 * shape.value_heads * (sizeof(bf16) + sizeof(float))));
    Segments segments = cut_into_segments(shape, pack->rows, FORWARD_BLOCKS_PER_SM);
    launch(convolution_forward_kernel, segments.grid, THREADS, 0, qkv, *gates, qkvz, weight, pack->positions, shape,
           pack->rows, segments.rows);
}

void convolution_and_gates_backward(Tensor *d_qkvz, float *d_weight, const DeltaGates *gates, const floatX *d_qkv,
                                    const floatX *qkvz, const float *weight, DeltaShape shape, const PackLayout *pack) {
    int heads = shape.value_heads, n_weights = delta_qkv_width(shape) * TAPS;
    OpScope scope(
        "convolution_backward", 0,
        pack->rows * (3.0 * delta_qkv_width(shape) * sizeof(bf16) + heads * (3.0 * sizeof(bf16) + 2 * sizeof(float))));
    Segments segments = cut_into_segments(shape, pack->rows, BACKWARD_BLOCKS_PER_SM);
    int count = segments.grid.y;
    float *partials = (float *)workspace((size_t)count * (n_weights + 2 * heads) * sizeof(float));
    float *gate_partials = partials + (size_t)count * n_weights;
    launch(convolution_backward_kernel, segments.grid, THREADS, 0, *d_qkvz, d_weight ? partials : nullptr,
           gate_partials, *gates, d_qkv, qkvz, weight, pack->positions, shape, pack->rows, segments.rows);
    add_column_sums({d_weight, partials, count, n_weights}, {gates->d_a_log, gate_partials, count, heads},
                    {gates->d_dt_bias, gate_partials + count * heads, count, heads});
}
