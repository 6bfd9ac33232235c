#include "kernels/linear.h"

// x in a product's format, for a sum along its rows or down its columns. floatX serves both as it lies.
static Operand operand_of(Tensor *x, unsigned form, Format format) {
    if (format == FORMAT_FLOATX) return plain_operand(x->plain);
    prepare(x, form);
    return form == FORM_BY_ROWS ? x->by_rows : x->by_columns;
}

// ---------------------------------------------------------------------------------------------------------------
// Adapters, whose products are narrow and stay in floatX

static int adapter_width(const Linear *linear) { return linear->adapter.blocks.n_blocks * linear->adapter.blocks.rank; }

static void narrow_product(const Linear *linear, floatX *out, floatX *a, floatX *b, int m, int n, int k,
                           Direction direction, bool adds) {
    if (linear->experts.count > 0) {
        multiply_grouped(out, plain_operand(a), plain_operand(b), m, n, k, direction, adds, linear->experts);
    } else {
        multiply(out, plain_operand(a), plain_operand(b), m, n, k, direction, adds);
    }
}

// (x A^T) B^T
static Addend adapter_forward(const Tensor *x, const Linear *linear) {
    const Adapter *adapter = &linear->adapter;
    const int width = adapter_width(linear);
    if (width == 0) return (Addend){0};
    adapter_spread(adapter->block_diagonal, adapter->b, adapter->blocks);
    if (!adapter->hidden_is_kept) {
        narrow_product(linear, adapter->hidden->plain, x->plain, adapter->a, x->rows, width, x->columns,
                       PRODUCT_FORWARD, false);
    }
    return (Addend){adapter->hidden->plain, adapter->block_diagonal, width};
}

// d_y B, which both backward products need.
static floatX *adapter_d_hidden(const Tensor *d_y, const Linear *linear) {
    const Adapter *adapter = &linear->adapter;
    if (!adapter->d_hidden->ready) {
        adapter_spread(adapter->block_diagonal, adapter->b, adapter->blocks);
        narrow_product(linear, adapter->d_hidden->plain, d_y->plain, adapter->block_diagonal, d_y->rows,
                       adapter_width(linear), d_y->columns, PRODUCT_D_INPUT, false);
        adapter->d_hidden->ready = FORM_PLAIN;
    }
    return adapter->d_hidden->plain;
}

// (d_y B) A
static Addend adapter_backward_input(const Tensor *d_y, const Linear *linear) {
    const int width = adapter_width(linear);
    return width == 0 ? (Addend){0} : (Addend){adapter_d_hidden(d_y, linear), linear->adapter.a, width};
}

static void adapter_backward_weights(const Linear *linear, bool adds, const Tensor *d_y, const Tensor *x) {
    const Adapter *adapter = &linear->adapter;
    const int width = adapter_width(linear);
    if (width == 0) return;
    narrow_product(linear, adapter->d_a, adapter_d_hidden(d_y, linear), x->plain, width, x->columns, x->rows,
                   PRODUCT_D_WEIGHT, adds);
    if (adds) {  // to the sum so far, without the scale that adapter_collect() gives it
        AdapterBlocks unscaling = adapter->blocks;
        unscaling.scale = 1 / unscaling.scale;
        adapter_spread(adapter->block_diagonal, adapter->d_b, unscaling);
    }
    narrow_product(linear, adapter->block_diagonal, d_y->plain, adapter->hidden->plain, d_y->columns, width, x->rows,
                   PRODUCT_D_WEIGHT, adds);
    adapter_collect(adapter->d_b, adapter->block_diagonal, adapter->blocks);
}

// ---------------------------------------------------------------------------------------------------------------
// The three products. Each takes a copy of the weight's Tensor, since all weights share the memory of `by_columns`.

static int out_width(const Linear *linear) { return linear->weight.rows / MAX(linear->experts.count, 1); }

void linear_forward(Result y, Tensor *x, const Linear *linear) {
    Tensor w = linear->weight;
    Product product = {.m = x->rows, .n = out_width(linear), .k = w.columns, .direction = PRODUCT_FORWARD, .result = y};
    product.experts = linear->experts;
    product.addend = adapter_forward(x, linear);
    product.b = operand_of(&w, FORM_BY_ROWS, linear->format[product.direction]);
    product.a = operand_of(x, FORM_BY_ROWS, linear->format[product.direction]);
    matmul(&product);
}

