#include "lib/run/plan.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/version.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/watchdog.h"

#define GIB 0x1p30
#define RESERVED_GIB 3  // for the CUDA context, the kernels' code and NCCL
#define HOST_SHARE 0.8  // of the host's memory, for the CPU back end
#define RANKS_IN_ASSUMED_NODE 8
#define MOST_RANKS_TO_SUGGEST 1024

Device device_start(const Options *options) {
    const char *products = options->fp8 ? " with FP8 products" : "";
    if (options->plan && options->gpu_gib > 0) {
        Device device = {.backend = "cuda", .is_gpu = true, .sharers = 1};
        device.memory_bytes = device.free_bytes = (size_t)(options->gpu_gib * GIB);
        say("%s | the plan of the cuda back end, on a GPU of %g GiB, in bf16%s", version_text(), options->gpu_gib,
            products);
        return device;
    }
    Device device = backend_init(rank_on_node(), ranks_on_node(), options->share_gpu);
    say("%s | %s back end | %s | %s%s%s | %d rank%s", version_text(), device.backend, device.name, PRECISION_NAME,
        products, options->fp8 && !device.is_gpu ? ", emulated" : "", rank_count(), rank_count() == 1 ? "" : "s");
    if (options->fp8 && !device.has_fp8) {
        fail_input("--fp8 needs a GPU of compute capability 8.9 or more, and the %s has no FP8. Leave the flag out.",
                   device.name);
    }
    return device;
}

static size_t memory_budget(const Options *options, const Device *device) {
    double gib = (double)device->memory_bytes / GIB / device->sharers;
    if (!device->is_gpu) {
        gib *= HOST_SHARE;
    } else if (options->gpu_gib > 0 && options->plan) {
        gib -= RESERVED_GIB;
    } else {
        // Whole GiB, so that like GPUs get like plans. The context, which is there already, takes under 1 GiB.
        double unused = ((double)device->free_bytes / GIB + device->sharers) / device->sharers;
        gib = floor(fmin(gib, unused)) - RESERVED_GIB;
    }
    if (options->gpu_gib > 0) gib = fmin(gib, options->gpu_gib - RESERVED_GIB);
    return (size_t)(ranks_minimum(fmax(gib, 0)) * GIB);
}

typedef struct {
    Rehearsal rehearsal;
    size_t floatx_bytes, budget;
} Planner;

static Plan rehearse(const Planner *planner, Sizing sizing) {
    Plan plan = {sizing, arena_for_counting(planner->floatx_bytes), planner->budget, false};
    planner->rehearsal.lay_out(planner->rehearsal.model, &plan.counted, &sizing);
    plan.fits = arena_bytes(&plan.counted) <= planner->budget;
    return plan;
}

// A byte kept saves the most time at the lowest levels, so all layers reach a level before any takes the next.
static Plan keep_what_fits(const Planner *planner, Sizing sizing, Recompute recompute) {
    const Keep levels[] = {KEEP_ALL, KEEP_ALL, KEEP_PRODUCTS, KEEP_MIXER, KEEP_INPUT};
    sizing.kept = (int)levels[recompute] * sizing.n_layers;
    Plan plan = rehearse(planner, sizing);
    while (recompute == RECOMPUTE_AUTO && !plan.fits && sizing.kept > 0) {
        sizing.kept--;
        plan = rehearse(planner, sizing);
    }
    return plan;
}

static Topology topology_of(int ranks, int shard_ranks, const Options *options) {
    return (Topology){shard_ranks,        ranks / shard_ranks,    this_rank() % shard_ranks, this_rank() / shard_ranks,
                      options->world > 1, options->link_gbs * 1e9};
}

// The ranks of a node, if all nodes have as many and number them consecutively; else all ranks.
static int ranks_in_node(const Options *options) {
    if (options->world) return options->world % RANKS_IN_ASSUMED_NODE ? options->world : RANKS_IN_ASSUMED_NODE;
    int fewest = (int)ranks_minimum(ranks_on_node());
    bool regular = ranks_on_node() == fewest && rank_on_node() == this_rank() % fewest;
    return ranks_minimum(regular) > 0 ? fewest : rank_count();
}

// What to change, least first. To be freed.
static char *advice(const Planner *planner, const Plan *plan, const Options *options) {
    Sizing least = plan->sizing;
    least.kept = 0;
    if (rehearse(planner, least).fits) return format_text("It fits with --recompute auto.");
    int ranks = topology_ranks(&least.topology);
    least.topology = topology_of(ranks, ranks, options);
    if (rehearse(planner, least).fits) return format_text("It fits with --shard-ranks %d.", ranks);
    const char *also = options->recompute == RECOMPUTE_AUTO ? "" : " and --recompute auto";

    Sizing smaller = least;
    for (smaller.rows -= ROW_MULTIPLE; smaller.rows >= MAX(ROW_MULTIPLE, least.rows / 8);
         smaller.rows -= ROW_MULTIPLE) {
        smaller.tiles = (int)CEIL_DIV((long)least.tiles * smaller.rows, least.rows) + 2;
        if (rehearse(planner, smaller).fits) {
            return format_text(
                "It fits with --tokens %d%s, if no example is longer (scripts/tokenize.sh --max-tokens).", smaller.rows,
                also);
        }
    }
    for (int more = ranks + 1; more <= MOST_RANKS_TO_SUGGEST; more++) {
        least.topology = topology_of(more, more, options);
        if (rehearse(planner, least).fits) return format_text("It fits on %d ranks%s.", more, also);
    }
    return format_text("More ranks would not help: it needs a larger GPU or a smaller model.");
}

