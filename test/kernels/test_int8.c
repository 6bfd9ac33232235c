// INT8's rotation, rounding and product, each against its definition in kernels.h.
#include <math.h>

#include "test/kernels/arrays.h"

static double hadamard(int i, int j) { return __builtin_parity(i & j) ? -0.125 : 0.125; }

// Element i of a line whose values lie `stride` apart, after the rotation.
static double rotated(const floatX *line, size_t stride, int i) {
    const int first = i / ROTATION * ROTATION;
    double sum = 0;
    for (int j = 0; j < ROTATION; j++) sum += hadamard(i - first, j) * to_float(line[(first + j) * stride]);
    return sum;
}

static Operand int8_operand(int rows, int columns) {
    return operand_in(FORMAT_INT8, zeros(rows, columns), zeros(rows, sizeof(float)));
}

static Tensor with_copies(floatX *x, int rows, int columns) {
    Tensor tensor = plain_tensor(x, rows, columns);
    tensor.by_rows = int8_operand(rows, columns), tensor.by_columns = int8_operand(columns, rows);
    return tensor;
}

// How far the bytes are from the rotated values at worst, in steps of their line's scale.
static double worst_steps(Operand cast, const floatX *x, int n_lines, int length, bool by_rows) {
    const int8_t *bytes = cast.data;
    double worst = 0;
    for (size_t line = 0; line < (size_t)n_lines; line++) {
        for (int i = 0; i < length; i++) {
            const double exact = by_rows ? rotated(x + line * length, 1, i) : rotated(x + line, n_lines, i);
            const double steps = fabs(bytes[line * length + i] - exact / cast.scales[line]);
            worst = steps <= worst ? worst : steps;  // NaN stays
        }
    }
    return worst;
}

static int largest_byte(const int8_t *bytes, int count) {
    int largest = 0;
    for (int i = 0; i < count; i++) largest = MAX(largest, abs(bytes[i]));
    return largest;
}

static void the_rotation_is_the_hadamard_matrix(void) {
    const size_t elements = (size_t)ROTATION * ROTATION;
    floatX *identity = zeros(elements, sizeof *identity);
    for (int i = 0; i < ROTATION; i++) identity[i * ROTATION + i] = to_floatX(1);
    const Operand cast = int8_operand(ROTATION, ROTATION);
    int8_t *bytes = cast.data;
    cast_int8_rows(bytes, cast.scales, identity, (Stretch){0, elements, ROTATION}, false);
    for (int i = 0; i < ROTATION; i++) {
        CHECK(cast.scales[i] == int8_scale(0.125f));
        for (int j = 0; j < ROTATION; j++) CHECK(bytes[i * ROTATION + j] == 127 * 8 * hadamard(i, j));
    }
    free_arrays();
}

static void each_copy_is_the_nearest_to_the_rotated_values(void) {
    enum { ROWS = 128, COLUMNS = 192 };
    floatX *x = random_floatx((size_t)ROWS * COLUMNS, 1, 1);
    x[5] = to_floatX(1e3f);
    memset(x + COLUMNS, 0, COLUMNS * sizeof *x);
    const Tensor both = with_copies(x, ROWS, COLUMNS);
    cast_int8(&both, FORM_BY_ROWS | FORM_BY_COLUMNS);
    CHECK(worst_steps(both.by_rows, x, ROWS, COLUMNS, true) < 0.501);
    CHECK(worst_steps(both.by_columns, x, COLUMNS, ROWS, false) < 0.501);

    const Operand cast = int8_operand(ROWS, COLUMNS);
    int8_t *bytes = cast.data;
    cast_int8_rows(bytes, cast.scales, x, (Stretch){0, elements_of(&both), COLUMNS}, false);
    CHECK(worst_steps(cast, x, ROWS, COLUMNS, true) < 0.501);
    for (size_t row = 0; row < ROWS; row++) CHECK(largest_byte(bytes + row * COLUMNS, COLUMNS) == (row == 1 ? 0 : 127));
    free_arrays();
}

static void shares_that_split_a_row_give_the_bytes_of_the_whole(void) {
    enum { ROWS = 3, COLUMNS = 3 * ROTATION, ELEMENTS = ROWS * COLUMNS };
    const floatX *x = random_floatx(ELEMENTS, 1, 2);
    const Operand whole = int8_operand(ROWS, COLUMNS);
    cast_int8_rows(whole.data, whole.scales, x, (Stretch){0, ELEMENTS, COLUMNS}, false);
    for (size_t cut = ROTATION; cut < ELEMENTS; cut += ROTATION) {
        const Stretch shares[] = {{0, cut, COLUMNS}, {cut, ELEMENTS - cut, COLUMNS}};
        float *scales = zeros(2, ROWS * sizeof *scales);
        int8_t *bytes = zeros(ELEMENTS, 1);
        for (size_t s = 0; s < 2; s++) cast_int8_rows(NULL, scales + s * ROWS, x + shares[s].first, shares[s], false);
        largest_of_pieces(scales, scales, 2, ROWS, STREAM_COMPUTE);
        for (int s = 0; s < 2; s++)
            cast_int8_rows(bytes + shares[s].first, scales, x + shares[s].first, shares[s], true);
        for (int row = 0; row < ROWS; row++) CHECK(scales[row] == whole.scales[row]);
        CHECK(memcmp(bytes, whole.data, ELEMENTS) == 0);
    }
    free_arrays();
}

