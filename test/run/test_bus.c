#include "lib/run/offload.h"
#include "test/check.h"

// A layer in bf16 has 2 bytes for each 2 flops a token, so it hides behind flop_rate / bus_rate tokens, rounded up.
static void a_slow_bus_needs_a_larger_pack(void) {
    BusLoad load = {.bus_rate = 40e9, .flop_rate = 600e12, .flops = 50e9, .weight_bytes_a_flop = 1};
    CHECK(offload_hiding_tokens(&load) == 15104);
    load.bus_rate = 10e9;
    CHECK(offload_hiding_tokens(&load) == 60032);
}

// 20 GB take half a second, in which the layers do 300 TFLOP.
static void optimizer_state_hides_behind_one_forward_pass(void) {
    const BusLoad load = {.bus_rate = 40e9, .flop_rate = 600e12, .flops = 10e9, .optimizer_bytes = 20e9};
    CHECK(offload_hiding_tokens(&load) == 30080);
}

int main(void) {
    RUN(a_slow_bus_needs_a_larger_pack);
    RUN(optimizer_state_hides_behind_one_forward_pass);
    return tests_exit_status();
}
