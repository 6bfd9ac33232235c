// Streams and events on the CPU, where their job is to find missing waits: no comparison of losses would.
//
// Each stream has a vector clock: for every stream, the newest of its ops that this one is known to come after. An
// event copies a clock and a wait merges it. Two overlapping accesses that are not ordered so, one of them a write,
// would race on a GPU, and end the run here.
#include "kernels/cpu/common.h"

typedef struct {
    long after[N_STREAMS];
} Clock;

struct Event {
    Clock clock;
    double seconds;
};

typedef struct {
    uintptr_t begin, end;
    bool is_write;
    long tick;
    const char *op;
} Access;

// A stream's accesses, oldest first, that another stream may not have waited for yet.
typedef struct {
    Access *items;
    size_t count, capacity;
} AccessList;

static Clock clocks[N_STREAMS];
static AccessList unordered[N_STREAMS];
static Stream current_stream;
static const char *current_op;

static void merge_clock(Stream stream, const Clock *clock) {
    for (int s = 0; s < N_STREAMS; s++) clocks[stream].after[s] = MAX(clocks[stream].after[s], clock->after[s]);
}

// How many of a list's accesses are from ops up to `tick`.
static size_t count_up_to(const AccessList *list, long tick) {
    size_t count = list->count;
    while (count > 0 && list->items[count - 1].tick > tick) count--;
    return count;
}

static void check_against(Stream other, const Access *access) {
    const AccessList *list = &unordered[other];
    for (size_t i = count_up_to(list, clocks[current_stream].after[other]); i < list->count; i++) {
        const Access *earlier = &list->items[i];
        if (earlier->begin < access->end && access->begin < earlier->end && (access->is_write || earlier->is_write)) {
            fail_run("missing wait between streams: %s %s memory that %s may still be %s. This is a bug in train_qwen.",
                     access->op, access->is_write ? "writes" : "reads", earlier->op,
                     earlier->is_write ? "writing" : "reading");
        }
    }
}

int cpu_op_begin(Stream stream, const char *name, double flops) {
    current_stream = stream;
    current_op = name;
    clocks[stream].after[stream]++;
    op_begin(name, stream, flops, 0);
    count_launch();
    return 0;
}

void cpu_op_end(const int *scope) {
    (void)scope;
    op_end();
}

void declare_access(const void *memory, size_t bytes, bool is_write) {
    if (!memory || bytes == 0) return;
    Access access = {(uintptr_t)memory, (uintptr_t)memory + bytes, is_write,
                     clocks[current_stream].after[current_stream], current_op};
    for (int s = 0; s < N_STREAMS; s++) check_against(s, &access);
    AccessList *list = &unordered[current_stream];
    if (list->count == list->capacity) {
        list->capacity = MAX(1024, 2 * list->capacity);
        Access *grown = allocate(list->capacity, sizeof(Access));
        if (list->count > 0) memcpy(grown, list->items, list->count * sizeof(Access));
        free(list->items);
        list->items = grown;
    }
    list->items[list->count++] = access;
}

Event *event_create(bool timed) {
    (void)timed;
    return allocate(1, sizeof(Event));
}

void event_destroy(Event *event) { free(event); }

void event_record(Event *event, Stream stream) { *event = (Event){clocks[stream], seconds_now()}; }

void stream_wait(Stream stream, Event *event) { merge_clock(stream, &event->clock); }

bool event_reached(Event *event) {
    (void)event;
    return true;
}

double event_seconds(Event *start, Event *stop) { return stop->seconds - start->seconds; }

// Whatever the host has waited for comes before all that it queues later, on any stream.
void stream_synchronize(Stream stream) {
    for (int s = 0; s < N_STREAMS; s++) {
        merge_clock(s, &clocks[stream]);
        AccessList *list = &unordered[s];
        const size_t done = count_up_to(list, clocks[stream].after[s]);
        list->count -= done;
        if (done > 0) memmove(list->items, list->items + done, list->count * sizeof(Access));
    }
}

void device_synchronize(void) {
    for (int s = 0; s < N_STREAMS; s++) stream_synchronize(s);
}
