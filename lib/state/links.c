#include "lib/state/links.h"

#include <math.h>

#include "kernels/collective_sms.h"

static int greatest_common_divisor(int a, int b) { return b ? greatest_common_divisor(b, a % b) : a; }

// The ranks of a group that share a node. Where groups straddle nodes unevenly, it errs towards few.
static int neighbours(const Topology *t, Group group) {
    const int on_node = t->links.node_ranks;
    if (on_node == topology_ranks(t)) return topology_group_size(t, group);
    if (group == GROUP_SHARD) return greatest_common_divisor(t->shard_ranks, on_node);
    return on_node % t->shard_ranks == 0 ? on_node / t->shard_ranks : 1;
}

static double seconds_at(double bytes, double rate) { return rate > 0 ? bytes / rate : 0; }

Traffic links_traffic(const Topology *topology, Exchange kind, size_t bytes, Group group) {
    const int ranks = topology_group_size(topology, group), near = neighbours(topology, group);
    const double received = (double)bytes * (ranks - 1);
    // A gather goes round rings, so a node takes each piece in once, through all its ranks' network cards together.
    const double far = near == ranks ? 0 : kind == ALL_GATHER ? received / near : (double)bytes * (ranks - near);
    const Links *links = &topology->links;
    return (Traffic){received - far, far,
                     fmax(seconds_at(received - far, links->link_rate), seconds_at(far, links->network_rate))};
}

int links_sms(const Topology *topology, Group group, bool heavy) {
    const int ranks = topology_group_size(topology, group), near = neighbours(topology, group);
    const bool on_copy_engines = group == GROUP_SHARD && near == ranks;
    return ranks == 1 || on_copy_engines ? 0 : sms_for_group(group, near, heavy);
}

static Traffic counted;
Traffic links_counted(void) { return counted; }

Traffic links_count(const Topology *topology, Exchange kind, size_t bytes, Group group) {
    const Traffic traffic = links_traffic(topology, kind, bytes, group);
    traffic_add(&counted, traffic, 1);
    return traffic;
}
