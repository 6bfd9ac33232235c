// The delta rule on the inputs that break chunked forms of it. The yardstick is the recurrence in double precision,
// and its finite differences for the gradients.
#include <math.h>

#include "test/kernels/arrays.h"

enum { ROWS = 128, SIZE = 128 };
static const DeltaShape shape = {.key_heads = 1, .value_heads = 1, .head_size = SIZE};
static const double limit = sizeof(floatX) == sizeof(float) ? 1e-5 : 0x1p-8;  // results are rounded to floatX once

// A row of `x` is q, k, v, then beta's logit and g.
enum { Q = 0, K = SIZE, V = 2 * SIZE, B = 3 * SIZE, G, WIDTH };
static double x[ROWS][WIDTH], expected_out[ROWS][SIZE];

static double sigmoid(double b) { return 1 / (1 + exp(-b)); }

// Fills expected_out, and returns its product with d_out.
static double recurrence(const floatX *d_out) {
    static double S[SIZE][SIZE];  // (value, key)
    double product = 0;
    memset(S, 0, sizeof S);
    for (int t = 0; t < ROWS; t++) {
        double decay = exp(x[t][G]), beta = sigmoid(x[t][B]);
        for (int j = 0; j < SIZE; j++) {
            double recalled = 0, out = 0;
            for (int i = 0; i < SIZE; i++) recalled += decay * S[j][i] * x[t][K + i];
            for (int i = 0; i < SIZE; i++) {
                S[j][i] = decay * S[j][i] + x[t][K + i] * beta * (x[t][V + j] - recalled);
                out += S[j][i] * x[t][Q + i];
            }
            expected_out[t][j] = out / sqrt(SIZE);
            product += expected_out[t][j] * to_float(d_out[t * SIZE + j]);
        }
    }
    return product;
}

static double direction(int t, int column) { return random_signed_unit(9, (uint64_t)t * WIDTH + column); }

static void move_columns(int first, int end, double distance) {
    for (int t = 0; t < ROWS; t++) {
        for (int c = first; c < end; c++) x[t][c] += distance * direction(t, c);
    }
}

// Along a random direction in these columns. Both sides of the comparison are of about the gradient's norm.
static void check_gradient(float gradient[ROWS][WIDTH], int first, int end, const floatX *d_out) {
    const double h = 1e-5;
    move_columns(first, end, h);
    double ahead = recurrence(d_out);
    move_columns(first, end, -2 * h);
    double slope = (ahead - recurrence(d_out)) / (2 * h), found = 0, squares = 0;
    move_columns(first, end, h);
    for (int t = 0; t < ROWS; t++) {
        for (int c = first; c < end; c++) {
            found += gradient[t][c] * direction(t, c);
            squares += (double)gradient[t][c] * gradient[t][c];
        }
    }
    CHECK(isfinite(squares) && fabs(found - slope) <= 3 * limit * sqrt(squares));
}

static void check_against_recurrence(void) {
    static floatX qkv[ROWS][B], d_qkv[ROWS][B], out[ROWS][SIZE];
    static float beta[ROWS], g[ROWS], d_b[ROWS], d_g[ROWS], gradient[ROWS][WIDTH];
    for (int t = 0; t < ROWS; t++) {
        for (int c = 0; c < B; c++) qkv[t][c] = to_floatX((float)x[t][c]), x[t][c] = to_float(qkv[t][c]);
        beta[t] = (float)sigmoid(x[t][B]), g[t] = (float)x[t][G];
        x[t][B] = log(beta[t] / (1.0 - beta[t])), x[t][G] = g[t];
    }
    PackLayout pack = pack_of((int[]){ROWS}, 1);
    const floatX *d_out = random_floatx((size_t)ROWS * SIZE, 1, 5);
    delta_rule_forward((floatX *)out, NULL, NULL, (floatX *)qkv, beta, g, shape, &pack);
    delta_rule_backward((floatX *)d_qkv, d_b, d_g, NULL, d_out, NULL, (floatX *)qkv, beta, g, shape, &pack);

    recurrence(d_out);
    double errors = 0, squares = 0;
    for (int t = 0; t < ROWS; t++) {
        for (int j = 0; j < SIZE; j++) {
            errors += pow(to_float(out[t][j]) - expected_out[t][j], 2);
            squares += pow(expected_out[t][j], 2);
        }
        for (int c = 0; c < B; c++) gradient[t][c] = to_float(d_qkv[t][c]);
        gradient[t][B] = d_b[t], gradient[t][G] = d_g[t];
    }
    CHECK(squares > 0 && sqrt(errors / squares) <= limit);
    const int starts[] = {Q, K, V, B, G, WIDTH};
    for (int i = 0; i + 1 < COUNT_OF(starts); i++) check_gradient(gradient, starts[i], starts[i + 1], d_out);
    free_arrays();
}

// Queries and keys of about unit length, any beta, and a slow decay.
static void draw_inputs(void) {
    for (int t = 0; t < ROWS; t++) {
        for (int c = 0; c < WIDTH; c++) x[t][c] = random_signed_unit(1, t * WIDTH + c) * (c < V ? sqrt(3.0 / SIZE) : 2);
        x[t][G] = -0.01 * fabs(x[t][G]);
    }
}

static void heads_that_forget_fast_or_never_give_no_nan(void) {
    const double gates[] = {0, -1e-6, -28, -100};
    draw_inputs();
    for (int t = 0; t < ROWS; t++) x[t][G] = gates[random_bits(2, t) % COUNT_OF(gates)];
    check_against_recurrence();
}

static void zero_keys_write_nothing(void) {
    draw_inputs();
    for (int t = 0; t < ROWS; t++) {
        if (t < 3 || t % 5 == 0 || t >= TILE_ROWS) memset(&x[t][K], 0, SIZE * sizeof(double));
    }
    check_against_recurrence();
}

static void equal_keys_with_beta_near_1_stay_exact(void) {
    draw_inputs();
    for (int t = 0; t < TILE_ROWS; t++) {
        memmove(&x[t][K], &x[0][K], SIZE * sizeof(double));
        x[t][B] = 7, x[t][G] = 0;
    }
    check_against_recurrence();
}

int main(void) {
    RUN(heads_that_forget_fast_or_never_give_no_nan);
    RUN(zero_keys_write_nothing);
    RUN(equal_keys_with_beta_near_1_stay_exact);
    return tests_exit_status();
}
