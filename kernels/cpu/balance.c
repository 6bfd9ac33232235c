#include "kernels/cpu/common.h"
#include "kernels/experts.h"

void balance_experts(float *d_probability, double *loss, float *counts, float *probability_sums, int experts,
                     double scale, double weight) {
    CPU_OP("balance_experts");
    WRITES(d_probability, experts);
    WRITES(loss, 1);
    WRITES(counts, experts);
    WRITES(probability_sums, experts);
    for (int e = 0; e < experts; e++) {
        *loss += scale * counts[e] * probability_sums[e];
        d_probability[e] = (float)(weight * scale * counts[e]);
        counts[e] = probability_sums[e] = 0;
    }
}
