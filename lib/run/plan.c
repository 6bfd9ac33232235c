#include "lib/run/plan.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "lib/base/host_memory.h"
#include "lib/base/version.h"
#include "lib/ranks/placement.h"
#include "lib/ranks/ranks.h"
#include "lib/run/topology.h"

#define GIB 0x1p30
#define RESERVED_GIB 3  // for the CUDA context, the kernels' code and NCCL
#define HOST_SHARE 0.8  // of the host's memory, for the CPU back end
#define LATE_GIB 0.75   // of that, for what comes after NCCL: kernels are loaded at their first launch
#define PROCESS_GIB 1   // of the host's memory, that a rank needs besides what it offloads
#define RANKS_IN_LARGE_NODE 8
#define MOST_RANKS_TO_SUGGEST 1024

Device device_start(const Options *options) {
    const char *products = options->int8 ? " with INT8 products" : options->fp8 ? " with FP8 products" : "";
    if (options->plan && options->gpu_gib > 0) {
        Device device = {.backend = "cuda", .is_gpu = true, .sharers = 1};
        device.memory_bytes = device.free_bytes = (size_t)(options->gpu_gib * GIB);
        say("%s | the plan of the cuda back end, on a GPU of %g GiB, in bf16%s", version_text(), options->gpu_gib,
            products);
        return device;
    }
    Device device = backend_init(rank_on_node(), ranks_on_node());
    say("%s | %s back end | %s | %s%s%s | %d rank%s", version_text(), device.backend, device.name, PRECISION_NAME,
        products, *products && !device.is_gpu ? ", emulated" : "", rank_count(), rank_count() == 1 ? "" : "s");
    if (options->fp8 && !device.has_fp8) {
        fail_input("--fp8 needs a GPU of compute capability 8.9 or more, and the %s has no FP8. Use --int8.",
                   device.name);
    }
    placement_check(&device, options->share_gpu);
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

// Of all nodes, that with the least for each rank. A benchmark with --world is one process, and allocates for one rank.
static Host find_host(const Options *options) {
    const double given = options->host_gib * GIB, found = (double)host_available_bytes();
    const double bytes = given <= 0 ? found : options->plan ? given : fmin(given, found);
    if (options->plan && options->world) return (Host){bytes, topology_node_ranks(options)};
    const int ranks = (int)-ranks_minimum(-ranks_on_node());
    return (Host){ranks * ranks_minimum(bytes / ranks_on_node()), ranks};
}

typedef struct {
    Rehearsal rehearsal;
    size_t floatx_bytes, budget;
    size_t least_collective_bytes;  // that have been allocated already
    Host host;
    int offload;  // see options_offload()
    KeptWeights most_kept;
} Planner;

static size_t device_bytes(const Planner *planner, const Plan *plan) {
    const size_t travels = arena_collective_bytes(&plan->counted);
    return arena_bytes(&plan->counted) - travels + MAX(travels, planner->least_collective_bytes);
}

static bool fits_device(const Planner *planner, const Plan *plan) {
    const size_t taken = planner->least_collective_bytes;
    return device_bytes(planner, plan) <= planner->budget &&
           (!taken || arena_collective_bytes(&plan->counted) <= taken);
}

static Plan rehearse(const Planner *planner, Sizing sizing) {
    Plan plan = {sizing, arena_for_counting(planner->floatx_bytes), .budget = planner->budget, .host = planner->host};
    for (int kind = 0; kind < N_OFFLOADS; kind++) plan.counted.host[kind].quota = sizing.offloads[kind];
    planner->rehearsal.lay_out(planner->rehearsal.model, &plan.counted, &sizing);
    plan.fits = fits_device(planner, &plan) && plan_node_host_gib(&plan) * GIB <= plan.host.bytes;
    return plan;
}

static const Level FULL = {"full", KEEP_INPUT}, MLP = {"mlp", KEEP_INPUT | KEEP_MIXER};
static const Level LIGHT = {"light", KEEP_INPUT | KEEP_MIXER | KEEP_GATE_UP};
static const Level NONE = {"none", KEEP_INPUT | KEEP_MIXER | KEEP_GATE_UP | KEEP_MIXING};
static const Level LIGHT8 = {"light8", KEEP_INPUT | KEEP_MIXER | KEEP_GATE_UP | ROUND_GATE_UP};
static const Level MIXER8 = {"mixer8", KEEP_INPUT | KEEP_GATE_UP | ROUND_GATE_UP};

static const Level *const EXACT_LEVELS[MAX_LEVELS] = {&FULL, &MLP, &LIGHT, &NONE};

// In the order of the time that a byte saves. In 8 bits, gate and up save more than the mixer does. Rounding them adds
// less error than bf16's own operands have, but far more than fp32's, so an fp32 build is never given that unasked.
static void choose_levels(Sizing *sizing, const Planner *planner, const Options *options) {
    const Level *asked[] = {NULL, &NONE, &LIGHT, &LIGHT8, &MLP, &FULL};
    const Level *in_8_bits[MAX_LEVELS] = {&FULL, &MIXER8, &LIGHT, &NONE};
    const Level *in_bf16[MAX_LEVELS] = {&FULL, &MIXER8, &LIGHT8, &LIGHT, &NONE},
                *one[MAX_LEVELS] = {asked[options->recompute]};
    const Level *const *levels = one[0]                                     ? one
                                 : options_format(options) != FORMAT_FLOATX ? in_8_bits
                                 : planner->floatx_bytes == sizeof(bf16)    ? in_bf16
                                                                            : EXACT_LEVELS;
    memcpy(sizing->levels, levels, sizeof sizing->levels);
}

static int layers_that_round(const Sizing *sizing) {
    int count = 0;
    for (int l = 0; l < sizing->n_layers; l++)
        count += (layer_keeps(sizing, sizing->first_layer + l) & ROUND_GATE_UP) != 0;
    return count;
}

static Sizing offloading(Sizing sizing, int kinds) {
    for (int kind = 0; kind < N_OFFLOADS; kind++) sizing.offloads[kind] = kinds >> kind & 1 ? INT_MAX : 0;
    return sizing;
}

static Sizing keeping_least(Sizing sizing) {
    memset(sizing.levels, 0, sizeof sizing.levels);
    sizing.levels[0] = &FULL, sizing.climbed = 0, sizing.kept_weights = WEIGHTS_NOT_KEPT;
    return offloading(sizing, 0);
}

// All layers reach a level before any takes the next. Weights get only the memory that the last level leaves.
static Plan keep_what_fits(const Planner *planner, Sizing sizing) {
    sizing.climbed = 0;
    for (int i = 1; i < MAX_LEVELS && sizing.levels[i]; i++) sizing.climbed += sizing.n_layers;
    sizing.kept_weights = sizing.climbed > 0 ? planner->most_kept : WEIGHTS_NOT_KEPT;  // with --recompute auto
    Plan plan = rehearse(planner, sizing);
    while (!plan.fits && sizing.climbed > 0) {
        if (sizing.kept_weights > WEIGHTS_NOT_KEPT) {
            sizing.kept_weights--;
        } else {
            sizing.climbed--;
        }
        plan = rehearse(planner, sizing);
    }
    return plan;
}

// Adds whole kinds, cheapest first, until the device has room. Then it takes back as many pieces as that room allows,
// dearest first.
static Plan offload_least(const Planner *planner, Plan plan) {
    for (int kind = 0; kind < N_OFFLOADS && !fits_device(planner, &plan); kind++) {
        Sizing sizing = plan.sizing;
        sizing.offloads[kind] = INT_MAX;
        const Plan more = rehearse(planner, sizing);
        if (device_bytes(planner, &more) < device_bytes(planner, &plan)) plan = more;
    }
    for (int kind = N_OFFLOADS - 1; kind >= 0 && fits_device(planner, &plan); kind--) {
        for (int too_few = -1; too_few + 1 < plan.counted.host[kind].taken;) {
            Sizing sizing = plan.sizing;
            sizing.offloads[kind] = (too_few + plan.counted.host[kind].taken) / 2;
            const Plan fewer = rehearse(planner, sizing);
            if (fits_device(planner, &fewer)) {
                plan = fewer;
            } else {
                too_few = sizing.offloads[kind];
            }
        }
    }
    return plan;
}

// `plan` is the best that offloads nothing. Offloading must not change a run's bits, so the memory that it frees never
// decides which layers round gate and up: either those of `plan` do, or none.
static Plan offload_as_asked(const Planner *planner, Plan plan) {
    if (planner->offload == 0 || (planner->offload == OFFLOAD_AUTO && plan.fits)) return plan;
    Sizing sizing = plan.sizing;
    if (sizing.levels[2] == &LIGHT8) {
        if (plan.fits && layers_that_round(&sizing) > 0) return rehearse(planner, offloading(sizing, planner->offload));
        memcpy(sizing.levels, EXACT_LEVELS, sizeof sizing.levels);
    }
    sizing.climbed = 0, sizing.kept_weights = WEIGHTS_NOT_KEPT;
    plan = planner->offload == OFFLOAD_AUTO ? offload_least(planner, rehearse(planner, sizing))
                                            : rehearse(planner, offloading(sizing, planner->offload));
    return plan.fits ? keep_what_fits(planner, plan.sizing) : plan;
}

// ---------------------------------------------------------------------------------------------------------------------
// Advice

static bool would_fit(const Planner *planner, Sizing sizing) {
    return offload_as_asked(planner, keep_what_fits(planner, offloading(sizing, 0))).fits;
}

// Down to an eighth of the present size; 0 if none does.
static int largest_pack_that_fits(const Planner *planner, Sizing least) {
    const int smallest = CEIL_DIV(least.rows / 8, ROW_MULTIPLE);
    int fits = smallest - 1, too_large = least.rows / ROW_MULTIPLE;
    while (fits + 1 < too_large) {
        Sizing smaller = least;
        const int middle = (fits + too_large) / 2;
        smaller.rows = middle * ROW_MULTIPLE;
        smaller.tiles = (int)CEIL_DIV((long)least.tiles * smaller.rows, least.rows) + 2;
        *(would_fit(planner, smaller) ? &fits : &too_large) = middle;
    }
    return fits < smallest ? 0 : fits * ROW_MULTIPLE;
}

// The new ranks fill a node, and share its host. Past a few nodes, only whole ones are tried. 0 if no count fits.
static int fewest_ranks_that_fit(Planner planner, Sizing least, const Options *options) {
    const int node = MAX(planner.host.ranks, RANKS_IN_LARGE_NODE);
    for (int more = topology_ranks(&least.topology) + 1; more <= MOST_RANKS_TO_SUGGEST; more++) {
        if (more > 4 * node && more % node != 0) continue;
        least.topology = topology_of(more, more, options);
        planner.host.ranks = MIN(more, node);
        if (would_fit(&planner, least)) return more;
    }
    return 0;
}

// What to change, least first. To be freed.
static char *advice(const Planner *planner, const Plan *plan, const Options *options) {
    Planner unasked = *planner;
    unasked.offload = OFFLOAD_AUTO;
    const bool auto_fits = options_offload(options) != OFFLOAD_AUTO && would_fit(&unasked, plan->sizing);
    if (auto_fits && planner->offload != 0) return format_text("It fits with --offload auto.");
    const char *or_offload = auto_fits ? " It also fits with --offload auto." : "";

    Sizing least = keeping_least(plan->sizing);
    if (would_fit(planner, least)) return format_text("It fits with --recompute auto.%s", or_offload);
    const int ranks = topology_ranks(&least.topology);
    least.topology = topology_of(ranks, ranks, options);
    if (would_fit(planner, least)) return format_text("It fits with --shard-ranks %d.%s", ranks, or_offload);
    const char *also = options->recompute == RECOMPUTE_AUTO ? "" : " and --recompute auto";
    const int rows = largest_pack_that_fits(planner, least);
    if (rows > 0) {
        return format_text("It fits with --tokens %d%s, if no example is longer (scripts/tokenize.sh --max-tokens).%s",
                           rows, also, or_offload);
    }
    const int more = fewest_ranks_that_fit(*planner, least, options);
    if (more > 0) return format_text("It fits on %d ranks%s.%s", more, also, or_offload);
    if (auto_fits) return format_text("It fits with --offload auto.");
    return format_text("More ranks would not help: it needs a larger GPU%s or a smaller model.",
                       fits_device(planner, plan) ? ", a larger host" : "");
}

// What a plan that does not fit lacks. To be freed.
static char *shortage(const Planner *planner, const Plan *plan, const Options *options) {
    if (!fits_device(planner, plan)) {
        return format_text("this run needs %.2f GiB of memory a rank%s, and has %.2f.", plan_peak_gib(plan),
                           arena_host_bytes(&plan->counted) > 0 ? " besides what it offloads" : "",
                           (double)plan->budget / GIB);
    }
    const bool could_halve = plan->counted.host[OFFLOAD_WEIGHTS].taken > 0 && options_format(options) == FORMAT_FLOATX;
    return format_text("this run needs %.2f GiB of the host's memory a node, to offload what %s, and has %.2f.%s",
                       plan_node_host_gib(plan),
                       planner->offload == OFFLOAD_AUTO ? "the GPU cannot hold" : "--offload names",
                       plan->host.bytes / GIB, could_halve ? " With --int8, frozen layers take half as much." : "");
}

// ---------------------------------------------------------------------------------------------------------------------
// The plan

// NCCL's buffers grow with the ranks, the links and its settings. Where they have outgrown their part of RESERVED_GIB,
// the layers keep less. The collectives' own memory is there already, and a smaller plan gives none of it back.
static Plan fit_beside_collectives(Planner *planner, const Plan *plan, const Device *device) {
    const size_t taken = arena_collective_bytes(&plan->counted);
    ranks_barrier();
    const double left =
        ranks_minimum(((double)backend_free_bytes() - LATE_GIB * GIB) / device->sharers + (double)taken);
    if (left >= (double)arena_bytes(&plan->counted)) return *plan;
    planner->budget = (size_t)(fmax(floor(left / GIB * 4) / 4, 0) * GIB);  // coarse, so that like nodes get like plans
    planner->least_collective_bytes = taken;
    say("memory: the collectives have left %.2f GiB a rank, and the plan needed %.2f", left / GIB, plan_peak_gib(plan));
    Plan smaller = offload_as_asked(planner, keep_what_fits(planner, offloading(plan->sizing, 0)));
    smaller.collective_memory = plan->collective_memory;
    return smaller;
}

Plan plan_memory(const Options *options, const Device *device, Sizing needs, Rehearsal rehearsal) {
    if (options->int8 && needs.rows > INT8_LONGEST_SUM) {
        fail_input("--int8 takes packs of up to %d tokens, whose sums fit 32 bits. Lower --tokens.", INT8_LONGEST_SUM);
    }
    Planner planner = {rehearsal, device->is_gpu ? sizeof(bf16) : sizeof(floatX),
                       .budget = memory_budget(options, device)};
    planner.host = find_host(options), planner.offload = options_offload(options);
    // The CPU's memory is the host's already, and other programs' too, unless --gpu-gib has it play a GPU.
    const bool has_own_memory = device->is_gpu || options->gpu_gib > 0;
    if (planner.offload == OFFLOAD_AUTO && !has_own_memory) planner.offload = 0;
    planner.most_kept = has_own_memory ? WEIGHTS_KEPT_GATHERED : WEIGHTS_KEPT_CAST;
    int ranks = options->world ? options->world : rank_count();
    int group = options->shard_ranks ? options->shard_ranks : topology_node_ranks(options);
    bool is_frozen = options->lora.rank || options->eval_only;  // such weights need not travel at all
    int shard_ranks = is_frozen && !options->shard_ranks ? 1 : group;
    needs.topology = topology_of(ranks, shard_ranks, options);
    choose_levels(&needs, &planner, options);
    Plan plan = keep_what_fits(&planner, needs);
    while (!plan.fits && !options->shard_ranks && ++shard_ranks <= ranks) {
        if (shard_ranks % group != 0 || ranks % shard_ranks != 0) continue;
        needs.topology = topology_of(ranks, shard_ranks, options);
        plan = keep_what_fits(&planner, needs);
    }
    plan = offload_as_asked(&planner, plan);
    if (plan.fits && !options->plan) {
        plan.collective_memory =
            topology_join(&plan.sizing.topology, arena_collective_bytes(&plan.counted), is_frozen, options);
        if (plan.collective_memory && device->is_gpu) plan = fit_beside_collectives(&planner, &plan, device);
    }
    plan.rounds_unasked = options->recompute == RECOMPUTE_AUTO && options_format(options) == FORMAT_FLOATX;
    if (plan.fits) return plan;

    char *lack = shortage(&planner, &plan, options), *change = advice(&planner, &plan, options);
    if (!options->plan) fail_input("%s %s", lack, change);
    say("%s %s", lack, change);
    free(lack), free(change);
    return plan;
}

Plan plan_for_one_rank(const Plan *plan, Rehearsal rehearsal) {
    Planner planner = {rehearsal, sizeof(floatX), .budget = plan->budget};
    Sizing sizing = plan->sizing;
    sizing.topology = (Topology){.shard_ranks = 1, .replicas = 1};
    return keep_what_fits(&planner, keeping_least(sizing));
}

Arena plan_allocate(const Plan *plan) { return arena_allocate(&plan->counted, plan->collective_memory); }

double plan_peak_gib(const Plan *plan) { return (double)arena_bytes(&plan->counted) / GIB; }

double plan_node_host_gib(const Plan *plan) {
    const size_t bytes = arena_host_bytes(&plan->counted);
    return bytes > 0 ? plan->host.ranks * ((double)bytes / GIB + PROCESS_GIB) : 0;
}

// To be freed.
static char *describe_backward(const Sizing *sizing) {
    if (sizing->n_layers == 0) return format_text("no layer has a backward pass");
    int level = sizing->climbed / sizing->n_layers, above = sizing->climbed % sizing->n_layers;
    char *rest = above ? format_text(", %s in %d", sizing->levels[level + 1]->name, above) : format_text("%s", "");
    char *end = format_text(" | the backward pass ends at layer %d", sizing->first_layer);
    char *text = format_text("recompute %s in %d layers%s%s", sizing->levels[level]->name, sizing->n_layers - above,
                             rest, sizing->first_layer > 0 ? end : "");
    free(rest), free(end);
    return text;
}

void plan_print(const Plan *plan, bool with_parts) {
    const Topology *topology = &plan->sizing.topology;
    char *backward = describe_backward(&plan->sizing);
    say("memory: %.2f of %.2f GiB a rank | state split over %d of %d ranks | %s", plan_peak_gib(plan),
        (double)plan->budget / GIB, topology->shard_ranks, topology_ranks(topology), backward);
    free(backward);
    const int rounding = layers_that_round(&plan->sizing);
    if (plan->rounds_unasked && rounding > 0) {
        say("memory: %d layers keep gate and up in 8 bits, which is faster than computing them again. "
            "--recompute mlp or full keeps them exact.",
            rounding);
    }
    if (plan->sizing.kept_weights == WEIGHTS_KEPT_GATHERED && topology->shard_ranks > 1) {
        say("memory: there is room to keep gathered weights until they are updated");
    }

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

void plan_print_json(const Plan *plan, uint64_t disk_bytes, int packs, double fill, char *traffic) {
    char *packing = format_text(", \"packs\": %d, \"fill\": %.6f", packs, fill);
    say("{\"peak_gib\": %.4f, \"fits\": %s, \"disk_bytes\": %llu, \"host_gib\": %.4f, \"node_host_gib\": %.4f%s%s}",
        plan_peak_gib(plan), plan->fits ? "true" : "false", (unsigned long long)disk_bytes,
        (double)arena_host_bytes(&plan->counted) / GIB, plan_node_host_gib(plan), packs ? packing : "", traffic);
    free(packing), free(traffic);
}
