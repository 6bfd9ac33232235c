// E4M3's rounding, and products of operands that are all zeros or have an outlier.
#include <math.h>

#include "kernels/linear.h"
#include "test/kernels/arrays.h"

enum { LARGEST_CODE = 0x7e, ROWS = 32, IN = 48, OUT = 16 };

static float value_of(int code) {
    int exponent = code >> 3, mantissa = code & 7;
    return exponent == 0 ? ldexpf((float)mantissa, -9) : ldexpf((float)(8 + mantissa), exponent - 10);
}

static void every_value_and_every_tie_rounds_as_the_format_says(void) {
    for (int code = 0; code <= LARGEST_CODE; code++) {
        CHECK(e4m3_to_float((uint8_t)code) == value_of(code) &&
              e4m3_to_float((uint8_t)(code | 0x80)) == -value_of(code));
        CHECK(e4m3_nearest(value_of(code)) == code && e4m3_nearest(-value_of(code)) == (code | 0x80));
        if (code == LARGEST_CODE) break;
        float tie = (value_of(code) + value_of(code + 1)) / 2;
        CHECK(e4m3_nearest(nextafterf(tie, 0)) == code && e4m3_nearest(nextafterf(tie, INFINITY)) == code + 1);
        CHECK(e4m3_nearest(tie) == code + code % 2);
    }
    CHECK(value_of(LARGEST_CODE) == E4M3_LARGEST);
    CHECK(e4m3_nearest(1e30f) == LARGEST_CODE && e4m3_nearest(-INFINITY) == (LARGEST_CODE | 0x80));
    CHECK(isnan(e4m3_to_float(e4m3_nearest(NAN))));
}

// Returns the FP8 product's relative error, and leaves the product in `out`.
static double fp8_error(floatX *out, floatX *x) {
    floatX *weight = random_floatx((size_t)OUT * IN, 0.1f, 1), *exact = zeros((size_t)ROWS * OUT, sizeof *exact);
    float maxima[2];
    Linear plain = {.weight = plain_tensor(weight, OUT, IN)}, fp8 = plain;
    Tensor in = plain_tensor(x, ROWS, IN), result = plain_tensor(exact, ROWS, OUT);
    linear_forward(store_into(&result), &in, &plain);

    Tensor *operands[] = {&fp8.weight, &in};
    for (int i = 0; i < COUNT_OF(operands); i++) {
        Tensor *operand = operands[i];
        operand->by_rows = operand->by_columns =
            operand_in(FORMAT_E4M3, zeros(elements_of(operand), 1), zeros(1, sizeof(float)));
        operand->maximum = &maxima[i];
        measure_maximum(operand->maximum, operand->plain, elements_of(operand));
    }
    for (int direction = 0; direction < COUNT_OF(fp8.format); direction++) fp8.format[direction] = FORMAT_E4M3;
    result.plain = out;
    linear_forward(store_into(&result), &in, &fp8);
    double difference = 0, norm = 1e-300;
    for (int i = 0; i < ROWS * OUT; i++) {
        difference += pow((double)to_float(out[i]) - to_float(exact[i]), 2);
        norm += pow(to_float(exact[i]), 2);
    }
    return sqrt(difference / norm);
}

static void zeros_give_zeros_and_an_outlier_leaves_the_rest_finite(void) {
    floatX out[ROWS * OUT];
    CHECK(fp8_error(out, zeros((size_t)ROWS * IN, sizeof(floatX))) == 0);

    floatX *x = random_floatx((size_t)ROWS * IN, 1, 2);
    memset(x, 0, IN * sizeof *x);
    CHECK(fp8_error(out, x) < 0.06);
    x[IN] = to_floatX(1e4f);
    CHECK(fp8_error(out, x) < 0.06);
    for (int i = 0; i < OUT; i++) CHECK(to_float(out[i]) == 0 && to_float(out[2 * OUT + i]) != 0);
    free_arrays();
}

static void saturation_does_not_hide_an_infinity(void) {
    floatX out[ROWS * OUT], *x = random_floatx((size_t)ROWS * IN, 1, 2);
    x[0] = to_floatX(INFINITY);
    fp8_error(out, x);
    CHECK(!isfinite(to_float(out[0])));
    free_arrays();
}

int main(void) {
    RUN(every_value_and_every_tie_rounds_as_the_format_says);
    RUN(zeros_give_zeros_and_an_outlier_leaves_the_rest_finite);
    RUN(saturation_does_not_hide_an_infinity);
    return tests_exit_status();
}
