#include "lib/run/best.h"

#include <stdlib.h>

#include "lib/ranks/ranks.h"
#include "lib/run/checkpoint_folder.h"

#define EVALUATIONS_UNASKED 10  // in a run that needs some, and has no --eval-every

static bool has_checkpoint(const Best *best, int step) {
    char *path = checkpoints_path(best->checkpoints, step, "");
    bool exists = ranks_minimum(is_directory(path)) > 0;
    free(path);
    return exists;
}

// A run that began without --keep-best has kept nothing.
static void find_best_weights(const Best *best) {
    const int step = best->history->best.step;
    if (step == 0 && best->history->began_from_adapter && !best->options->lora_from) {
        fail_input("--lora-from: no step has improved on that adapter yet, so --keep-best may need it. Name it again.");
    }
    if (step <= 0 || has_checkpoint(best, step)) return;
    warn("--keep-best: step %d had the lowest validation loss, but has no checkpoint. The search starts anew.", step);
    history_forget_best(best->history);
}

Best best_start(const Options *options, History *history, const char *checkpoints, int n_steps) {
    Best best = {options, history, checkpoints, .eval_every = options->eval_every};
    if (!options->keep_best && !options->patience) return best;
    if (history->validation.examples == 0) {
        fail_input("--%s needs validation data, and %s has no val_*.bin. Tokenize with --val FILE or --val-share 0.05.",
                   options->keep_best ? "keep-best" : "patience", options->data);
    }
    if (options->keep_best) find_best_weights(&best);
    if (best.eval_every == 0) {
        best.eval_every = MAX(CEIL_DIV(n_steps, EVALUATIONS_UNASKED), 1);
        say("evaluating as with --eval-every %d", best.eval_every);
    }
    return best;
}

int best_step_to_keep(const Best *best) {
    return best->options->keep_best && best->history->best.step > 0 ? best->history->best.step : -1;
}

bool best_ends_run(const Best *best) {
    const int count = best->history->evaluations_without_gain;
    if (!best->options->patience || count < best->options->patience) return false;
    say("stopping after step %d: the validation loss has not fallen in %d evaluation%s", best->history->last.step,
        count, count == 1 ? "" : "s");
    return true;
}

void best_choose_export(Best *best, ChosenWeights *chosen) {
    const Score score = best->history->best;
    if (score.step < 0) return;
    if (!best->options->keep_best) {
        if (score.step == best->history->last.step) return;
        say("the validation loss was lowest after step %d, at %.4f. --keep-best would export those weights.",
            score.step, score.loss);
        return;
    }
    say("the best weights are those after step %d, with a validation loss of %.4f", score.step, score.loss);
    if (score.step == chosen->score.step) return;
    chosen->score = score;
    if (score.step == 0) {
        warn("no step lowered the validation loss, so the export is untrained. Try a lower --lr.");
        chosen->weights = best->first_weights;
        return;
    }
    char *path = checkpoints_path(best->checkpoints, score.step, "");
    best->exported = checkpoint_open(path);
    free(path);
    checkpoint_verify(&best->exported, this_rank(), rank_count());
    chosen->weights = checkpoint_as_source(&best->exported);
}
