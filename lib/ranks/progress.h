// How far a long task is: a bar that is redrawn on a terminal, and in a log a plain line now and then. A short task
// prints nothing. There is one task at a time, and rank 0 alone shows it.
#pragma once

#include <stdbool.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

void progress_begin(const char *task, double total);  // `task` is a literal: "loading"
void progress_add(double done);                       // does nothing outside a task
void progress_end(void);                              // erases the bar

// Whether a person sees standard output on a terminal. Under mpirun nobody can tell, and the answer is no.
bool output_is_terminal(void);

// "1:02:03"; valid to the end of the statement.
typedef struct {
    char text[32];
} DurationText;
DurationText as_duration(double seconds);

END_C_LINKAGE
