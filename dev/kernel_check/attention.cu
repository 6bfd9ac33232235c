#include <math.h>

#include "dev/kernel_check/harness.cuh"

namespace {

// The kernels round the softmax's weights, their gradients and the gated d_out to bf16 for the tensor cores, and the
// twin does not. The scores' gradient cancels to zero at an example's first row, so d_q and d_k have a higher floor.
constexpr Limits OUTPUT = {3e-3, 5e-3}, GRADIENT = {4.5e-3, 8e-3}, CANCELLING_GRADIENT = {4.5e-3, 1e-2, 1};
constexpr Limits LOG_SUMS = {2e-6, 2e-6};

const std::vector<int> AWKWARD_LENGTHS = {1, 2, 3, 63, 64, 65, 129, 1, 184};

struct Layer {
    AttentionShape shape;
    Pack pack;
    int rows = pack.rows, query_width = attention_out_width(shape), key_width = shape.kv_heads * shape.head_size;
    Array<bf16> qk = normal("qk", rows, attention_qk_width(shape));
    Array<bf16> projected = normal("projected", rows, attention_projected_width(shape), 2);
    Array<bf16> d_out = normal("d_out", rows, query_width), out = poisoned("out", rows, query_width);
    Array<bf16> d_qk = poisoned("d_qk", rows, attention_qk_width(shape));
    Array<bf16> d_projected = poisoned("d_projected", rows, attention_projected_width(shape));
    Array<float> log_sums = poisoned<float>("log_sums", shape.heads, rows);
    Array<float> scratch = poisoned<float>("scratch", shape.heads, rows);

    Layer(AttentionShape shape, const std::vector<int> &lengths) : shape(shape), pack(lengths) {}

