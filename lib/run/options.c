#include "lib/run/options.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "lib/base/files.h"
#include "lib/base/version.h"
#include "lib/formats/dataset.h"
#include "lib/hf/config.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/transport.h"
#include "lib/run/checkpoint_folder.h"
#include "lib/run/config_file.h"
#include "lib/run/unused_flags.h"

#define MAX_TOKENS (1 << 20)
#define MAX_RANKS 4096
#define LORA_LR 2e-4
#define PREFERENCE_LR 1e-6
#define PREFERENCE_LORA_LR 1e-5
#define PREFERENCE_BETA 0.1
#define SIMPO_MARGIN 0.5
#define ALMOST_ONE 0.9999999

static const Options defaults = {
    .model = "models/Qwen3.8-27B",
    .data = "data/ultrachat",
    .out = "out",
    .tokens = 8192,
    .epochs = 1,
    .steps = -1,
    .seed = 42,
    .optimizer = {.lr = 1e-5,
                  .beta1 = 0.9,
                  .beta2 = 0.95,
                  .eps = 1e-8,
                  .clip = 1,
                  .schedule = SCHEDULE_COSINE,
                  .warmup = {-1, false}},
    .objective = {.beta = -1, .margin = -1, .sft_weight = -1},
    .sample_prompts = 3,
    .sample_tokens = 64,
    .keep_checkpoints = 2,
    .save_minutes = 30,
    .offload = "auto",
    .collective_timeout = 900,
};

