// For LD_PRELOAD: a disk that fills up. Files whose path holds $FULL_DISK_AT take 1,000 bytes and no more, and
// statvfs() reports $FREE_DISK_BYTES.
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LAST_BYTES 1000

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library uses reserved ones

ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    const char *full_at = getenv("FULL_DISK_AT");
    if (full_at && readlink(link, path, sizeof path - 1) > 0 && strstr(path, full_at)) {
        if (offset >= LAST_BYTES) {
            errno = ENOSPC;
            return -1;
        }
        if (offset + bytes > LAST_BYTES) bytes = LAST_BYTES - offset;
    }
    return syscall(SYS_pwrite64, descriptor, data, bytes, offset);
}

int statvfs(const char *path, struct statvfs *disk) {
    int (*real)(const char *, struct statvfs *) = dlsym(RTLD_NEXT, "statvfs");
    int result = real(path, disk);
    const char *free_bytes = getenv("FREE_DISK_BYTES");
    if (free_bytes) disk->f_frsize = 1, disk->f_bavail = strtoull(free_bytes, NULL, 10);
    return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
