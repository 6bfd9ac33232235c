#include "lib/run/out_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/files.h"
#include "lib/ranks/ranks.h"

#define LOCK_NAME ".lock"
#define LOCK_PATIENCE_SECONDS 3  // the ranks of a run that was just killed may need a moment to go

// What a run writes. The first entries tell of a run, and the others are what an interruption leaves.
static const char *const entries[] = {
    "checkpoints",   "model",          "adapter",         "metrics.jsonl",    "samples.jsonl",  "run.json",
    "model.partial", "model.replaced", "adapter.partial", "adapter.replaced", "removed.partial"};
#define N_TELLING_ENTRIES 6

// Rank 0 writes this into the lock, for the other ranks and for whoever finds the folder in use.
typedef struct {
    char text[160];
} Holder;

static char *real_path(const char *path) {
    char *resolved = realpath(path, NULL);
    if (!resolved) fail_input("%s: %s.", path, strerror(errno));
    return resolved;
}

static void refuse_to_harm(const char *out, const char *flag, const char *folder) {
    if (!is_directory(folder)) return;
    char *real_out = real_path(out), *real_folder = real_path(folder), *inside = format_text("%s/", real_folder);
    bool harms = strcmp(flag, "model") == 0 && strcmp(real_out, real_folder) == 0;
    for (int i = 0; i < COUNT_OF(entries); i++) {
        char *written = format_text("%s/%s/", real_out, entries[i]);
        harms = harms || strncmp(inside, written, strlen(written)) == 0;
        free(written);
    }
    if (harms)
        fail_input("--out %s would write over the %s's own folder, %s. Choose another --out.", out, flag, folder);
    free(real_out), free(real_folder), free(inside);
}

static void make_folder(void *path) { make_directories(path); }

static Holder read_holder(const char *path) {
    Holder holder = {{0}};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return holder;
    if (read(descriptor, holder.text, sizeof holder.text - 1) < 0) holder.text[0] = 0;
    close(descriptor);
    return holder;
}

// The kernel drops the lock when the process ends, however it ends, so none is ever stale.
static Holder lock(const char *out, const char *path) {
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor < 0) fail_input("--out: cannot write in %s: %s.", out, strerror(errno));
    for (double start = seconds_now(); flock(descriptor, LOCK_EX | LOCK_NB) != 0; usleep(50000)) {
        if (errno != EWOULDBLOCK) {
            warn("%s cannot be locked (%s). See that no other run uses it.", out, strerror(errno));
            break;
        }
        if (seconds_now() - start > LOCK_PATIENCE_SECONDS) {
            fail_input("--out: %s is in use by another run (%s). Wait for it, or choose another --out.", out,
                       read_holder(path).text);
        }
    }
    Holder holder = {{0}};
    char host[HOST_NAME_MAX + 1] = "";
    time_t now = time(NULL);
    gethostname(host, sizeof host - 1);
    int length =
        snprintf(holder.text, sizeof holder.text, "process %d on %s, since %.24s", getpid(), host, ctime(&now));
    if (ftruncate(descriptor, 0) != 0 || write(descriptor, holder.text, length) != length || fsync(descriptor) != 0) {
        fail_input("--out: cannot write in %s: %s.", out, strerror(errno));
    }
    return holder;
}

void out_folder_claim(const char *out, const char *model, const char *data) {
    char *path = format_text("%s/" LOCK_NAME, out);
    Holder holder = {{0}};
    if (this_rank() == 0) {
        Failure failure;
        if (!try_call(make_folder, (void *)out, &failure)) fail_input("--out: %s", failure.message);
        refuse_to_harm(out, "model", model);
        refuse_to_harm(out, "data", data);
        holder = lock(out, path);
    }
    ranks_broadcast(&holder, sizeof holder, 0, GROUP_WORLD);
    if (this_rank() != 0 && strcmp(read_holder(path).text, holder.text) != 0) {
        fail_input("--out: this rank does not see the %s that rank 0 made. All nodes must share its file system.", out);
    }
    free(path);
}

bool out_folder_has(const char *out, const char *entry) {
    char *path = format_text("%s/%s", out, entry);
    bool exists = path_exists(path);
    free(path);
    return exists;
}

bool out_folder_holds_run(const char *out) {
    for (int i = 0; i < N_TELLING_ENTRIES; i++) {
        if (out_folder_has(out, entries[i])) return true;
    }
    return false;
}

bool out_folder_holds_export(const char *out) { return out_folder_has(out, "model") || out_folder_has(out, "adapter"); }

uint64_t out_folder_bytes_to_clear(const char *out, bool whole_run) {
    uint64_t bytes = 0;
    for (int i = whole_run ? 0 : N_TELLING_ENTRIES; i < COUNT_OF(entries); i++) {
        char *path = format_text("%s/%s", out, entries[i]);
        bytes += tree_bytes(path);
        free(path);
    }
    return bytes;
}

// Each is renamed first, so that an interruption leaves nothing half removed under its own name.
void out_folder_clear(const char *out, bool whole_run) {
    char *aside = format_text("%s/%s", out, entries[COUNT_OF(entries) - 1]);
    for (int i = whole_run ? 0 : N_TELLING_ENTRIES; i < COUNT_OF(entries); i++) {
        char *path = format_text("%s/%s", out, entries[i]);
        remove_tree(aside);
        if (path_exists(path)) rename_path(path, aside);
        free(path);
    }
    free(aside);
}

uint64_t out_folder_free_bytes(const char *out) {
    struct statvfs disk;
    if (statvfs(out, &disk) != 0 || disk.f_blocks == 0) return UINT64_MAX;  // some network file systems do not tell
    return (uint64_t)disk.f_bavail * disk.f_frsize;
}
