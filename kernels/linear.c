// A linear layer's three products.
#include "kernels/kernels.h"

void linear_forward(floatX *out, const Operand *in, const Linear *linear, int rows) {
    matmul(out, in, false, &linear->weight, true, rows, linear->out, linear->in, false);
}

void linear_backward_input(floatX *d_in, const Operand *d_out, const Linear *linear, int rows, bool accumulate) {
    matmul(d_in, d_out, false, &linear->weight, false, rows, linear->in, linear->out, accumulate);
}

void linear_backward_weight(const Linear *linear, const Operand *d_out, const Operand *in, int rows, bool accumulate) {
    if (linear->gradient) matmul(linear->gradient, d_out, true, in, false, linear->out, linear->in, rows, accumulate);
}
