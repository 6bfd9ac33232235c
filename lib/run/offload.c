#include "lib/run/offload.h"

#include <math.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"

#define GIB 0x1p30
#define USUAL_BUS_RATE 40e9  // PCIe 5 with 16 lanes, with room to spare

static const char *const kind_words[N_OFFLOADS] = {"saved inputs", "frozen weights", "optimizer state"};

// ---------------------------------------------------------------------------------------------------------------------
// The plan

// Weights come for the forward and for the backward pass, and all else goes and comes back.
static double bus_bytes_a_step(const Plan *plan) {
    const HostPart *parts = plan->counted.host;
    const int packs = CEIL_DIV(plan->sizing.batch, topology_ranks(&plan->sizing.topology));
    const double weight_trips = plan->sizing.n_layers > 0 ? 2 : 1;
    return packs * (weight_trips * (double)parts[OFFLOAD_WEIGHTS].bytes + 2.0 * (double)parts[OFFLOAD_INPUTS].bytes) +
           2.0 * (double)parts[OFFLOAD_OPTIMIZER].bytes;
}

void offload_print(const Plan *plan, bool with_parts) {
    const char *pieces[N_OFFLOADS] = {"layers", "units", "units"};
    for (int kind = 0; kind < N_OFFLOADS; kind++) {
        const HostPart *part = &plan->counted.host[kind];
        if (part->taken > 0) {
            say("offload: the %s of %d of %d %s, %.2f GiB", kind_words[kind], part->taken, part->offered, pieces[kind],
                (double)part->bytes / GIB);
        } else if (part->quota > 0) {
            say("offload: this run has no %s that would free any memory", kind_words[kind]);
        }
    }
    const double of_rank = (double)arena_host_bytes(&plan->counted), moved = bus_bytes_a_step(plan);
    if (of_rank == 0 && with_parts) say("host: nothing is offloaded");
    if (of_rank == 0) return;
    say("host: %.2f GiB pinned a rank | %.2f of %.2f GiB a node of %d rank%s", of_rank / GIB, plan_node_host_gib(plan),
        plan->host.bytes / GIB, plan->host.ranks, plan->host.ranks == 1 ? "" : "s");
    say("host: a step moves up to %.1f GB a rank over the bus, which takes %.2f s at %.0f GB/s, beside compute",
        moved / 1e9, moved / USUAL_BUS_RATE, USUAL_BUS_RATE / 1e9);
}

// ---------------------------------------------------------------------------------------------------------------------
// The bus. What is measured here decides a message, and nothing else.

#define PROBE_BYTES ((size_t)256 << 20)
#define PROBE_SECONDS 1e-3    // a product that lasts this long runs at full speed
#define LAYER_TO_PRODUCT 0.8  // a whole layer's rate, over that of one product

static double seconds_since(Event *start) {
    Event *stop = event_create(true);
    event_record(stop, STREAM_COMPUTE);
    const double seconds = event_seconds(start, stop);
    event_destroy(stop);
    return seconds;
}

// All ranks copy at once, as they will in a step. Optimizer state crosses both ways at once, which can slow each. Both
// ends hold zeros so far, so the copies change nothing. The best of a few tries counts.
static double measure_bus(const Arena *arena, Event *start) {
    HostBlock largest = {0};
    for (int b = 0; b < arena->n_blocks; b++)
        largest = arena->blocks[b].bytes > largest.bytes ? arena->blocks[b] : largest;
    char *on_device = arena->base[PART_SCRATCH];
    const size_t bytes = MIN(PROBE_BYTES, MIN(largest.bytes, arena->size[PART_SCRATCH]) / 2);
    const bool both_ways = arena->host[OFFLOAD_OPTIMIZER].taken > 0;
    double seconds = INFINITY;
    for (int i = 0; i < 3; i++) {
        device_synchronize();
        ranks_barrier();
        if (both_ways) pinned_copy(largest.memory + bytes, on_device + bytes, bytes, STREAM_DOWNLOAD);
        event_record(start, STREAM_COMPUTE);
        pinned_copy(on_device, largest.memory, bytes, STREAM_COMPUTE);
        seconds = fmin(seconds, seconds_since(start));
    }
    device_synchronize();
    return ranks_minimum((double)bytes / seconds);
}

