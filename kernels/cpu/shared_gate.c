#include "kernels/cpu/common.h"
#include "kernels/experts.h"

void shared_gate_forward(float *weights, const floatX *x, const floatX *gate, int rows, int width) {
    CPU_OP("shared_gate_forward");
    READS(x, (size_t)rows * width);
    READS(gate, width);
    WRITES(weights, rows);
    for (size_t t = 0; t < (size_t)rows; t++) {
        float logit = 0;
        for (int i = 0; i < width; i++) logit += to_float(x[t * width + i]) * to_float(gate[i]);
        weights[t] = sigmoid(logit);
    }
}

void shared_gate_backward(floatX *d_logits, RowWeights weights, int parts, int rows) {
    CPU_OP("shared_gate_backward");
    READS(weights.values, rows);
    READS(weights.gradient, (size_t)rows * parts);
    WRITES(d_logits, rows);
    for (size_t t = 0; t < (size_t)rows; t++) {
        float d_weight = 0;
        for (int part = 0; part < parts; part++) d_weight += weights.gradient[t * parts + part];
        d_logits[t] = to_floatX(d_weight * weights.values[t] * (1 - weights.values[t]));
    }
}
