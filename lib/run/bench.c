#include "lib/run/bench.h"

#include <stdlib.h>

#include "lib/ranks/ranks.h"

void bench_print(const BenchResult *result, const Plan *plan, const Device *device) {
    const Topology *topology = &plan->sizing.topology;
    double rate = (double)result->tokens / result->seconds, step_seconds = result->seconds / result->steps;
    if (topology->emulated && topology->link_rate > 0) {
        say("one rank of %d, no network: collectives are local copies, held to %g GB/s", topology_ranks(topology),
            topology->link_rate / 1e9);
    } else if (topology->emulated) {
        say("one rank of %d, no network: collectives are local copies", topology_ranks(topology));
    }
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
        "\"link_bytes_per_step\": %.0f, \"flops_per_step\": %.0f%s%s}",
        rate, plan_peak_gib(plan), result->launches / result->steps, step_seconds, result->link_bytes / result->steps,
        result->flops / result->steps, has_reference ? of_reference : "", device->is_gpu ? of_gpu : "");
    free(of_gpu), free(of_reference);
}
