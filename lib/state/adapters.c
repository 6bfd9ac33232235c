#include "lib/state/adapters.h"

#include <math.h>
#include <stdlib.h>

#include "lib/ranks/ranks.h"

#define WEIGHT_SUFFIX ".weight"

// "layers.0.mlp.up_proj", to be freed.
static char *module_name(const Parameter *matrix) {
    return format_text("%.*s", (int)(strlen(matrix->name) - strlen(WEIGHT_SUFFIX)), matrix->name);
}

// PEFT's rule: the name is the module's whole name, or its end from a dot on.
static bool matches(const Parameter *matrix, const char *name) {
    if (!matrix->is_adaptable) return false;
    char *whole = format_text(".%s", matrix->name), *end = format_text(".%s" WEIGHT_SUFFIX, name);
    bool found = strlen(end) <= strlen(whole) && strcmp(whole + strlen(whole) - strlen(end), end) == 0;
    free(whole), free(end);
    return found;
}

static void append_to_list(char **list, const char *separator, const char *item) {
    char *longer = format_text("%s%s%s", *list, **list ? separator : "", item);
    free(*list);
    *list = longer;
}

char *adapters_module_list(const ParameterTable *base, const bool *chosen) {
    char *list = format_text("%s", "");
    for (int p = 0; p < base->n_parameters; p++) {
        if (!chosen[p]) continue;
        char *name = module_name(&base->parameters[p]);
        const char *last_name = strrchr(name, '.') + 1;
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

static int add_factor(Adapters *adapters, int p, bool is_a) {
    const Parameter *matrix = &adapters->base->parameters[p];
    int *unit = &adapters->unit[matrix->unit];
    if (*unit < 0) {
        const UnitShape *base_unit = &adapters->base->units[matrix->unit];
        char *name = format_text("the adapters of %s", base_unit->name);
        *unit = table_add_unit(&adapters->table, name, base_unit->slot);
        free(name);
    }
    const int shape[MAX_PARAMETER_DIMS] = {is_a ? adapters->rank : (int)matrix->shape[0],
                                           is_a ? (int)matrix->shape[1] : adapters->rank};
    char *module = module_name(matrix);
    int factor = table_add_parameter(&adapters->table, module, is_a ? ".lora_A.weight" : ".lora_B.weight",
                                     STORED_IN_UNIT, shape);
    free(module);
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
                (is_a ? adapters->a : adapters->b)[p] = add_factor(adapters, p, is_a);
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
    for (int p = first; p < first + count; p++) {
        int rows = (int)adapters->base->parameters[p].shape[0];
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