static void declare_flags(Options *o) {
    OptimizerOptions *adam = &o->optimizer;
    // clang-format off
    const Flag flags[] = {
        flag_section("Files"),
        flag_text("model", "DIR", &o->model, "a Hugging Face checkpoint"),
        flag_text("data", "DIR", &o->data, "holds train_*.bin and perhaps val_*.bin"),
        flag_text("out", "DIR", &o->out, "gets metrics.jsonl, model/ and checkpoints/"),
        flag_switch("overwrite", &o->overwrite, "replace the run that --out holds"),
        flag_switch("keep-source-files", &o->keep_source_files, "export the model's own chat template and stop tokens, not the data's"),
        flag_text("config", "FILE", &o->config, "flags in JSON, such as a run's run.json; the command line wins"),

        flag_section("Steps"),
        flag_int("tokens", &o->tokens, 2, MAX_TOKENS, "capacity of one pack"),
        flag_default_as(flag_int("batch", &o->batch, 1, 1 << 20, "packs in a step, over all ranks"), "the rank count"),
        flag_choice("batching", BATCHING_CHOICES, &o->batching, "the last two show what packing buys"),
        flag_double("epochs", &o->epochs, 1e-6, INT_MAX, "passes over the data, such as 3 or 0.5"),
        flag_default_as(flag_int("steps", &o->steps, 0, INT_MAX, "wins over --epochs; 0 only evaluates and exports"), "none"),
        flag_double("balance-loss", &o->balance_loss, 0, INFINITY, "weight of the loss that evens out the experts' load, such as 0.001"),
        flag_int("seed", &o->seed, 0, INT_MAX, "of the data's order and of stochastic rounding"),

        flag_section("Preference pairs"),
        flag_default_as(flag_choice("objective", OBJECTIVE_CHOICES, &o->objective.kind, "the loss"), "dpo for pairs, else sft"),
        flag_default_as(flag_double("preference-beta", &o->objective.beta, 1e-6, 1e6, "scales the gap between a pair's members"), "0.1"),
        flag_default_as(flag_double("preference-margin", &o->objective.margin, 0, 1e6, "the gap that simpo asks for"), "0.5"),
        flag_default_as(flag_double("sft-weight", &o->objective.sft_weight, 0, 1e6, "adds this much of the chosen answer's plain loss"), "0"),
        flag_default_as(flag_text("reference", "DIR", &o->reference, "the model that dpo and ipo compare with"), "the starting model"),

        flag_section("AdamW"),
        flag_double("lr", &adam->lr, 0, INFINITY, "peak learning rate; with LoRA 2e-4; for pairs 1e-6, or with LoRA 1e-5"),
        flag_choice("schedule", SCHEDULE_CHOICES, &adam->schedule, "of the rate, after warm-up"),
        flag_default_as(flag_amount("warmup", &adam->warmup, "steps in which the rate rises, or a percentage of all"), "3%"),
        flag_double("beta1", &adam->beta1, 0, ALMOST_ONE, "decay of the first moment"),
        flag_double("beta2", &adam->beta2, 0, ALMOST_ONE, "decay of the second moment"),
        flag_double("eps", &adam->eps, 1e-30, INFINITY, "added to the denominator"),
        flag_double("weight-decay", &adam->weight_decay, 0, INFINITY, "on matrices only"),
        flag_double("clip", &adam->clip, 0, INFINITY, "largest gradient norm; 0 is off"),

        flag_section("8 bits, LoRA and freezing"),
        flag_switch("int8", &o->int8, "run the large products in INT8: the fastest, and closer to bf16 than FP8"),
        flag_switch("fp8", &o->fp8, "run the layers' large products in FP8"),
        flag_default_as(flag_int("lora-rank", &o->lora.rank, 0, MAX_LORA_RANK, "train adapters of this rank, and nothing else"), "off"),
        flag_default_as(flag_double("lora-alpha", &o->lora.alpha, 1e-6, INFINITY, "an adapter is scaled by alpha / rank"), "2 x rank"),
        flag_default_as(flag_text("lora-modules", "A,B", &o->lora.modules, "the modules to adapt, such as q_proj,v_proj"), "all"),
        flag_text("lora-from", "DIR", &o->lora_from, "start from this PEFT adapter, with its rank, alpha and modules"),
        flag_switch("no-merge", &o->no_merge, "write adapter/ only, and no merged model/"),
        flag_list("freeze", "PATTERN", &o->freeze, "do not train tensors with such names: '*.mlp.*'; may be repeated"),

        flag_section("Evaluating, saving and stopping"),
        flag_default_as(flag_int("eval-every", &o->eval_every, 0, INT_MAX, "steps between validations"), "at the start and the end"),
        flag_switch("keep-best", &o->keep_best, "keep and export the weights with the lowest validation loss"),
        flag_default_as(flag_int("patience", &o->patience, 1, INT_MAX, "stop after this many validations with no gain"), "never"),
        flag_default_as(flag_int("save-every", &o->save_every, 0, INT_MAX, "steps between checkpoints; 0 is never"), "by time"),
        flag_double("save-minutes", &o->save_minutes, 0, INFINITY, "minutes between checkpoints; 0 is never"),
        flag_int("keep-checkpoints", &o->keep_checkpoints, 1, INT_MAX, "the newest that are kept"),
        flag_switch("resume", &o->resume, "go on from the newest whole checkpoint in --out, if there is one"),
        flag_default_as(flag_double("time-limit", &o->time_limit_minutes, 0, INFINITY, "minutes after which to save and exit"), "none"),
        flag_double("collective-timeout", &o->collective_timeout, 1, INFINITY, "seconds that a collective may stall"),

        flag_section("Memory and ranks"),
        flag_choice("recompute", "auto|none|light|light8|mlp|full", &o->recompute, "what the backward pass computes again"),
        flag_default_as(flag_int("shard-ranks", &o->shard_ranks, 1, MAX_RANKS, "ranks that split one copy of the state"), "a node's, if it fits"),
        flag_default_as(flag_double("gpu-gib", &o->gpu_gib, 3, 1 << 20, "plan for a GPU of this size"), "the one found"),
        flag_list("offload", "WHAT", &o->offload, "to the host's memory: auto, none, or a list out of weights,optimizer,inputs"),
        flag_default_as(flag_double("host-gib", &o->host_gib, 1e-3, 1 << 20, "plan for a node with this much host memory free"), "what is found"),
        flag_switch("share-gpu", &o->share_gpu, "let several ranks use one GPU, for tests"),

        flag_section("Looking inside"),
        flag_default_as(flag_int("sample-every", &o->sample_every, 0, INT_MAX, "steps between printing the model's answers"), "never"),
        flag_int("sample-prompts", &o->sample_prompts, 1, 16, "how many answers, to the shortest validation prompts"),
        flag_int("sample-tokens", &o->sample_tokens, 1, 4096, "the longest such answer"),
        flag_text("dump-grads", "FILE", &o->dump_grads, "write the first step's gradients, before clipping"),
        flag_switch("profile", &o->profile, "print where a step's time goes"),

        flag_section("Instead of training"),
        flag_switch("eval-only", &o->eval_only, "print the validation loss of --model, or with --lora-from of an adapter"),
        flag_switch("plan", &o->plan, "print the memory plan and the packing"),
        flag_switch("bench", &o->bench, "time steps on random weights"),
        flag_default_as(flag_int("world", &o->world, 1, MAX_RANKS, "with --plan or --bench: be one rank of N"), "those started"),
        flag_default_as(flag_int("bench-length", &o->bench_length, 2, MAX_TOKENS, "tokens in every made-up example"), "as in ultrachat"),
        flag_switch("bench-once", &o->bench_once, "with --bench: time and profile one step, with no warm-up; for very long packs"),
        flag_switch("bench-skewed", &o->bench_skewed, "with --bench: a tenth of the experts get half of the tokens"),
        flag_default_as(flag_int("node-ranks", &o->node_ranks, 1, MAX_RANKS, "with --world: the ranks of one node"), "8, if that divides N"),
        flag_default_as(flag_double("link-gbs", &o->link_gbs, 1e-6, INFINITY, "with --world: GB/s into a GPU from its own node"), "no limit"),
        flag_default_as(flag_double("network-gbs", &o->network_gbs, 1e-6, INFINITY, "with --world: GB/s into a GPU from other nodes"), "the link's"),
        flag_default_as(flag_int("link-sms", &o->link_sms, 0, 64, "with --bench --world: SMs that collectives take"), "as in a real run"),
        flag_default_as(flag_int("show-pack", &o->show_pack, 1, INT_MAX, "print pack N as the trainer sees it"), "none"),
        flag_text("export-from", "DIR", &o->export_from, "write --out's model/ from this checkpoint of --model"),
        flag_switch("self-check", &o->self_check, "test this machine's GPUs and collectives"),
        flag_switch("check-model", &o->check_model, "say whether this build can train --model, from its config.json alone"),
        flag_switch("print-config", &o->print_config, "print the flags that are given, as a file for --config"),
        flag_switch("version", &o->version, "print the version and the libraries"),
    };
    // clang-format on
    o->n_flags = COUNT_OF(flags);
    o->flags = memcpy(allocate(1, sizeof flags), flags, sizeof flags);
}

