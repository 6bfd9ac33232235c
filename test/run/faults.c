// For LD_PRELOAD: a disk with faults. Each of the first variables holds a part of the paths that it strikes.
//     FULL_DISK_AT       such files take 1,000 bytes and no more
//     UNREADABLE_AT      reading them fails with EIO
//     FORBIDDEN_AT       stat() fails with EACCES
//     LOST_AT            fsync() fails with EIO
//     HELD_AT            fsync() waits until the file $RELEASE exists
//     FREE_DISK_BYTES    what statvfs() reports
//     SYSTEM_ROOT        a folder whose proc/ and sys/ files, where it has them, fopen() takes for the real ones
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LAST_BYTES 1000

static bool strikes_path(const char *variable, const char *path) {
    const char *part = getenv(variable);
    return part && strstr(path, part);
}

static bool strikes(const char *variable, int descriptor) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strikes_path(variable, path);
}

static int failure(int error) {
    errno = error;
    return -1;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library uses reserved ones

ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    if (strikes("FULL_DISK_AT", descriptor)) {
        if (offset >= LAST_BYTES) return failure(ENOSPC);
        if (offset + bytes > LAST_BYTES) bytes = LAST_BYTES - offset;
    }
    return syscall(SYS_pwrite64, descriptor, data, bytes, offset);
}

ssize_t pread(int descriptor, void *data, size_t bytes, off_t offset) {
    return strikes("UNREADABLE_AT", descriptor) ? failure(EIO) : syscall(SYS_pread64, descriptor, data, bytes, offset);
}

int fsync(int descriptor) {
    const char *release = getenv("RELEASE");
    while (release && strikes("HELD_AT", descriptor) && access(release, F_OK) != 0) usleep(1000);
    return strikes("LOST_AT", descriptor) ? failure(EIO) : (int)syscall(SYS_fsync, descriptor);
}

FILE *fopen(const char *path, const char *mode) {
    FILE *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    const char *root = getenv("SYSTEM_ROOT");
    char stand_in[PATH_MAX] = "";
    if (root) snprintf(stand_in, sizeof stand_in, "%s%s", root, path);
    return real(access(stand_in, R_OK) == 0 ? stand_in : path, mode);
}

int stat(const char *path, struct stat *status) {
    return strikes_path("FORBIDDEN_AT", path) ? failure(EACCES) : fstatat(AT_FDCWD, path, status, 0);
}

int statvfs(const char *path, struct statvfs *disk) {
    int (*real)(const char *, struct statvfs *) = dlsym(RTLD_NEXT, "statvfs");
    int result = real(path, disk);
    const char *free_bytes = getenv("FREE_DISK_BYTES");
    if (free_bytes) disk->f_frsize = 1, disk->f_bavail = strtoull(free_bytes, NULL, 10);
    return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
