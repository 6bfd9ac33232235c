#include <cmath>

#include "dev/kernel_check/harness.cuh"

struct Convolution {
    DeltaShape shape;
    Pack pack;
    int width = delta_qkv_width(shape), keys = delta_key_width(shape), values = delta_value_width(shape);
    Array<floatX> qkvz = normal("qkvz", pack.rows, width + values), d_qkv = normal("d_qkv", pack.rows, width);
    Array<floatX> qkv = poisoned("qkv", pack.rows, width), d_qkvz = poisoned("d_qkvz", pack.rows, width + values);
    Array<float> weight = normal<float>("weight", width, CONVOLUTION_WIDTH, 0.7f);
    Array<float> d_weight = normal<float>("d_weight", width / shape.head_size, shape.head_size *CONVOLUTION_WIDTH);

    int heads = shape.value_heads;
    Array<floatX> ba = normal("ba", pack.rows, 2 * heads, 3), d_ba = poisoned("d_ba", pack.rows, 2 * heads);
    Array<float> a_log = normal<float>("a_log", 1, heads, 2), dt_bias = normal<float>("dt_bias", 1, heads, 2, -2);
    Array<float> d_a_log = normal<float>("d_a_log", 1, heads), d_dt_bias = normal<float>("d_dt_bias", 1, heads);
    Array<float> beta = poisoned<float>("beta", pack.rows, heads), g = poisoned<float>("g", pack.rows, heads);
    Array<float> d_b = normal<float>("d_b", pack.rows, heads), d_g = normal<float>("d_g", pack.rows, heads);

    DeltaGates gates() { return {ba, a_log, dt_bias, beta, g, d_b, d_g, d_ba, d_a_log, d_dt_bias}; }
    void forward() {
        DeltaGates all = gates();
        OP(convolution_and_gates_forward)(qkv, &all, qkvz, weight, shape, pack);
    }
    void backward(bool frozen = false) {
        DeltaGates all = gates();
        if (frozen) all.d_a_log = all.d_dt_bias = nullptr;
        float *gradient = frozen ? nullptr : (float *)d_weight;
        OP(convolution_and_gates_backward)(d_qkvz.tensor(), gradient, &all, d_qkv, qkvz, weight, shape, pack);
    }
};

static void expect_gates(const Convolution &c) {
    constexpr Limits EVERY_ROW = {1e-6, 2e-6, 1e-6};  // a decay near 1 needs its tiny g right as well
    expect_close(c.beta, EVERY_ROW);
    expect_close(c.g, EVERY_ROW);
    expect_twin_bits(c.d_ba.columns(0, c.heads, "d_b"));
    // One element can be a row's norm.
    expect_close(c.d_ba.columns(c.heads, c.heads, "d_a"), {ROUNDED_ONCE.overall, 0x1p-7});
    expect_close(c.d_a_log, FP32_SUM);
    expect_close(c.d_dt_bias, FP32_SUM);
}

static void check_convolution(DeltaShape shape, const std::vector<int> &lengths) {
    Convolution c = {shape, Pack(lengths)};
    fill_normal(c.qkvz.rows(0, 1), 1e-4f, 0);  // the L2 norm's eps matters
    fill_normal(c.d_qkv.rows(0, 1), 1e-3f, 0);
    fill_uniform(c.ba.rows(0, 4), -120, 120);  // exp() overflows
    add_maximum(c.d_qkvz, 0);
    run_both([&] { c.forward(), c.backward(); });
    expect_close(c.qkv.columns(0, 2 * c.keys, "qk"), ROUNDED_ONCE);
    expect_close(c.qkv.columns(2 * c.keys, c.values, "v"), ROUNDED_ONCE);
    expect_close(c.d_qkvz.columns(0, 2 * c.keys, "d_qk"), ROUNDED_ONCE);
    expect_close(c.d_qkvz.columns(2 * c.keys, c.values, "d_v"), ROUNDED_ONCE);
    expect_close(c.d_weight, FP32_SUM);
    expect_poisoned(c.d_qkvz.columns(c.width, c.values));
    expect_maximum(c.d_qkvz.columns(0, c.width));
    expect_gates(c);

    View trained = copy_of(c.d_qkvz), trained_d_ba = copy_of(c.d_ba);
    fill_normal(c.d_ba, 1, 0);
    add_maximum(c.d_qkvz, 1e9f);
    run_gpu([&] { c.backward(true); });
    expect_same_bits(c.d_qkvz, trained);
    expect_same_bits(c.d_ba, trained_d_ba);
    expect_maximum(c.d_qkvz, {}, 1e9f);
    time_gpu("forward", [&] { c.forward(); });
    time_gpu("backward", [&] { c.backward(); });
}

// Every other example becomes NaN, which no product with zero can hide. The rest must keep their bits.
static void check_isolation(const std::vector<int> &lengths, size_t first_changed) {
    Convolution c = {{1, 3, 128}, Pack(lengths)};
    run_gpu([&] { c.forward(), c.backward(); });
    View qkv = copy_of(c.qkv), d_qkvz = copy_of(c.d_qkvz);
    for (size_t e = 0, row = 0; e < lengths.size(); row += lengths[e++]) {
        if (e % 2 != first_changed) continue;
        fill_normal(c.qkvz.rows(row, lengths[e]), 1, NAN);
        fill_normal(c.d_qkv.rows(row, lengths[e]), 1, NAN);
    }
    run_gpu([&] { c.forward(), c.backward(); });
    for (size_t e = 0, row = 0; e < lengths.size(); row += lengths[e++]) {
        if (e % 2 == first_changed) continue;
        expect_same_bits(c.qkv.rows(row, lengths[e]), qkv.rows(row, lengths[e]));
        expect_same_bits(c.d_qkvz.rows(row, lengths[e]), d_qkvz.rows(row, lengths[e]));
    }
}

CASES {
    std::vector<int> ragged = {1, 2, 3, 63, 64, 65, 129, 1, 1, 52, 2, 1};
    add_case(SMALL, "convolution ragged, 1 and 3 heads", [=] { check_convolution({1, 3, 128}, ragged); });
    add_case(SMALL, "convolution one example, 3 and 3 heads", [] { check_convolution({3, 3, 128}, {128}); });
    add_case(SMALL, "convolution isolates even examples", [=] { check_isolation(ragged, 1); });
    add_case(SMALL, "convolution isolates odd examples", [=] { check_isolation(ragged, 0); });
    for (int heads : {16, 48}) {
        add_case(LARGE, text("convolution 8192, 16 and %d heads", heads), [=] {
            check_convolution({16, heads, 128}, TYPICAL_LENGTHS);
        });
    }
}