bool option_given(const Options *options, const char *name) {
    return flag_given(options->flags, options->n_flags, name);
}

void options_set(Options *options, const char *name, const char *value) {
    flag_set(&options->flags[flag_find(options->flags, options->n_flags, name) - options->flags], value);
}

int options_offload(const Options *options) {
    const char *text = options->offload, *kind_names[N_OFFLOADS] = {"inputs", "weights", "optimizer"};
    if (strcasecmp(text, "auto") == 0) return OFFLOAD_AUTO;
    if (strcasecmp(text, "none") == 0) return 0;
    char *names = format_text("%s", text), *rest = NULL;
    int set = 0, kind = 0;
    for (char *name = strtok_r(names, ", ", &rest); name && kind < N_OFFLOADS; name = strtok_r(NULL, ", ", &rest)) {
        for (kind = 0; kind < N_OFFLOADS && strcasecmp(name, kind_names[kind]) != 0;) kind++;
        set |= 1 << kind;
    }
    free(names);
    if (set == 0 || kind == N_OFFLOADS) {
        fail_input("--offload: expected auto, none, or a list out of weights,optimizer,inputs; found \"%s\".", text);
    }
    return set;
}

// Takes `value`, and frees it.
static void take_lora_flag(Options *options, const char *name, char *value, bool same_as_given) {
    if (option_given(options, name) && !same_as_given) {
        fail_input("--%s: the adapter of --lora-from has %s. Leave the flag out.", name, value);
    }
    options_set(options, name, value);
    free(value);
}

void options_take_lora(Options *options, const LoraOptions *lora) {
    const LoraOptions given = options->lora;
    bool same_modules = given.modules && strcmp(given.modules, lora->modules) == 0;
    take_lora_flag(options, "lora-modules", format_text("%s", lora->modules), same_modules);
    take_lora_flag(options, "lora-rank", format_text("%d", lora->rank), given.rank == lora->rank);
    take_lora_flag(options, "lora-alpha", format_text("%.17g", lora->alpha), given.alpha == lora->alpha);
}

// Given, and not as --switch=false.
static bool is_on(const Options *o, const char *name) {
    char *text = flag_value_text(o->flags, o->n_flags, name);
    bool on = option_given(o, name) && strcmp(text, "false") != 0;
    free(text);
    return on;
}

