#include "lib/base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/error.h"

#define LFS_POINTER_START "version https://git-lfs"
#define LFS_POINTER_MAX_BYTES 1024

static bool is_lfs_pointer(const File *file) {
    char start[sizeof LFS_POINTER_START - 1];
    if (file->bytes < sizeof start || file->bytes > LFS_POINTER_MAX_BYTES) return false;
    file_read(file, start, sizeof start, 0);
    return memcmp(start, LFS_POINTER_START, sizeof start) == 0;
}

static bool means_absent(int error) {
    return error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG || error == ELOOP;
}

File file_open(const char *path) {
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must be refused, not waited for
    if (descriptor < 0 || fstat(descriptor, &status) != 0) {
        int error = errno;
        if (error == ENOENT && path_exists(path)) fail_input("%s: this link leads to no file. Fetch it again.", path);
        if (means_absent(error)) fail_input("%s: cannot open: %s.", path, strerror(error));
        fail_unreadable("%s: cannot open: %s.", path, strerror(error));
    }
    if (!S_ISREG(status.st_mode)) {
        fail_input("%s: expected a file, found a %s.", path, S_ISDIR(status.st_mode) ? "folder" : "pipe or device");
    }
    File file = {descriptor, format_text("%s", path), status.st_size};
    if (is_lfs_pointer(&file)) {
        fail_input("%s: this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.", path);
    }
    return file;
}

static File open_to_write(const char *path, int flags) {
    struct stat status;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666);
    if (descriptor < 0 || fstat(descriptor, &status) != 0) fail_run("%s: cannot create: %s.", path, strerror(errno));
    return (File){descriptor, format_text("%s", path), status.st_size};
}

File file_create(const char *path) { return open_to_write(path, O_TRUNC); }

File file_open_for_writing(const char *path) { return open_to_write(path, 0); }

void file_read(const File *file, void *out, size_t bytes, uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(file->descriptor, (char *)out + done, bytes - done, (off_t)(offset + done));
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) fail_unreadable("%s: cannot read: %s.", file->path, strerror(errno));
        if (count == 0) {
            fail_input("%s: expected at least %s bytes, found %s. The file is cut short.", file->path,
                       with_commas(offset + bytes).text, with_commas(lseek(file->descriptor, 0, SEEK_END)).text);
        }
        done += count;
    }
}

static NO_RETURN void fail_to_write(const char *path) { fail_run("%s: cannot write: %s.", path, strerror(errno)); }

void file_write(const File *file, const void *data, size_t bytes, uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pwrite(file->descriptor, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) fail_to_write(file->path);
        done += count;
    }
}

void file_resize(const File *file, uint64_t bytes) {
    if (ftruncate(file->descriptor, (off_t)bytes) != 0) fail_to_write(file->path);
}

void file_start_writing(const File *file, uint64_t offset, uint64_t bytes) {
    sync_file_range(file->descriptor, (off_t)offset, (off_t)bytes, SYNC_FILE_RANGE_WRITE);
}

// The system reports a failed write once, so file_sync() would not tell of it again.
void file_write_and_forget(const File *file, uint64_t offset, uint64_t bytes) {
    const unsigned how = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    bool failed = sync_file_range(file->descriptor, (off_t)offset, (off_t)bytes, how) != 0;
    if (failed && errno != ENOSYS && errno != EINVAL && errno != EOPNOTSUPP) fail_to_write(file->path);
    posix_fadvise(file->descriptor, (off_t)offset, (off_t)bytes, POSIX_FADV_DONTNEED);
}

void file_sync(const File *file) {
    if (fsync(file->descriptor) != 0) fail_to_write(file->path);
}

void file_close(File *file) {
    // A network file system may report a failed write only now.
    if (close(file->descriptor) != 0 && errno != EINTR) fail_to_write(file->path);
    free(file->path);
    *file = (File){.descriptor = -1};
}

