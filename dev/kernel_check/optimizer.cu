// gradient_reduce, adamw and fill_random, whose results have their twins' bits.
#include <cmath>

#include "dev/kernel_check/harness.cuh"

static constexpr Noise NOISE = {0x1234567, (1ull << 32) - 1003};  // the index passes 32 bits within a vector
static constexpr Limits SQUARES = {1e-7, 1e-7};
static constexpr int WIDTH = 1024;  // long arrays are compared in rows of this

template <typename T = floatX>
static Array<T> flat(const char *name, size_t n, float deviation, float mean = 0) {
    return n % WIDTH == 0 ? normal<T>(name, n / WIDTH, WIDTH, deviation, mean) : normal<T>(name, 1, n, deviation, mean);
}

static void check_reduce(size_t n, int n_pieces, size_t stride, bool accumulate, Stream stream) {
    auto gradient = flat("gradient", MAX(n, 1), 1e-3f), pieces = flat("pieces", n_pieces * stride + 1, 1e-3f);
    auto squares = poisoned<double>("squares", 1, 1);
    Action reduce = [&] {
        OP(gradient_reduce)(gradient, squares, pieces, n_pieces, stride, n, accumulate, NOISE, stream);
    };
    run_both(reduce);
    expect_twin_bits(gradient);
    expect_close(squares, SQUARES);
    time_gpu("", reduce);
}

static void check_reduce_fp32(size_t n, int n_pieces, bool with_squares) {
    auto pieces = flat<float>("pieces", n_pieces * n, 1);
    auto squares = poisoned<double>("squares", 1, 1);
    run_both([&] {
        OP(gradient_reduce_fp32)
        (pieces, with_squares ? (double *)squares : nullptr, pieces, n_pieces, n, STREAM_COLLECTIVE);
    });
    expect_twin_bits(pieces);
    with_squares ? expect_close(squares, SQUARES) : expect_poisoned(squares);
}

static AdamStep adam_step(int t, double lr, double beta2, double weight_decay) {
    return {0.5f,
            0.1f,
            (float)(1 - beta2),
            1e-8f,
            (float)(lr / (1 - pow(0.9, t))),
            (float)(1 / (1 - pow(beta2, t))),
            (float)(lr * weight_decay)};
}

struct AdamState {
    size_t n;
    Array<floatX> weight = flat("weight", n, 0.02f), gradient = flat("gradient", n, 1e-3f);
    Array<floatX> m = flat("m", n, 0), v = flat("v", n, 0);
    Array<int8_t> low_bits = flat<int8_t>("low_bits", n, 0);

    void update(int t, double lr, double beta2, double weight_decay) {
        Noise noise = {random_bits(NOISE.key, t), NOISE.first_index};
        OP(adamw)
        (weight, weight.tensor()->maximum, low_bits, m, v, gradient, n, adam_step(t, lr, beta2, weight_decay), noise,
         STREAM_COMPUTE);
    }
};

static void check_adamw(size_t n) {
    AdamState state = {n};
    fill_uniform(state.low_bits, -128, 127);
    fill_normal(state.gradient.rows(0, 1).columns(0, 5), 0, 0);
    run_both([&] {
        for (int t : {1, 2, 3}) state.update(t, 1e-3, 0.95, 0.1);
    });
    for (const View &result : {(View)state.weight, (View)state.low_bits, (View)state.m, (View)state.v})
        expect_twin_bits(result);
    time_gpu("", [&] { state.update(4, 1e-3, 0.95, 0.1); });
    for (float before : {1e9f, 0.0f}) {
        add_maximum(state.weight, before);
        run_gpu([&] { state.update(4, 1e-3, 0.95, 0.1); });
        expect_maximum(state.weight, {state.weight}, before);
    }
    time_gpu("for fp8", [&] { state.update(4, 1e-3, 0.95, 0.1); });
    for (const View &zeroed : {state.gradient, state.m, state.v}) fill_normal(zeroed, 0, 0);
    time_gpu("unseen tokens' rows", [&] { state.update(4, 1e-3, 0.95, 0.1); });
}