static void check_eval_only(const Options *o) {
    const char *of_training[] = {"bench",  "show-pack", "export-from", "self-check", "dump-grads",
                                 "resume", "keep-best", "patience",    "freeze"};
    for (int i = 0; i < COUNT_OF(of_training); i++) {
        if (!is_on(o, of_training[i])) continue;
        fail_input("--eval-only measures --model, with the adapter of --lora-from if there is one. It takes no --%s.",
                   of_training[i]);
    }
    if (o->lora.rank && !o->lora_from) fail_input("--eval-only: name the adapter to measure with --lora-from DIR.");
}

static void check_emulation(const Options *o) {
    const char *of_world = o->link_gbs > 0      ? "link-gbs"
                           : o->network_gbs > 0 ? "network-gbs"
                           : o->node_ranks      ? "node-ranks"
                                                : NULL;
    if (of_world && o->world < 2) fail_input("--%s goes with --bench --world N, or --plan --world N.", of_world);
    if (option_given(o, "link-sms") && !(o->bench && o->world > 1))
        fail_input("--link-sms goes with --bench --world N.");
    if (o->node_ranks && o->world % o->node_ranks != 0) {
        fail_input("--node-ranks: expected a divisor of --world, %d, found %d.", o->world, o->node_ranks);
    }
}

// The flag that says what to do instead of training, or NULL. --plan can describe an --eval-only.
static const char *mode_of(const Options *o) {
    const char *modes[] = {"plan", "bench", "show-pack", "export-from", "self-check"}, *mode = NULL;
    for (int i = 0; i < COUNT_OF(modes); i++) {
        if (!is_on(o, modes[i])) continue;
        if (mode) fail_input("--%s and --%s exclude each other. Give one of them.", mode, modes[i]);
        mode = modes[i];
    }
    return !mode && o->eval_only ? "eval-only" : mode;
}

static void check_combination(const Options *o) {
    if (o->eval_only) check_eval_only(o);
    options_offload(o);
    if (o->freeze && o->lora_from)
        fail_input("--freeze: the adapter of --lora-from decides what trains. Leave it out.");
    const char *mode = mode_of(o);
    if (o->dump_grads && (mode || o->steps == 0))
        fail_input("--dump-grads needs a training step, and this run has none.");
    if (o->world && !o->plan && !o->bench) {
        fail_input("--world goes with --plan or --bench. To train on %d ranks, use mpirun -np %d.", o->world, o->world);
    }
    if (o->world && rank_count() > 1) fail_input("--world emulates the other ranks. Start it without mpirun.");
    if (o->bench_length && !o->plan && !o->bench) fail_input("--bench-length goes with --bench or --plan.");
    if (o->bench_skewed && !o->bench) fail_input("--bench-skewed goes with --bench.");
    if (o->bench_length > o->tokens) fail_input("--bench-length %d needs --tokens of that or more.", o->bench_length);
    check_emulation(o);
    if (o->int8 && o->fp8) fail_input("--int8 and --fp8 exclude each other. Give one of them.");
    if (o->bench_once && (!o->bench || o->steps >= 0))
        fail_input("--bench-once goes with --bench, and takes no --steps.");
    if (o->bench && o->steps == 0) fail_input("--bench needs --steps of 1 or more.");
    const char *of_lora[] = {"lora-alpha", "lora-modules", "no-merge"};
    for (int i = 0; i < COUNT_OF(of_lora); i++) {
        bool may_adapt = o->lora.rank || o->lora_from || o->resume || o->export_from;  // a checkpoint brings its rank
        if (is_on(o, of_lora[i]) && !may_adapt) fail_input("--%s goes with --lora-rank N.", of_lora[i]);
    }
    if (o->self_check && (o->lora.rank || o->lora_from || o->freeze))
        fail_input("--self-check trains every weight. Leave --freeze and LoRA's flags out.");
    if (o->self_check && objective_takes_pairs(&o->objective)) fail_input("--self-check takes no --objective.");
    if (o->bench && o->reference) fail_input("--bench runs on random weights. Leave --reference out.");
    if (o->bench_length > o->tokens / 2 && objective_takes_pairs(&o->objective)) {
        fail_input("--bench-length %d needs --tokens of twice that or more, for a pair.", o->bench_length);
    }
    int ranks = o->world ? o->world : rank_count();
    if (o->shard_ranks && ranks % o->shard_ranks != 0) {
        fail_input("--shard-ranks: expected a divisor of the rank count, %d, found %d.", ranks, o->shard_ranks);
    }
}

