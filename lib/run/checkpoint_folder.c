#include "lib/run/checkpoint_folder.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"

char *checkpoints_path(const char *folder, int step, const char *suffix) {
    return format_text("%s/step_%08d%s", folder, step, suffix);
}

typedef struct {
    int *steps;  // newest first; to be freed
    int count;
} Steps;

static int newest_first(const void *a, const void *b) { return *(const int *)b - *(const int *)a; }

static Steps list_steps(const char *folder) {
    Listing listing = is_directory(folder) ? list_directory(folder) : (Listing){0};
    Steps found = {allocate(listing.count, sizeof(int)), 0};
    for (int i = 0; i < listing.count; i++) {
        if (strncmp(listing.names[i], "step_", 5) != 0) continue;
        long step = strtol(listing.names[i] + 5, NULL, 10);
        char name[32];
        snprintf(name, sizeof name, "step_%08ld", step);
        if (strcmp(name, listing.names[i]) == 0 && step >= 0 && step <= INT_MAX) found.steps[found.count++] = (int)step;
    }
    listing_free(&listing);
    qsort(found.steps, found.count, sizeof(int), newest_first);
    return found;
}

// The step of the newest checkpoint before `limit`, or -1.
static int newest_before(const char *folder, long limit) {
    Steps found = list_steps(folder);
    int newest = -1;
    for (int i = 0; i < found.count && newest < 0; i++) newest = found.steps[i] < limit ? found.steps[i] : -1;
    free(found.steps);
    return newest;
}

// Renamed first, so that a half-removed checkpoint never has a whole one's name.
static void retire(const char *folder, int step, const char *suffix, bool remove) {
    char *path = checkpoints_path(folder, step, ""), *aside = checkpoints_path(folder, step, suffix);
    remove_tree(aside);
    rename_path(path, aside);
    if (remove) remove_tree(aside);
    free(path), free(aside);
}

void checkpoints_publish(const char *folder, int step, int keep, int spared_step) {
    char *partial = checkpoints_path(folder, step, ".partial"), *whole = checkpoints_path(folder, step, "");
    rename_path(partial, whole);
    sync_directory(folder);
    Steps found = list_steps(folder);
    for (int i = keep; i < found.count; i++) {
        if (found.steps[i] != spared_step) retire(folder, found.steps[i], ".partial", true);
    }
    free(found.steps), free(partial), free(whole);
}

Json *checkpoints_newest_manifest(const char *folder) {
    Steps found = list_steps(folder);
    Json *manifest = NULL;
    for (int i = 0; i < found.count && !manifest; i++) {
        char *path = checkpoints_path(folder, found.steps[i], ""),
             *file = checkpoints_path(folder, found.steps[i], "/checkpoint.json");
        if (path_exists(file)) manifest = checkpoint_read_manifest(path);
        free(path), free(file);
    }
    free(found.steps);
    return manifest;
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

        Attempt attempt = {.path = checkpoints_path(folder, step, ""), .step = step};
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
static uint64_t visit(const char *folder, const char *pattern, bool remove) {
    if (!is_directory(folder)) return 0;
    uint64_t bytes = 0;
    Listing listing = list_directory(folder);
    for (int i = 0; i < listing.count; i++) {
        if (fnmatch(pattern, listing.names[i], 0) != 0) continue;
        char *path = format_text("%s/%s", folder, listing.names[i]);
        bytes += tree_bytes(path);
        if (remove) remove_tree(path);
        free(path);
    }
    listing_free(&listing);
    return bytes;
}

void checkpoints_tidy(const char *folder, int step, bool replaces_run) {
    Steps found = list_steps(folder);
    for (int i = found.count - 1; i >= 0; i--) {
        if (replaces_run || found.steps[i] > step) {
            retire(folder, found.steps[i], replaces_run ? ".partial" : ".damaged", false);
        }
    }
    free(found.steps);
    visit(folder, "step_[0-9]*.partial", true);
    if (replaces_run) visit(folder, "step_[0-9]*.damaged", true);
}

uint64_t checkpoints_bytes_to_tidy(const char *folder, bool replaces_run) {
    return visit(folder, replaces_run ? "step_[0-9]*" : "step_[0-9]*.partial", false);
}

int checkpoints_count(const char *folder, int last_step) {
    Steps found = list_steps(folder);
    int count = 0;
    for (int i = 0; i < found.count; i++) count += found.steps[i] <= last_step;
    free(found.steps);
    return count;
}
