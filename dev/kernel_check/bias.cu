#include "kernels/bias.h"

#include "dev/kernel_check/harness.cuh"

// `frozen` is the bias without a gradient, or -1.
static void check_bias(AttentionShape shape, int rows, int frozen) {
    const int width = attention_projected_width(shape);
    auto projected = normal("projected", rows, width), d_projected = normal("d_projected", rows, width);
    std::vector<Array<float>> weights, gradients;
    for (int i = 0; i < N_BIASES; i++) {
        weights.push_back(normal<float>("bias", 1, bias_width(shape, i), 4));
        gradients.push_back(normal<float>("d_bias", 1, bias_width(shape, i)));
    }
    auto run = [&](bool backward) {
        Biases biases = {};
        for (int i = 0; i < N_BIASES; i++) {
            biases.weight[i] = weights[i];
            float *gradient = gradients[i];  // the twin has a copy only of what it has asked for
            if (i != frozen) biases.gradient[i] = gradient;
        }
        if (backward) return OP(bias_backward)(biases, d_projected, shape, rows);
        OP(bias_forward)(projected, biases, shape, rows);
    };
    run_both([&] { run(false), run(true); });
    expect_twin_bits(projected);
    for (const Array<float> &gradient : gradients) expect_close(gradient, FP32_SUM);
    time_gpu("forward", [&] { run(false); });
    time_gpu("backward", [&] { run(true); });
}

static void add(Size size, AttentionShape shape, int rows, int frozen) {
    add_case(size,
             text("bias %d/%d x %d, %d rows%s", shape.heads, shape.kv_heads, shape.head_size, rows,
                  frozen < 0 ? "" : ", one frozen"),
             [=] { check_bias(shape, rows, frozen); });
}

CASES {
    add(SMALL, {14, 2, 64, 64, false}, 384, -1);  // Qwen2.5-0.5B: each bias ends inside a block
    add(SMALL, {12, 2, 128, 128, false}, 128, 0);
    add(SMALL, {5, 5, 64, 64, false}, 256, 1);
    add(LARGE, {28, 4, 128, 128, false}, 8192, -1);  // Qwen2.5-7B
}
