// No op lets one example of a pack see another. Each test gives every second example other inputs: the rest must keep
// the bits of their outputs and of their gradients.
#include "test/kernels/arrays.h"

static const int lengths[] = {1, 2, 3, 63, 64, 65, 129, 57};
enum { ROWS = 384, MAX_RESULTS = 4 };
static const DeltaShape delta = {.key_heads = 1, .value_heads = 3, .head_size = 128};
static const AttentionShape attention = {.heads = 2, .kv_heads = 1, .head_size = 256, .rotary_size = 64, .gated = true};

typedef struct {
    void *data;  // (ROWS, row_bytes)
    size_t row_bytes;
} Result;

typedef void (*Ops)(Result *results, const PackLayout *pack);

static int changed_parity;  // the examples that get other inputs; -1 for none

static floatX *input(int width, float spread, uint32_t key) {
    floatX *values = random_floatx((size_t)ROWS * width, spread, key), *example = values;
    for (int e = 0; e < COUNT_OF(lengths); e++) {
        size_t count = (size_t)lengths[e] * width;
        if (e % 2 == changed_parity) fill_random(example, count, spread, (Noise){random_bits(key, e), 0});
        example += count;
    }
    return values;
}

static void *output(Result *result, int width, size_t size) {
    *result = (Result){zeros((size_t)ROWS * width, size), width * size};
    return result->data;
}

static void check_boundaries(Ops ops) {
    Result results[3][MAX_RESULTS] = {0};
    PackLayout pack = pack_of(lengths, COUNT_OF(lengths));
    for (changed_parity = -1; changed_parity < 2; changed_parity++) ops(results[changed_parity + 1], &pack);
    for (int parity = 0; parity < 2; parity++) {
        for (int r = 0; r < MAX_RESULTS && results[0][r].data && results[parity + 1][r].data; r++) {
            const char *before = results[0][r].data, *after = results[parity + 1][r].data;
            for (int e = 0; e < COUNT_OF(lengths); e++) {
                size_t bytes = lengths[e] * results[0][r].row_bytes;
                bool same = memcmp(before, after, bytes) == 0;
                if (e % 2 != parity) CHECK(same);
                if (e % 2 == parity && lengths[e] > 1) CHECK(!same);  // a lone token has some gradients of zero
                before += bytes, after += bytes;
            }
        }
    }
    free_arrays();
}

static void convolution_ops(Result *results, const PackLayout *pack) {
    int width = delta_qkv_width(delta);
    const floatX *qkvz = input(delta_qkvz_width(delta), 1, 1);
    const float *weight = random_floats((size_t)width * CONVOLUTION_WIDTH, 0, 1, 2);
    Tensor d_qkvz =
        plain_tensor(output(&results[1], delta_qkvz_width(delta), sizeof(floatX)), ROWS, delta_qkvz_width(delta));
    const int heads = delta.value_heads;
    const float *per_head = random_floats(heads, 0, 1, 4), *d_gate = random_floats((size_t)ROWS * heads, 0, 1, 5);
    DeltaGates gates = {
        .ba = input(2 * heads, 1, 6), .a_log = per_head, .dt_bias = per_head, .d_b = d_gate, .d_g = d_gate};
    gates.beta = output(&results[2], heads, sizeof(float));
    gates.g = output(&results[3], heads, sizeof(float));
    gates.d_ba = zeros((size_t)ROWS * 2 * heads, sizeof(floatX));
    convolution_and_gates_forward(output(&results[0], width, sizeof(floatX)), &gates, qkvz, weight, delta, pack);
    convolution_and_gates_backward(&d_qkvz, zeros((size_t)width * CONVOLUTION_WIDTH, sizeof(float)), &gates,
                                   input(width, 1, 3), qkvz, weight, delta, pack);
}

// The decay is near 1, so a state that leaked would last.
static void delta_rule_ops(Result *results, const PackLayout *pack) {
    int heads = delta.value_heads, out_width = delta_value_width(delta);
    const floatX *qkv = input(delta_qkv_width(delta), 0.15f, 1);
    const float *beta = random_floats((size_t)ROWS * heads, 0.5f, 0.5f, 2);
    const float *g = random_floats((size_t)ROWS * heads, -1e-4f, 1e-4f, 3);
    delta_rule_forward(output(&results[0], out_width, sizeof(floatX)), NULL, NULL, qkv, beta, g, delta, pack);
    delta_rule_backward(output(&results[1], delta_qkv_width(delta), sizeof(floatX)),
                        output(&results[2], heads, sizeof(float)), output(&results[3], heads, sizeof(float)), NULL,
                        input(out_width, 1, 4), NULL, qkv, beta, g, delta, pack);
}

static void attention_ops(Result *results, const PackLayout *pack) {
    int projected_width = attention_projected_width(attention), qk_width = attention_qk_width(attention);
    int out_width = attention_out_width(attention);
    const floatX *qk = input(qk_width, 1, 1), *projected = input(projected_width, 1, 2);
    float *log_sums = zeros((size_t)attention.heads * ROWS, sizeof(float));
    Tensor out = plain_tensor(output(&results[0], out_width, sizeof(floatX)), ROWS, out_width);
    Tensor d_projected = plain_tensor(output(&results[1], projected_width, sizeof(floatX)), ROWS, projected_width);
    attention_forward(&out, log_sums, qk, projected, attention, pack);
    attention_backward(output(&results[2], qk_width, sizeof(floatX)), &d_projected, input(out_width, 1, 3),
                       zeros((size_t)attention.heads * ROWS, sizeof(float)), out.plain, log_sums, qk, projected,
                       attention, pack);
}

static void the_convolution_stops_at_boundaries(void) { check_boundaries(convolution_ops); }
static void the_delta_rule_stops_at_boundaries(void) { check_boundaries(delta_rule_ops); }
static void attention_stops_at_boundaries(void) { check_boundaries(attention_ops); }

// Attention's scores depend on differences of positions alone, so no comparison of losses would see this.
static void positions_start_again_in_each_example(void) {
    PackLayout pack = pack_of(lengths, COUNT_OF(lengths));
    const int *position = pack.positions;
    for (int e = 0; e < COUNT_OF(lengths); e++) {
        for (int t = 0; t < lengths[e]; t++) CHECK(*position++ == t);
    }
    free_arrays();
}

int main(void) {
    RUN(the_convolution_stops_at_boundaries);
    RUN(the_delta_rule_stops_at_boundaries);
    RUN(attention_stops_at_boundaries);
    RUN(positions_start_again_in_each_example);
    return tests_exit_status();
}
