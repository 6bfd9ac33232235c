#include "lib/run/disk_space.h"

#include <stdlib.h>
#include <sys/statvfs.h>

#include "lib/ranks/ranks.h"
#include "lib/run/checkpoint_folder.h"
#include "lib/run/out_folder.h"

#define SPARE_BYTES (1 << 20)     // for files' last blocks, and the smaller files
#define STEPS_WITHOUT_DATA 10000  // for a plan that cannot count them
#define METRICS_BYTES_A_STEP 256

typedef struct {
    uint64_t checkpoints, others, both;
} Peaks;

// The oldest checkpoint goes only when a new one is whole, and the export comes when no save is under way.
static Peaks peak_bytes(const Options *o, DiskUse use) {
    int64_t steps = use.n_steps - use.first_step;
    int64_t saves = o->save_every > 0 ? use.n_steps / o->save_every - use.first_step / o->save_every : 0;
    saves = o->save_minutes > 0 ? steps : MIN(saves + (o->time_limit_minutes > 0), steps);
    int64_t room = MAX((int64_t)o->keep_checkpoints - use.checkpoints_before, 0);
    if (o->keep_best) {  // any evaluation may save, and the best may outlive the newer ones
        room += saves > 0;
        saves = MIN(saves + (o->eval_every > 0 ? steps / o->eval_every + 1 : steps), steps);
    }
    uint64_t most = MIN(saves, room + 1) * use.checkpoint_bytes, at_end = MIN(saves, room) * use.checkpoint_bytes;
    uint64_t small = SPARE_BYTES + steps * METRICS_BYTES_A_STEP;
    return (Peaks){most, use.output_bytes + small, MAX(most, at_end + use.output_bytes) + small};
}

uint64_t disk_print_plan(const Outputs *outputs, size_t floatx_bytes, int ranks, int n_steps) {
    const Options *o = outputs->options;
    if (o->eval_only) return 0;
    DiskUse use = {checkpoint_bytes(outputs_trained_table(outputs), floatx_bytes, ranks), outputs_bytes(outputs),
                   .n_steps = n_steps};
    if (n_steps == 0 && o->steps != 0) use.n_steps = o->steps > 0 ? o->steps : STEPS_WITHOUT_DATA;
    Peaks peaks = peak_bytes(o, use);
    say("disk: %.2f GB at most | the export %.2f GB | up to %llu checkpoints of %.2f GB", (double)peaks.both / 1e9,
        (double)use.output_bytes / 1e9, (unsigned long long)(peaks.checkpoints / use.checkpoint_bytes),
        (double)use.checkpoint_bytes / 1e9);
    return peaks.both;
}

static uint64_t free_bytes(const char *folder) {
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0) return UINT64_MAX;  // some network file systems do not tell
    return (uint64_t)disk.f_bavail * disk.f_frsize;
}

static void require_room(const char *folder, uint64_t needed, uint64_t freed, DiskUse use) {
    uint64_t available = free_bytes(folder);
    needed -= MIN(needed, freed);
    if (needed <= available) return;
    fail_input(
        "--out: the disk of %s has %s bytes free, and this run needs %s: the export takes %s and each "
        "checkpoint %s. Free some, lower --keep-checkpoints, or turn checkpoints off with --save-every 0.",
        folder, with_commas(available).text, with_commas(needed).text, with_commas(use.output_bytes).text,
        with_commas(use.checkpoint_bytes).text);
}

void disk_check_run(const Options *options, DiskUse use, bool replaces_run) {
    const char *out = options->out;
    char *checkpoints = format_text("%s/checkpoints", out);
    struct stat of_out, of_checkpoints;
    bool has_folder = stat(checkpoints, &of_checkpoints) == 0;
    if (!has_folder && path_exists(checkpoints)) fail_input("--out: the link %s leads to no folder.", checkpoints);
    Peaks peaks = peak_bytes(options, use);
    uint64_t cleared = out_folder_bytes_to_clear(out, replaces_run);
    uint64_t tidied = checkpoints_bytes_to_tidy(checkpoints, replaces_run);
    if (has_folder && stat(out, &of_out) == 0 && of_out.st_dev != of_checkpoints.st_dev) {
        require_room(checkpoints, peaks.checkpoints, tidied, use);
        require_room(out, peaks.others, cleared, use);
    } else {
        require_room(out, peaks.both, cleared + tidied, use);
    }
    free(checkpoints);
}

void disk_check_export(const char *out, uint64_t bytes) {
    uint64_t needed = bytes - MIN(bytes, out_folder_bytes_to_clear(out, false)), available = free_bytes(out);
    if (needed <= available) return;
    fail_input("--out: the disk of %s has %s bytes free, and the export needs %s.", out, with_commas(available).text,
               with_commas(needed).text);
}
