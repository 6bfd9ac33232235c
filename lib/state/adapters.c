#include "lib/state/adapters.h"

#include <math.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"

#define WEIGHT_SUFFIX ".weight"

// "layers.0.mlp.up_proj", to be freed. The experts' names have no suffix to lose.
static char *module_name(const Parameter *matrix) {
    const size_t suffix = is_of_experts(matrix) ? 0 : strlen(WEIGHT_SUFFIX);
    return format_text("%.*s", (int)(strlen(matrix->name) - suffix), matrix->name);
}

// PEFT's rule: the name is the module's whole name, or its end from a dot on.
static bool matches(const Parameter *matrix, const char *name) {
    if (!matrix->is_adaptable) return false;
    char *whole = format_text(".%s", matrix->name);
    char *end = format_text(".%s%s", name, is_of_experts(matrix) ? "" : WEIGHT_SUFFIX);
    bool found = strlen(end) <= strlen(whole) && strcmp(whole + strlen(whole) - strlen(end), end) == 0;
    free(whole), free(end);
    return found;
}

static void append_to_list(char **list, const char *separator, const char *item) {
    char *longer = format_text("%s%s%s", *list, **list ? separator : "", item);
    free(*list);
    *list = longer;
}

// What the module is called in every layer. In a mixture, a bare down_proj would name the experts and a dense MLP
// alike, and PEFT would take a bare gate_proj for the experts'.
static const char *short_name(const ParameterTable *base, const char *module) {
    bool is_mixture = false;
    for (int p = 0; p < base->n_parameters; p++) is_mixture = is_mixture || is_of_experts(&base->parameters[p]);
    const char *mlp = strstr(module, ".mlp.");
    return (is_mixture && mlp ? mlp : strrchr(module, '.')) + 1;
}

char *adapters_module_list(const ParameterTable *base, const bool *chosen) {
    char *list = format_text("%s", "");
    for (int p = 0; p < base->n_parameters; p++) {
        if (!chosen[p]) continue;
        char *name = module_name(&base->parameters[p]);
        const char *last_name = short_name(base, name);
        bool all_chosen = true, is_first = true;
        for (int other = 0; other < base->n_parameters; other++) {
            if (!matches(&base->parameters[other], last_name)) continue;
            all_chosen = all_chosen && chosen[other];
            is_first = is_first && other >= p;
        }
        if (!all_chosen || is_first) append_to_list(&list, ",", all_chosen ? last_name : name);
        free(name);
    }
    return list;
}

