// Our own product kernels. matmul.cu chooses between them and cuBLASLt.
#pragma once

#include "kernels/product.h"

// Whether this GPU has the kernel, and the operands are aligned for it.
bool hopper_takes(const Product &product);

// On at most `sms` SMs. FP8 accumulates fast. Under EPILOGUE_D_SWIGLU the results are plain. SwiGLU has row weights if
// the product has experts, and only then.
void hopper_product(const Product &product, int sms);

// multiply() in INT8, with the instructions of sm_80.
void portable_int8_product(floatX *out, Operand a, Operand b, int m, int n, int k, bool accumulate);

// multiply_grouped(), likewise.
void portable_grouped_product(floatX *out, Operand a, Operand b, int m, int n, int k, Direction direction,
                              bool accumulate, Experts experts);
