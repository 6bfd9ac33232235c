#include "kernels/cpu/common.h"

// One row's loss. `exponentials` is scratch of the row's size.
static double row_loss(floatX *logits, float *exponentials, int target, int vocabulary, float gradient_scale,
                       bool backward) {
    float highest = -INFINITY;
#pragma omp simd reduction(max : highest)
    for (int v = 0; v < vocabulary; v++) highest = MAX(highest, to_float(logits[v]));
    double sum = 0;
    for (int v = 0; v < vocabulary; v++) {
        exponentials[v] = expf(to_float(logits[v]) - highest);
        sum += exponentials[v];
    }
    double loss = log(sum) + highest - to_float(logits[target]);
    if (backward) {
        float scale = (float)(gradient_scale / sum);
        for (int v = 0; v < vocabulary; v++) logits[v] = to_floatX(exponentials[v] * scale);
        logits[target] = to_floatX((float)(exponentials[target] / sum - 1) * gradient_scale);
    }
    return loss;
}

void cross_entropy(double *loss_sum, const Operand *logits, const int *targets, int rows, int vocabulary,
                   float gradient_scale, bool backward) {
    CPU_OP("cross_entropy");
    WRITES(logits->data, (size_t)rows * vocabulary);
    WRITES(loss_sum, 1);
    double *losses = allocate(rows, sizeof *losses);
#pragma omp parallel
    {
        float *exponentials = allocate(vocabulary, sizeof *exponentials);
#pragma omp for
        for (int t = 0; t < rows; t++) {
            floatX *row = logits->data + (size_t)t * vocabulary;
            if (targets[t] >= 0) {
                losses[t] = row_loss(row, exponentials, targets[t], vocabulary, gradient_scale, backward);
            } else if (backward) {
                memset(row, 0, vocabulary * sizeof *row);
            }
        }
        free(exponentials);
    }
    for (int t = 0; t < rows; t++) *loss_sum += losses[t];
    free(losses);
}
