// A matrix product, with what is done to its result. Only linear.c builds one; the model's blocks name a Result.
#pragma once

#include "kernels/experts.h"

BEGIN_C_LINKAGE

typedef enum {
    EPILOGUE_STORE,
    EPILOGUE_ADD,
    EPILOGUE_SWIGLU,    // the product is gate and up: see swiglu_forward()
    EPILOGUE_D_SWIGLU,  // the product is the gradient of SwiGLU's output: see swiglu_backward()
} Epilogue;

typedef struct {
    Epilogue kind;
    Tensor *product;  // its plain form receives the product, rounded to floatX
    Tensor *out;
    const Tensor *in;
    RowWeights weights;  // for SwiGLU in either direction: see weighted_swiglu_forward()
} Result;

static inline Result result_of(Epilogue kind, Tensor *product, Tensor *out, const Tensor *in) {
    Result made = {kind, product, out, in, {NULL, NULL}};
    return made;
}

static inline Result store_into(Tensor *out) { return result_of(EPILOGUE_STORE, out, NULL, NULL); }
static inline Result add_into(Tensor *out) { return result_of(EPILOGUE_ADD, out, NULL, NULL); }

// `hidden` may be NULL.
static inline Result swiglu_into(Tensor *hidden, Tensor *gate_up) {
    return result_of(EPILOGUE_SWIGLU, gate_up, hidden, NULL);
}

// `hidden_again` holds the product first, and SwiGLU's output afterwards.
static inline Result d_swiglu_into(Tensor *d_gate_up, Tensor *hidden_again, const Tensor *gate_up) {
    return result_of(EPILOGUE_D_SWIGLU, hidden_again, d_gate_up, gate_up);
}

// Either of those two, with a weight on each row of SwiGLU's output. Only the backward one writes `d_weights`.
static inline Result weighted(Result swiglu, const float *weights, float *d_weights) {
    swiglu.weights.values = weights, swiglu.weights.gradient = d_weights;
    return swiglu;
}

// A second, narrow product in floatX, with the first one's m, n and direction, such as LoRA's term. There is none if k
// is 0.
typedef struct {
    floatX *a, *b;
    int k;
} Addend;

// result = epilogue(a b + addend). multiply() describes the operands. With experts multiply_grouped() does, and the
// addend is grouped too.
typedef struct {
    Operand a, b;
    int m, n, k;
    Direction direction;
    Addend addend;
    Result result;
    Experts experts;
} Product;

void matmul(const Product *product);

// The back end's one kernel for all of a product, if it has one that pays. Else it does nothing, and returns false.
// What only the epilogue reads, it need not write to result.product.
bool matmul_fused(const Product *product);

// Casts x into those of `forms` that are not current.
void prepare(Tensor *x, unsigned forms);

END_C_LINKAGE
