#include "lib/run/traffic.h"

#include <stdlib.h>

#include "lib/ranks/ranks.h"
#include "lib/run/topology.h"
#include "lib/state/links.h"

// What fsdp.c does for one unit. Replicas sum their gradients once a step.
static Traffic unit_traffic(const Fsdp *fsdp, int u, size_t floatx_bytes, int gathers, int reductions) {
    const State *state = &fsdp->state;
    const Topology *topology = &state->topology;
    const UnitShape *unit = &state->table->units[u];
    const Share *share = &state->shares[u];
    const size_t weights = share->plain_size * floatx_bytes + (unit->n_cast_groups ? share->size : 0);
    const size_t gradient = unit->n_trained && reductions ? share->size * floatx_bytes : 0;
    if (fsdp_keeps_gathered(fsdp, u)) gathers = unit->n_trained ? 1 : 0;
    Traffic sum = {0};
    traffic_add(&sum, links_traffic(topology, ALL_GATHER, weights, GROUP_SHARD), gathers);
    traffic_add(&sum, links_traffic(topology, ALL_TO_ALL, gradient, GROUP_SHARD), reductions);
    traffic_add(&sum, links_traffic(topology, ALL_TO_ALL, gradient / topology->replicas, GROUP_REPLICA), 1);
    traffic_add(&sum, links_traffic(topology, ALL_GATHER, gradient / topology->replicas, GROUP_REPLICA), 1);
    return sum;
}

// Units stand in the order of the forward pass, and then come their frozen parts. The backward pass gathers its layers
// again, except the top one.
static Traffic step_traffic(const Weights *weights, const Plan *plan, int packs) {
    const size_t floatx_bytes = plan->counted.floatx_bytes;
    const Fsdp *model = &weights->of_model;
    Traffic sum = {0};
    for (int u = 0, n_units = weights->table.n_units; u < n_units; u++) {
        const UnitShape *unit = &weights->table.units[u];
        const int above = u - 1 - plan->sizing.first_layer, adapters = weights->adapters.unit[u];
        const int uses = packs * unit->uses, gathers = uses + packs * (above >= 0 && above < plan->sizing.n_layers - 1);
        traffic_add(&sum, unit_traffic(model, u, floatx_bytes, gathers, uses), 1);
        if (adapters >= 0) {
            traffic_add(&sum, unit_traffic(&weights->of_adapters, adapters, floatx_bytes, gathers, uses), 1);
        }
        if (unit->frozen_part < 0) continue;
        traffic_add(&sum, unit_traffic(model, unit->frozen_part, floatx_bytes, gathers, 0), 1);
        n_units = MIN(n_units, unit->frozen_part);
    }
    return sum;
}

char *traffic_print(const Weights *weights, const Plan *plan) {
    const Topology *topology = &plan->sizing.topology;
    if (topology_ranks(topology) == 1 || !plan->fits) return format_text("%s", "");
    topology_warn_of_idle_network(topology);
    const int packs = CEIL_DIV(plan->sizing.batch, topology_ranks(topology));
    const Traffic step = step_traffic(weights, plan, packs);
    say("traffic: a step brings each rank about %.2f GB within its node of %d ranks, and %.2f GB over the network",
        step.link_bytes / 1e9, topology->links.node_ranks, step.network_bytes / 1e9);
    char *bytes = format_text(", \"link_bytes_per_step\": %.0f, \"network_bytes_per_step\": %.0f",
                              step.link_bytes + step.network_bytes, step.network_bytes);
    if (step.seconds == 0) return bytes;

    // A step begins with the embedding's gather and ends with its reduction, so no compute runs beside those.
    const double exposed = unit_traffic(&weights->of_model, 0, plan->counted.floatx_bytes, 1, 1).seconds;
    say("traffic: it takes %.1f ms at these rates. At least %.1f ms of that is a wait that cannot be hidden; --bench "
        "measures it",
        1e3 * step.seconds, 1e3 * exposed);
    char *all =
        format_text("%s, \"transfer_seconds\": %.6f, \"least_wait_seconds\": %.6f", bytes, step.seconds, exposed);
    free(bytes);
    return all;
}