char *read_whole_file(const char *path, size_t max_bytes, size_t *bytes) {
    File file = file_open(path);
    if (file.bytes > max_bytes) {
        fail_input("%s: expected at most %s bytes, found %s.", path, with_commas(max_bytes).text,
                   with_commas(file.bytes).text);
    }
    char *contents = allocate(file.bytes + 1, 1);
    file_read(&file, contents, file.bytes, 0);
    if (bytes) *bytes = file.bytes;
    file_close(&file);
    return contents;
}

void write_whole_file(const char *path, const void *data, size_t bytes) {
    File file = file_create(path);
    file_write(&file, data, bytes, 0);
    file_sync(&file);
    file_close(&file);
}

// What cannot be looked at must not pass for absent: a run would start afresh over it.
static bool was_found(int result, const char *path) {
    if (result != 0 && !means_absent(errno)) fail_unreadable("%s: cannot open: %s.", path, strerror(errno));
    return result == 0;
}

bool path_exists(const char *path) {
    struct stat status;
    return was_found(lstat(path, &status), path);
}

bool is_directory(const char *path) {
    struct stat status;
    return was_found(stat(path, &status), path) && S_ISDIR(status.st_mode);
}

void make_directories(const char *path) {
    size_t length = strlen(path);
    for (size_t end = MIN(length, 1); end <= length; end++) {
        if (end < length && path[end] != '/') continue;
        char *part = format_text("%.*s", (int)end, path);
        int error = mkdir(part, 0777) == 0 ? 0 : errno;
        if (error && !is_directory(part)) fail_input("%s: cannot make this folder: %s.", part, strerror(error));
        free(part);
    }
}

static void make_folder(void *path) { make_directories(path); }

void make_output_folder(const char *path) {
    Failure failure;
    if (!try_call(make_folder, (void *)path, &failure)) fail_run("%s", failure.message);
}

void sync_file(const char *path) {
    if (!path_exists(path)) return;
    File file = file_open_for_writing(path);
    file_sync(&file);
    file_close(&file);
}

void sync_directory(const char *path) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    // EINVAL: this file system has no such operation on folders.
    if (descriptor < 0 || (fsync(descriptor) != 0 && errno != EINVAL)) fail_to_write(path);
    close(descriptor);
}

char *real_path(const char *path) {
    char *whole = realpath(path, NULL);
    if (whole) return whole;
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char *folder = format_text("%.*s.", (int)(name - path), path), *real_folder = realpath(folder, NULL);
    if (real_folder) whole = format_text("%s/%s", real_folder, name);
    free(folder), free(real_folder);
    return whole;
}

void rename_path(const char *from, const char *to) {
    if (rename(from, to) != 0) fail_run("%s: cannot rename to %s: %s.", from, to, strerror(errno));
}

uint64_t tree_bytes(const char *path) {
    struct stat status;
    if (lstat(path, &status) != 0) return 0;
    if (!S_ISDIR(status.st_mode)) return S_ISREG(status.st_mode) ? status.st_size : 0;
    uint64_t bytes = 0;
    Listing listing = list_directory(path);
    for (int i = 0; i < listing.count; i++) {
        char *child = format_text("%s/%s", path, listing.names[i]);
        bytes += tree_bytes(child);
        free(child);
    }
    listing_free(&listing);
    return bytes;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void remove_tree(const char *path) {
    if (path_exists(path) && nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS) != 0) {
        fail_run("%s: cannot remove: %s.", path, strerror(errno));
    }
}

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int in_byte_order(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

Listing list_directory(const char *path) {
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_child, in_byte_order);
    if (count < 0) fail_unreadable("%s: cannot list this folder: %s.", path, strerror(errno));
    Listing listing = {allocate(count, sizeof(char *)), count};
    for (int i = 0; i < count; i++) {
        listing.names[i] = format_text("%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return listing;
}

void listing_free(Listing *listing) {
    for (int i = 0; i < listing->count; i++) free(listing->names[i]);
    free(listing->names);
    *listing = (Listing){0};
}
