// The block that --self-check ends with, whether it passes or not. Every rank keeps it, since any may be the one to
// fail.
#pragma once

#include <stdbool.h>

#include "lib/base/error.h"

BEGIN_C_LINKAGE

void bug_report_begin(void);  // the others do nothing before this
bool bug_report_is_kept(void);
void bug_report_add(const char *format, ...) PRINTF_LIKE(1);
void bug_report_print(const char *verdict, const char *detail);  // from any thread

END_C_LINKAGE
