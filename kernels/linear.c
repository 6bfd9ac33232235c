#include "kernels/linear.h"

static bool in_fp8(const Linear *linear) { return linear->weight.format == FORMAT_E4M3; }
static Operand e4m3(uint8_t *bytes, float *scale) { return operand_in(FORMAT_E4M3, bytes, scale); }
static int adapter_width(const Linear *linear) { return linear->adapter.blocks.n_blocks * linear->adapter.blocks.rank; }

// Only a frozen layer has an adapter, and that reads floatX.
static bool trains_in_fp8(const Linear *linear) { return in_fp8(linear) && linear->gradient; }

Operand linear_input_to_write(const Linear *linear, const Operand *in) {
    if (!trains_in_fp8(linear)) return *in;
    const LinearScratch *s = linear->scratch;
    return (Operand){.scale = &s->scales[1].value, .maximum = in->maximum, .by_columns = s->other_by_columns};
}

Operand linear_gradient_to_write(const Linear *linear, const Operand *d_out, int rows) {
    if (!trains_in_fp8(linear)) return *d_out;
    uint8_t *bytes = (uint8_t *)d_out->data;
    return (Operand){.scale = &linear->scratch->scales[2].value,
                     .maximum = d_out->maximum,
                     .by_rows = bytes,
                     .by_columns = bytes + (size_t)rows * linear->out};
}

// Those that came with it, or the place for them.
static Operand gradient_copies(const Linear *linear, const Operand *d_out) {
    if (d_out->by_columns) return *d_out;
    const LinearScratch *s = linear->scratch;
    return (Operand){
        .scale = &s->scales[0].value, .by_rows = s->by_rows, .by_columns = linear->gradient ? s->by_columns : NULL};
}

// An adapter's term is written first, and the large product adds to it as it stores: that saves a pass over the result.

void linear_forward(floatX *out, const Operand *in, const Linear *linear, int rows) {
    const LinearScratch *s = linear->scratch;
    int width = adapter_width(linear);
    if (width > 0) {
        const Adapter *adapter = &linear->adapter;
        Operand a = operand(adapter->a), hidden = operand(adapter->hidden), b = operand(s->block_diagonal);
        adapter_spread(b.data, adapter->b, adapter->blocks);
        matmul(hidden.data, in, false, &a, true, rows, width, linear->in, false);
        matmul(out, &hidden, false, &b, true, rows, linear->out, width, false);
    }
    if (in_fp8(linear)) {
        Operand x = e4m3(s->by_rows, &s->scales[0].value);
        cast_e4m3(s->by_rows, NULL, x.scale, in->data, in->maximum, rows, linear->in);
        matmul_e4m3(out, &x, &linear->weight, rows, linear->out, linear->in, width > 0, PRODUCT_FORWARD);
    } else {
        matmul(out, in, false, &linear->weight, true, rows, linear->out, linear->in, width > 0);
    }
}

void linear_backward_input(floatX *d_in, const Operand *d_out, const Linear *linear, int rows, bool accumulate) {
    const LinearScratch *s = linear->scratch;
    int width = adapter_width(linear);
    if (width > 0) {
        const Adapter *adapter = &linear->adapter;
        Operand a = operand(adapter->a), d_hidden = operand(adapter->d_hidden), b = operand(s->block_diagonal);
        adapter_spread(b.data, adapter->b, adapter->blocks);
        matmul(d_hidden.data, d_out, false, &b, false, rows, width, linear->out, false);
        matmul(d_in, &d_hidden, false, &a, false, rows, linear->in, width, accumulate);
        accumulate = true;
    }
    if (in_fp8(linear)) {
        Operand copies = gradient_copies(linear, d_out);
        Operand d = e4m3(copies.by_rows, copies.scale), w = e4m3(s->other_by_columns, linear->weight.scale);
        transpose_bytes(s->other_by_columns, (const uint8_t *)linear->weight.data, linear->out, linear->in);
        if (!d_out->by_columns) {
            cast_e4m3(copies.by_rows, copies.by_columns, d.scale, d_out->data, d_out->maximum, rows, linear->out);
        }
        matmul_e4m3(d_in, &d, &w, rows, linear->in, linear->out, accumulate, PRODUCT_D_INPUT);
    } else {
        matmul(d_in, d_out, false, &linear->weight, false, rows, linear->in, linear->out, accumulate);
    }
}

void linear_backward_weight(const Linear *linear, const Operand *d_out, const Operand *in, int rows, bool accumulate) {
    const LinearScratch *s = linear->scratch;
    int width = adapter_width(linear);
    if (width > 0) {
        const Adapter *adapter = &linear->adapter;
        Operand hidden = operand(adapter->hidden), d_hidden = operand(adapter->d_hidden);
        matmul(adapter->d_a, &d_hidden, true, in, false, width, linear->in, rows, false);
        matmul(s->block_diagonal, d_out, true, &hidden, false, linear->out, width, rows, false);
        adapter_collect(adapter->d_b, s->block_diagonal, adapter->blocks);
    }
    if (!linear->gradient) return;
    if (in_fp8(linear)) {
        Operand copies = gradient_copies(linear, d_out);
        Operand d = e4m3(copies.by_columns, copies.scale), x = e4m3(s->other_by_columns, &s->scales[1].value);
        if (!in->by_columns) cast_e4m3(NULL, s->other_by_columns, x.scale, in->data, in->maximum, rows, linear->in);
        matmul_e4m3(linear->gradient, &d, &x, linear->out, linear->in, rows, accumulate, PRODUCT_D_WEIGHT);
    } else {
        matmul(linear->gradient, d_out, true, in, false, linear->out, linear->in, rows, accumulate);
    }
}
