// What every unit test needs. Each test runs in an empty folder of its own and prints `ok NAME` or `FAIL NAME`.
#pragma once

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/base/error.h"
#include "lib/base/files.h"

static const char *running_test, *expected_pattern;
static int expected_status, n_failed_checks;

static inline void check_at(bool passed, const char *what, const char *file, int line) {
    if (!passed && n_failed_checks++ < 20) fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
}

#define CHECK(condition) check_at(condition, #condition, __FILE__, __LINE__)

static inline bool same_text(const char *found, const char *expected) {
    bool same = strcmp(found, expected) == 0;
    if (!same) fprintf(stderr, "expected: %s\nfound:    %s\n", expected, found);
    return same;
}

#define CHECK_TEXT(found, expected) CHECK(same_text(found, expected))

// `statement` writes to `out`.
#define CHECK_PRINTS(statement, expected)                     \
    do {                                                      \
        char *printed = NULL;                                 \
        size_t printed_bytes = 0;                             \
        FILE *out = open_memstream(&printed, &printed_bytes); \
        statement;                                            \
        fclose(out);                                          \
        CHECK_TEXT(printed, expected);                        \
        free(printed);                                        \
    } while (0)

static inline void compare_failure(int status, const char *message) {
    bool matches = status == expected_status && fnmatch(expected_pattern, message, FNM_NOESCAPE) == 0;
    if (!matches) {
        fprintf(stderr, "expected: %d, %s\nfound:    %d, %s\n", expected_status, expected_pattern, status, message);
    }
    _exit(!matches);
}

static inline bool in_failing_child(int status, const char *pattern) {
    if (fork() != 0) return false;
    expected_status = status;
    expected_pattern = pattern;
    set_failure_handler(compare_failure);
    return true;
}

static inline bool child_passed(void) {
    int status = 0;
    return wait(&status) > 0 && status == 0;
}

// `statement` must end the program with this status and a message that matches the shell pattern. It runs in a child
// process, so what it leaves behind is no leak.
#define CHECK_FAILS(statement, status, pattern)                   \
    do {                                                          \
        if (in_failing_child(status, pattern)) {                  \
            (void)(statement);                                    \
            fprintf(stderr, "did not fail: %s\n", pattern);       \
            _exit(1);                                             \
        }                                                         \
        check_at(child_passed(), #statement, __FILE__, __LINE__); \
    } while (0)

#define CHECK_REFUSED(statement, pattern) CHECK_FAILS(statement, EXIT_BAD_INPUT, pattern)

static inline void write_text(const char *path, const char *text) { write_whole_file(path, text, strlen(text)); }

static inline void report_unexpected_failure(int status, const char *message) {
    printf("FAIL %s\n", running_test);
    fflush(stdout);
    fprintf(stderr, "ended with status %d: %s\n", status, message);
    _exit(1);
}

static inline void run_test(void (*test)(void), const char *name) {
    running_test = name;
    set_failure_handler(report_unexpected_failure);
    char folder[] = P_tmpdir "/train_qwen-test-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder) != 0) fail_run("cannot make %s", folder);
    int failed_before = n_failed_checks;
    test();
    if (chdir("/") != 0) fail_run("cannot leave %s", folder);
    remove_tree(folder);
    printf("%s %s\n", n_failed_checks == failed_before ? "ok" : "FAIL", name);
    fflush(stdout);
}

#define RUN(test) run_test(test, #test)

static inline int tests_exit_status(void) { return n_failed_checks > 0; }
