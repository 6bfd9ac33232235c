// The router's choices, their stable sort by expert, and the router's backward op.
//
// Tokens are taken in chunks of 32. A choice's row is the sum of three counts, one from each of three kernels:
//
//     choose   the tokens before it in its chunk that chose the same expert
//     count    the same in all chunks before
//     place    the rows of the experts before
#include "kernels/cuda/common/expert_offsets.cuh"
#include "kernels/experts.h"

static constexpr int CHUNK = 32;
static_assert(MAX_CHOSEN <= WARP, "lane j holds a token's choice j");

// Integers that compare as the logits do. A NaN counts as minus infinity, and every key is above 0.
DEVICE uint32_t key_of(float logit) {
    const uint32_t bits = __float_as_uint(fmaxf(logit, -INFINITY) + 0.0f);  // the sum turns -0 into 0
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A warp turns a token's logits into probabilities. Lane j returns choice j, or -1.
template <int PER_LANE>
DEVICE int choose(float *row, const float *bias, RouterShape shape) {
    const int lane = threadIdx.x;
    float logits[PER_LANE], largest = -INFINITY, sum = 0;
    uint32_t keys[PER_LANE];
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
        const int e = i * WARP + lane;
        logits[i] = e < shape.experts ? row[e] + (bias ? bias[e] : 0) : -INFINITY;
        keys[i] = e < shape.experts ? key_of(logits[i]) : 0;
        largest = fmaxf(largest, logits[i]);
    }
    UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    }
    UNROLLED for (float &logit : logits) sum += logit = expf(logit - largest);
    const float inverse_sum = 1 / lane_sum(sum);
    UNROLLED for (int i = 0; i < PER_LANE; i++) {
        if (i * WARP + lane < shape.experts) row[i * WARP + lane] = logits[i] * inverse_sum;
    }

    int choice = -1;
    for (int j = 0; j < shape.chosen; j++) {
        uint32_t best = 0;
        UNROLLED for (uint32_t key : keys) best = max(best, key);
        best = __reduce_max_sync(~0u, best);
        int first = MAX_EXPERTS;
        UNROLLED for (int i = PER_LANE - 1; i >= 0; i--) first = keys[i] == best ? i * WARP + lane : first;
        first = __reduce_min_sync(~0u, first);
        UNROLLED for (int i = 0; i < PER_LANE; i++) keys[i] = first == i * WARP + lane ? 0 : keys[i];
        if (lane == j) choice = first;
    }
    return choice;
}

static constexpr int CHOOSING_WARPS = 16;

// A block takes a chunk. in_chunks is (chunks, E).
template <int PER_LANE>
static __global__ void __launch_bounds__(CHOOSING_WARPS *WARP)
    choose_kernel(Routing routing, int *in_chunks, float *probabilities, const float *bias, const int *marks) {
    __shared__ uint32_t choosers[MAX_EXPERTS];  // of each expert: a bit for each token of the chunk
    const int E = routing.shape.experts, k = routing.shape.chosen, thread = threadIdx.y * WARP + threadIdx.x;
    const size_t first = (size_t)blockIdx.x * CHUNK;
    const int tokens = min(CHUNK, routing.tokens - (int)first);
    for (int e = thread; e < E; e += CHOOSING_WARPS * WARP) choosers[e] = 0;
    __syncthreads();
    for (int t = threadIdx.y; t < tokens; t += CHOOSING_WARPS) {
        float *row = probabilities + (first + t) * E;
        int choice = -1;
        if (marks[first + t] >= 0) {
            choice = choose<PER_LANE>(row, bias, routing.shape);
        } else {
            for (int e = threadIdx.x; e < E; e += WARP) row[e] = 0;
        }
        if (threadIdx.x < k) routing.choices[(first + t) * k + threadIdx.x] = choice;
        if (choice >= 0) atomicOr(&choosers[choice], 1u << t);
    }
    __syncthreads();
    for (int i = thread; i < tokens * k; i += CHOOSING_WARPS * WARP) {
        const int choice = routing.choices[first * k + i];
        routing.rows[first * k + i] = choice < 0 ? -1 : __popc(choosers[choice] & ((1u << i / k) - 1));
    }
    for (int e = thread; e < E; e += CHOOSING_WARPS * WARP) in_chunks[(size_t)blockIdx.x * E + e] = __popc(choosers[e]);
}

