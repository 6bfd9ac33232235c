#include "lib/run/unused_flags.h"

#include <stdlib.h>
#include <string.h>

#include "lib/ranks/ranks.h"

#define OF_EXPORTING " keep-source-files no-merge "
#define OF_SAVING " save-every save-minutes keep-checkpoints time-limit "
#define OF_SAMPLING " sample-every sample-prompts sample-tokens "
#define OF_SCHEDULE " epochs schedule warmup "
#define OF_ADAMW " lr beta1 beta2 eps weight-decay clip "
#define OF_MEMORY " recompute shard-ranks gpu-gib offload host-gib "
#define OF_A_RUN " data out overwrite eval-every keep-best patience " OF_EXPORTING OF_SAVING OF_SAMPLING OF_SCHEDULE

// Each flag stands between spaces. --plan and --show-pack describe the run of the other flags, so they use them all.
static const char *unused_by(const char *mode) {
    if (strcmp(mode, "self-check") == 0) return " model steps profile " OF_A_RUN OF_ADAMW;
    if (strcmp(mode, "bench") == 0) return OF_A_RUN;
    if (strcmp(mode, "export-from") == 0) return " eval-every profile " OF_SAVING OF_SAMPLING OF_MEMORY;
    if (strcmp(mode, "eval-only") == 0)
        return " steps batch balance-loss eval-every profile " OF_EXPORTING OF_SAVING OF_SCHEDULE OF_ADAMW;
    return "";
}

void warn_of_unused_flags(const char *mode, const Flag *typed, int n_flags) {
    // --resume takes the flags of the run that these two choose.
    const char *used = flag_given(typed, n_flags, "resume") ? " out overwrite " : "";
    char *list = format_text("%s", "");
    for (const Flag *flag = typed; flag < typed + n_flags; flag++) {
        if (!flag->given || !flag_is_among(flag->name, unused_by(mode)) || flag_is_among(flag->name, used)) continue;
        char *longer = format_text("%s%s--%s", list, *list ? ", " : "", flag->name);
        free(list);
        list = longer;
    }
    if (*list) warn("--%s has no use for %s.", mode, list);
    free(list);
}
