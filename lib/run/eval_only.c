#include "lib/run/eval_only.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/version.h"
#include "lib/ranks/ranks.h"
#include "lib/run/out_folder.h"

void eval_only_check(const Options *options) {
    if (!option_given(options, "out")) return;
    const char *out = options->out;
    out_folder_claim(options);
    if (out_folder_holds_export(out) || out_folder_has(out, "checkpoints")) {
        fail_input("--out: %s holds trained weights, which --eval-only never replaces. Choose another, or none.", out);
    }
    if (out_folder_holds_run(out) && !options->overwrite) {
        fail_input("--out: %s holds a run already. Pass --overwrite to replace it, or choose another --out.", out);
    }
    ranks_barrier();
}

Metrics eval_only_start(const Options *options) {
    if (!option_given(options, "out") || this_rank() != 0) return (Metrics){0};
    out_folder_clear(options->out, true);
    char *flags = options_as_json(options), *path = format_text("%s/run.json", options->out);
    char *text = format_text("{\"program\": \"%s\",\n  \"options\": %s}\n", version_text(), flags);
    write_whole_file(path, text, strlen(text));
    free(flags), free(path), free(text);
    path = format_text("%s/metrics.jsonl", options->out);
    Metrics metrics = metrics_open(path, 0, 0);
    free(path);
    return metrics;
}

void eval_only_finish(Evaluation evaluation, const Dataset *data) {
    const Score score = evaluation.score;
    if (!isfinite(score.loss)) fail_run("the loss is not finite. Check the model's weights.");
    char *pairs = pairs_as_json(&evaluation.pairs, "val_");
    say("{\"val_loss\": %.9g, \"val_accuracy\": %.9g, \"examples\": %d%s}", score.loss, score.accuracy,
        data->n_examples, pairs);
    free(pairs);
}