// Replaces each count of in_chunks by the sum of those above it. A block takes 32 experts, and a warp some chunks.
static __global__ void count_kernel(Routing routing, int *in_chunks, int chunks) {
    __shared__ int of_warps[WARP][WARP];
    const int E = routing.shape.experts, e = blockIdx.x * WARP + threadIdx.x, per_warp = CEIL_DIV(chunks, WARP);
    const int first = threadIdx.y * per_warp, end = e < E ? min(first + per_warp, chunks) : 0;
    int sum = 0;
    for (int c = first; c < end; c++) sum += in_chunks[c * E + e];
    of_warps[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    sum = 0;
    for (int warp = 0; warp < threadIdx.y; warp++) sum += of_warps[warp][threadIdx.x];
    for (int c = first; c < end; c++) {
        const int count = in_chunks[c * E + e];
        in_chunks[c * E + e] = sum;
        sum += count;
    }
    if (threadIdx.y == WARP - 1 && e < E) routing.counts[e] = sum;
}

// A thread takes a choice. Every block works out the experts' first rows for itself.
static __global__ void place_kernel(Routing routing, const int *before_chunks, const float *probabilities) {
    __shared__ int first_row[MAX_EXPERTS + 1];
    const int E = routing.shape.experts, k = routing.shape.chosen;
    if (threadIdx.x < WARP) {
        store_running_totals(first_row, E, [&](int e) { return ROUND_UP(routing.counts[e], EXPERT_ROW_MULTIPLE); });
    }
    __syncthreads();
    for (int e = threadIdx.x; blockIdx.x == 0 && e <= E; e += blockDim.x) routing.first_row[e] = first_row[e];

    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, token = i / k;
    const int choice = token < routing.tokens ? routing.choices[i] : -1;
    if (choice < 0) return;
    const float *p = probabilities + (size_t)token * E;
    float sum = 0;
    for (int j = 0; j < k; j++) sum += p[routing.choices[token * k + j]];
    const int row = routing.rows[i] += first_row[choice] + before_chunks[token / CHUNK * E + choice];
    routing.row_weights[row] = p[choice] / (routing.shape.normalizes ? sum : 1);
}

void route_by_logits(const Routing *routing, float *probabilities, const float *bias, const int *marks) {
    const int T = routing->tokens, E = routing->shape.experts, chunks = CEIL_DIV(T, CHUNK);
    OpScope scope("route", 0, 2.0 * T * E * sizeof(float));
    int *in_chunks = (int *)workspace((size_t)chunks * E * sizeof(int));
    device_zero(routing->row_weights, sorted_rows(routing->shape, T) * sizeof(float), STREAM_COMPUTE);
    launch(E <= 8 * WARP ? choose_kernel<8> : choose_kernel<MAX_EXPERTS / WARP>, chunks, dim3(WARP, CHOOSING_WARPS), 0,
           *routing, in_chunks, probabilities, bias, marks);
    launch(count_kernel, CEIL_DIV(E, WARP), dim3(WARP, WARP), 0, *routing, in_chunks, chunks);
    launch(place_kernel, CEIL_DIV(T * routing->shape.chosen, 1024), 1024, 0, *routing, in_chunks, probabilities);
}

// Block b sums the probabilities of the tokens b, b + gridDim.x, ... into row b of `partials`, if there are any.
static __global__ void load_kernel(float *counts, float *partials, Routing routing, const float *probabilities) {
    const int E = routing.shape.experts, e = threadIdx.x;
    if (counts && blockIdx.x == 0) counts[e] += (float)routing.counts[e];
    if (!partials) return;
    float sum = 0;
#pragma unroll 8
    for (int t = blockIdx.x; t < routing.tokens; t += gridDim.x) sum += probabilities[(size_t)t * E + e];
    partials[blockIdx.x * E + e] = sum;
}

void add_expert_load(float *counts, float *probability_sums, const Routing *routing, const float *probabilities) {
    const int E = routing->shape.experts, blocks = probability_sums ? 512 : 1;
    OpScope scope("add_expert_load", 0, (probability_sums ? routing->tokens : 1.0) * E * sizeof(float));
    float *partials = probability_sums ? (float *)workspace((size_t)blocks * E * sizeof(float)) : nullptr;
    launch(load_kernel, blocks, E, 0, counts, partials, *routing, probabilities);
    if (probability_sums) add_column_sums({probability_sums, partials, blocks, E});
}

static constexpr int BACKWARD_WARPS = 8;

// A warp takes a token. kernels/cpu/routing.c has the formulas.
static __global__ void backward_kernel(bf16 *d_logits, const float *d_row_weights, int parts,
                                       const float *d_probability, const float *probabilities, Routing routing) {
    const int E = routing.shape.experts, k = routing.shape.chosen, lane = threadIdx.x;
    const size_t token = blockIdx.x * BACKWARD_WARPS + threadIdx.y;
    if (token >= routing.tokens) return;
    const int choice = lane < k ? routing.choices[token * k + lane] : -1;
    float weight = 0, d_weight = 0, balance_along = 0;
    if (choice >= 0) {
        const size_t row = routing.rows[token * k + lane];
        weight = routing.row_weights[row];
        for (int part = 0; part < parts; part++) d_weight += d_row_weights[row * parts + part];
    }
    const float along = lane_sum(weight * d_weight);
    const float of_choice = weight * d_weight - (routing.shape.normalizes ? weight * along : 0);
    for (int e = lane; d_probability && e < E; e += WARP) {
        balance_along += probabilities[token * E + e] * d_probability[e];
    }
    balance_along = lane_sum(balance_along);

    for (int first = 0; first < E; first += WARP) {
        const int e = first + lane;
        float d = 0;
        for (int j = 0; j < k; j++) {
            const float term = __shfl_sync(~0u, of_choice, j);
            if (__shfl_sync(~0u, choice, j) == e) d = term;
        }
        if (e >= E) continue;
        if (!routing.shape.normalizes) d -= along * probabilities[token * E + e];
        if (d_probability) d += probabilities[token * E + e] * (d_probability[e] - balance_along);
        d_logits[token * E + e] = bf16_nearest(d);
    }
}

void route_backward(floatX *d_logits, const float *d_row_weights, int parts, const float *d_probability,
                    const float *probabilities, const Routing *routing) {
    const bool reads_probabilities = d_probability || !routing->shape.normalizes;
    OpScope scope("route_backward", 0, (reads_probabilities ? 6.0 : 2.0) * routing->tokens * routing->shape.experts);
    launch(backward_kernel, CEIL_DIV(routing->tokens, BACKWARD_WARPS), dim3(WARP, BACKWARD_WARPS), 0, d_logits,
           d_row_weights, parts, d_probability, probabilities, *routing);
}
