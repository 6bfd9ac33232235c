#include "lib/run/routers.h"

#include <math.h>
#include <stdlib.h>

#include "lib/state/load.h"

static int count_sparse_layers(const Config *config) {
    int count = 0;
    for (int l = 0; l < config->n_layers; l++) count += config->has_experts[l];
    return count;
}

static int tenth_of(int experts) { return CEIL_DIV(experts, 10); }

Routers routers_for(const Config *config, const Options *options) {
    const RouterShape shape = {config->experts.count, config->experts.chosen, config->experts.normalizes};
    if (shape.experts == 0 && (options->balance_loss > 0 || options->bench_skewed)) {
        fail_input("--%s is for a mixture of experts, and this model is dense. Leave it out.",
                   options->bench_skewed ? "bench-skewed" : "balance-loss");
    }
    if (options->bench_skewed && shape.chosen >= 2 * tenth_of(shape.experts)) {
        fail_input("--bench-skewed: a token chooses %d experts, so %d of %d cannot get half of the choices.",
                   shape.chosen, tenth_of(shape.experts), shape.experts);
    }
    return (Routers){config, shape, options->balance_loss, .is_skewed = options->bench_skewed};
}

void routers_lay_out(Routers *routers, Arena *arena, int max_rows) {
    const size_t E = routers->shape.experts;
    if (E == 0) return;
    routers->marks = arena_take_ints(arena, PART_SMALL, max_rows);
    routers->counts = arena_take_floats(arena, PART_SMALL, routers->config->n_layers * E);
    if (routers->is_skewed) routers->bias = arena_take_floats(arena, PART_SMALL, E);
    if (routers->balance_weight == 0) return;
    routers->pack_counts = arena_take_floats(arena, PART_SMALL, E);
    routers->pack_sums = arena_take_floats(arena, PART_SMALL, E);
    routers->d_probability = arena_take_floats(arena, PART_SMALL, E);
    routers->balance_loss = arena_take(arena, PART_SMALL, sizeof(double));
}

// ---------------------------------------------------------------------------------------------------------------
// --bench-skewed

// The value that a standard normal variable exceeds with this probability.
static double exceeded_with(double probability) {
    double low = -10, high = 10;
    while (high - low > 1e-6) {
        const double middle = (low + high) / 2;
        *(erfc(middle / sqrt(2)) / 2 > probability ? &low : &high) = middle;
    }
    return low;
}

// A random router's logits are normal, and a token takes about those above one threshold. The bias moves every tenth
// expert so far that as many of those pass it as of all the others.
void routers_start(const Routers *routers) {
    if (!routers->is_skewed) return;
    const Config *config = routers->config;
    const int E = routers->shape.experts, favoured = tenth_of(E);
    const double half = routers->shape.chosen / 2.0;
    const double scale_squared =
        config->norm_offset * config->norm_offset + RANDOM_VECTOR_BOUND * RANDOM_VECTOR_BOUND / 3;
    const double deviation = RANDOM_MATRIX_BOUND * sqrt(config->channels * scale_squared / 3);
    const double lift = deviation * (exceeded_with(half / (E - favoured)) - exceeded_with(half / favoured));
    float *bias = allocate(E, sizeof *bias);
    for (int e = 0; e < E; e += 10) bias[e] = (float)lift;
    device_upload(routers->bias, bias, E * sizeof *bias);
    free(bias);
}

// ---------------------------------------------------------------------------------------------------------------
// A step

void routers_begin_pack(const Routers *routers, const Pack *pack) {
    if (!routers->marks) return;
    int *marks = allocate(pack->rows, sizeof *marks);
    for (int example = 0, row = 0; example < pack->n_examples; example++) {
        for (int i = 0; i < pack->lengths[example]; i++) marks[row++] = pack->is_padding[example] ? -1 : 0;
    }
    device_upload(routers->marks, marks, pack->rows * sizeof *marks);
    free(marks);
}

static size_t all_counts(const Routers *routers) { return (size_t)routers->config->n_layers * routers->shape.experts; }

void routers_begin_step(Routers *routers, int64_t tokens) {
    routers->step_tokens = tokens;
    if (routers->counts) device_zero(routers->counts, all_counts(routers) * sizeof(float), STREAM_COMPUTE);
    if (routers->balance_loss) device_zero(routers->balance_loss, sizeof(double), STREAM_COMPUTE);
}

void routers_count(const Routers *routers, int layer, const Routing *routing, const float *probabilities) {
    add_expert_load(routers->counts + (size_t)layer * routers->shape.experts, NULL, routing, NULL);
    if (routers->balance_loss) add_expert_load(routers->pack_counts, routers->pack_sums, routing, probabilities);
}

void routers_end_forward(const Routers *routers, const Pack *pack) {
    if (!routers->balance_loss) return;
    const double rows = (double)MAX(pack->n_tokens, 1) * count_sparse_layers(routers->config);
    const double share_of_step = pack->n_tokens / (double)MAX(routers->step_tokens, 1);
    balance_experts(routers->d_probability, routers->balance_loss, routers->pack_counts, routers->pack_sums,
                    routers->shape.experts, share_of_step * routers->shape.experts / (rows * rows),
                    routers->balance_weight);
}

static int largest_first(const void *a, const void *b) {
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

// Adds one layer's part. It sorts `counts`.
static void report_layer(LoadReport *report, double *counts, int experts, int layers) {
    qsort(counts, experts, sizeof *counts, largest_first);
    double total = 0, top_tenth = 0, idle = 0;
    for (int e = 0; e < experts; e++) {
        total += counts[e];
        top_tenth += e < tenth_of(experts) ? counts[e] : 0;
        idle += counts[e] == 0;
    }
    report->busiest = fmax(report->busiest, counts[0] * experts / fmax(total, 1));
    report->top_tenth += top_tenth / fmax(total, 1) / layers;
    report->idle += idle / experts / layers;
}

LoadReport routers_finish_step(const Routers *routers, const Fsdp *fsdp) {
    LoadReport report = {0};
    if (!routers->counts) return report;
    const size_t n = all_counts(routers), E = routers->shape.experts;
    float *own = allocate(n, sizeof *own);
    double *sums = allocate(n + 1, sizeof *sums);  // the counts, then the loss
    device_download(own, routers->counts, n * sizeof *own);
    for (size_t i = 0; i < n; i++) sums[i] = own[i];
    if (routers->balance_loss) device_download(&sums[n], routers->balance_loss, sizeof *sums);
    fsdp_sum(fsdp, sums, (int)n + 1);
    const int layers = count_sparse_layers(routers->config);
    for (int l = 0; l < routers->config->n_layers; l++) {
        if (routers->config->has_experts[l]) report_layer(&report, sums + l * E, (int)E, layers);
    }
    report.balance_loss = sums[n];
    free(own), free(sums);
    return report;
}