// (base parameters) the modules that the names in `list` match, to be freed.
static bool *choose_modules(const ParameterTable *base, const char *list) {
    bool *chosen = allocate(base->n_parameters, sizeof *chosen);
    for (int p = 0; p < base->n_parameters; p++) chosen[p] = base->parameters[p].is_adaptable;
    char *known = adapters_module_list(base, chosen), *names = format_text("%s", list ? list : known);
    memset(chosen, 0, base->n_parameters * sizeof *chosen);

    char *report = format_text("%s", ""), *rest = NULL;
    for (char *name = strtok_r(names, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        int count = 0;
        for (int p = 0; p < base->n_parameters; p++) {
            if (matches(&base->parameters[p], name)) chosen[p] = true, count++;
        }
        if (count == 0) fail_input("--lora-modules: %s matches no module. This model has %s.", name, known);
        char *item = format_text("%s %d", name, count);
        append_to_list(&report, ", ", item);
        free(item);
    }
    if (!*report) fail_input("--lora-modules: expected names such as %s, found \"%s\".", known, list);
    say("LoRA modules matched: %s", report);
    free(known), free(names), free(report);
    return chosen;
}

void adapters_factor_shape(int64_t shape[2], const Parameter *matrix, int rank, bool is_a) {
    shape[0] = is_a ? matrix_count(matrix) * rank : matrix_out(matrix);
    shape[1] = is_a ? matrix_in(matrix) : matrix_count(matrix) * rank;
}

char *adapters_factor_name(const Parameter *matrix, bool is_a, bool is_wrapped_again) {
    const int module_length = (int)(strrchr(matrix->name, '.') - matrix->name);
    return format_text("%.*s%s.lora_%c.weight", module_length, matrix->name, is_wrapped_again ? ".base_layer" : "",
                       is_a ? 'A' : 'B');
}

static int add_factor(Adapters *adapters, const bool *chosen, int p, bool is_a) {
    const Parameter *matrix = &adapters->base->parameters[p];
    int *unit = &adapters->unit[matrix->unit];
    if (*unit < 0) {
        const UnitShape *base_unit = &adapters->base->units[matrix->unit];
        char *name = format_text("the adapters of %s", base_unit->name);
        *unit = table_add_unit(&adapters->table, name, base_unit->slot);
        free(name);
    }
    int64_t sizes[2];
    adapters_factor_shape(sizes, matrix, adapters->rank, is_a);
    const int shape[MAX_PARAMETER_DIMS] = {(int)sizes[0], (int)sizes[1]};
    char *name =
        adapters_factor_name(matrix, is_a, is_of_experts(matrix) && is_of_experts(matrix + 1) && chosen[p + 1]);
    int factor = table_add_parameter(&adapters->table, "", name, STORED_IN_UNIT, shape);
    free(name);
    adapters->module[factor] = p;
    return factor;
}

static int *none_of(int count) { return memset(allocate(count, sizeof(int)), 0xff, count * sizeof(int)); }

void adapters_declare(Adapters *adapters, ParameterTable *base, const LoraOptions *lora, uint32_t seed) {
    *adapters = (Adapters){base, .rank = lora->rank, .alpha = lora->alpha, .seed = seed};
    adapters->a = none_of(base->n_parameters);
    adapters->b = none_of(base->n_parameters);
    adapters->unit = none_of(base->n_units);
    adapters->module = none_of(2 * base->n_parameters);
    if (lora->rank == 0) return;

    bool *chosen = choose_modules(base, lora->modules);
    for (int p = 0; p < base->n_parameters; p++) {
        chosen[p] = chosen[p] && base->parameters[p].trains;
        table_freeze(base, p);
    }
    if (!memchr(chosen, true, base->n_parameters)) fail_input("--freeze leaves no module for LoRA to adapt.");
    for (int u = 0; u < base->n_units; u++) {
        for (int is_a = 1; is_a >= 0; is_a--) {
            for (int p = 0; p < base->n_parameters; p++) {
                if (!chosen[p] || base->parameters[p].unit != u) continue;
                (is_a ? adapters->a : adapters->b)[p] = add_factor(adapters, chosen, p, is_a);
            }
        }
    }
    free(chosen);
    say("LoRA: rank %d, alpha %g, %s trained parameters", adapters->rank, adapters->alpha,
        with_commas(adapters->table.total_elements).text);
}

int adapters_joined_width(const Adapters *adapters, int first, int count) {
    int width = 0;
    for (int p = first; p < first + count; p++) width += adapters->a[p] >= 0 ? adapters->rank : 0;
    return width;
}

Adapter adapters_join(const Adapters *adapters, int first, int count, floatX *weights, floatX *gradient) {
    Adapter joined = {.blocks = {.rank = adapters->rank, .scale = (float)(adapters->alpha / MAX(adapters->rank, 1))}};
    AdapterBlocks *blocks = &joined.blocks;
    blocks->experts = matrix_count(&adapters->base->parameters[first]);
    for (int p = first; p < first + count; p++) {
        int rows = matrix_out(&adapters->base->parameters[p]);
        if (adapters->a[p] >= 0 && blocks->n_blocks == 0) {
            size_t a = adapters->table.parameters[adapters->a[p]].offset;
            size_t b = adapters->table.parameters[adapters->b[p]].offset;
            joined.a = weights + a, joined.b = weights + b;
            if (gradient) joined.d_a = gradient + a, joined.d_b = gradient + b;
        }
        if (adapters->a[p] >= 0) {
            blocks->first_row[blocks->n_blocks] = blocks->out;
            blocks->rows[blocks->n_blocks++] = rows;
        }
        blocks->out += rows;
    }
    return joined;
}

static void read_fresh(float *out, const void *context, const Parameter *factor, Array array, Range range) {
    (void)array;
    const Adapters *adapters = context;
    int index = (int)(factor - adapters->table.parameters), module = adapters->module[index];
    float bound = adapters->a[module] == index ? 1 / sqrtf((float)factor->shape[1]) : 0;
    uint32_t key = random_bits(~adapters->seed, module);
    for (size_t i = 0; i < range.count; i++) out[i] = bound > 0 ? bound * random_signed_unit(key, range.first + i) : 0;
}

Source adapters_fresh(const Adapters *adapters) { return (Source){.read = read_fresh, .context = adapters}; }
