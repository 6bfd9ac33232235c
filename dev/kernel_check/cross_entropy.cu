#include <cmath>

#include "dev/kernel_check/harness.cuh"

static constexpr int QWEN_VOCABULARY = 248320;
static constexpr float GRADIENT_SCALE = 1.0f / 7000;
static constexpr Limits LOSS = {1e-6, 1e-6};

// The target's element is most of a row's norm, and one last place of it may differ.
static constexpr Limits GRADIENT = {1e-3, 0x1p-7};

static void check_cross_entropy(int rows, int vocabulary) {
    auto logits = normal("logits", rows, vocabulary, 4);
    fill_normal(logits.rows(0, 1), 10, 200);  // exp() overflows
    fill_normal(logits.rows(1, 1), 10, -200);
    fill_normal(logits.rows(2, 1), 1, NAN);  // without a target it must not matter
    std::vector<int> targets(rows);
    for (int row = 0; row < rows; row++) targets[row] = row % 5 == 2 ? -1 : row * 11 % MIN(vocabulary, 40);
    targets[0] = 0, targets[1] = vocabulary - 1, targets[3] = vocabulary / 2;
    auto target_array = from_values("targets", 1, rows, targets);
    auto weights = normal<float>("weights", 1, rows, GRADIENT_SCALE);
    auto log_p = poisoned<float>("log_p", 1, rows), log_p_alone = copy_of(log_p);
    auto total = from_values<double>("total", 1, 1, {-3.0});
    run_both([&] {
        OP(cross_entropy)(log_p_alone, logits, target_array, nullptr, rows, vocabulary);
        OP(cross_entropy)(log_p, logits, target_array, weights, rows, vocabulary);
        OP(add_up)(total, log_p, rows);
    });
    expect_close(log_p, LOSS);
    expect_close(total, LOSS);
    expect_same_bits(log_p_alone, log_p);
    expect_close(logits, GRADIENT);
    if (vocabulary > 40) expect_close(logits.rows(4, rows - 4).columns(40, vocabulary - 40, "non-targets"), GRADIENT);
}

// The last rows lie beyond 2^31 logits. They must get what they get as a chunk of their own.
static void check_long_chunk() {
    constexpr int ROWS = 9000, LAST = 400;
    auto logits = normal("logits", ROWS, QWEN_VOCABULARY, 4);
    Array<floatX> alone = {copy_of(logits.rows(ROWS - LAST, LAST))};
    auto targets = from_values("targets", 1, ROWS, std::vector<int>(ROWS, QWEN_VOCABULARY - 1));
    auto weights = normal<float>("weights", 1, ROWS, 0, GRADIENT_SCALE);
    auto log_p = poisoned<float>("log_p", ROWS, 1), log_p_alone = poisoned<float>("log_p alone", LAST, 1);
    auto run = [&](float *out, Array<floatX> chunk, int rows, bool backward) {
        OP(cross_entropy)(out, chunk, targets, backward ? (float *)weights : nullptr, rows, QWEN_VOCABULARY);
    };
    run_both([&] { run(log_p_alone, alone, LAST, true); });
    expect_close(alone, GRADIENT);
    run_gpu([&] { run(log_p, logits, ROWS, true); });
    expect_same_bits(logits.rows(ROWS - LAST, LAST), alone);
    expect_same_bits(log_p.rows(ROWS - LAST, LAST), log_p_alone);
    time_gpu("4096 rows", [&] { run(log_p, logits, 4096, true); });
    time_gpu("loss only", [&] { run(log_p, logits, 4096, false); });
}

// Each row has zeros, a 1 at its target, and perhaps one rival.
static void check_hits(int vocabulary) {
    const int last = vocabulary - 1, middle = vocabulary / 2;
    const struct {
        int target, rival;
        float value, hit;
    } rows[] = {{0, last, 0.5f, 1}, {last, 0, 0.5f, 1},     {0, last, 2, 0}, {last, 0, 2, 0}, {middle, last, 1, 1},
                {middle, 0, 1, 0},  {middle, last, NAN, 0}, {0, 0, NAN, 0},  {-1, 0, 0, 0}};
    std::vector<floatX> values((size_t)COUNT_OF(rows) * vocabulary, to_floatX(0));
    std::vector<int> targets;
    std::vector<float> expected;
    for (const auto &row : rows) {
        floatX *logits = &values[targets.size() * vocabulary];
        if (row.target >= 0) logits[row.target] = to_floatX(1);
        logits[row.rival] = to_floatX(row.value);
        targets.push_back(row.target), expected.push_back(row.hit);
    }
    auto logits = from_values("logits", COUNT_OF(rows), vocabulary, values);
    auto target_array = from_values("targets", 1, COUNT_OF(rows), targets);
    auto hits = poisoned<float>("hits", 1, COUNT_OF(rows));
    run_both([&] { OP(mark_hits)(hits, logits, target_array, COUNT_OF(rows), vocabulary); });
    expect_twin_bits(hits);
    expect(hits.read() == expected, "the wrong rows are hits");
}

CASES {
    for (int vocabulary : {5, 1001, 49152, 150001, QWEN_VOCABULARY}) {
        add_case(SMALL, text("mark_hits 9 x %d", vocabulary), [=] { check_hits(vocabulary); });
        add_case(SMALL, text("cross_entropy 7 x %d", vocabulary), [=] { check_cross_entropy(7, vocabulary); });
    }
    add_case(LARGE, "cross_entropy 9000 x 248320", check_long_chunk);
}
