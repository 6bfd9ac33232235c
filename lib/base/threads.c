#include "lib/base/threads.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

static void *run_task(void *argument) {
    Task *task = argument;
    task->succeeded = try_call(task->function, task->context, &task->failure);
    __atomic_store_n(&task->has_returned, true, __ATOMIC_RELEASE);  // the header is C++ too, which has no _Atomic
    return NULL;
}

// Returns an errno, or 0.
static int try_to_start(Task *task, void (*function)(void *context), void *context) {
    *task = (Task){.function = function, .context = context};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);  // the thread inherits this
    int error = pthread_create(&task->thread, NULL, run_task, task);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    task->is_started = error == 0;
    return error;
}

void task_start(Task *task, void (*function)(void *context), void *context) {
    int error = try_to_start(task, function, context);
    if (error) fail_run("cannot start a thread: %s.", strerror(error));
}

bool task_is_done(const Task *task) {
    return !task->is_started || __atomic_load_n(&task->has_returned, __ATOMIC_ACQUIRE);
}

static bool join(Task *task) {
    if (!task->is_started) return true;
    pthread_join(task->thread, NULL);
    task->is_started = false;
    return task->succeeded;
}

void task_finish(Task *task) {
    if (!join(task)) fail_with(&task->failure);
}

typedef struct {
    Work work;
    void *context;
    size_t count;
    void (*report)(double items);
    atomic_size_t next, unreported;
} Queue;

typedef struct {
    Queue *queue;
    int number;
    Task task;
} Worker;

static void take_items(void *argument) {
    const Worker *worker = argument;
    Queue *queue = worker->queue;
    for (size_t item; (item = queue->next++) < queue->count;) {
        queue->work(queue->context, item, worker->number);
        queue->unreported++;
        if (worker->number > 0 || !queue->report) continue;
        size_t done = queue->unreported;
        queue->unreported -= done;
        queue->report((double)done);
    }
}

static void take_items_or_end_all(void *argument) {
    const Worker *worker = argument;
    Failure failure;
    if (try_call(take_items, argument, &failure)) return;
    worker->queue->next = worker->queue->count;
    fail_with(&failure);
}

// Two even on one core: one computes while the other waits for the disk.
static int usual_workers(void) {
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : MAX_WORKERS;
    return MIN(MAX(count, 2), MAX_WORKERS);
}

void work_in_parallel(Work work, void *context, size_t count, void (*report)(double items)) {
    Queue queue = {work, context, count, report, 0, 0};
    Worker workers[MAX_WORKERS] = {{.queue = &queue}};
    int n_workers = usual_workers();
    for (int w = 1; w < n_workers && (size_t)w < count; w++) {
        workers[w] = (Worker){.queue = &queue, .number = w};
        try_to_start(&workers[w].task, take_items_or_end_all, &workers[w]);  // or the others do its part
    }
    Failure *failure = &workers[0].task.failure;
    if (try_call(take_items_or_end_all, &workers[0], failure)) failure = NULL;
    for (int w = 1; w < n_workers; w++) {
        if (!join(&workers[w].task) && !failure) failure = &workers[w].task.failure;
    }
    if (failure) fail_with(failure);
    if (report) report((double)queue.unreported);
}
