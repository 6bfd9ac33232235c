#include "lib/run/best.h"

#include <stdlib.h>

#include "lib/ranks/ranks.h"
#include "lib/run/checkpoint_folder.h"

#define EVALUATIONS_UNASKED 10  // in a run that needs some, and has no --eval-every

static bool has_checkpoint(const Run *run, int step) {
    char *path = checkpoints_path(run->checkpoints, step, "");
    bool exists = ranks_minimum(is_directory(path)) > 0;
    free(path);
    return exists;
}

// A run that began without --keep-best has kept nothing.
static void find_best_weights(Run *run) {
    History *history = &run->history;
    const int step = history->best.step;
    if (step == 0 && history->began_from_adapter && !run->options->lora_from) {
        fail_input("--lora-from: no step has improved on that adapter yet, so --keep-best may need it. Name it again.");
    }
    if (step > 0 && !has_checkpoint(run, step)) {
        warn(
            "--keep-best: the lowest validation loss was after step %d, which has no checkpoint. The search starts "
            "anew.",
            step);
        history_forget_best(history);
    }
    run->spared_step = history->best.step;
}

void best_start(Run *run) {
    const Options *o = run->options;
    run->eval_every = o->eval_every;
    if (!o->keep_best && !o->patience) return;
    if (run->history.validation.examples == 0) {
        fail_input("--%s needs validation data, and %s has no val_*.bin. Tokenize with --val FILE or --val-share 0.05.",
                   o->keep_best ? "keep-best" : "patience", o->data);
    }
    if (o->keep_best) find_best_weights(run);
    if (run->eval_every == 0) {
        run->eval_every = MAX(CEIL_DIV(run->n_steps, EVALUATIONS_UNASKED), 1);
        say("evaluating as with --eval-every %d", run->eval_every);
    }
}

bool evaluation_is_due(const Run *run) {
    const int step = run->progress.step;
    bool is_due = step == 0 || step == run->n_steps || (run->eval_every > 0 && step % run->eval_every == 0);
    return is_due && run->history.validation.examples > 0;
}

bool best_take_evaluation(Run *run, Score score) {
    const Options *o = run->options;
    const History *history = &run->history;
    score.step = run->progress.step;
    metrics_validation(&run->metrics, score.step, score.loss, score.accuracy);
    history_add_evaluation(&run->history, score);
    if (o->keep_best && history->best.step == score.step && score.step > 0) {
        run->spared_step = score.step;
        run_save(run);
    }
    if (!o->patience || history->evaluations_without_gain < o->patience || score.step == run->n_steps) return true;
    say("stopping after step %d: the validation loss has not fallen in %d evaluation%s", score.step,
        history->evaluations_without_gain, history->evaluations_without_gain == 1 ? "" : "s");
    return false;
}

void best_choose_export(Run *run, ChosenWeights *chosen) {
    const Score best = run->history.best;
    if (best.step < 0) return;
    if (!run->options->keep_best) {
        if (best.step == run->history.last.step) return;
        say("the validation loss was lowest after step %d, at %.4f. --keep-best would export those weights.", best.step,
            best.loss);
        return;
    }
    say("the best weights are those after step %d, with a validation loss of %.4f", best.step, best.loss);
    if (best.step == chosen->score.step) return;
    chosen->score = best;
    if (best.step == 0) {
        warn("no step lowered the validation loss, so the export is untrained. Try a lower --lr.");
        chosen->weights = run->fresh_weights;
        return;
    }
    char *path = checkpoints_path(run->checkpoints, best.step, "");
    run->best = checkpoint_open(path);
    free(path);
    checkpoint_verify(&run->best, this_rank(), rank_count());
    chosen->weights = checkpoint_as_source(&run->best);
}
