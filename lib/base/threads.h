// Work on other threads. Their failures come back to the thread that asked, and they take no signals. MPI is not
// theirs.
#pragma once

#include <pthread.h>

#include "lib/base/error.h"

BEGIN_C_LINKAGE

// One function that runs in the background.
typedef struct {
    void (*function)(void *context);
    void *context;
    pthread_t thread;
    bool is_started, has_returned, succeeded;
    Failure failure;
} Task;

void task_start(Task *task, void (*function)(void *context), void *context);
bool task_is_done(const Task *task);  // or was never started
void task_finish(Task *task);         // waits, and fails as the function did

// Calls `work` for the items 0 to count - 1, roughly in order, on up to MAX_WORKERS threads. The caller's is worker 0,
// and tells `report`, unless that is NULL, how many more items are done. The first failure ends all.
#define MAX_WORKERS 8
typedef void (*Work)(void *context, size_t item, int worker);
void work_in_parallel(Work work, void *context, size_t count, void (*report)(double items));

END_C_LINKAGE
