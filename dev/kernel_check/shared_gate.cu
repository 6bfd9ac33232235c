#include "dev/kernel_check/harness.cuh"

static void check_shared_gate(int rows, int width, int parts) {
    auto x = normal("x", rows, width), gate = normal("gate", 1, width, 2 / sqrtf(width));
    auto weights = poisoned<float>("weights", 1, rows), d_weights = normal<float>("d_weights", rows, parts);
    auto d_logits = poisoned("d_logits", 1, rows);
    Action forward = [&] { OP(shared_gate_forward)(weights, x, gate, rows, width); };
    Action backward = [&] { OP(shared_gate_backward)(d_logits, {weights, d_weights}, parts, rows); };
    run_both([&] { forward(), backward(); });
    expect_close(weights, FP32_SUM);
    expect_close(d_logits, ROUNDED_ONCE);
    time_gpu("forward", forward);
}

CASES {
    add_case(SMALL, "shared gate 301 x 264", [] { check_shared_gate(301, 264, 3); });
    add_case(LARGE, "shared gate 16384 x 2048", [] { check_shared_gate(16384, 2048, 2); });
}
