// Signals that ask a run to save and exit.
#pragma once

#include <stdbool.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

// SIGUSR1 is noted from the start. SIGTERM, SIGHUP and SIGINT end the process at once until there is something to save;
// from then on they are noted too, and only a second SIGINT ends it.
void signals_start(void);
void signals_defer_termination(void);
bool signal_received(void);
bool termination_received(void);  // SIGTERM

END_C_LINKAGE