static const char *const prepare_advice = "Run scripts/prepare_ultrachat.sh to download and tokenize the default job";

static void remember_flags(Options *options);

bool options_parse(Options *options, int argc, char **argv) {
    *options = defaults;
    declare_flags(options);
    if (!flags_parse(options->flags, options->n_flags, argc, argv)) {
        say("Fine-tunes a Qwen (2.5 to 3.8) or Llama checkpoint on tokenized chats.\n");
        say("usage: [mpirun -np N] train_qwen [--flag value]...");
        if (this_rank() == 0) flags_print_help(stdout, options->flags, options->n_flags);
        return false;
    }
    Flag typed[options->n_flags];
    memcpy(typed, options->flags, sizeof typed);
    if (options->config) config_file_apply(options->flags, options->n_flags, options->config);
    if (options->print_config) {
        config_file_print(options->flags, options->n_flags);
        return false;
    }
    if (options->version) {
        say("%s, %s\n%s\n%s", version_text(), PRECISION_NAME, backend_libraries(), transport_name());
        return false;
    }
    if (options->check_model) {
        config_check_model(options->model, options_format(options));
        return false;
    }
    check_combination(options);
    if (mode_of(options)) warn_of_unused_flags(mode_of(options), typed, options->n_flags);
    if (!option_given(options, "lora-alpha")) options->lora.alpha = 2 * options->lora.rank;
    if (!option_given(options, "lr") && (options->lora.rank || options->lora_from)) options->optimizer.lr = LORA_LR;
    if (!options->batch) options->batch = options->world ? options->world : rank_count();
    if (option_given(options, "save-every") && !option_given(options, "save-minutes")) options->save_minutes = 0;
    if (options->resume) remember_flags(options);
    if (options->self_check || is_directory(options->model)) return true;
    if (option_given(options, "model")) {
        fail_input("--model: %s is not a folder. scripts/download.sh fetches a model from the hub.", options->model);
    }
    fail_input("there is no model in %s. %s, or pass --model and --data.", options->model, prepare_advice);
}

void options_require_data(const Options *options) {
    if (dataset_exists(options->data, "train") || (options->eval_only && dataset_exists(options->data, "val"))) return;
    if (option_given(options, "data")) {
        fail_input("--data: there is no %s/train_*.bin. Make it with scripts/tokenize.sh.", options->data);
    }
    fail_input("there is no %s/train_*.bin. %s, or scripts/tokenize.sh for your own chats and pass --data.",
               options->data, prepare_advice);
}

void options_take_objective(Options *o, bool has_pairs) {
    Objective *objective = &o->objective;
    if (!option_given(o, "objective")) objective->kind = has_pairs ? OBJECTIVE_DPO : OBJECTIVE_SFT;
    if (has_pairs && !objective_takes_pairs(objective)) {
        fail_input(
            "--objective sft: %s holds pairs. Pass --objective dpo, or to fine-tune on the chosen answers run "
            "`scripts/tokenize.sh --model %s --out DIR FILE`, without --pairs.",
            o->data, o->model);
    }
    if (!has_pairs && objective_takes_pairs(objective)) {
        fail_input(
            "--objective %s needs pairs, and %s holds none. Run `scripts/tokenize.sh --model %s --out DIR --pairs "
            "FILE`.",
            flag_value_text(o->flags, o->n_flags, "objective"), o->data, o->model);
    }
    if (!has_pairs) return;
    if (objective->beta < 0) objective->beta = PREFERENCE_BETA;
    if (objective->margin < 0 && objective->kind == OBJECTIVE_SIMPO) objective->margin = SIMPO_MARGIN;
    if (objective->sft_weight < 0) objective->sft_weight = 0;
    if (!option_given(o, "lr")) o->optimizer.lr = o->lora.rank || o->lora_from ? PREFERENCE_LORA_LR : PREFERENCE_LR;
}

void options_check_objective(const Options *o) {
    const char *pairs = "pairs, which `scripts/tokenize.sh --pairs` makes";
    const struct {
        const char *name, *user;
        bool is_used;
    } flags[] = {
        {"preference-beta", pairs, objective_takes_pairs(&o->objective)},
        {"sft-weight", pairs, objective_takes_pairs(&o->objective)},
        {"preference-margin", "--objective simpo", o->objective.kind == OBJECTIVE_SIMPO},
        {"reference", "--objective dpo and ipo", objective_has_reference(&o->objective)},
    };
    for (int i = 0; i < COUNT_OF(flags); i++) {
        if (flags[i].is_used || !option_given(o, flags[i].name)) continue;
        fail_input("--%s is for %s, and this run's objective is %s. Leave it out.", flags[i].name, flags[i].user,
                   flag_value_text(o->flags, o->n_flags, "objective"));
    }
}

