#include <cmath>

#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/common/runtime.cuh"
#include "kernels/scratch.h"

namespace {

constexpr int HEAD = 128;

// A token's gates, from a uniform draw in (0, 1) for each.
struct Regime {
    const char *name;
    float (*g)(float draw, int head);
    float (*beta)(float draw);
    float likeness;  // of a head's q and k: the weight of what they share, against 1 for their own noise
    Limits values, gates;
    bool dg_vanishes = false;
};

float any_beta(float draw) { return draw; }
float beta_near_1(float draw) { return 1 - 1e-3f * draw; }
float extreme_beta(float draw) { return draw < 0.2f ? 0 : draw < 0.4f ? 1 : powf(1e-8f, (draw - 0.4f) / 0.6f); }
float decay_by_head(float draw, int head) { return -draw * powf(0.2f, head % 6); }
float slow_decay(float draw, int) { return -1e-3f * draw; }
float no_decay(float, int) { return 0; }
float sudden_decay(float draw, int) { return draw < 0.45f ? 0 : draw < 0.9f ? -1e-6f : draw < 0.95f ? -28 : -100; }

// bf16 operands give errors of 3e-3 to 6e-3. A row of db or dg has few numbers, so it is measured against a typical
// one.
constexpr Limits VALUES = {7e-3, 1.6e-2}, GATES = {9e-3, 4e-2, 1};
constexpr Regime TYPICAL = {"typical", decay_by_head, any_beta, 0.5f, VALUES, GATES};
constexpr Regime SLOW_DECAY = {"slow decay", slow_decay, any_beta, 0, VALUES, GATES};
constexpr Regime SUDDEN_DECAY = {"g from 0 to -100", sudden_decay, any_beta, 0.5f, VALUES, GATES};
constexpr Regime EXTREME_BETA = {"beta from 0 to 1", decay_by_head, extreme_beta, 0.5f, VALUES, GATES};

// Here each update undoes those before it, so a result is a sum of up to 64 rounded terms that nearly cancel.
constexpr Regime CLOSE_KEYS = {"close keys", no_decay, any_beta, 5, {2.5e-2, 8e-2, 1}, {5e-2, 0.2, 1}};
constexpr Regime EQUAL_KEYS = {"equal keys", no_decay, beta_near_1, 1e30f, {5e-2, 0.25, 1}, {3e-2, 0.3, 1}, true};

// One warp for each row and head of q and k.
__global__ void normalize_kernel(floatX *qkv, int width, float likeness) {
    floatX *head = qkv + (size_t)blockIdx.x * width + blockIdx.y * HEAD + 4 * threadIdx.x;
    float x[4], squares = 0;
    for (int i = 0; i < 4; i++) {
        float common = 1.732f * random_signed_unit(1, 4 * threadIdx.x + i);
        x[i] = (to_float(head[i]) + likeness * common) / (1 + likeness);
        squares += x[i] * x[i];
    }
    for (int distance = 16; distance > 0; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    for (int i = 0; i < 4; i++) head[i] = to_floatX(x[i] * rsqrtf(squares));
}

struct Problem {
    DeltaShape shape;
    Pack pack;
    int rows = pack.rows, keys = delta_key_width(shape), values = delta_value_width(shape), heads = shape.value_heads;
    Array<floatX> qkv = normal("qkv", rows, 2 * keys + values), d_out = normal("d_out", rows, values);
    Array<floatX> out = poisoned("out", rows, values), d_qkv = poisoned("d_qkv", rows, 2 * keys + values);
    Array<float> beta = poisoned<float>("beta", rows, heads), g = poisoned<float>("g", rows, heads);
    Array<float> d_b = poisoned<float>("db", rows, heads), d_g = poisoned<float>("dg", rows, heads);
    Array<char> saved = poisoned<char>("saved", 1, delta_rule_saved_bytes(shape, pack.n_tiles));
    Array<char> scratch = poisoned<char>("scratch", 1, delta_rule_scratch_bytes(shape, pack.n_tiles));

    Problem(int key_heads, int value_heads, const std::vector<int> &lengths, const Regime &regime)
        : shape{key_heads, value_heads, HEAD}, pack(lengths) {
        launch(normalize_kernel, dim3(rows, 2 * key_heads), 32, 0, (floatX *)qkv, 2 * keys + values, regime.likeness);
        std::vector<float> betas(rows * heads), decays(rows * heads);
        for (int i = 0; i < rows * heads; i++) {
            betas[i] = regime.beta(0.5f + 0.5f * random_signed_unit(2, i));
            decays[i] = regime.g(0.5f + 0.5f * random_signed_unit(3, i), i % heads);
        }
        beta.write(betas);
        g.write(decays);
    }

    void forward() { OP(delta_rule_forward)(out, nullptr, scratch, qkv, beta, g, shape, pack); }
    void forward_and_save() { OP(delta_rule_forward)(out, saved, scratch, qkv, beta, g, shape, pack); }
    void backward() { OP(delta_rule_backward)(d_qkv, d_b, d_g, scratch, d_out, saved, qkv, beta, g, shape, pack); }
    Action both_ways = [this] { forward_and_save(), backward(); };

    // When each token erases the state, no decay matters. dg's terms are each about out . d_out, which is near 1.
    void expect_small_dg_error() {
        std::vector<float> found = d_g.read(), expected = d_g.read(true);
        double squares = 0;
        for (size_t i = 0; i < found.size(); i++) squares += pow(found[i] - expected[i], 2);
        double error = sqrt(squares / found.size());
        note(text("dg %.1e absolute", error));
        expect(error < 8e-2, "dg: the error is over 8e-2");
    }

    void check(const Regime &regime) {
        run_both(both_ways);
        expect_close(out, regime.values);
        expect_close(d_qkv.columns(0, keys, "dq"), regime.values);
        expect_close(d_qkv.columns(keys, keys, "dk"), regime.values);
        expect_close(d_qkv.columns(2 * keys, values, "dv"), regime.values);
        expect_close(d_b, regime.gates);
        regime.dg_vanishes ? expect_small_dg_error() : expect_close(d_g, regime.gates);
        View when_saving = copy_of(out);
        fill_normal(out, 1, 0);
        run_gpu([&] { forward(); });
        expect_same_bits(out, when_saving);
    }

    void time() {
        time_gpu("forward", [&] { forward(); });
        time_gpu("saving", [&] { forward_and_save(); });
        time_gpu("backward", [&] { backward(); });
    }
};

const std::vector<int> EDGE_LENGTHS = {1, 2, 3, 63, 64, 65, 129, 57};

// Runs a problem. The result checks that some rows still have the bits of that run.
std::function<void(int, int)> bits_of(Problem &p) {
    run_gpu(p.both_ways);
    std::vector<View> results = {p.out, p.d_qkv, p.d_b, p.d_g}, before;
    for (const View &result : results) before.push_back(copy_of(result));
    for (const View &result : results) fill_normal(result, 1, 0);
    return [=](int start, int length) {
        for (size_t i = 0; i < results.size(); i++) {
            expect_same_bits(results[i].rows(start, length), before[i].rows(start, length));
        }
    };
}

// Every other example's inputs become NaN, which no product or sum would hide. The others must keep their bits.
void check_isolation(int spoiled_parity) {
    Problem p(1, 2, EDGE_LENGTHS, SLOW_DECAY);
    auto expect_kept = bits_of(p);
    auto for_examples = [](int parity, const std::function<void(int, int)> &visit) {
        for (int e = 0, start = 0; e < (int)EDGE_LENGTHS.size(); start += EDGE_LENGTHS[e++]) {
            if (e % 2 == parity) visit(start, EDGE_LENGTHS[e]);
        }
    };
    for_examples(spoiled_parity, [&](int start, int length) {
        for (const View &input : std::vector<View>{p.qkv, p.d_out, p.beta, p.g}) {
            fill_normal(input.rows(start, length), 1, NAN);
        }
    });
    run_gpu(p.both_ways);
    for_examples(1 - spoiled_parity, expect_kept);
}

// The rest of a pack decides how the scans are shared among blocks: whole heads here, then slices of them.
void check_other_lengths() {
    std::vector<int> lengths(104, 8);
    lengths[0] = 200;
    Problem p(16, 48, lengths, TYPICAL);
    auto expect_kept = bits_of(p);
    p.pack = Pack({200, 824});
    run_gpu(p.both_ways);
    expect_kept(0, 200);
}

void check_zero_keys() {
    Problem p(1, 3, {200, 56}, TYPICAL);
    for (auto [first, count] : {std::pair{0, 3}, {60, 80}, {255, 1}}) {
        fill_normal(p.qkv.rows(first, count).columns(p.keys, p.keys), 0, 0);
    }
    p.check(TYPICAL);
}

void check_requirement() {
    expect(!delta_rule_requirement({16, 48, 128}) && !delta_rule_requirement({1, 32, 128}), "a good shape is refused");
    expect(delta_rule_requirement({16, 48, 64}) && delta_rule_requirement({1, 33, 128}), "a bad shape is accepted");
}

void add_check(Size size, int key_heads, int value_heads, const std::vector<int> &lengths, const Regime &regime,
               const char *label, bool timed = false) {
    add_case(size, text("delta_rule %d/%d %s", key_heads, value_heads, label), [=] {
        Problem problem(key_heads, value_heads, lengths, regime);
        problem.check(regime);
        if (timed) problem.time();
    });
}

}  // namespace

CASES {
    add_check(SMALL, 2, 2, EDGE_LENGTHS, TYPICAL, "edges");
    add_check(SMALL, 2, 4, EDGE_LENGTHS, SLOW_DECAY, "edges");
    add_check(SMALL, 1, 5, {128}, TYPICAL, "whole tiles");
    add_check(LARGE, 1, 32, {100, 28}, TYPICAL, "largest group");
    add_check(LARGE, 16, 48, EDGE_LENGTHS, SLOW_DECAY, "edges");
    for (const Regime &regime : {SUDDEN_DECAY, EXTREME_BETA, CLOSE_KEYS, EQUAL_KEYS}) {
        add_check(SMALL, 1, 3, {64, 320}, regime, regime.name);
    }
    add_case(SMALL, "delta_rule 1/3 zero keys", check_zero_keys);
    for (int parity : {0, 1})
        add_case(SMALL, text("delta_rule isolation %d", parity), [=] { check_isolation(parity); });
    add_case(LARGE, "delta_rule isolation from other lengths", check_other_lengths);
    add_case(SMALL, "delta_rule requirement", check_requirement);

    add_check(LARGE, 2, 2, {32768}, SLOW_DECAY, "32768 tokens");
    add_check(LARGE, 16, 48, TYPICAL_LENGTHS, TYPICAL, "typical", true);
    add_case(LARGE, "delta_rule 16/32 typical, time only", [] { Problem(16, 32, TYPICAL_LENGTHS, TYPICAL).time(); });
    add_case(LARGE, "delta_rule 16/16 typical, time only", [] { Problem(16, 16, TYPICAL_LENGTHS, TYPICAL).time(); });
    add_case(LARGE, "delta_rule 16/48 32768 tokens, time only", [] { Problem(16, 48, {32768}, TYPICAL).time(); });
}
