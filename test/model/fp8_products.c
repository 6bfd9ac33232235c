// A linear layer's three products in FP8: fp8_products ROWS IN OUT, in a folder with the raw arrays x, weight and d_y.
// It writes y, d_x and d_weight beside them.
#include <stdio.h>

#include "kernels/linear.h"
#include "test/kernels/arrays.h"

static Tensor new_tensor(int rows, int columns) {
    return plain_tensor(zeros((size_t)rows * columns, sizeof(floatX)), rows, columns);
}

static Tensor read_operand(const char *path, int rows, int columns) {
    Tensor x = new_tensor(rows, columns);
    FILE *file = fopen(path, "rb");
    if (!file || fread(x.plain, sizeof(floatX), elements_of(&x), file) != elements_of(&x))
        fail_run("cannot read %s", path);
    fclose(file);
    float *scale = zeros(1, sizeof *scale);
    x.by_rows = operand_in(FORMAT_E4M3, zeros(elements_of(&x), 1), scale);
    x.by_columns = operand_in(FORMAT_E4M3, zeros(elements_of(&x), 1), scale);
    x.maximum = zeros(1, sizeof *x.maximum);
    measure_maximum(x.maximum, x.plain, elements_of(&x));
    return x;
}

static void write_result(const char *path, const Tensor *x) {
    write_whole_file(path, x->plain, elements_of(x) * sizeof(floatX));
}

int main(int argc, char **argv) {
    if (argc != 4) fail_input("expected ROWS IN OUT");
    int rows = (int)strtol(argv[1], NULL, 10), in = (int)strtol(argv[2], NULL, 10);
    int out = (int)strtol(argv[3], NULL, 10);
    Tensor x = read_operand("x", rows, in), d_y = read_operand("d_y", rows, out);
    Tensor y = new_tensor(rows, out), d_x = new_tensor(rows, in);
    Linear linear = {.weight = read_operand("weight", out, in),
                     .gradient = new_tensor(out, in),
                     .format = {FORMAT_E4M3, FORMAT_E4M3, FORMAT_E4M3}};
    prepare(&linear.weight, FORM_BY_ROWS);
    linear.weight.plain = NULL, linear.weight.ready = FORM_BY_ROWS;  // as it arrives from a gather

    linear_forward(store_into(&y), &x, &linear);
    linear_backward_input(store_into(&d_x), &d_y, &linear);
    linear_backward_weight(&linear, EPILOGUE_STORE, &d_y, &x);
    write_result("y", &y);
    write_result("d_x", &d_x);
    write_result("d_weight", &linear.gradient);
    free_arrays();
    return 0;
}
