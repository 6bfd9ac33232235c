// What a collective asks of the link within a node and of the network between nodes.
#pragma once

#include "lib/state/state.h"

BEGIN_C_LINKAGE

typedef enum { ALL_GATHER, ALL_TO_ALL } Exchange;

typedef struct {
    double link_bytes, network_bytes;  // into this rank
    double seconds;                    // 0 where no rate is given
} Traffic;

static inline void traffic_add(Traffic *sum, Traffic part, int times) {
    sum->link_bytes += times * part.link_bytes;
    sum->network_bytes += times * part.network_bytes;
    sum->seconds += times * part.seconds;
}

// `bytes` is one rank's piece.
Traffic links_traffic(const Topology *topology, Exchange kind, size_t bytes, Group group);

// The SMs that the group's collectives would take, on nodes whose copy engines work. For `heavy`, see collective_sms.h.
int links_sms(const Topology *topology, Group group, bool heavy);

// The same as links_traffic(), and adds it to the sum so far.
Traffic links_count(const Topology *topology, Exchange kind, size_t bytes, Group group);
Traffic links_counted(void);

END_C_LINKAGE
