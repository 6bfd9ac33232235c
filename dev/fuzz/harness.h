// The entry point that every fuzz target shares. A target defines fuzz(), which runs in an empty folder of its own.
//
// A reader that refuses its input ends the program, and so frees nothing. Here it jumps back instead, and the harness
// frees and closes what it left. Input that is accepted gets no such help, so its leaks are found.
#pragma once

#include <fcntl.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/files.h"

// From sanitizer/allocator_interface.h, which only clang's runtime package has.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
int __sanitizer_install_malloc_and_free_hooks(void (*on_malloc)(const volatile void *, size_t),
                                              void (*on_free)(const volatile void *));

static void fuzz(char *data, size_t bytes);  // may change `data`

#define REQUIRE(condition) ((condition) ? (void)0 : fail_run("%s:%d: not true: %s", __FILE__, __LINE__, #condition))

#define FILE_SEPARATOR "<FILE>"  // between the files of one input; seeds.py knows it too
#define MAX_LIVE_BLOCKS (1 << 20)

static FILE *discard;
static jmp_buf refused;
static _Thread_local bool tracking;
static void *live_blocks[MAX_LIVE_BLOCKS];
static int n_live_blocks;

static void note_allocation(const volatile void *block, size_t bytes) {
    (void)bytes;
    if (!tracking) return;
    if (n_live_blocks == MAX_LIVE_BLOCKS) abort();
    live_blocks[n_live_blocks++] = (void *)block;
}

static void note_free(const volatile void *block) {
    for (int i = n_live_blocks - 1; tracking && i >= 0; i--) {
        if (live_blocks[i] != block) continue;
        live_blocks[i] = live_blocks[--n_live_blocks];
        live_blocks[n_live_blocks] = NULL;  // a stale pointer here would hide a later leak
        return;
    }
}

static void jump_if_refused(int exit_status, const char *message) {
    if (exit_status == EXIT_BAD_INPUT) longjmp(refused, 1);
    fprintf(stderr, "bad input must not look like a failure of the run: %s\n", message);
    abort();
}

// run.sh compiles the readers with these in place of mmap and munmap: the sanitizer guards the end of a heap block, but
// not of a mapping.
void *mmap_to_heap(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset) {
    (void)address, (void)protection, (void)flags;
    void *copy = allocate(bytes, 1);
    return pread(descriptor, copy, bytes, offset) == (ssize_t)bytes ? copy : MAP_FAILED;
}

int munmap_from_heap(void *address, size_t bytes) {
    (void)bytes;
    free(address);
    return 0;
}

typedef struct {
    char *data;
    size_t bytes;
} Piece;

// Cuts the input at each separator into at most `max_pieces`, and returns their number.
static inline int split_input(Piece *pieces, int max_pieces, char *data, size_t bytes) {
    char *end = data + bytes;
    for (int count = 1;; count++) {
        char *cut = count < max_pieces ? memmem(data, end - data, FILE_SEPARATOR, strlen(FILE_SEPARATOR)) : NULL;
        pieces[count - 1] = (Piece){data, (cut ? cut : end) - data};
        if (!cut) return count;
        data = cut + strlen(FILE_SEPARATOR);
    }
}

// A size of 0 becomes that of the text up to the last brace, so that an edit to the header gets past its size.
static inline void repair_safetensors_header(Piece file) {
    uint64_t size = 0;
    if (file.bytes <= sizeof size || memcmp(file.data, &size, sizeof size) != 0) return;
    const char *text = file.data + sizeof size, *brace = memrchr(text, '}', file.bytes - sizeof size);
    size = brace ? brace + 1 - text : 0;
    memcpy(file.data, &size, sizeof size);
}

// An empty piece stands for a missing file.
static inline void write_pieces(const char *const *names, const Piece *pieces, int count) {
    for (int i = 0; i < count; i++) {
        unlink(names[i]);
        if (pieces[i].bytes == 0) continue;
        File file = file_create(names[i]);
        file_write(&file, pieces[i].data, pieces[i].bytes, 0);
        file_close(&file);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    if (!discard) {
        discard = fopen("/dev/null", "w");
        fputc(0, discard);  // allocates its buffer now
        set_failure_handler(jump_if_refused);
        __sanitizer_install_malloc_and_free_hooks(note_allocation, note_free);
    }
    char *copy = memcpy(malloc(bytes), data, bytes);
    int first_free_descriptor = dup(STDERR_FILENO);
    close(first_free_descriptor);

    tracking = true;
    if (setjmp(refused) == 0) {
        fuzz(copy, bytes);
        tracking = false;
    } else {
        tracking = false;
        for (int i = 0; i < n_live_blocks; i++) free(live_blocks[i]);
        closefrom(first_free_descriptor);
    }
    memset(live_blocks, 0, n_live_blocks * sizeof *live_blocks);
    n_live_blocks = 0;
    free(copy);
    return 0;
}
