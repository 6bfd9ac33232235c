// Ending a run with one clear message. fail_input(), fail_run() and allocate() are declared in kernels/host.h.
#pragma once

#include <stdbool.h>

#include "kernels/host.h"

BEGIN_C_LINKAGE

enum { EXIT_RUN_FAILED = 1, EXIT_BAD_INPUT = 2 };

// A failure hands its message to this function, which must not return. The default prints it and exits.
// lib/ranks/ranks.c installs one that ends every rank; tests and fuzzers install one that jumps.
typedef void (*FailureHandler)(int exit_status, const char *message);
FailureHandler set_failure_handler(FailureHandler handler);  // returns the one before

// fail_input() where the system refused to read, as with EIO or EACCES. That says nothing of the file's contents.
NO_RETURN void fail_unreadable(const char *format, ...) PRINTF_LIKE(1);

typedef struct {
    int exit_status;
    bool is_bad_content;  // from fail_input(): another try would end the same way
    char message[4096];
} Failure;

// Runs `function`, on any thread. If that fails, the run goes on: this returns false with the failure, and what the
// function held is leaked. Calls may nest.
bool try_call(void (*function)(void *context), void *context, Failure *failure);
NO_RETURN void fail_with(const Failure *failure);

// Copies `text` with all that a terminal would act on spelled out, as \x1b. Every failure's message is so treated.
void spell_out_controls(char *out, size_t out_bytes, const char *text, bool keep_newlines);

void *reallocate(void *memory, size_t count, size_t size);  // never NULL; the new part is not zeroed
char *format_text(const char *format, ...) PRINTF_LIKE(1);  // to be freed

// ceil(share * count), for a share that was typed in decimal: 0.07 of 100 is 7, and not a hair more.
int round_up_share(double share, int count);

// 41203712 as "41,203,712", valid to the end of the statement: printf("%s", with_commas(n).text).
typedef struct {
    char text[32];
} NumberText;
NumberText with_commas(unsigned long long number);

END_C_LINKAGE