// ---------------------------------------------------------------------------------------------------------------
// Options saved with a run

char *options_as_json(const Options *options) {
    char *text = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&text, &bytes);
    if (!out) fail_run("out of host memory");
    flags_write_json(out, options->flags, options->n_flags);
    fclose(out);
    return text;
}

// The flags that decide what is learned.
static const char *const learning_flags[] = {"tokens",
                                             "batching",
                                             "seed",
                                             "lora-rank",
                                             "lora-alpha",
                                             "lora-modules",
                                             "freeze",
                                             "objective",
                                             "epochs",
                                             "steps",
                                             "lr",
                                             "schedule",
                                             "warmup",
                                             "beta1",
                                             "beta2",
                                             "eps",
                                             "weight-decay",
                                             "clip",
                                             "keep-best",
                                             "patience",
                                             "balance-loss",
                                             "preference-beta",
                                             "preference-margin",
                                             "sft-weight",
                                             "reference"};
#define N_FIXED_FLAGS 8  // the first ones decide the packs or what is trained, and cannot change within a run

static char *current_text(const Options *options, const char *name) {
    return flag_value_text(options->flags, options->n_flags, name);
}

// To be freed. A flag that is younger than the saved options had, in effect, its default.
static char *saved_text(const Json *saved, const char *name) {
    const Json *value = json_find(saved, name);
    if (value)
        return format_text("%s",
                           value->type == JSON_NUMBER || value->type == JSON_BOOL ? value->text : json_string(value));
    Options unchanged = defaults;
    declare_flags(&unchanged);
    char *text = current_text(&unchanged, name);
    free(unchanged.flags);
    return text;
}

// --epochs alone sets a new length, which the saved --steps would override.
static bool is_replaced(const Options *options, const char *name) {
    return strcmp(name, "steps") == 0 && option_given(options, "epochs") && !option_given(options, name);
}

// A folder may be spelled in several ways.
static bool is_same_value(const char *name, const char *before, const char *now) {
    if (strcmp(before, now) == 0) return true;
    if (strcmp(name, "reference") != 0 || !is_directory(before) || !is_directory(now)) return false;
    char *one = real_path(before), *other = real_path(now);
    const bool is_same = one && other && strcmp(one, other) == 0;
    free(one), free(other);
    return is_same;
}

const char *options_first_difference(const Options *options, const Json *saved, bool given_only) {
    const char *different = NULL;
    for (int i = 0; i < COUNT_OF(learning_flags) && !different; i++) {
        if (given_only && !option_given(options, learning_flags[i]) && !is_replaced(options, learning_flags[i]))
            continue;
        char *before = saved_text(saved, learning_flags[i]), *now = current_text(options, learning_flags[i]);
        if (!is_same_value(learning_flags[i], before, now)) different = learning_flags[i];
        free(before), free(now);
    }
    return different;
}

bool options_change_objective(const Options *options, const Json *saved) {
    const char *names[] = {"preference-beta", "preference-margin", "sft-weight"};
    bool changes = false;
    for (int i = 0; i < COUNT_OF(names); i++) {
        char *before = saved_text(saved, names[i]), *now = current_text(options, names[i]);
        changes = changes || strcmp(before, now) != 0;
        free(before), free(now);
    }
    return changes;
}

static void resume_flag(Options *options, const char *name, const char *before, const char *now, bool is_fixed) {
    const char *shown = *before && *before != '-' ? before : "the default";
    if (!option_given(options, name)) {
        options_set(options, name, before);
    } else if (is_fixed) {
        fail_input(
            "--%s: the checkpoint was made with %s, found %s. This cannot change within a run: leave the flag "
            "out, or start a new run in another --out.",
            name, shown, now);
    } else if (strcmp(name, "reference") == 0 && !is_directory(now)) {  // the stored values would pass for its own
        fail_input("--reference: %s is not a folder, and the checkpoint was made with %s. Leave the flag out.", now,
                   shown);
    } else {
        warn("--%s is %s now; the checkpoint was made with %s.", name, now, shown);
    }
}

