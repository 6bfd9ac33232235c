#include "lib/run/topology.h"

#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/state/links.h"

#define RANKS_IN_ASSUMED_NODE 8

int topology_node_ranks(const Options *options) {
    if (options->node_ranks) return options->node_ranks;
    if (options->world) return options->world % RANKS_IN_ASSUMED_NODE ? options->world : RANKS_IN_ASSUMED_NODE;
    int fewest = (int)ranks_minimum(ranks_on_node());
    bool regular = ranks_on_node() == fewest && rank_on_node() == this_rank() % fewest;
    return ranks_minimum(regular) > 0 ? fewest : rank_count();
}

Topology topology_of(int ranks, int shard_ranks, const Options *options) {
    const double network_gbs = options->network_gbs > 0 ? options->network_gbs : options->link_gbs;
    return (Topology){.shard_ranks = shard_ranks,
                      .replicas = ranks / shard_ranks,
                      .shard_rank = this_rank() % shard_ranks,
                      .replica = this_rank() / shard_ranks,
                      .emulated = options->world > 1,
                      .links = {topology_node_ranks(options), options->link_gbs * 1e9, network_gbs * 1e9, {0}}};
}

void topology_warn_of_idle_network(const Topology *topology) {
    const Links *links = &topology->links;
    if (links->network_rate == links->link_rate || links->node_ranks < topology_ranks(topology)) return;
    warn("--network-gbs has no effect, since all %d ranks are on one node. For several, lower --node-ranks.",
         links->node_ranks);
}

static void emulate(Topology *topology, bool heavy, const Options *options) {
    topology_warn_of_idle_network(topology);
    int *sms = topology->links.sms;
    for (Group group = GROUP_SHARD; group < N_GROUPS; group++) {
        sms[group] = option_given(options, "link-sms") ? options->link_sms : links_sms(topology, group, heavy);
    }
    const int set_aside = heavy || options->link_sms ? MAX(sms[GROUP_SHARD], sms[GROUP_REPLICA]) : 0;
    collectives_emulate_sms(set_aside);
    say("collectives: emulated for %d ranks a node | %d SMs set aside", topology->links.node_ranks, set_aside);
}

void *topology_join(Topology *topology, size_t collective_bytes, bool frozen, const Options *options) {
    const bool heavy = topology->shard_ranks > 1 || !frozen;
    if (topology->emulated) emulate(topology, heavy, options);
    if (!topology_communicates(topology)) return NULL;
    void *memory = NULL;
    ranks_split(topology->shard_ranks);
    watch_on_host("the start of the collectives");
    say("collectives: %s", collectives_init(&memory, collective_bytes, heavy));
    watch_on_host(NULL);
    return memory;
}