static void check_adamw_fp32(size_t n) {
    auto weight = flat<float>("weight", n, 1), gradient = flat<float>("gradient", n, 1e-3f);
    auto m = flat<float>("m", n, 0), v = flat<float>("v", n, 0);
    run_both([&] {
        for (int t : {1, 2, 3}) OP(adamw_fp32)(weight, m, v, gradient, n, adam_step(t, 1e-3, 0.95, 0.1));
    });
    for (const View &result : {weight, m, v}) expect_twin_bits(result);
}

static double mean(const std::vector<floatX> &values) {
    double sum = 0;
    for (floatX value : values) sum += to_float(value);
    return sum / values.size();
}

// Each update is a hundredth of a bf16 weight's spacing, and each decay of v a quarter of its own at most.
static void check_small_updates_add_up() {
    constexpr int STEPS = 1000;
    AdamState state = {4096};
    fill_normal(state.weight, 0, 0.02f);
    fill_normal(state.gradient, 0, 0.25f);
    auto train = [&](int first_step) {
        run_gpu([&] {
            for (int t = first_step; t < first_step + STEPS; t++) state.update(t, 1e-6, 0.999, 0);
        });
    };
    double start = mean(state.weight.read()), worst = 0;
    train(1);
    std::vector<floatX> weights = state.weight.read();
    std::vector<int8_t> low_bits = state.low_bits.read();
    double moved = 0;
    for (size_t i = 0; i < state.n; i++) {
        double distance = start - load_master(weights.data(), low_bits.data(), i);
        moved += distance / state.n;
        worst = fmax(worst, fabs(distance / 1e-3 - 1));
    }
    double v_before = mean(state.v.read());
    fill_normal(state.gradient, 0, 0);
    train(STEPS + 1);
    double decay = mean(state.v.read()) / v_before;
    note(text("moved %.4e, worst off by %.1f%%, v decayed to %.4f", moved, 100 * worst, decay));
    expect(fabs(moved / 1e-3 - 1) < 0.01 && worst < 0.15, "the weights should move by 1e-3");
    expect(fabs(decay / pow(0.999, STEPS) - 1) < 0.01, "v should decay to 0.3677");
}

static void check_fill_random(size_t n) {
    auto out = poisoned("out", 1, n);
    run_both([&] { OP(fill_random)(out, n, 0.03f, NOISE); });
    expect_twin_bits(out);
}

static void add_reduce(Size size, size_t n, int n_pieces, size_t stride, bool accumulate, Stream stream) {
    add_case(size, text("gradient_reduce %zu %s %d pieces", n, accumulate ? "+=" : "=", n_pieces),
             [=] { check_reduce(n, n_pieces, stride, accumulate, stream); });
}

CASES {
    constexpr size_t SHARE = 48 << 20;  // an eighth of one of the 27B's layers
    add_reduce(SMALL, 0, 2, 8, false, STREAM_COLLECTIVE);
    add_reduce(SMALL, 5000, 3, 5120, true, STREAM_COLLECTIVE);
    add_reduce(SMALL, 5000, 2, 5003, false, STREAM_COMPUTE);
    add_reduce(SMALL, 4099, 9, 4104, true, STREAM_COMPUTE);
    add_reduce(SMALL, 4099, 0, 0, false, STREAM_COMPUTE);
    add_reduce(LARGE, SHARE, 8, SHARE, false, STREAM_COMPUTE);
    add_reduce(LARGE, SHARE, 1, SHARE, true, STREAM_COMPUTE);
    add_reduce(LARGE, 2 * SHARE, 0, 0, false, STREAM_COMPUTE);
    add_case(SMALL, "gradient_reduce_fp32 4099, 3 pieces", [] { check_reduce_fp32(4099, 3, true); });
    add_case(SMALL, "gradient_reduce_fp32 4099, no norm", [] { check_reduce_fp32(4099, 2, false); });
    for (size_t n : {4099, 5000}) {
        add_case(SMALL, text("adamw %zu", n), [=] { check_adamw(n); });
        add_case(SMALL, text("fill_random %zu", n), [=] { check_fill_random(n); });
    }
    add_case(SMALL, "adamw_fp32 4099", [] { check_adamw_fp32(4099); });
    add_case(LARGE, text("adamw %zu", SHARE), [] { check_adamw(SHARE); });
    add_case(LARGE, "adamw keeps small updates", check_small_updates_add_up);
}