Plan plan_memory(const Options *options, const Device *device, Sizing needs, Rehearsal rehearsal) {
    Planner planner = {rehearsal, device->is_gpu ? sizeof(bf16) : sizeof(floatX), memory_budget(options, device)};
    int ranks = options->world ? options->world : rank_count();
    int group = options->shard_ranks ? options->shard_ranks : ranks_in_node(options);
    bool is_frozen = options->lora.rank || options->eval_only;  // such weights need not travel at all
    int shard_ranks = is_frozen && !options->shard_ranks ? 1 : group;
    needs.topology = topology_of(ranks, shard_ranks, options);
    Plan plan = keep_what_fits(&planner, needs, options->recompute);
    while (!plan.fits && !options->shard_ranks && ++shard_ranks <= ranks) {
        if (shard_ranks % group != 0 || ranks % shard_ranks != 0) continue;
        needs.topology = topology_of(ranks, shard_ranks, options);
        plan = keep_what_fits(&planner, needs, options->recompute);
    }
    if (plan.fits) return plan;

    char *change = advice(&planner, &plan, options);
    char *message = format_text("this run needs %.2f GiB of memory a rank, and has %.2f. %s", plan_peak_gib(&plan),
                                (double)plan.budget / GIB, change);
    if (!options->plan) fail_input("%s", message);
    say("%s", message);
    free(change), free(message);
    return plan;
}

Plan plan_for_one_rank(const Plan *plan, Rehearsal rehearsal) {
    Planner planner = {rehearsal, sizeof(floatX), plan->budget};
    Sizing sizing = plan->sizing;
    sizing.topology = (Topology){.shard_ranks = 1, .replicas = 1};
    return keep_what_fits(&planner, sizing, RECOMPUTE_FULL);
}

Arena plan_allocate(const Plan *plan, bool frozen) {
    const Topology *topology = &plan->sizing.topology;
    void *collective_memory = NULL;
    if (topology_communicates(topology)) {
        ranks_split(topology->shard_ranks);
        bool heavy = topology->shard_ranks > 1 || !frozen;
        watch_on_host("the start of the collectives");
        say("collectives: %s", collectives_init(&collective_memory, arena_collective_bytes(&plan->counted), heavy));
        watch_on_host(NULL);
    }
    return arena_allocate(&plan->counted, collective_memory);
}

double plan_peak_gib(const Plan *plan) { return (double)arena_bytes(&plan->counted) / GIB; }

// To be freed.
static char *describe_backward(const Sizing *sizing) {
    if (sizing->n_layers == 0) return format_text("no layer has a backward pass");
    const char *recomputed[] = {"full", "mlp", "light", "none"};
    int level = sizing->kept / sizing->n_layers, above = sizing->kept % sizing->n_layers;
    char *rest = above ? format_text(", %s in %d", recomputed[level + 1], above) : format_text("%s", "");
    char *end = format_text(" | the backward pass ends at layer %d", sizing->first_layer);
    char *text = format_text("recompute %s in %d layers%s%s", recomputed[level], sizing->n_layers - above, rest,
                             sizing->first_layer > 0 ? end : "");
    free(rest), free(end);
    return text;
}

void plan_print(const Plan *plan, bool with_parts) {
    const Topology *topology = &plan->sizing.topology;
    char *backward = describe_backward(&plan->sizing);
    say("memory: %.2f of %.2f GiB a rank | state split over %d of %d ranks | %s", plan_peak_gib(plan),
        (double)plan->budget / GIB, topology->shard_ranks, topology_ranks(topology), backward);
    free(backward);

    const char *parts[N_PARTS] = {"weights",
                                  "slots for units in transit",
                                  "gradients",
                                  "optimizer state",
                                  "kept activations",
                                  "scratch and logits",
                                  "workspace and indices"};
    for (int part = 0; with_parts && part < N_PARTS; part++) {
        size_t bytes = plan->counted.size[part];
        say("  %-27s %8.2f GiB %18s bytes", parts[part], (double)bytes / GIB, with_commas(bytes).text);
    }
}

void plan_print_json(const Plan *plan, uint64_t disk_bytes, int packs, double fill) {
    char *packing = format_text(", \"packs\": %d, \"fill\": %.6f", packs, fill);
    say("{\"peak_gib\": %.4f, \"fits\": %s, \"disk_bytes\": %llu%s}", plan_peak_gib(plan),
        plan->fits ? "true" : "false", (unsigned long long)disk_bytes, packs ? packing : "");
    free(packing);
}