// Data sheets do not cover the cards that need offloading most. Each size runs twice, since the first loads a kernel.
static double measure_products(const Arena *arena, Event *start) {
    floatX *a = (floatX *)arena->base[PART_SCRATCH];
    double rate = 0, seconds = 0;
    for (size_t n = 32; seconds < PROBE_SECONDS && 2 * n * n * sizeof *a <= arena->size[PART_SCRATCH]; n *= 4) {
        fill_random(a, n * n, 1, (Noise){0, 0});
        for (int i = 0; i < 2; i++) {
            event_record(start, STREAM_COMPUTE);
            multiply(a + n * n, plain_operand(a), plain_operand(a), (int)n, (int)n, (int)n, PRODUCT_FORWARD, false);
            seconds = seconds_since(start);
        }
        rate = 2 * pow((double)n, 3) / seconds;
        device_zero(a, 2 * n * n * sizeof *a, STREAM_COMPUTE);
    }
    return rate;
}

static BusLoad bus_load(const Plan *plan, const Weights *weights, int chosen_experts) {
    const ParameterTable *table = &weights->table;
    const HostPart *inputs = &plan->counted.host[OFFLOAD_INPUTS];
    const int n_layers = plan->sizing.first_layer + plan->sizing.n_layers;
    BusLoad load = {.optimizer_bytes = (double)plan->counted.host[OFFLOAD_OPTIMIZER].bytes};
    for (int u = 1; u <= n_layers; u++) {  // after the embedding
        const double flops = 2 * unit_elements(weights, u, chosen_experts).all;
        const Share *share =
            &weights->of_model.state.shares[table->units[u].frozen_part < 0 ? u : table->units[u].frozen_part];
        const size_t bytes = share->plain_size * sizeof(floatX) + (share->frozen_bytes ? share->size : 0);
        if (share->weights_on_host) load.weight_bytes_a_flop = fmax(load.weight_bytes_a_flop, (double)bytes / flops);
        load.flops += flops;
    }
    load.input_bytes_a_flop = (double)inputs->bytes / MAX(inputs->taken, 1) / plan->sizing.rows * n_layers / load.flops;
    return load;
}

double offload_hiding_tokens(const BusLoad *load) {
    const double bytes_a_flop = load->weight_bytes_a_flop + load->optimizer_bytes / load->flops;
    return ROW_MULTIPLE * ceil(bytes_a_flop * load->flop_rate / load->bus_rate / ROW_MULTIPLE);
}

void offload_start(const Plan *plan, const Arena *arena, const Weights *weights, int chosen_experts) {
    if (arena->n_blocks == 0) return;
    const double began = seconds_now();
    arena_pin(arena);
    ranks_barrier();
    const double pinning = seconds_now() - began;

    Event *start = event_create(true);
    BusLoad load = bus_load(plan, weights, chosen_experts);
    load.bus_rate = measure_bus(arena, start);
    load.flop_rate =
        LAYER_TO_PRODUCT * measure_products(arena, start) * (weights->table.format == FORMAT_FLOATX ? 1 : 2);
    event_destroy(start);

    const double tokens = offload_hiding_tokens(&load), for_inputs = load.input_bytes_a_flop * load.flop_rate;
    char *verdict = for_inputs > load.bus_rate
                        ? format_text("the saved inputs need %.1f GB/s in packs of any size, so compute will wait",
                                      for_inputs / 1e9)
                    : tokens > plan->sizing.rows
                        ? format_text("compute will wait for it. Packs of about %s tokens would hide the copies",
                                      with_commas((uint64_t)tokens).text)
                        : format_text("these packs hide the copies");
    say("host: pinned in %.1f s | the bus carries %.1f GB/s a rank: %s", pinning, load.bus_rate / 1e9, verdict);
    free(verdict);
}
