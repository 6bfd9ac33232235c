// The router and the moves between tokens and sorted rows.
#include "dev/kernel_check/harness.cuh"

// A Routing whose arrays can be compared one by one.
struct RoutingArrays {
    RouterShape shape;
    int tokens;
    Array<int> choices = poisoned<int>("choices", tokens, shape.chosen),
               rows = poisoned<int>("rows", tokens, shape.chosen);
    Array<int> counts = poisoned<int>("counts", 1, shape.experts),
               first_row = poisoned<int>("first rows", 1, shape.experts + 1);
    Array<float> weights = poisoned<float>("row weights", sorted_rows(shape, tokens), 1);

    Routing on_this_side() const { return {shape, tokens, choices, rows, counts, first_row, weights}; }
};

static void check_moves(const RoutingArrays &arrays, int width) {
    const int T = arrays.tokens, all_rows = sorted_rows(arrays.shape, T);
    const Int8Copies x(normal("x", T, width)), sorted(poisoned("sorted", all_rows, width));
    fill_uniform(x.by_rows, -127, 127), fill_uniform(x.row_scales, 1, 2);
    auto terms = normal("terms", all_rows, width), sum = poisoned("sum", T, width), added = normal("added", T, width);
    auto copy = [&](unsigned forms) {
        const Routing routing = arrays.on_this_side();
        Tensor to = sorted.tensor(), from = x.tensor();
        from.ready = forms;
        OP(copy_to_experts)(&to, &from, forms, &routing);
    };
    auto add = [&](Array<floatX> out, bool accumulate) {
        const Routing routing = arrays.on_this_side();
        OP(sum_from_experts)(out.tensor(), terms, &routing, accumulate);
    };
    run_both([&] { copy(FORM_PLAIN | FORM_BY_ROWS), add(sum, false), add(added, true); });
    for (const View &result : std::vector<View>{sorted.plain, sorted.by_rows, sorted.row_scales, sum, added}) {
        expect_twin_bits(result);
    }
    time_gpu("copy", [&] { copy(FORM_PLAIN); });
    time_gpu("bytes", [&] { copy(FORM_BY_ROWS); });
    time_gpu("sum", [&] { add(added, true); });
}

enum Router { RANDOM, ZEROS, ONE_FAVOURITE };

static void check_routing(RouterShape shape, int T, int width, Router kind) {
    const int E = shape.experts, all_rows = sorted_rows(shape, T), PARTS = 2;
    const RoutingArrays arrays = {shape, T};
    auto x = normal("x", T, width), router = normal("router", E, width, kind == ZEROS ? 0 : 2 / sqrtf(width));
    auto bias = normal<float>("bias", 1, E), logits = poisoned<float>("probabilities", T, E);
    fill_normal(bias.columns(0, 1), 0, -60), fill_normal(bias.columns(E - 1, 1), 0, 14);
    std::vector<int> token_marks(T);
    for (int t = 0; t < T; t++) token_marks[t] = t % 100 >= 97 ? -1 : t;
    auto marks = from_values("marks", T, 1, token_marks);

    Action multiply = [&] { OP(multiply_into_fp32)(logits, x, router, T, E, width); };
    run_both(multiply);
    expect_close(logits, FP32_SUM);
    share_gpu_values(logits);  // equal logits leave no near tie to chance

    auto counts = normal<float>("load", 1, E), sums = normal<float>("sums of probabilities", 1, E);
    auto d_weights = normal<float>("d_weights", all_rows, PARTS), d_probability = normal<float>("d_probability", 1, E);
    auto d_logits = poisoned("d_logits", T, E), balanced = poisoned("d_logits, balancing", T, E);
    Action choose = [&] {
        const Routing routing = arrays.on_this_side();
        OP(route_by_logits)(&routing, logits, kind == ONE_FAVOURITE ? (float *)bias : nullptr, marks);
    };
    Action backward = [&] {
        const Routing routing = arrays.on_this_side();
        OP(route_backward)(d_logits, d_weights, PARTS, nullptr, shape.normalizes ? nullptr : (float *)logits, &routing);
    };
    run_both([&] {
        const Routing routing = arrays.on_this_side();
        choose(), backward();
        OP(add_expert_load)(counts, sums, &routing, logits);
        OP(route_backward)(balanced, d_weights, PARTS, d_probability, logits, &routing);
    });
    for (const View &result : std::vector<View>{arrays.choices, arrays.rows, arrays.counts, arrays.first_row, counts}) {
        expect_twin_bits(result);
    }
    for (const View &result : {logits, arrays.weights, sums}) expect_close(result, FP32_SUM);
    // A row has a few values, so one last place can be all of its error.
    for (const View &result : {d_logits, balanced}) expect_close(result, {ROUNDED_ONCE.overall, 0x1p-7});
    const std::vector<int> chosen = arrays.counts.read();
    const int real = T - T / 100 * 3 - MAX(T % 100 - 97, 0);
    if (kind == ZEROS) expect(chosen[0] == real && chosen[shape.chosen - 1] == real, "ties go to the lowest indices");
    if (kind == ONE_FAVOURITE)
        expect(chosen[0] == 0 && chosen[E - 1] == real, "one expert gets none, and one gets all");

    check_moves(arrays, width);
    time_gpu("backward", backward);
    time_gpu("logits", multiply);
    time_gpu("choose", choose);
}

