// A thread that ends the run when a collective makes no progress, and says which one.
#pragma once

#include "kernels/backend.h"

BEGIN_C_LINKAGE

void watchdog_start(void);
void watchdog_set_rank(int rank);  // until then MPI is starting, and may wait for ranks that the launcher starts late
void watchdog_set_timeout(double seconds);  // until then there is none, but for watch_link() of kernels/host.h
void watchdog_stop(void);

// What the run is doing, for the message: "step 12", "saving a checkpoint".
void watch_activity(const char *format, ...) PRINTF_LIKE(1);
void watch_expect_disk_waits(void);  // until the next activity, ranks may wait long for one that writes

// A call that blocks the host; NULL when it has returned. `name` is a literal. Such calls may nest.
void watch_on_host(const char *name);

// Around the call that queues a collective on its stream. Both texts outlive the run.
void watch_on_stream_begin(const char *name, const char *subject);
void watch_on_stream_end(void);

END_C_LINKAGE
