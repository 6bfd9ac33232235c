#include "lib/run/inputs.h"

#include <fnmatch.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "lib/base/error.h"

static void add(Inputs *inputs, const char *path, bool is_open) {
    struct stat status;
    if (stat(path, &status) != 0) return;  // whoever reads it will say so
    inputs->files = reallocate(inputs->files, inputs->count + 1, sizeof(Input));
    inputs->files[inputs->count++] = (Input){format_text("%s", path), status, is_open};
}

void inputs_add_file(Inputs *inputs, const char *path) { add(inputs, path, false); }

static void add_matches(Inputs *inputs, const char *folder, const char *pattern) {
    Listing listing = list_directory(folder);
    for (int i = 0; i < listing.count; i++) {
        if (fnmatch(pattern, listing.names[i], FNM_EXTMATCH) != 0) continue;
        char *path = format_text("%s/%s", folder, listing.names[i]);
        inputs_add_file(inputs, path);
        free(path);
    }
    listing_free(&listing);
}

void inputs_add_folder(Inputs *inputs, const char *folder) { add_matches(inputs, folder, "*"); }

// Not every file: the run's own log may lie there.
void inputs_add_model(Inputs *inputs, const ModelFiles *model) {
    for (int f = 0; f < model->files.n_files; f++) add(inputs, model->files.files[f].file.path, true);
    add_matches(inputs, model->folder, "@(*.json|*.jinja|*.model|*.tiktoken|*.py|merges.txt|vocab.txt)");
}

static const Dataset *guarded[2];  // training and validation
static const char *volatile lost_shard;

// Reading past the end of a mapped file raises SIGBUS. The step goes on over zeros, and is then thrown away.
static void replace_lost_shard(int number, siginfo_t *fault, void *unused) {
    (void)unused;
    for (int i = 0; i < COUNT_OF(guarded) && guarded[i]; i++) {
        for (const TokenShard *shard = guarded[i]->shards; shard < guarded[i]->shards + guarded[i]->n_shards; shard++) {
            if ((uintptr_t)fault->si_addr - (uintptr_t)shard->header >= shard->bytes) continue;
            const int how = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
            lost_shard = shard->path;
            if (mmap((void *)shard->header, shard->bytes, PROT_READ, how, -1, 0) != MAP_FAILED) return;
        }
    }
    signal(number, SIG_DFL);
    raise(number);
}

void inputs_add_shards(Inputs *inputs, const Dataset *data) {
    for (int i = 0; i < data->n_shards; i++) add(inputs, data->shards[i].path, true);
    guarded[guarded[0] != NULL] = data;
    struct sigaction action = {.sa_sigaction = replace_lost_shard, .sa_flags = SA_SIGINFO};
    sigemptyset(&action.sa_mask);
    sigaction(SIGBUS, &action, NULL);
}

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool has_changed(const Input *input) {
    struct stat now;
    const struct stat *then = &input->status;
    if (stat(input->path, &now) != 0 || !is_same_file(&now, then)) return !input->is_open;
    return now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
           now.st_mtim.tv_nsec != then->st_mtim.tv_nsec;
}

void inputs_require_unchanged(const Inputs *inputs) {
    for (const Input *input = inputs->files; input < inputs->files + inputs->count; input++) {
        if (has_changed(input)) fail_run("%s has changed since the run began. Put it back as it was.", input->path);
    }
    if (lost_shard) fail_run("%s could not be read to its end. Check the file and its disk.", lost_shard);
}

bool inputs_hold(const Inputs *inputs, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) return false;
    for (int i = 0; i < inputs->count; i++) {
        if (is_same_file(&inputs->files[i].status, &status)) return true;
    }
    return false;
}
