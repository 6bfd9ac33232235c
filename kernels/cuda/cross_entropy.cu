// The loss and its gradient, one block a row and one block an SM. The gradient needs a second pass over the row, which
// at 248,320 logits is 497 KB. So the first pass keeps the row's start in shared memory, and the second pass runs from
// the end, which is still in L2.
#include <float.h>

#include "kernels/cuda/common/vectors.cuh"

static constexpr int THREADS = 1024;
static constexpr int BATCH = 4;  // vectors that a thread loads at once
static constexpr int BATCH_COLUMNS = BATCH * THREADS * VECTOR;

// WHOLE: the vocabulary is a multiple of VECTOR. Columns past the end read as minus infinity.
template <bool WHOLE>
struct LogitRow {
    bf16 *logits;
    int vocabulary;

    __device__ Packed load(int column, bool last_use) const {
        constexpr uint32_t ABSENT = 0xff80ff80;
        if (column >= vocabulary) return {ABSENT, ABSENT, ABSENT, ABSENT};
        if constexpr (WHOLE) {
            const Packed *from = (const Packed *)(logits + column);
            return last_use ? __ldcs(from) : __ldcg(from);
        } else {
            Floats x;
            FOR_VECTOR(i) x[i] = column + i < vocabulary ? to_float(logits[column + i]) : -INFINITY;
            return pack(x);
        }
    }

    __device__ void store(int column, const Floats &x) const {
        if constexpr (WHOLE) {
            if (column < vocabulary) __stcs((Packed *)(logits + column), pack(x));
        } else {
            FOR_VECTOR(i) if (column + i < vocabulary) logits[column + i] = to_floatX(x[i]);
        }
    }
};

static __device__ float block_max(float x) {
    __shared__ float warp_maxima[WARP];
    auto lane_max = [](float y) {
        for (int distance = WARP / 2; distance > 0; distance /= 2) y = fmaxf(y, __shfl_xor_sync(~0u, y, distance));
        return y;
    };
    x = lane_max(x);
    if (threadIdx.x % WARP == 0) warp_maxima[threadIdx.x / WARP] = x;
    __syncthreads();
    static_assert(THREADS == WARP * WARP);
    return lane_max(warp_maxima[threadIdx.x % WARP]);
}

// Exponents are in base 2: `top` is the largest logit so far times LOG2_E, and `sum` is of 2^(logit LOG2_E - top).
template <bool WHOLE>
static __global__ void __launch_bounds__(THREADS)
    cross_entropy_kernel(float *log_p, bf16 *logits, const int *targets, const float *weights, int vocabulary,
                         int kept_columns) {
    extern __shared__ Packed kept[];  // a thread reads only what it wrote
    LogitRow<WHOLE> row = {logits + (size_t)blockIdx.x * vocabulary, vocabulary};
    int target = targets[blockIdx.x], first_column = threadIdx.x * VECTOR;
    if (target < 0) {
        if (threadIdx.x == 0) log_p[blockIdx.x] = 0;
        for (int column = first_column; weights && column < vocabulary; column += THREADS * VECTOR)
            row.store(column, {});
        return;
    }
    float target_logit = threadIdx.x == 0 ? to_float(row.logits[target]) : 0;

    float top = -FLT_MAX, sum = 0;
    int batch = first_column;
    for (; batch < vocabulary; batch += BATCH_COLUMNS) {
        Packed packed[BATCH];
        UNROLLED for (int b = 0; b < BATCH; b++) {
            int column = batch + b * THREADS * VECTOR;
            packed[b] = row.load(column, column < kept_columns);
        }
        UNROLLED for (int b = 0; b < BATCH; b++) {
            int column = batch + b * THREADS * VECTOR;
            if (column < kept_columns) kept[column / VECTOR] = packed[b];
            Floats x = unpack(packed[b]);
            float largest = x[0], added = 0;
            FOR_VECTOR(i) largest = fmaxf(largest, x[i]);
            float new_top = fmaxf(top, largest * LOG2_E);
            FOR_VECTOR(i) added += fast_exp2(fmaf(x[i], LOG2_E, -new_top));
            sum = fmaf(sum, fast_exp2(top - new_top), added);
            top = new_top;
        }
    }
    float row_top = block_max(top);
    sum = block_sum(sum * fast_exp2(top - row_top));
    if (threadIdx.x == 0) log_p[blockIdx.x] = (fmaf(target_logit, LOG2_E, -row_top) - log2f(sum)) * (float)M_LN2;
    if (!weights) return;

    float weight = weights[blockIdx.x], factor = weight / sum;
    for (batch -= BATCH_COLUMNS; batch >= 0; batch -= BATCH_COLUMNS) {
        Packed packed[BATCH];
        UNROLLED for (int b = 0; b < BATCH; b++) {
            int column = batch + b * THREADS * VECTOR;
            packed[b] = column < kept_columns ? kept[column / VECTOR] : row.load(column, true);
        }
        UNROLLED for (int b = 0; b < BATCH; b++) {
            int column = batch + b * THREADS * VECTOR;
            Floats x = unpack(packed[b]);
            FOR_VECTOR(i) x[i] = fast_exp2(fmaf(x[i], LOG2_E, -row_top)) * factor;
            if ((unsigned)(target - column) < VECTOR) {
                FOR_VECTOR(i) x[i] -= column + i == target ? weight : 0;
            }
            row.store(column, x);
        }
    }
}

void cross_entropy(float *log_p, floatX *logits, const int *targets, const float *weights, int rows, int vocabulary) {
    const bool backward = weights;
    OpScope scope("cross_entropy", 0, (1.0 + backward) * rows * vocabulary * sizeof(bf16));
    if (rows == 0) return;
    // Loads in flight need room in L1, which is what shared memory leaves.
    int room =
        (int)((gpu_properties().sharedMemPerBlockOptin - (32 << 10)) / (THREADS * sizeof(Packed))) * THREADS * VECTOR;
    int kept_columns = backward ? MIN(ROUND_UP(vocabulary, VECTOR), room) : 0;
    launch(vocabulary % VECTOR == 0 ? cross_entropy_kernel<true> : cross_entropy_kernel<false>, rows, THREADS,
           kept_columns * sizeof(bf16), log_p, logits, targets, weights, vocabulary, kept_columns);
}

// One block a row. Only evaluations run it, so it is plain.
static __global__ void __launch_bounds__(THREADS)
    mark_hits_kernel(float *hits, const bf16 *logits, const int *targets, int vocabulary) {
    const bf16 *row = logits + (size_t)blockIdx.x * vocabulary;
    const int target = targets[blockIdx.x];
    bool is_hit = target >= 0;
    if (is_hit) {
        const float own = to_float(row[target]);
#pragma unroll 4
        for (int column = threadIdx.x; column < vocabulary; column += THREADS) {
            const float other = to_float(row[column]);
            is_hit &= column < target ? other < own : other <= own;
        }
    }
    is_hit = __syncthreads_and(is_hit);
    if (threadIdx.x == 0) hits[blockIdx.x] = is_hit;
}

void mark_hits(float *hits, const floatX *logits, const int *targets, int rows, int vocabulary) {
    OpScope scope("mark_hits", 0, (double)rows * vocabulary * sizeof(bf16));
    if (rows > 0) launch(mark_hits_kernel, rows, THREADS, 0, hits, logits, targets, vocabulary);
}
