#include "lib/run/checkpoint_folder.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"

static char *path_of(const char *folder, int step, const char *suffix) {
    return format_text("%s/step_%08d%s", folder, step, suffix);
}

// The step of the newest checkpoint before `limit`, or -1.
static int newest_before(const char *folder, long limit) {
    if (!is_directory(folder)) return -1;
    Listing listing = list_directory(folder);
    long newest = -1;
    for (int i = 0; i < listing.count; i++) {
        if (strncmp(listing.names[i], "step_", 5) != 0) continue;
        long step = strtol(listing.names[i] + 5, NULL, 10);
        char *name = format_text("step_%08ld", step);
        if (strcmp(name, listing.names[i]) == 0 && step < limit) newest = MAX(newest, step);
        free(name);
    }
    listing_free(&listing);
    return (int)newest;
}

// Renamed first, so that a half-removed checkpoint never has a whole one's name.
static void retire(const char *folder, int step, const char *suffix, bool remove) {
    char *path = path_of(folder, step, ""), *aside = path_of(folder, step, suffix);
    remove_tree(aside);
    rename_path(path, aside);
    if (remove) remove_tree(aside);
    free(path), free(aside);
}

static void keep_newest(const char *folder, int newest, int keep) {
    for (int step = newest, newer = 0; step >= 0; step = newest_before(folder, step), newer++) {
        if (newer >= keep) retire(folder, step, ".partial", true);
    }
}

void checkpoints_save(const char *folder, const State *state, Progress progress, const char *run_json, int keep) {
    watch_activity("saving step %d", progress.step);
    watch_expect_disk_waits();
    double start = seconds_now();
    char *partial = path_of(folder, progress.step, ".partial"), *whole = path_of(folder, progress.step, "");
    if (this_rank() == 0) make_output_folder(partial);
    ranks_barrier();
    checkpoint_write(partial, state, progress, run_json);
    if (this_rank() == 0) {
        rename_path(partial, whole);
        char *parent = format_text("%s/..", folder);  // where checkpoints/ itself may be new
        sync_directory(folder), sync_directory(parent);
        free(parent);
        double seconds = seconds_now() - start, bytes = (double)tree_bytes(whole);
        say("saved %s: %.2f GB in %.1f s, %.2f GB/s", whole, bytes / 1e9, seconds, bytes / 1e9 / seconds);
        keep_newest(folder, progress.step, keep);
    }
    ranks_barrier();
    free(partial), free(whole);
}

typedef struct {
    char *path;
    int step;
    Checkpoint checkpoint;
    bool from_later_release;
} Attempt;

static void open_and_verify(void *context) {
    Attempt *attempt = context;
    attempt->from_later_release = checkpoint_is_from_later_release(attempt->path);
    attempt->checkpoint = checkpoint_open(attempt->path);
    int step = attempt->checkpoint.progress.step;
    if (step != attempt->step) fail_input("%s holds step %d.", attempt->path, step);
    checkpoint_verify(&attempt->checkpoint, this_rank(), rank_count());
}

Checkpoint checkpoints_open_newest(const char *folder) {
    watch_activity("checking checkpoints");
    watch_expect_disk_waits();
    Failure damage = {0};
    for (int step = INT_MAX;;) {
        if (this_rank() == 0) step = newest_before(folder, step);
        ranks_broadcast(&step, sizeof step, 0, GROUP_WORLD);
        if (step < 0) break;

        Attempt attempt = {.path = path_of(folder, step, ""), .step = step};
        bool whole = try_call(open_and_verify, &attempt, &damage);
        if (!whole && (attempt.from_later_release || !damage.is_bad_content)) fail_with(&damage);
        free(attempt.path);
        int witness = (int)ranks_minimum(whole ? rank_count() : this_rank());
        if (witness == rank_count()) return attempt.checkpoint;

        checkpoint_close(&attempt.checkpoint);
        ranks_broadcast(&damage, sizeof damage, witness, GROUP_WORLD);
        if (this_rank() == 0 && newest_before(folder, step) >= 0) {
            warn("%s Trying the checkpoint before it.", damage.message);
        }
    }
    if (damage.exit_status != 0) {
        fail_input("%s No checkpoint in %s is whole. To start afresh, pass --overwrite without --resume.",
                   damage.message, folder);
    }
    return (Checkpoint){0};
}

// Returns their bytes.
static uint64_t visit_leftovers(const char *folder, bool remove) {
    if (!is_directory(folder)) return 0;
    uint64_t bytes = 0;
    Listing listing = list_directory(folder);
    for (int i = 0; i < listing.count; i++) {
        if (fnmatch("step_*.partial", listing.names[i], 0) != 0) continue;
        char *path = format_text("%s/%s", folder, listing.names[i]);
        bytes += tree_bytes(path);
        if (remove) remove_tree(path);
        free(path);
    }
    listing_free(&listing);
    return bytes;
}

void checkpoints_tidy(const char *folder, int step) {
    for (int later = newest_before(folder, INT_MAX); later > step; later = newest_before(folder, later)) {
        retire(folder, later, ".damaged", false);
    }
    visit_leftovers(folder, true);
}

uint64_t checkpoints_leftover_bytes(const char *folder) { return visit_leftovers(folder, false); }

int checkpoints_count(const char *folder, int last_step) {
    int count = 0;
    for (int step = newest_before(folder, last_step + 1L); step >= 0; step = newest_before(folder, step)) count++;
    return count;
}
