// Files and folders. Every failure names the path: reading fails as bad input, writing as a failure of the run.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/linkage.h"

BEGIN_C_LINKAGE

typedef struct {
    int descriptor;
    char *path;
    uint64_t bytes;  // when it was opened
} File;

File file_open(const char *path);              // a regular file, to read; a Git LFS pointer is refused by name
File file_create(const char *path);            // empty, to write
File file_open_for_writing(const char *path);  // creates it if need be and keeps its contents: ranks can share one
void file_read(const File *file, void *out, size_t bytes, uint64_t offset);  // all of `bytes`, or fails
void file_write(const File *file, const void *data, size_t bytes, uint64_t offset);
void file_resize(const File *file, uint64_t bytes);
void file_start_writing(const File *file, uint64_t offset,
                        uint64_t bytes);  // a hint: the disk need not wait for a sync
void file_write_and_forget(const File *file, uint64_t offset, uint64_t bytes);  // waits, and frees the system's cache
void file_sync(const File *file);
void file_close(File *file);

// To be freed. A zero byte follows the contents; `bytes` may be NULL.
char *read_whole_file(const char *path, size_t max_bytes, size_t *bytes);
void write_whole_file(const char *path, const void *data, size_t bytes);  // and syncs it

bool path_exists(const char *path);  // a dangling link does, so that opening it reports what is wrong
bool is_directory(const char *path);
void make_directories(const char *path);    // with its parents
void make_output_folder(const char *path);  // the same, failing as the run and not as its input
void sync_file(const char *path);           // nothing there is no error
void sync_directory(const char *path);
char *real_path(
    const char *path);  // without links; its last part need not exist. NULL if its folder does not; to be freed
void rename_path(const char *from, const char *to);
uint64_t tree_bytes(const char *path);  // of the regular files in it, not following links; 0 if nothing is there
void remove_tree(const char *path);     // removes links, never what they lead to; nothing there is no error

typedef struct {
    char **names;  // in byte order, without "." and ".."
    int count;
} Listing;

Listing list_directory(const char *path);
void listing_free(Listing *listing);

END_C_LINKAGE
