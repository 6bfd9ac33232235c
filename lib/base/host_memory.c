#include "lib/base/host_memory.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "kernels/backend.h"
#include "lib/base/error.h"

// The number after `key` at the start of one of the file's lines.
static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t fallback) {
    char *path = format_text("%s/%s", folder, name), line[256];
    FILE *file = fopen(path, "r");
    uint64_t number = fallback;
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        const char *digits = line + strlen(key) + strspn(line + strlen(key), " ");
        if (isdigit((unsigned char)*digits)) number = strtoull(digits, NULL, 10);
    }
    if (file) fclose(file);
    free(path);
    return number;
}

// A limit may stand on any group from this one up. Cached files count towards it, but give way.
static uint64_t room_in_groups(const char *root, const char *group, const char *limit_file, const char *used_key) {
    uint64_t room = UINT64_MAX;
    char *folder = format_text("%s%s/", root, group);
    for (char *slash; (slash = strrchr(folder + strlen(root), '/'));) {
        *slash = 0;
        uint64_t limit = read_number(folder, limit_file, "", UINT64_MAX);
        uint64_t used = read_number(folder, "memory.stat", used_key, 0);
        room = MIN(room, limit - MIN(used, limit));
    }
    free(folder);
    return room;
}

uint64_t host_available_bytes(void) {
    uint64_t bytes = 1024 * read_number("/proc", "meminfo", "MemAvailable:", 0);
    FILE *groups = fopen("/proc/self/cgroup", "r");
    for (char line[PATH_MAX]; groups && fgets(line, sizeof line, groups);) {
        line[strcspn(line, "\n")] = 0;
        const char *version_1 = strstr(line, ":memory:");
        uint64_t room = UINT64_MAX;
        if (version_1) {
            room = room_in_groups("/sys/fs/cgroup/memory", version_1 + 8, "memory.limit_in_bytes", "total_rss ");
        } else if (strncmp(line, "0::", 3) == 0) {
            room = room_in_groups("/sys/fs/cgroup", line + 3, "memory.max", "anon ");
        }
        bytes = MIN(bytes, room);
    }
    if (groups) fclose(groups);
    return bytes;
}

void *host_map(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);  // only a hint
    return memory;
}

// The pages are touched first, so that the driver does not hold its lock while the system clears them.
bool host_pin_fresh(char *memory, size_t bytes) {
    for (size_t i = 0; i < bytes; i += SMALLEST_PAGE_BYTES) memory[i] = 0;
    return host_pin(memory, bytes);
}