    void forward() const { OP(attention_forward)(out.tensor(), log_sums, qk, projected, shape, pack); }
    void backward(const Array<bf16> &consumed_d_out) const {
        OP(attention_backward)
        (d_qk, d_projected.tensor(), consumed_d_out, scratch, out, log_sums, qk, projected, shape, pack);
    }
    void run_on_gpu() const {
        Array<bf16> consumed = copy_of(d_out);
        run_gpu([&] { forward(), backward(consumed); });
    }
    View d_keys() const { return d_qk.columns(query_width, key_width, "d_k"); }
    View d_values() const { return d_projected.columns(attention_value_column(shape), key_width, "d_v"); }
};

void compare_with_twin(const Layer &layer) {
    AttentionShape shape = layer.shape;
    add_maximum(layer.out), add_maximum(layer.d_projected);
    run_both([&] { layer.forward(); });
    expect_maximum(layer.out);
    expect_close(layer.out, OUTPUT);
    expect_close(layer.log_sums, LOG_SUMS);

    share_gpu_values(layer.out);
    run_both([&] { layer.backward(layer.d_out); });
    expect_close(layer.d_qk.columns(0, layer.query_width, "d_q"), CANCELLING_GRADIENT);
    expect_close(layer.d_keys(), CANCELLING_GRADIENT);
    expect_close(layer.d_values(), GRADIENT);
    expect_poisoned(layer.d_projected.columns(attention_key_column(shape), layer.key_width));
    std::vector<View> written = {layer.d_values()};
    for (int head = 0; head < shape.heads && shape.gated; head++) {
        written.push_back(layer.d_projected.columns((2 * head + 1) * shape.head_size, shape.head_size));
    }
    expect_maximum(layer.d_projected, written);
    for (int head : {0, shape.heads - 1}) {
        int column = head * attention_query_stride(shape);
        expect_poisoned(layer.d_projected.columns(column, shape.head_size));
        if (!shape.gated) continue;
        expect_close(layer.d_projected.columns(column + shape.head_size, shape.head_size, "d_gate"), ROUNDED_ONCE);
    }
}

void check_and_time(AttentionShape shape) {
    Layer layer(shape, TYPICAL_LENGTHS);
    compare_with_twin(layer);
    time_gpu("forward", [&] { layer.forward(); });
    time_gpu("backward", [&] { layer.backward(layer.d_out); });
}

// Scores in the hundreds, whose exponentials overflow, and gates that are fully shut or open. With values this
// large, d_projected's maximum is a gate's.
void check_extremes(AttentionShape shape) {
    Layer layer(shape, {200, 56});
    fill_normal(layer.qk.rows(100, 20), 10, 0);
    fill_normal(layer.projected.columns(attention_value_column(shape), layer.key_width), 64, 0);
    fill_uniform(layer.projected.rows(0, 4).columns(0, attention_key_column(shape)), -200, 200);
    compare_with_twin(layer);
}

// Every other example turns into NaN, which would survive even a weight of zero.
void check_isolation(AttentionShape shape) {
    for (size_t spoiled_parity : {0, 1}) {
        Layer layer(shape, AWKWARD_LENGTHS);
        layer.run_on_gpu();
        View results[] = {layer.out, layer.d_qk, layer.d_projected};
        View before[] = {copy_of(layer.out), copy_of(layer.d_qk), copy_of(layer.d_projected)};
        auto for_examples = [&](size_t parity, auto visit) {
            for (size_t e = 0, start = 0; e < AWKWARD_LENGTHS.size(); start += AWKWARD_LENGTHS[e++]) {
                if (e % 2 == parity) visit(start, AWKWARD_LENGTHS[e]);
            }
        };
        for_examples(spoiled_parity, [&](int start, int length) {
            for (View input : {layer.qk, layer.projected, layer.d_out}) fill_normal(input.rows(start, length), 1, NAN);
        });
        layer.run_on_gpu();
        for_examples(1 - spoiled_parity, [&](int start, int length) {
            for (int i = 0; i < 3; i++) expect_same_bits(results[i].rows(start, length), before[i].rows(start, length));
        });
    }
}

// The twin would need minutes. With a gradient on the last query alone, every result that it reaches is a short sum.
void check_long_example(int length) {
    constexpr int N = 256;
    Layer layer({.heads = 2, .kv_heads = 1, .head_size = N, .rotary_size = 0, .gated = false}, {length});
    fill_normal(layer.d_out.rows(0, length - 1), 0, 0);
    fill_normal(layer.d_out.columns(0, N), 0, 0);
    layer.run_on_gpu();

    std::vector<bf16> qk = layer.qk.read(), projected = layer.projected.read(), d_out = layer.d_out.read();
    const bf16 *q = &qk[(length - 1) * 3 * N + N], *d_o = &d_out[(length - 1) * 2 * N + N];
    auto k = [&](int t, int i) { return to_float(qk[t * 3 * N + 2 * N + i]); };
    auto v = [&](int t, int i) { return to_float(projected[t * 4 * N + 3 * N + i]); };
    std::vector<double> p(length), d_p(length), o(N), d_q(N);
    double sum = 0, row_term = 0, scale = 1 / sqrt(N);
    for (int t = 0; t < length; t++) {
        for (int i = 0; i < N; i++) p[t] += to_float(q[i]) * k(t, i), d_p[t] += to_float(d_o[i]) * v(t, i);
        sum += p[t] = exp(p[t] * scale);
    }
    for (int t = 0; t < length; t++) row_term += (p[t] /= sum) * d_p[t];
    std::vector<bf16> d_k(length * N), d_v(length * N);
    for (int t = 0; t < length; t++) {
        double d_score = scale * p[t] * (d_p[t] - row_term);
        for (int i = 0; i < N; i++) {
            o[i] += p[t] * v(t, i), d_q[i] += d_score * k(t, i);
            d_k[t * N + i] = to_floatX(d_score * to_float(q[i])), d_v[t * N + i] = to_floatX(p[t] * to_float(d_o[i]));
        }
    }
    auto expect_last_row = [&](const View &array, const std::vector<double> &values, Limits limits) {
        std::vector<bf16> row;
        for (double value : values) row.push_back(to_floatX(value));
        expect_close(array.rows(length - 1, 1).columns(N, N), from_values("expected", 1, N, row), limits);
    };
    expect_last_row(layer.out, o, OUTPUT);
    expect_last_row(layer.d_qk, d_q, GRADIENT);
    expect_close(layer.d_keys(), from_values("expected", length, N, d_k), CANCELLING_GRADIENT);
    expect_close(layer.d_values(), from_values("expected", length, N, d_v), GRADIENT);
}

std::string name_of(AttentionShape s) {
    return text("attention %d/%d x %d%s", s.heads, s.kv_heads, s.head_size, s.gated ? " gated" : "");
}

}  // namespace

CASES {
    // An odd and an even group for each head size, since they are different kernels.
    const AttentionShape shapes[] = {{8, 2, 256, 0, true}, {3, 1, 256, 0, false}, {4, 2, 128, 0, false},
                                     {4, 4, 128, 0, true}, {9, 3, 64, 0, false},  {6, 1, 64, 0, true},
                                     {7, 1, 128, 0, false}};
    for (AttentionShape shape : shapes) {
        add_case(SMALL, name_of(shape), [=] { compare_with_twin(Layer(shape, AWKWARD_LENGTHS)); });
    }
    for (AttentionShape shape : {shapes[0], shapes[4]}) {
        add_case(LARGE, name_of(shape) + ", isolation", [=] { check_isolation(shape); });
    }
    add_case(LARGE, name_of(shapes[0]) + ", extremes", [=] { check_extremes(shapes[0]); });
    add_case(LARGE, "attention, one example of 32768", [] { check_long_example(32768); });
    const AttentionShape qwen_27b = {24, 4, 256, 0, true};
    add_case(LARGE, name_of(qwen_27b) + ", 8192 rows", [=] { check_and_time(qwen_27b); });
}
