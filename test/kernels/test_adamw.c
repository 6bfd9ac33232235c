// AdamW over many steps. These are trivial in fp32; in bf16, plain rounding would fail them.
#include <math.h>

#include "kernels/kernels.h"
#include "test/check.h"

enum { N = 1024, STEPS = 1000 };
#define BETA1 0.9
#define BETA2 0.999

typedef struct {
    floatX weight[N], m[N], v[N], gradient[N];
    int8_t low_bits[N];
} Trained;

static void fill(floatX *values, float value) {
    for (int i = 0; i < N; i++) values[i] = to_floatX(value);
}

static double mean(const floatX *values) {
    double sum = 0;
    for (int i = 0; i < N; i++) sum += to_float(values[i]);
    return sum / N;
}

static void run_steps(Trained *x, double rate) {
    for (int t = 1; t <= STEPS; t++) {
        AdamStep step = {.gradient_scale = 1,
                         .one_minus_beta1 = (float)(1 - BETA1),
                         .one_minus_beta2 = (float)(1 - BETA2),
                         .eps = 1e-8f,
                         .step_size = (float)(rate / (1 - pow(BETA1, t))),
                         .second_correction = (float)(1 / (1 - pow(BETA2, t)))};
        adamw(x->weight, NULL, x->low_bits, x->m, x->v, x->gradient, N, step, (Noise){random_bits(7, t), 0},
              STREAM_COMPUTE);
    }
}

static void a_thousand_updates_of_1e_6_move_a_weight_by_1e_3(void) {
    Trained x = {0};
    fill(x.weight, 0.02f);
    fill(x.gradient, 0.01f);
    double start = to_float(x.weight[0]), mean_move = 0;
    run_steps(&x, 1e-6);
    for (int i = 0; i < N; i++) {
        double move = start - load_master(x.weight, x.low_bits, i);
        mean_move += move / N;
        CHECK(fabs(move / 1e-3 - 1) < 0.1);
        CHECK(fabs(start - move - to_float(x.weight[i])) <= 0x1p-14);  // the products read the nearest bf16
    }
    CHECK(fabs(mean_move / 1e-3 - 1) < 0.01);
}

// A step takes a thousandth off, and bf16's spacing is at least 1 / 256.
static void the_second_moment_decays_at_beta2_0_999(void) {
    Trained x = {0};
    fill(x.v, 1);
    run_steps(&x, 0);
    CHECK(fabs(mean(x.v) / pow(BETA2, STEPS) - 1) < 0.01);
}

static void the_second_moment_keeps_growing(void) {
    Trained x = {0};
    fill(x.gradient, 1);
    run_steps(&x, 0);
    CHECK(fabs(mean(x.v) / (1 - pow(BETA2, STEPS)) - 1) < 0.01);
    CHECK(fabs(mean(x.m) - 1) < 0.001);
}

int main(void) {
    RUN(a_thousand_updates_of_1e_6_move_a_weight_by_1e_3);
    RUN(the_second_moment_decays_at_beta2_0_999);
    RUN(the_second_moment_keeps_growing);
    return tests_exit_status();
}
