#include "lib/ranks/bug_report.h"

#include <stdarg.h>
#include <stdio.h>

static FILE *report;
static char *text;
static size_t text_bytes;

void bug_report_begin(void) {
    report = open_memstream(&text, &text_bytes);
    if (!report) fail_run("out of host memory");
}

bool bug_report_is_kept(void) { return report != NULL; }

void bug_report_add(const char *format, ...) {
    if (!report) return;
    char raw[4096], line[sizeof raw];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    spell_out_controls(line, sizeof line, raw, false);
    fprintf(report, "%s\n", line);
}

void bug_report_print(const char *verdict, const char *detail) {
    if (!report) return;
    flockfile(report);
    fflush(report);
    printf("\n==== For a bug report, paste from here to the end ====\n%sself-check %s%s\n", text, verdict, detail);
    funlockfile(report);
    fflush(stdout);
}
