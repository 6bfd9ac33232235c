#include "kernels/product.h"

static void multiply_for(const Product *p, Operand a, Operand b, int k, bool accumulate) {
    floatX *out = p->result.product->plain;
    if (p->experts.count > 0) {
        multiply_grouped(out, a, b, p->m, p->n, k, p->direction, accumulate, p->experts);
    } else {
        multiply(out, a, b, p->m, p->n, k, p->direction, accumulate);
    }
}

// The addend is written first, and the large product adds to it as it stores: that saves a pass over the result.
void matmul(const Product *product) {
    if (matmul_fused(product)) return;
    const Product *p = product;
    const Result *result = &p->result;
    floatX *out = result->product->plain;
    bool adds = result->kind == EPILOGUE_ADD;
    if (p->addend.k > 0) multiply_for(p, plain_operand(p->addend.a), plain_operand(p->addend.b), p->addend.k, adds);
    multiply_for(p, p->a, p->b, p->k, adds || p->addend.k > 0);
    result->product->ready = FORM_PLAIN;
    if (result->weights.values && result->kind == EPILOGUE_SWIGLU) {
        weighted_swiglu_forward(result->out, result->product, result->weights.values);
    } else if (result->weights.values) {
        weighted_swiglu_backward(result->out, result->product, result->weights, out, result->in);
    } else if (result->kind == EPILOGUE_SWIGLU) {
        swiglu_forward(result->out, result->product);
    } else if (result->kind == EPILOGUE_D_SWIGLU) {
        swiglu_backward(result->out, result->product, out, result->in);
    }
}

static void cast_to_e4m3(Tensor *x, unsigned forms) {
    uint8_t *by_rows = forms & FORM_BY_ROWS ? x->by_rows.data : NULL;
    uint8_t *by_columns = forms & FORM_BY_COLUMNS ? x->by_columns.data : NULL;
    if (x->ready & FORM_PLAIN) {
        if (x->ready & MAXIMUM_IS_STALE) measure_maximum(x->maximum, x->plain, elements_of(x));
        x->ready &= ~MAXIMUM_IS_STALE;
        // Both copies have one scale, in one place.
        cast_e4m3(by_rows, by_columns, x->by_columns.scales, x->plain, x->maximum, x->rows, x->columns);
    } else {
        transpose_bytes(by_columns, x->by_rows.data, x->rows, x->columns);  // a weight, which arrives cast
    }
}

void prepare(Tensor *x, unsigned forms) {
    const unsigned missing = forms & ~x->ready & ~FORM_PLAIN;
    if (!missing) return;
    const bool is_weight = !x->plain && (x->ready & FORM_BY_ROWS);
    if (!(x->ready & FORM_PLAIN) && !is_weight) {
        fail_run("a product reads a tensor that no op has written. This is a bug in train_qwen.");
    }
    if (x->by_columns.format == FORMAT_E4M3) {
        cast_to_e4m3(x, missing);
    } else if (is_weight) {
        cast_weight_columns(x);
    } else if (missing == FORM_BY_ROWS && !x->dithers &&
               x->columns <= INT8_WIDEST_ROW) {  // in one pass, where cast_int8() takes two
        cast_int8_rows(x->by_rows.data, x->by_rows.scales, x->plain, (Stretch){0, elements_of(x), x->columns}, false);
    } else {
        cast_int8(x, missing);
    }
    x->ready |= missing;
}
