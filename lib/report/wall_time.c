#include "lib/report/wall_time.h"

#include "lib/ranks/ranks.h"

static TimeUse current = TIME_START_UP;
static double seconds[N_TIMES], total;

TimeUse wall_time_goes_to(TimeUse use) {
    TimeUse before = current;
    double now = seconds_since_start();
    seconds[current] += now - total;
    total = now;
    current = use;
    return before;
}

void wall_time_print(void) {
    wall_time_goes_to(current);
    say("wall time %.1f s: start-up %.1f | loading %.1f | steps %.1f | evaluating %.1f | saving %.1f | export %.1f",
        total, seconds[TIME_START_UP], seconds[TIME_LOADING], seconds[TIME_STEPS], seconds[TIME_EVALUATING],
        seconds[TIME_SAVING], seconds[TIME_EXPORT]);
}

char *wall_time_as_json(void) {
    wall_time_goes_to(current);
    return format_text(
        "\"wall_seconds\": %.3f, \"start_up_seconds\": %.3f, \"loading_seconds\": %.3f, \"steps_seconds\": %.3f, "
        "\"evaluating_seconds\": %.3f, \"saving_seconds\": %.3f, \"export_seconds\": %.3f",
        total, seconds[TIME_START_UP], seconds[TIME_LOADING], seconds[TIME_STEPS], seconds[TIME_EVALUATING],
        seconds[TIME_SAVING], seconds[TIME_EXPORT]);
}
