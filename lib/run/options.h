// The command line. docs/flags.md describes it.
#pragma once

#include "lib/base/flags.h"
#include "lib/base/json.h"
#include "lib/run/objective.h"
#include "lib/state/adapters.h"
#include "lib/state/optimizer.h"

BEGIN_C_LINKAGE

typedef enum {
    RECOMPUTE_AUTO,
    RECOMPUTE_NONE,
    RECOMPUTE_LIGHT,
    RECOMPUTE_LIGHT8,
    RECOMPUTE_MLP,
    RECOMPUTE_FULL
} Recompute;

typedef struct {
    const char *model, *data, *out, *config;
    bool overwrite, keep_source_files;

    int tokens, batch, batching, steps, seed;  // steps is negative when epochs decide
    double epochs;
    OptimizerOptions optimizer;
    double balance_loss;

    Objective objective;
    const char *reference;

    bool fp8, int8;
    LoraOptions lora;
    const char *lora_from;
    bool no_merge;
    const char *freeze;  // patterns, with commas between

    int sample_every, sample_prompts, sample_tokens;
    bool keep_best;
    int eval_every, patience, save_every, keep_checkpoints;
    double save_minutes, time_limit_minutes, collective_timeout;
    bool resume;

    int recompute, shard_ranks;  // shard_ranks 0: the planner chooses
    bool share_gpu;
    double gpu_gib, host_gib;
    const char *offload;  // see options_offload()

    const char *dump_grads, *export_from;
    int show_pack, world, bench_length;  // world 0: the ranks that were started
    bool eval_only, plan, print_config, bench, bench_skewed, bench_once, profile, self_check, check_model, version;
    double link_gbs, network_gbs;
    int node_ranks, link_sms;

    Flag *flags;  // they point into this struct, so it is never copied
    int n_flags;
} Options;

// Returns false if it has printed the help or the version, and there is nothing more to do.
bool options_parse(Options *options, int argc, char **argv);
static inline Format options_format(const Options *o) {
    return o->int8 ? FORMAT_INT8 : o->fp8 ? FORMAT_E4M3 : FORMAT_FLOATX;
}
// The value of --offload: a set with a bit for each Offload, or this. It refuses any other word.
#define OFFLOAD_AUTO (-1)
int options_offload(const Options *options);

bool option_given(const Options *options, const char *name);
void options_set(Options *options, const char *name, const char *value);  // as if given
void options_require_data(const Options *options);

// The data decides the objective, unless one is given, and the objective some defaults. The first refuses an objective
// that does not fit the data. The second, once a resume has had its say, refuses flags that the objective has no use
// for.
void options_take_objective(Options *options, bool has_pairs);
void options_check_objective(const Options *options);

// Takes the settings of the adapter that --lora-from names, and refuses flags that contradict them.
void options_take_lora(Options *options, const LoraOptions *lora);

char *options_as_json(const Options *options);  // to be freed

// The name of a flag that decides what is learned and differs from `saved`, or NULL. The batch is not compared, since
// its default follows the rank count.
const char *options_first_difference(const Options *options, const Json *saved, bool given_only);

// Whether the same weights now have another loss than under `saved`.
bool options_change_objective(const Options *options, const Json *saved);

// Takes the saved values of such flags where none was given, and refuses those that cannot change. With --resume, all
// other flags have been taken by options_parse().
void options_resume_from(Options *options, const Json *saved, bool from_checkpoint);

END_C_LINKAGE
