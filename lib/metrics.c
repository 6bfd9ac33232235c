#include "lib/metrics.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/ranks.h"

typedef struct {
    char text[32];
} Text;

// JSON has no NaN.
static Text json_number(double number) {
    Text result = {"null"};
    if (isfinite(number)) snprintf(result.text, sizeof result.text, "%.9g", number);
    return result;
}

static Text duration(double seconds) {
    Text result;
    long whole = (long)fmin(ceil(seconds), 1e9);
    snprintf(result.text, sizeof result.text, "%ld:%02ld:%02ld", whole / 3600, whole / 60 % 60, whole % 60);
    return result;
}

static void append(Metrics *metrics, char *line) {
    file_write(&metrics->file, line, strlen(line), metrics->bytes);
    metrics->bytes += strlen(line);
    free(line);
}

// The length of the records that stand. A step's validation follows its checkpoint, so it is made again too.
static size_t bytes_up_to(const char *text, int step) {
    const char *key = "{\"step\": ", *line = text;
    for (const char *end; (end = strchr(line, '\n')); line = end + 1) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        char *rest = NULL;
        long recorded = strtol(line + strlen(key), &rest, 10);
        if (recorded > step || (recorded == step && strncmp(rest, ", \"val_loss\"", 12) == 0)) break;
    }
    return line - text;
}

Metrics metrics_open(const char *path, int step, double peak_flops) {
    Metrics metrics = {.peak_flops = peak_flops};
    if (this_rank() != 0) return metrics;
    char *text = step > 0 && path_exists(path) ? read_whole_file(path, SIZE_MAX / 2, NULL) : NULL;
    metrics.bytes = text ? bytes_up_to(text, step) : 0;
    char *partial = format_text("%s.partial", path);
    write_whole_file(partial, text ? text : "", metrics.bytes);
    rename_path(partial, path);
    free(partial);
    free(text);
    metrics.file = file_open_for_writing(path);
    if (step > 0) append(&metrics, format_text("{\"resumed_from\": %d}\n", step));
    return metrics;
}

void metrics_step(Metrics *metrics, const StepReport *r) {
    if (this_rank() != 0) return;
    double rate = (double)r->tokens / r->seconds;
    append(metrics, format_text("{\"step\": %d, \"loss\": %s, \"grad_norm\": %s, \"lr\": %s, \"tokens\": %lld, "
                                "\"supervised_tokens\": %lld, \"tokens_per_second\": %.1f, \"epoch\": %d%s}\n",
                                r->step, json_number(r->loss).text, json_number(r->gradient_norm).text,
                                json_number(r->lr).text, (long long)r->tokens, (long long)r->supervised_tokens, rate,
                                r->epoch, r->skipped ? ", \"skipped\": true" : ""));

    // The first step warms everything up, so the second replaces it.
    int weight = MAX(1, MIN(metrics->steps_timed, 20));
    metrics->steps_timed++;
    metrics->usual_seconds += (r->seconds - metrics->usual_seconds) / weight;
    Text mfu = {"n/a"};
    if (metrics->peak_flops > 0) {
        snprintf(mfu.text, sizeof mfu.text, "%.1f%%", 100 * r->flops / r->seconds / metrics->peak_flops);
    }
    say("step %*d/%d | loss %.4f | grad norm %.3f | lr %.2e | %s tokens/s | MFU %s | %s left",
        snprintf(NULL, 0, "%d", r->n_steps), r->step, r->n_steps, r->loss, r->gradient_norm, r->lr,
        with_commas((unsigned long long)rate).text, mfu.text,
        duration(metrics->usual_seconds * (r->n_steps - r->step)).text);
}

void metrics_validation(Metrics *metrics, int step, double loss) {
    if (this_rank() != 0) return;
    append(metrics, format_text("{\"step\": %d, \"val_loss\": %s}\n", step, json_number(loss).text));
    say("validation loss %.4f after step %d", loss, step);
}

void metrics_sync(const Metrics *metrics) {
    if (this_rank() == 0) file_sync(&metrics->file);
}