void options_resume_from(Options *options, const Json *saved, bool from_checkpoint) {
    int batch = (int)json_int(json_get(saved, "batch"), 1, INT_MAX);
    bool batch_differs = option_given(options, "batch") && batch != options->batch;
    if (batch_differs && from_checkpoint) {
        warn("going on with the checkpoint's --batch %d, not %d, so that each step keeps its examples.", batch,
             options->batch);
    }
    if (!batch_differs || from_checkpoint) options->batch = batch;
    const char *adapter = json_string_or(saved, "lora-from", NULL);
    if (adapter && !options->lora_from && !from_checkpoint) {
        fail_input("--lora-from: this run began from the adapter %s, and has no checkpoint. Name it again.", adapter);
    }

    bool drops_steps = is_replaced(options, "steps");
    for (int i = 0; i < COUNT_OF(learning_flags); i++) {
        const char *name = learning_flags[i];
        char *before = saved_text(saved, name), *now = current_text(options, name);
        bool is_dropped = drops_steps && strcmp(name, "steps") == 0;
        if (!is_same_value(name, before, now) && !is_dropped)
            resume_flag(options, name, before, now, i < N_FIXED_FLAGS);
        free(before), free(now);
    }
}

// These belong to one launch, and not to the run.
#define FLAGS_OF_ONE_LAUNCH " out overwrite resume time-limit dump-grads profile config eval-only "

static bool is_learning_flag(const char *name) {
    for (int i = 0; i < COUNT_OF(learning_flags); i++) {
        if (strcmp(name, learning_flags[i]) == 0) return true;
    }
    return false;
}

typedef struct {
    const Options *options;
    Json *file;
    const Json *saved;
} Memory;

static void read_description(void *context) {
    Memory *memory = context;
    char *path = format_text("%s/run.json", memory->options->out);
    memory->file = json_read_file(path);
    memory->saved = json_object(json_get(memory->file, "options"));
    free(path);
}

static void read_checkpoint(void *context) {
    Memory *memory = context;
    char *folder = format_text("%s/checkpoints", memory->options->out);
    memory->file = checkpoints_newest_manifest(folder);
    memory->saved = json_find(json_find(memory->file, "run"), "options");
    free(folder);
}

// Whether a saved value still makes sense. The folders may have moved, and the rank count may have changed.
static bool still_holds(const char *name, const char *value, bool has_checkpoint) {
    if (strcmp(name, "model") == 0 || strcmp(name, "data") == 0) return is_directory(value);
    if (strcmp(name, "lora-from") == 0) return !has_checkpoint && is_directory(value);
    if (strcmp(name, "shard-ranks") == 0) return rank_count() % MAX(strtol(value, NULL, 10), 1) == 0;
    return strcmp(name, "batch") != 0;
}

// The flags that do not decide what is learned are those of the latest launch: the model's folder and --fp8 are needed
// before any checkpoint can be checked. What cannot be read here is reported then.
static void remember_flags(Options *options) {
    Memory of_checkpoint = {.options = options}, of_launch = of_checkpoint;
    Failure failure;
    bool has_checkpoint = try_call(read_checkpoint, &of_checkpoint, &failure) && of_checkpoint.saved;
    const Json *saved = try_call(read_description, &of_launch, &failure) ? of_launch.saved : of_checkpoint.saved;
    if (options->overwrite && !has_checkpoint) saved = NULL;  // it may be another run's
    bool names_a_precision = options->fp8 || options->int8;
    bool saves_by_steps_alone = option_given(options, "save-every");
    for (const Flag *flag = options->flags; saved && flag < options->flags + options->n_flags; flag++) {
        const char *name = flag->name;
        if (flag->kind == FLAG_SECTION || flag->given || is_learning_flag(name) ||
            flag_is_among(name, FLAGS_OF_ONE_LAUNCH) || (saves_by_steps_alone && strcmp(name, "save-minutes") == 0) ||
            (names_a_precision && (strcmp(name, "fp8") == 0 || strcmp(name, "int8") == 0))) {
            continue;
        }
        char *before = saved_text(saved, name), *now = current_text(options, name);
        if (strcmp(before, now) != 0 && still_holds(name, before, has_checkpoint)) {
            options_set(options, name, before);
        }
        free(before), free(now);
    }
    json_free(of_checkpoint.file), json_free(of_launch.file);
}