// The bytes have one sign, so that long sums outgrow fp32's 24 bits.
static Operand random_operand(int rows, int columns, int sign, uint32_t key) {
    int8_t *bytes = zeros(rows, columns);
    for (int i = 0; i < rows * columns; i++) bytes[i] = (int8_t)(sign * (127 - (int)(random_bits(key, i) % 8)));
    return operand_in(FORMAT_INT8, bytes, random_floats(rows, 0.01f, 0.005f, key));
}

static void the_product_is_exact_integer_arithmetic(void) {
    enum { M = 32, N = 16 };
    const int lengths[] = {ROTATION, 17 * ROTATION, INT8_LONGEST_SUM};
    for (int l = 0; l < COUNT_OF(lengths); l++) {
        const int k = lengths[l];
        const Operand a = random_operand(M, k, 1, 3), b = random_operand(N, k, -1, 4);
        const int8_t *left = a.data, *right = b.data;
        floatX *before = random_floatx((size_t)M * N, 100, 5), stored[M * N], added[M * N];
        memcpy(added, before, sizeof added);
        multiply(stored, a, b, M, N, k, PRODUCT_FORWARD, false);
        multiply(added, a, b, M, N, k, PRODUCT_D_WEIGHT, true);
        for (int at = 0; at < M * N; at++) {
            const int i = at / N, j = at % N;
            int64_t sum = 0;
            for (int t = 0; t < k; t++) sum += (int64_t)left[i * k + t] * right[j * k + t];
            const float expected = to_float(to_floatX((float)sum * a.scales[i] * b.scales[j]));
            CHECK(to_float(stored[at]) == expected);
            CHECK(to_float(added[at]) == to_float(to_floatX(to_float(before[at]) + expected)));
        }
        free_arrays();
    }
}

// As in the logits' gradient, one large value sets a line's scale, and the others come to `steps` of it. Returns their
// mean byte.
static double mean_small_byte(double steps, unsigned form, bool dithers) {
    enum { SIDE = 4 * ROTATION };
    floatX *x = zeros((size_t)SIDE * SIDE, sizeof *x);
    for (int line = 0; line < SIDE; line++) {
        for (int i = 0; i < SIDE; i += ROTATION) {
            x[form == FORM_BY_ROWS ? line * SIDE + i : i * SIDE + line] = to_floatX(i == 0 ? 127 : (float)steps);
        }
    }
    Tensor tensor = with_copies(x, SIDE, SIDE);
    tensor.dithers = dithers;
    cast_int8(&tensor, form);
    const Operand cast = form == FORM_BY_ROWS ? tensor.by_rows : tensor.by_columns;
    const int8_t *bytes = cast.data;
    double sum = 0;
    for (int i = 0; i < SIDE * SIDE; i++) {
        const double value = bytes[i] * 8.0 * cast.scales[i / SIDE];
        if (i % SIDE < ROTATION) CHECK(fabs(value - 127) < 1.5);  // the noise never wraps 127 around
        if (i % SIDE >= ROTATION) sum += value;
    }
    free_arrays();
    return sum / (SIDE * (SIDE - ROTATION));
}

// The mean of 49,152 draws has a standard error of at most 0.0023.
static void dithering_keeps_small_values_on_average(void) {
    const double steps[] = {0, 0.03125, -0.125, 0.375};
    for (unsigned form = FORM_BY_ROWS; form <= FORM_BY_COLUMNS; form *= 2) {
        for (int i = 0; i < COUNT_OF(steps); i++) {
            CHECK(mean_small_byte(steps[i], form, false) == 0);
            CHECK(fabs(mean_small_byte(steps[i], form, true) - steps[i]) < 0.01);
        }
    }
}

static void rounding_hides_no_infinity_and_no_nan(void) {
    const float bad[] = {INFINITY, NAN};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        floatX *x = random_floatx((size_t)ROTATION * ROTATION, 1, 6);
        x[1] = to_floatX(bad[i]);
        const Tensor tensor = with_copies(x, ROTATION, ROTATION);
        cast_int8(&tensor, FORM_BY_ROWS | FORM_BY_COLUMNS);
        CHECK(!isfinite(tensor.by_rows.scales[0]) && !isfinite(tensor.by_columns.scales[1]));
        float scales[ROTATION];
        cast_int8_rows(NULL, scales, x, (Stretch){0, elements_of(&tensor), ROTATION}, false);
        CHECK(!isfinite(scales[0]) && isfinite(scales[1]));
    }
    free_arrays();
}

int main(void) {
    RUN(the_rotation_is_the_hadamard_matrix);
    RUN(each_copy_is_the_nearest_to_the_rotated_values);
    RUN(shares_that_split_a_row_give_the_bytes_of_the_whole);
    RUN(the_product_is_exact_integer_arithmetic);
    RUN(dithering_keeps_small_values_on_average);
    RUN(rounding_hides_no_infinity_and_no_nan);
    return tests_exit_status();
}
