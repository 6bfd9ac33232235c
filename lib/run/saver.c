#include "lib/run/saver.h"

#include <stdlib.h>

#include "lib/base/host_memory.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"
#include "lib/report/wall_time.h"
#include "lib/run/checkpoint_folder.h"

#define SHARE_OF_HOST_MEMORY 0.8  // of what is available, for the snapshots of a node's ranks

void saver_init(Saver *saver, const char *out, const char *folder, const State *state) {
    *saver = (Saver){out, folder, rank_file_lay_out(state), .files = allocate(rank_count(), sizeof(FileSummary))};
    sem_init(&saver->snapshot_taken, 0, 0);
}

// ---------------------------------------------------------------------------------------------------------------------
// What the background threads do

static void prepare_memory(void *file) { snapshot_prepare(file); }
static void release_memory(void *file) { snapshot_release(file); }

static void take_snapshot(void *context) {
    Saver *saver = context;
    task_finish(&saver->memory_task);
    snapshot_take(&saver->file);
}

static void take_and_write_snapshot(void *context) {
    Saver *saver = context;
    Failure failure;
    bool taken = try_call(take_snapshot, saver, &failure);
    sem_post(&saver->snapshot_taken);
    if (!taken) fail_with(&failure);
    saver->files[this_rank()] = rank_file_write_snapshot(&saver->file, saver->partial);
}

// A run that resumes keeps the records up to its checkpoint, so those reach the disk first.
static void publish(void *context) {
    Saver *saver = context;
    const char *journals[] = {"metrics.jsonl", "samples.jsonl"};
    for (int i = 0; i < COUNT_OF(journals); i++) {
        char *path = format_text("%s/%s", saver->out, journals[i]);
        sync_file(path);
        free(path);
    }
    sync_directory(saver->out);  // where checkpoints/ may be new
    const Save *save = &saver->save;
    checkpoint_write_manifest(saver->partial, save->progress, saver->run_json, saver->files, rank_count());
    checkpoints_publish(saver->folder, save->progress.step, save->keep, save->spared_step);
    saver->ended = seconds_now();
}

// ---------------------------------------------------------------------------------------------------------------------
// The main thread

void saver_expect_save(Saver *saver) {
    if (saver->has_asked_for_memory) return;
    saver->has_asked_for_memory = true;
    double needed = -ranks_minimum(-(double)saver->file.header.file_bytes) * ranks_on_node();
    double available = (double)host_available_bytes();
    bool reserved = needed <= SHARE_OF_HOST_MEMORY * available && snapshot_reserve(&saver->file);
    available = ranks_minimum(available);
    if (ranks_minimum(reserved) > 0) {
        task_start(&saver->memory_task, prepare_memory, &saver->file);
        return;
    }
    snapshot_release(&saver->file);
    say("training will pause for each save: a snapshot in host memory takes %.2f GB a node, and of the %.2f GB that "
        "are "
        "available that much cannot be spared",
        needed / 1e9, available / 1e9);
}

static void say_saved(const Saver *saver) {
    double bytes = 0, seconds = saver->ended - saver->started;
    for (int rank = 0; rank < rank_count(); rank++) bytes += (double)saver->files[rank].bytes;
    char *whole = checkpoints_path(saver->folder, saver->save.progress.step, "");
    say("saved %s: %.2f GB in %.1f s, %.2f GB/s%s", whole, bytes / 1e9, seconds, bytes / 1e9 / seconds,
        saver->save.in_background ? ", in the background" : "");
    free(whole);
}

// Waits for this stage, and starts the next.
static void advance(Saver *saver) {
    saver_let_go_of_state(saver);
    task_finish(&saver->save_task);
    if (saver->stage == SAVER_WRITING) {
        ranks_all_gather(saver->files, &saver->files[this_rank()], sizeof(FileSummary), GROUP_WORLD);
        if (this_rank() == 0) task_start(&saver->save_task, publish, saver);
        saver->stage = SAVER_PUBLISHING;
    } else {
        ranks_barrier();
        say_saved(saver);
        free(saver->run_json), free(saver->partial);
        saver->stage = SAVER_IDLE;
    }
}

void saver_poll(Saver *saver) {
    if (saver->stage != SAVER_IDLE && ranks_minimum(task_is_done(&saver->save_task)) > 0) advance(saver);
}

void saver_finish(Saver *saver) {
    if (saver->stage == SAVER_IDLE) return;
    TimeUse before = wall_time_goes_to(TIME_SAVING);
    watch_activity("saving step %d", saver->save.progress.step);
    watch_expect_disk_waits();
    while (saver->stage != SAVER_IDLE) advance(saver);
    wall_time_goes_to(before);
}

void saver_begin(Saver *saver, Save save) {
    device_synchronize();
    TimeUse before = wall_time_goes_to(TIME_SAVING);
    saver_finish(saver);
    if (save.in_background) saver_expect_save(saver);
    save.in_background = save.in_background && saver->file.snapshot;
    saver->save = save;
    saver->run_json = format_text("%s", save.run_json);
    saver->partial = checkpoints_path(saver->folder, save.progress.step, ".partial");
    saver->started = seconds_now();
    saver->stage = SAVER_WRITING;
    if (save.in_background) {
        saver->is_taking_snapshot = true;
        task_start(&saver->save_task, take_and_write_snapshot, saver);
    } else {
        saver->files[this_rank()] = rank_file_write(&saver->file, saver->partial);
        saver_finish(saver);
    }
    wall_time_goes_to(before);
}

void saver_let_go_of_state(Saver *saver) {
    if (!saver->is_taking_snapshot) return;
    TimeUse before = wall_time_goes_to(TIME_SAVING);
    while (sem_wait(&saver->snapshot_taken) != 0) continue;  // a signal interrupts it
    saver->is_taking_snapshot = false;
    wall_time_goes_to(before);
}

void saver_release(Saver *saver) {
    saver_finish(saver);
    task_finish(&saver->memory_task);
    if (saver->file.snapshot) task_start(&saver->memory_task, release_memory, &saver->file);
}

void saver_close(Saver *saver) {
    saver_release(saver);
    task_finish(&saver->memory_task);
}