// A run that has diverged must still end with its own message, and not with a stray write.
static void check_nan_logits() {
    const RoutingArrays arrays = {{40, 4, true}, 64};
    auto logits = normal<float>("logits", 64, 40);
    fill_normal(logits.rows(0, 9), 0, NAN), fill_normal(logits.columns(2, 1), 0, NAN);
    auto marks = from_values("marks", 64, 1, std::vector<int>(64));
    run_both([&] {
        const Routing routing = arrays.on_this_side();
        OP(route_by_logits)(&routing, logits, nullptr, marks);
    });
    expect_twin_bits(arrays.choices);
    expect_twin_bits(arrays.rows);
    expect(std::isnan(arrays.weights.read()[arrays.rows.read()[63 * 4]]), "a NaN should reach the token's weights");
}

// The last token's last row starts past element 2^31.
static void check_far_rows() {
    constexpr int T = 33024, WIDTH = 8192;
    const RoutingArrays arrays = {{8, 8, true}, T};
    const Routing routing = arrays.on_this_side();
    auto logits = normal<float>("logits", T, 8);
    auto marks = from_values("marks", T, 1, std::vector<int>(T));
    auto x = normal("x", T, WIDTH), sorted = poisoned("sorted", sorted_rows(arrays.shape, T), WIDTH);
    run_gpu([&] {
        route_by_logits(&routing, logits, nullptr, marks);
        copy_to_experts(sorted.tensor(), x.tensor(), FORM_PLAIN, &routing);
    });
    expect_same_bits(sorted.rows(7 * (size_t)T, T), x);
    fill_normal(sorted.rows(0, 7 * (size_t)T), 0, 0);
    auto sum = poisoned("sum", T, WIDTH);
    run_gpu([&] { sum_from_experts(sum.tensor(), sorted, &routing, false); });
    expect_close(sum, x, {0, 0});
}

CASES {
    const struct {
        Size size;
        RouterShape shape;
        int tokens, width;
        Router kind;
    } cases[] = {{SMALL, {5, 2, true}, 128, 64, RANDOM},
                 {SMALL, {256, 8, true}, 1160, 320, ONE_FAVOURITE},
                 {SMALL, {128, 8, false}, 384, 2112, RANDOM},
                 {SMALL, {70, 10, true}, 256, 128, ZEROS},
                 {SMALL, {MAX_EXPERTS, MAX_CHOSEN, false}, 128, 64, RANDOM},
                 {LARGE, {256, 8, true}, 16384, 2048, RANDOM}};
    for (auto c : cases) {
        add_case(c.size,
                 text("routing %d tokens, %d of %d%s", c.tokens, c.shape.chosen, c.shape.experts,
                      c.kind == ZEROS ? ", ties" : ""),
                 [=] { check_routing(c.shape, c.tokens, c.width, c.kind); });
    }
    add_case(SMALL, "routing, logits that are NaN", check_nan_logits);
    add_case(LARGE, "routing past 2^31 elements", check_far_rows);
}
