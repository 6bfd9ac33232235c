#include "dev/kernel_check/harness.cuh"

static void check_add_norm(int rows, int width, float offset, bool maxima) {
    auto x = normal("x", rows, width, 2, 0.3f), branch = normal("branch", rows, width);
    fill_normal(x.rows(0, 1), 1e-3f, 0);  // eps matters
    fill_normal(branch.rows(0, 1), 0, 0);
    auto weight = normal<float>("weight", 1, width, 0.3f, 1 - offset), d_weight = normal<float>("d_weight", 1, width);
    auto sum = poisoned("sum", rows, width), normed = poisoned("normed", rows, width);
    auto d_normed = copy_of(branch), d_sum = normal("d_sum", rows, width), d_alone = poisoned("d_alone", rows, width);
    fill_normal(d_normed, 1, 0.5f);
    auto forward = [&](Array<floatX> out, floatX *new_sum, floatX *in, floatX *addend) {
        Norm norm = {weight, nullptr, offset, 1e-6f};
        OP(add_norm_forward)(out.tensor(), new_sum, in, addend, &norm);
    };
    auto backward = [&](Array<floatX> out, Tensor *again, bool accumulate) {
        Norm norm = {weight, accumulate ? (float *)d_weight : nullptr, offset, 1e-6f};
        OP(add_norm_backward)(out.tensor(), again, d_normed, sum, &norm, accumulate);
    };
    for (const View &out : {normed, d_sum, d_normed})
        if (maxima) add_maximum(out);
    run_both([&] {
        forward(normed, sum, x, branch);
        backward(d_alone, nullptr, false);
        backward(d_sum, d_normed.tensor(), true);
    });
    expect_twin_bits(sum);
    expect_close(normed, ROUNDED_ONCE);
    expect_close(d_alone, ROUNDED_ONCE);
    expect_close(d_sum, ROUNDED_ONCE);
    expect_close(d_weight, FP32_SUM);
    expect_same_bits(d_normed, normed);
    for (const View &out : {normed, d_sum, d_normed})
        if (maxima) expect_maximum(out);

    auto in_place = poisoned("normed in place", rows, width), from_sum = poisoned("normed from the sum", rows, width);
    run_gpu([&] {
        forward(in_place, x, x, branch);
        forward(from_sum, nullptr, sum, nullptr);
    });
    expect_same_bits(x, sum);
    expect_same_bits(in_place, normed);
    expect_same_bits(from_sum, normed);
    time_gpu("forward", [&] { forward(normed, sum, x, branch); });
    time_gpu("no branch", [&] { forward(normed, nullptr, sum, nullptr); });
    time_gpu("backward", [&] { backward(d_sum, d_normed.tensor(), true); });
}

CASES {
    for (auto [rows, width] : {std::pair(1, 64), {4301, 64}, {131, 576}, {37, 2560}, {267, 5120}, {3, 8192}}) {
        add_case(SMALL, text("add_norm %d x %d", rows, width),
                 [rows = rows, width = width] { check_add_norm(rows, width, width == 576 ? 0 : 1, true); });
    }
    for (int width : {1024, 2560, 5120}) {
        add_case(LARGE, text("add_norm 8192 x %d", width), [=] { check_add_norm(8192, width, 1, false); });
    }
    add_case(LARGE, "add_norm for fp8 8192 x 5120", [] { check_add_norm(8192, 5120, 1, true); });
}
