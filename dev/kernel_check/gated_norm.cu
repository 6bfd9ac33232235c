#include "dev/kernel_check/harness.cuh"

static void check_gated_norm(DeltaShape shape, int rows, bool maxima) {
    int width = delta_value_width(shape), z_column = delta_qkv_width(shape);
    auto x = normal("x", rows, width, 0.1f), qkvz = poisoned("qkvz", rows, z_column + width);
    fill_normal(x.rows(0, 1), 1e-3f, 0);  // eps matters
    fill_normal(qkvz.columns(z_column, width), 3, 0);
    auto weight = normal<float>("weight", 1, shape.head_size, 0.3f, 1),
         d_weight = normal<float>("d_weight", 1, shape.head_size);
    auto out = poisoned("out", rows, width), again = poisoned("out again", rows, width);
    auto d_out = normal("d_out", rows, width), d_x = poisoned("d_x", rows, width);
    auto d_qkvz = poisoned("d_qkvz", rows, z_column + width);
    Action forward = [&] {
        Norm norm = {weight, nullptr, 0, 1e-6f};
        OP(gated_norm_forward)(out.tensor(), x, qkvz, &norm, shape);
    };
    auto backward = [&](floatX *d_in, Tensor *out_again) {
        Norm norm = {weight, out_again ? (float *)d_weight : nullptr, 0, 1e-6f};
        OP(gated_norm_backward)(d_in, d_qkvz.tensor(), out_again, d_out, x, qkvz, &norm, shape);
    };
    for (const View &filled : {out, again, d_qkvz})
        if (maxima) add_maximum(filled);
    run_both([&] {
        forward();
        backward(d_x, again.tensor());
    });
    expect_close(out, ROUNDED_ONCE);
    expect_close(d_x, ROUNDED_ONCE);
    expect_close(d_qkvz.columns(z_column, width, "d_z"), ROUNDED_ONCE);
    expect_close(d_weight, FP32_SUM);
    expect_poisoned(d_qkvz.columns(0, z_column));

    if (maxima && rows % 16 == 0) {
        Copies copies(rows, width);
        copies.take_maximum_of(out);
        Tensor cast = copies.tensor();
        auto d_x_too = poisoned("d_x beside the cast", rows, width);
        run_gpu([&] { backward(d_x_too, &cast); });
        copies.expect_cast_of(out);
        expect_same_bits(d_x_too, d_x);
        time_gpu("casting", [&] { backward(d_x_too, &cast); });
    }

    run_gpu([&] { backward(d_out, nullptr); });  // in place, with a frozen weight
    expect_same_bits(d_out, d_x);
    expect_same_bits(again, out);
    for (const View &filled : {(View)out, (View)again, d_qkvz.columns(z_column, width)})
        if (maxima) expect_maximum(filled);
    time_gpu("forward", forward);
    time_gpu("backward", [&] { backward(d_out, again.tensor()); });
}

CASES {
    add_case(SMALL, "gated_norm 37 x 3 heads", [] { check_gated_norm({1, 3, 128}, 37, true); });
    add_case(SMALL, "gated_norm 1501 x 6 heads", [] { check_gated_norm({2, 6, 128}, 1501, true); });
    add_case(SMALL, "gated_norm for fp8 144 x 3 heads", [] { check_gated_norm({1, 3, 128}, 144, true); });
    for (int heads : {16, 48}) {
        add_case(LARGE, text("gated_norm 8192 x %d heads", heads), [=] {
            check_gated_norm({16, heads, 128}, 8192, false);
        });
    }
    add_case(LARGE, "gated_norm for fp8 8192 x 48 heads", [] { check_gated_norm({16, 48, 128}, 8192, true); });
}
