#include "lib/base/error.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/utf8.h"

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

void spell_out_controls(char *out, size_t out_bytes, const char *text, bool keep_newlines) {
    size_t used = 0;
    for (size_t left = strlen(text); left > 0 && used + sizeof "\\x1b" <= out_bytes;) {
        uint32_t code = 0;
        int length = utf8_decode(&code, text, left);
        if ((code >= ' ' && code < 0x7f) || code >= 0xa0 || (code == '\n' && keep_newlines)) {
            memcpy(out + used, text, length);
            used += length;
        } else {
            used += snprintf(out + used, out_bytes - used, "\\x%02x", (uint8_t)*text);
            length = 1;
        }
        text += length, left -= length;
    }
    out[used] = 0;
}

typedef struct {
    jmp_buf jump;
    Failure *failure;
} Catcher;

static _Thread_local Catcher *catcher;  // of this thread's innermost try_call()

void fail_with(const Failure *failure) {
    if (catcher) {
        *catcher->failure = *failure;
        longjmp(catcher->jump, 1);
    }
    failure_handler(failure->exit_status, failure->message);
    abort();
}

static NO_RETURN void fail(int exit_status, bool is_bad_content, const char *format, va_list arguments) {
    Failure failure = {exit_status, is_bad_content, ""};
    char raw[sizeof failure.message];
    vsnprintf(raw, sizeof raw, format, arguments);
    spell_out_controls(failure.message, sizeof failure.message, raw, false);
    fail_with(&failure);
}

void fail_input(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(EXIT_BAD_INPUT, true, format, arguments);
}

void fail_unreadable(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(EXIT_BAD_INPUT, false, format, arguments);
}

void fail_run(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fail(EXIT_RUN_FAILED, false, format, arguments);
}

bool try_call(void (*function)(void *context), void *context, Failure *failure) {
    Catcher own = {.failure = failure}, *outer = catcher;
    catcher = &own;
    if (setjmp(own.jump) != 0) {
        catcher = outer;
        return false;
    }
    function(context);
    catcher = outer;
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

int round_up_share(double share, int count) { return (int)ceil(share * count * (1 - 1e-12)); }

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