static void backward_input(Result d_x, Tensor *d_y, const Linear *linear, Addend addend) {
    Tensor w = linear->weight;
    Product product = {
        .m = d_y->rows, .n = w.columns, .k = out_width(linear), .direction = PRODUCT_D_INPUT, .result = d_x};
    product.experts = linear->experts;
    product.addend = addend;
    const bool casts = linear->format[PRODUCT_D_INPUT] != FORMAT_FLOATX;
    if (casts && linear->experts.count > 0) {
        cast_experts_by_columns(&w, linear->experts.count);
    } else if (casts && linear->gradient.plain && linear->format[PRODUCT_D_WEIGHT] != FORMAT_FLOATX) {
        prepare(d_y, FORM_BY_ROWS | FORM_BY_COLUMNS);  // one pass also makes the copy that the weight's gradient needs
    }
    product.a = operand_of(d_y, FORM_BY_ROWS, linear->format[product.direction]);
    product.b = operand_of(&w, FORM_BY_COLUMNS, linear->format[product.direction]);
    matmul(&product);
}

void linear_backward_input(Result d_x, Tensor *d_y, const Linear *linear) {
    backward_input(d_x, d_y, linear, adapter_backward_input(d_y, linear));
}

// A product has room for one addend, and adapters need it themselves.
void linear_backward_shared_input(Tensor *d_x, Tensor *d_y, const Linear *linear, Tensor *d_narrow,
                                  const Linear *narrow) {
    if (adapter_width(linear) + adapter_width(narrow) == 0) {
        backward_input(store_into(d_x), d_y, linear,
                       (Addend){d_narrow->plain, narrow->weight.plain, out_width(narrow)});
    } else {
        linear_backward_input(store_into(d_x), d_narrow, narrow);
        linear_backward_input(add_into(d_x), d_y, linear);
    }
}

void linear_backward_weight(const Linear *linear, Epilogue store_or_add, Tensor *d_y, Tensor *x) {
    adapter_backward_weights(linear, store_or_add == EPILOGUE_ADD, d_y, x);
    Tensor d_w = linear->gradient;
    if (!d_w.plain) return;
    Product product = {.m = out_width(linear), .n = d_w.columns, .k = x->rows, .direction = PRODUCT_D_WEIGHT};
    product.experts = linear->experts;
    product.result = result_of(store_or_add, &d_w, NULL, NULL);
    product.a = operand_of(d_y, FORM_BY_COLUMNS, linear->format[product.direction]);
    product.b = operand_of(x, FORM_BY_COLUMNS, linear->format[product.direction]);
    matmul(&product);
}

static unsigned input_forms(const Linear *linear, Direction direction) {
    if (!linear || linear->weight.rows == 0) return 0;
    const unsigned of_adapter = adapter_width(linear) > 0 ? FORM_PLAIN : 0;
    if (direction == PRODUCT_D_WEIGHT && !linear->gradient.plain) return of_adapter;
    if (linear->format[direction] == FORMAT_FLOATX) return FORM_PLAIN;
    return of_adapter | (direction == PRODUCT_FORWARD ? FORM_BY_ROWS : FORM_BY_COLUMNS);
}

Tensor *read_by(Tensor *x, Direction direction, const Linear *first, const Linear *second) {
    x->unread = ~(input_forms(first, direction) | input_forms(second, direction));
    return x;
}

void sort_for(const Linear *linear, Direction direction, Tensor *sorted, Tensor *x, const Routing *routing) {
    const bool adapts = adapter_width(linear) > 0, casts = linear->format[direction] != FORMAT_FLOATX;
    const bool has_d_weight = adapts || linear->gradient.plain;
    if (direction == PRODUCT_D_WEIGHT && !has_d_weight) return;
    const bool plain = !casts || (direction == PRODUCT_FORWARD ? adapts : has_d_weight);
    if (casts) prepare(x, FORM_BY_ROWS);
    copy_to_experts(sorted, x, (plain ? FORM_PLAIN : 0) | (casts ? FORM_BY_ROWS : 0), routing);
}
