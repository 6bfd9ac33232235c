// How many SMs NCCL's kernels may take. A run and a benchmark of one of its ranks both follow this.
//
// Products expect every SM, and take up to twice as long beside a kernel that holds one. So NCCL is held to a few, and
// the products do without them. Both counts are powers of two, since NCCL rounds an all-to-all's blocks up to one.
#pragma once

#include <stdbool.h>

#include "kernels/host.h"

#define SMS_FOR_NVLINK 16
#define SMS_FOR_NETWORK 4  // what NCCL itself takes on Hopper where each rank has a node and a network card to itself

// For a group that is not on the copy engines. `neighbours` of its ranks are on one node. Collectives are `heavy` if
// they run for much of a step: not so where only adapters' gradients travel.
static inline int sms_for_group(Group group, int neighbours, bool heavy) {
    return !heavy || (group == GROUP_REPLICA && neighbours == 1) ? SMS_FOR_NETWORK : SMS_FOR_NVLINK;
}
