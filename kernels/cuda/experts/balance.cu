// The balancing loss of one pack. One block, with a thread for each expert.
#include "kernels/cuda/common/vectors.cuh"
#include "kernels/experts.h"

static_assert(MAX_EXPERTS <= 1024);

static __global__ void balance_kernel(float *d_probability, double *loss, float *counts, float *probability_sums,
                                      int experts, double scale, double weight) {
    const int e = threadIdx.x;
    double term = 0;
    if (e < experts) {
        term = scale * counts[e] * probability_sums[e];
        d_probability[e] = (float)(weight * scale * counts[e]);
        counts[e] = probability_sums[e] = 0;
    }
    term = block_sum(term);
    if (e == 0) *loss += term;
}

void balance_experts(float *d_probability, double *loss, float *counts, float *probability_sums, int experts,
                     double scale, double weight) {
    OpScope scope("balance_experts", 0, 5.0 * experts * sizeof(float));
    launch(balance_kernel, 1, ROUND_UP(experts, WARP), 0, d_probability, loss, counts, probability_sums, experts, scale,
           weight);
}
