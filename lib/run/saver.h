// Saves checkpoints while training goes on. Every rank makes the same calls, from its main thread.
//
//     on every rank:  device -> snapshot -> own file, synced        during the next steps
//     then on rank 0: checkpoint.json, the final name, pruning      once all ranks have said that they are done
//
// The snapshot is taken during the next step's forward and backward passes, which only read the state.
#pragma once

#include <semaphore.h>

#include "lib/base/threads.h"
#include "lib/state/rank_file.h"

BEGIN_C_LINKAGE

typedef struct {
    Progress progress;
    const char *run_json;
    int keep, spared_step;  // as for checkpoints_publish()
    bool in_background;     // if the host has the memory
} Save;

typedef enum { SAVER_IDLE, SAVER_WRITING, SAVER_PUBLISHING } SaverStage;

typedef struct {
    const char *out, *folder;
    RankFile file;
    bool has_asked_for_memory;
    Task memory_task, save_task;
    sem_t snapshot_taken;
    bool is_taking_snapshot;

    // The save that is under way:
    SaverStage stage;
    Save save;
    char *run_json, *partial;
    FileSummary *files;  // (ranks)
    double started, ended;
} Saver;

void saver_init(Saver *saver, const char *out, const char *folder, const State *state);

// Starts to make room for the snapshot, which takes seconds. Without it, the first save would hold training up.
void saver_expect_save(Saver *saver);

void saver_begin(Saver *saver, Save save);  // waits for the one before
void saver_let_go_of_state(Saver *saver);   // before anything changes the state; needs no other rank

// These take the save as far as it can go without waiting, and to its end. A failed write ends the run here.
void saver_poll(Saver *saver);
void saver_finish(Saver *saver);

// Finishes, and gives the snapshot's memory back in the background. Later saves must not ask for it.
void saver_release(Saver *saver);
void saver_close(Saver *saver);

END_C_LINKAGE
