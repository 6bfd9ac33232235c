// Where a run's time goes. Each moment since the program's start belongs to one phase.
#pragma once

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

typedef enum { TIME_START_UP, TIME_LOADING, TIME_STEPS, TIME_EVALUATING, TIME_SAVING, TIME_EXPORT, N_TIMES } TimeUse;

TimeUse wall_time_goes_to(TimeUse use);  // from now on; returns the one before
void wall_time_print(void);
char *wall_time_as_json(void);  // members of an object; to be freed

END_C_LINKAGE
