#include <algorithm>
#include <cmath>

#include "dev/kernel_check/harness.cuh"

static Array<float> rope_table(int positions, int rotary_size) {
    std::vector<float> table((size_t)positions * rotary_size);
    for (int position = 0, half = rotary_size / 2; position < positions; position++) {
        for (int i = 0; i < half; i++) {
            double angle = position * pow(1e4, -(double)i / half);
            table[position * rotary_size + i] = (float)cos(angle);
            table[position * rotary_size + half + i] = (float)sin(angle);
        }
    }
    return from_values("rope", positions, rotary_size, table);
}

static void check_qk_norm_rope(AttentionShape shape, bool norms, const std::vector<int> &lengths) {
    Pack pack(lengths);
    int size = shape.head_size, width = attention_projected_width(shape), qk_width = attention_qk_width(shape);
    auto rope = rope_table(*std::max_element(lengths.begin(), lengths.end()), shape.rotary_size);
    auto projected = normal("projected", pack.rows, width), d_qk = normal("d_qk", pack.rows, qk_width);
    fill_normal(projected.rows(5, 1), 1e-3f, 0);  // eps matters
    fill_normal(d_qk.rows(5, 1), 1e-3f, 0);
    auto qk = poisoned("qk", pack.rows, qk_width), d_projected = poisoned("d_projected", pack.rows, width);
    float offset = shape.gated;
    auto weights = normal<float>("weights", 2, size, 0.3f, 1 - offset), d_weights = normal<float>("d_weights", 2, size);
    auto run = [&](bool backward) {
        Norm q = {}, k = {};
        if (norms) q = {weights, d_weights, offset, 1e-6f}, k = {q.weight + size, q.gradient + size, offset, 1e-6f};
        if (backward)
            return OP(qk_norm_rope_backward)(d_projected.tensor(), d_qk, projected, &q, &k, rope, shape, pack);
        OP(qk_norm_rope_forward)(qk, projected, &q, &k, rope, shape, pack);
    };
    float earlier_maximum = norms ? 0 : 1e9f;
    add_maximum(d_projected, earlier_maximum);
    run_both([&] { run(false), run(true); });

    int kv_width = shape.kv_heads * size, stride = attention_query_stride(shape);
    expect_close(qk.columns(0, qk_width - kv_width, "q"), ROUNDED_ONCE);
    expect_close(qk.columns(qk_width - kv_width, kv_width, "k"), ROUNDED_ONCE);
    expect_close(d_projected.columns(attention_key_column(shape), kv_width, "d_k"), ROUNDED_ONCE);
    expect_poisoned(d_projected.columns(attention_value_column(shape), kv_width, "d_v"));
    std::vector<View> written = {d_projected.columns(attention_key_column(shape), kv_width)};
    for (int head = 0; head < shape.heads; head++) {
        written.push_back(d_projected.columns(head * stride, size, "d_q"));
        expect_close(written.back(), {ROUNDED_ONCE.overall, 4e-3});
        if (shape.gated) expect_poisoned(d_projected.columns(head * stride + size, size, "d_gate"));
    }
    expect_maximum(d_projected, written, earlier_maximum);
    if (norms) expect_close(d_weights, FP32_SUM);
    time_gpu("forward", [&] { run(false); });
    time_gpu("backward", [&] { run(true); });
}

static void add(Size size, AttentionShape shape, bool norms) {
    std::vector<int> lengths = size == LARGE ? TYPICAL_LENGTHS : std::vector<int>{1, 2, 65, 188};
    add_case(size,
             text("qk_norm_rope %d/%d x %d, turn %d%s", shape.heads, shape.kv_heads, shape.head_size, shape.rotary_size,
                  norms ? "" : ", no norm"),
             [=] { check_qk_norm_rope(shape, norms, lengths); });
}

CASES {
    for (int size : {64, 128, 256}) {
        add(SMALL, {6, 2, size, size / 4, true}, true);
        add(SMALL, {5, 5, size, size, false}, true);
    }
    add(SMALL, {9, 3, 64, 64, false}, false);
    add(SMALL, {7, 1, 128, 128, false}, false);
    // A block takes 8 such rows, so these are more blocks than a grid has along y.
    add_case(LARGE, "qk_norm_rope, 524,416 rows", [] {
        check_qk_norm_rope({1, 1, 256, 64, false}, false, std::vector<int>(4097, 128));
    });
    add_case(SMALL, "qk_norm_rope names the rotary sizes that it lacks", [] {
        expect(rope_requirement({4, 2, 64, 24, false}) && !rope_requirement({4, 2, 64, 32, false}),
               "24 alone is refused");
    });
    add(LARGE, {8, 2, 256, 64, true}, true);
    add(LARGE, {24, 4, 256, 64, true}, true);
}
