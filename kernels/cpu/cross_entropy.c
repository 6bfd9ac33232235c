#include "kernels/cpu/common.h"

// `exponentials` is scratch of the row's size.
static float row_log_p(floatX *logits, float *exponentials, int target, int vocabulary, const float *weight) {
    float highest = -INFINITY;
#pragma omp simd reduction(max : highest)
    for (int v = 0; v < vocabulary; v++) highest = MAX(highest, to_float(logits[v]));
    double sum = 0;
    for (int v = 0; v < vocabulary; v++) {
        exponentials[v] = expf(to_float(logits[v]) - highest);
        sum += exponentials[v];
    }
    double log_p = to_float(logits[target]) - (log(sum) + highest);
    if (weight) {
        float scale = (float)(*weight / sum);
        for (int v = 0; v < vocabulary; v++) logits[v] = to_floatX(exponentials[v] * scale);
        logits[target] = to_floatX((float)(exponentials[target] / sum - 1) * *weight);
    }
    return (float)log_p;
}

void cross_entropy(float *log_p, floatX *logits, const int *targets, const float *weights, int rows, int vocabulary) {
    CPU_OP("cross_entropy");
    READS(weights, rows);
    WRITES(logits, (size_t)rows * vocabulary);
    WRITES(log_p, rows);
#pragma omp parallel
    {
        float *exponentials = allocate(vocabulary, sizeof *exponentials);
#pragma omp for
        for (int t = 0; t < rows; t++) {
            floatX *row = logits + (size_t)t * vocabulary;
            const float *weight = weights ? &weights[t] : NULL;
            log_p[t] = targets[t] >= 0 ? row_log_p(row, exponentials, targets[t], vocabulary, weight) : 0;
            if (targets[t] < 0 && weight) memset(row, 0, vocabulary * sizeof *row);
        }
        free(exponentials);
    }
}

void mark_hits(float *hits, const floatX *logits, const int *targets, int rows, int vocabulary) {
    CPU_OP("mark_hits");
    READS(logits, (size_t)rows * vocabulary);
    WRITES(hits, rows);
#pragma omp parallel for
    for (int t = 0; t < rows; t++) {
        const floatX *row = logits + (size_t)t * vocabulary;
        const int target = targets[t];
        bool is_hit = target >= 0;
        for (int v = 0; is_hit && v < vocabulary; v++) {
            is_hit = v < target ? to_float(row[v]) < to_float(row[target]) : to_float(row[v]) <= to_float(row[target]);
        }
        hits[t] = is_hit;
    }
}

void add_up(double *total, const float *x, int n) {
    CPU_OP("add_up");
    READS(x, n);
    WRITES(total, 1);
    for (int i = 0; i < n; i++) *total += x[i];
}
