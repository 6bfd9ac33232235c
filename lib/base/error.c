#include "lib/base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static void print_and_exit(int exit_status, const char *message) {
    fflush(stdout);
    fprintf(stderr, "%s\n", message);
    exit(exit_status);
}

static FailureHandler failure_handler = print_and_exit;

FailureHandler set_failure_handler(FailureHandler handler) {
    FailureHandler before = failure_handler;
    failure_handler = handler;
    return before;
}

static NO_RETURN void fail(int exit_status, const char *format, va_list arguments) {
    char message[FAILURE_MESSAGE_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    failure_handler(exit_status, message);
    abort();
}

void fail_input(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(EXIT_BAD_INPUT, format, arguments);
}

void fail_run(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(EXIT_RUN_FAILED, format, arguments);
}

static jmp_buf after_failure;
static char *caught_message;

static void catch_failure(int exit_status, const char *message) {
    (void)exit_status;
    snprintf(caught_message, FAILURE_MESSAGE_BYTES, "%s", message);
    longjmp(after_failure, 1);
}

bool try_call(void (*function)(void *context), void *context, char message[FAILURE_MESSAGE_BYTES]) {
    caught_message = message;
    FailureHandler usual = set_failure_handler(catch_failure);
    if (setjmp(after_failure) != 0) {
        set_failure_handler(usual);
        return false;
    }
    function(context);
    set_failure_handler(usual);
    return true;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), MAX(size, 1));
    if (!memory) fail_run("out of host memory: cannot allocate %zu x %zu bytes", count, size);
    return memory;
}

void *reallocate(void *memory, size_t count, size_t size) {
    void *moved = size == 0 || count <= SIZE_MAX / size ? realloc(memory, MAX(count * size, 1)) : NULL;
    if (!moved) fail_run("out of host memory: cannot allocate %zu x %zu bytes", count, size);
    return moved;
}

char *format_text(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) fail_run("out of host memory");
    return text;
}

NumberText with_commas(unsigned long long number) {
    char digits[24];
    int n_digits = snprintf(digits, sizeof digits, "%llu", number);
    NumberText result = {{0}};
    for (int i = 0, out = 0; i < n_digits; i++) {
        if (i > 0 && (n_digits - i) % 3 == 0) result.text[out++] = ',';
        result.text[out++] = digits[i];
    }
    return result;
}
