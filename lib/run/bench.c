#include "lib/run/bench.h"

#include <stdlib.h>

#include "lib/ranks/ranks.h"

BenchResult bench_begin(int steps) {
    device_synchronize();
    BenchResult result = {.steps = steps, .seconds = -seconds_now(), .launches = -launches_so_far()};
    traffic_add(&result.traffic, links_counted(), -1);
    return result;
}

void bench_end(BenchResult *result) {
    device_synchronize();
    result->seconds += seconds_now();
    result->launches += launches_so_far();
    traffic_add(&result->traffic, links_counted(), 1);
}

bool bench_profiles(const Options *options) {
    return options->profile || options->bench_once || options->link_gbs > 0 || options->network_gbs > 0 ||
           rank_count() > 1;
}

static void print_emulation(const Topology *topology) {
    const Links *links = &topology->links;
    char *link = format_text(", held to %g GB/s", links->link_rate / 1e9);
    char *network = format_text(", and between nodes held to %g GB/s", links->network_rate / 1e9);
    say("one rank of %d, no network: collectives are local copies%s%s", topology_ranks(topology),
        links->link_rate > 0 ? link : "",
        links->network_rate > 0 && links->node_ranks < topology_ranks(topology) ? network : "");
    free(link), free(network);
}

void bench_print(const BenchResult *result, const Profile *profile, const Plan *plan, const Device *device) {
    const Traffic *traffic = &result->traffic;
    double rate = (double)result->tokens / result->seconds, step_seconds = result->seconds / result->steps;
    if (plan->sizing.topology.emulated) print_emulation(&plan->sizing.topology);
    const bool has_wait = profile && topology_ranks(&plan->sizing.topology) > 1;
    char *wait = format_text(", \"wait_seconds\": %.6f", has_wait ? profile_print_wait(profile, device) : 0);
    say("%s tokens/s a rank | %.1f ms and %s tokens a step | mean of %d steps", with_commas((uint64_t)rate).text,
        1e3 * step_seconds, with_commas(result->tokens / result->steps).text, result->steps);
    const bool has_reference = result->reference_rate > 0;
    if (has_reference) {
        say("the reference pass: %s tokens/s a rank, %.2f times that",
            with_commas((uint64_t)result->reference_rate).text, result->reference_rate / rate);
    }
    if (result->load.busiest > 0) {
        say("experts: a layer's busiest tenth got %.1f%% of the tokens, the busiest one %.1f times the mean, and "
            "%.1f%% none",
            100 * result->load.top_tenth, result->load.busiest, 100 * result->load.idle);
    }

    // What the driver has handed out since the context was made, kernels' code and NCCL's buffers included.
    double measured_gib = ((double)device->free_bytes - (double)backend_free_bytes()) / 0x1p30;
    double mfu = device->peak_flops > 0 ? result->flops / result->seconds / rank_count() / device->peak_flops : 0;
    char *of_gpu = format_text(", \"measured_gib\": %.4f, \"mfu\": %.4f", measured_gib, mfu);
    char *of_reference = format_text(", \"reference_tokens_per_second\": %.1f", result->reference_rate);
    say("{\"tokens_per_second\": %.1f, \"peak_gib\": %.4f, \"launches_per_step\": %ld, \"step_seconds\": %.6f, "
        "\"link_bytes_per_step\": %.0f, \"network_bytes_per_step\": %.0f, \"flops_per_step\": %.0f%s%s%s}",
        rate, plan_peak_gib(plan), result->launches / result->steps, step_seconds,
        (traffic->link_bytes + traffic->network_bytes) / result->steps, traffic->network_bytes / result->steps,
        result->flops / result->steps, has_wait ? wait : "", has_reference ? of_reference : "",
        device->is_gpu ? of_gpu : "");
    free(of_gpu), free(of_reference), free(wait);
}
