#include "lib/run/out_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "lib/hf/export.h"
#include "lib/ranks/ranks.h"

#define LOCK_NAME ".lock"
#define LOCK_PATIENCE_SECONDS 3  // the ranks of a run that was just killed may need a moment to go

// What a run writes. The first entries tell of a run, and the others are what an interruption leaves.
// metrics.jsonl is cleared first, since it may say that the run has finished.
static const char *const entries[] = {
    "metrics.jsonl",  "checkpoints",   "model",          "adapter",         "samples.jsonl",    "run.json",
    REFERENCE_FOLDER, "model.partial", "model.replaced", "adapter.partial", "adapter.replaced", "removed.partial"};
#define N_TELLING_ENTRIES 7

// Rank 0 writes this into the lock, for the other ranks and for whoever finds the folder in use.
typedef struct {
    char text[160];
} Holder;

static bool is_checkpoints(const char *entry) { return strcmp(entry, "checkpoints") == 0; }

// Whether `path` is `folder` or lies in it, wherever the links in either lead.
static bool lies_in(const char *path, const char *folder) {
    char *inner = real_path(path), *outer = real_path(folder);
    size_t length = outer ? strlen(outer) : 0;
    bool inside = inner && outer && strncmp(inner, outer, length) == 0 && (!inner[length] || inner[length] == '/');
    free(inner), free(outer);
    return inside;
}

static bool would_write_over(const Options *options, const char *path) {
    bool found = false;
    for (int i = 0; i < COUNT_OF(entries) && !found; i++) {
        if (options->export_from && is_checkpoints(entries[i])) continue;
        char *written = format_text("%s/%s", options->out, entries[i]);
        found = lies_in(path, written);
        free(written);
    }
    return found;
}

// The folder's files count too: they may be links into --out.
static void refuse_to_harm(const Options *options, const char *owner, const char *folder) {
    if (!folder || !is_directory(folder)) return;
    bool harms = would_write_over(options, folder);
    bool is_out = lies_in(folder, options->out) && lies_in(options->out, folder);
    Listing listing = is_out ? (Listing){0} : list_directory(folder);
    for (int i = 0; i < listing.count && !harms; i++) {
        char *path = format_text("%s/%s", folder, listing.names[i]);
        harms = would_write_over(options, path);
        free(path);
    }
    listing_free(&listing);
    if (harms || (is_out && (folder == options->model || folder == options->reference))) {
        fail_input("--out %s would write over the %s's own folder, %s. Choose another --out.", options->out, owner,
                   folder);
    }
}

static void refuse_to_harm_inputs(const Options *options) {
    refuse_to_harm(options, "model", options->model);
    refuse_to_harm(options, "data", options->data);
    refuse_to_harm(options, "--lora-from adapter", options->lora_from);
    refuse_to_harm(options, "--reference model", options->reference);
    refuse_to_harm(options, "--export-from checkpoint", options->export_from);
    const char *config = options->config;  // a run.json is only replaced by one with the same flags, and the new ones
    if (config && strcmp(basename(config), "run.json") != 0 && would_write_over(options, config)) {
        fail_input("--out %s would write over the file of --config, %s. Move that.", options->out, config);
    }
}

static bool is_gradient_dump(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode)) return false;
    File file = file_open(path);
    bool is_dump = file.bytes == 0 || safetensors_has_content(&file, GRADIENTS_CONTENT);  // empty: as mktemp leaves it
    file_close(&file);
    return is_dump;
}

void out_folder_check_dump(const Options *options, const Inputs *const *inputs, int count) {
    const char *dump = options->dump_grads, *slash = strrchr(dump, '/');
    char *folder = format_text("%.*s.", slash ? (int)(slash + 1 - dump) : 0, dump);
    char *paths[] = {format_text("%s", dump), format_text("%s.partial", dump)};
    for (int p = 0; p < COUNT_OF(paths); p++) {
        const char *path = paths[p];
        struct stat status;
        bool is_special = stat(path, &status) == 0 && !S_ISREG(status.st_mode);
        if (is_special || access(folder, W_OK) != 0) fail_input("--dump-grads: cannot write the file %s.", path);
        bool is_foreign = path_exists(path) && !is_gradient_dump(path);
        bool is_needed = would_write_over(options, path);
        is_needed = is_needed || (is_foreign && lies_in(path, options->model) && !lies_in(path, options->out));
        for (int i = 0; i < count; i++) is_needed = is_needed || inputs_hold(inputs[i], path);
        if (is_needed) fail_input("--dump-grads: this run reads or writes %s. Name another file.", path);
        if (is_foreign && !options->overwrite) {
            fail_input("--dump-grads: %s is not a dump of gradients. Name another file, or pass --overwrite.", path);
        }
        free(paths[p]);
    }
    free(folder);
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

void out_folder_claim(const Options *options) {
    const char *out = options->out;
    char *path = format_text("%s/" LOCK_NAME, out);
    Holder holder = {{0}};
    if (this_rank() == 0) {
        Failure failure;
        if (!try_call(make_folder, (void *)out, &failure)) fail_input("--out: %s", failure.message);
        refuse_to_harm_inputs(options);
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

// An empty checkpoints/ is none: it may be a link to another disk, made for the run to come.
bool out_folder_holds_run(const char *out) {
    bool found = false;
    for (int i = 0; i < N_TELLING_ENTRIES && !found; i++) {
        char *path = format_text("%s/%s", out, entries[i]);
        found = path_exists(path);
        if (is_checkpoints(entries[i]) && is_directory(path)) {
            Listing listing = list_directory(path);
            found = listing.count > 0;
            listing_free(&listing);
        }
        free(path);
    }
    return found;
}

bool out_folder_holds_export(const char *out) { return out_folder_has(out, "model") || out_folder_has(out, "adapter"); }

uint64_t out_folder_bytes_to_clear(const char *out, bool whole_run) {
    uint64_t bytes = 0;
    for (int i = whole_run ? 0 : N_TELLING_ENTRIES; i < COUNT_OF(entries); i++) {
        char *path = format_text("%s/%s", out, entries[i]);
        if (!is_checkpoints(entries[i])) bytes += tree_bytes(path);  // which may be on another disk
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
        struct stat status;
        bool stays = lstat(path, &status) != 0 || (is_checkpoints(entries[i]) && S_ISLNK(status.st_mode));
        if (!stays) rename_path(path, aside);
        free(path);
    }
    free(aside);
}
