#include "lib/state/frozen_parts.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/error.h"

static bool is_mixed(const ParameterTable *table, int unit) {
    for (const Parameter *p = table->parameters; p < table->parameters + table->n_parameters; p++) {
        if (is_in_unit(p) && p->unit == unit && !p->trains) return table->units[unit].n_trained > 0;
    }
    return false;
}

static bool is_torn(const ParameterTable *table, int stack) {
    for (int p = stack; p < table->n_parameters && table->parameters[p].stack == stack; p++) {
        if (table->parameters[p].trains != table->parameters[stack].trains) return true;
    }
    return false;
}

// The torn stacks of a layer lie back to back in one buffer, which all layers share.
static void place_torn_stacks(ParameterTable *table) {
    size_t *used = allocate(table->n_units, sizeof *used);
    for (Parameter *p = table->parameters; p < table->parameters + table->n_parameters; p++) {
        if (!is_in_unit(p) || !is_torn(table, p->stack)) continue;
        if (p->cast_group >= 0) {
            fail_input(
                "--freeze: in 8 bits, %s is cast together with the other matrices that read its input, so all of them "
                "must train or none. Change the pattern, or train in bf16.",
                p->name);
        }
        p->joined_offset = (int64_t)used[p->unit];
        used[p->unit] += p->elements;
        table->joined_elements = MAX(table->joined_elements, used[p->unit]);
    }
    free(used);
}

// Declares the matrices of `unit` that train, or those that do not, once more in the newest unit of `fresh`.
static void declare_again(ParameterTable *fresh, Parameter *placed, const ParameterTable *table, int unit,
                          bool trains) {
    for (int p = 0; p < table->n_parameters; p++) {
        const Parameter *old = &table->parameters[p];
        if (!is_in_unit(old) || old->unit != unit || old->trains != trains) continue;
        const int shape[MAX_PARAMETER_DIMS] = {(int)old->shape[0], (int)old->shape[1], (int)old->shape[2]};
        const int index = table_add_parameter(fresh, "", old->name, old->storage, shape);
        if (old->cast_group >= 0) table_cast_matrix(fresh, old->stack != p);
        if (!trains) table_freeze(fresh, index);
        const Parameter *made = &fresh->parameters[index];
        placed[p].unit = made->unit, placed[p].offset = made->offset, placed[p].cast_group = made->cast_group;
        free(made->name);
    }
}

void table_split_off_frozen(ParameterTable *table) {
    bool any_is_mixed = false;
    for (int u = 0; u < table->n_units; u++) any_is_mixed = any_is_mixed || is_mixed(table, u);
    if (!any_is_mixed) return;
    place_torn_stacks(table);
    const size_t bytes = table->n_parameters * sizeof(Parameter);
    Parameter *placed = memcpy(allocate(bytes, 1), table->parameters, bytes);
    ParameterTable fresh = {0};
    for (int u = 0; u < table->n_units; u++) {
        table_add_unit(&fresh, table->units[u].name, table->units[u].slot);
        fresh.units[u].uses = table->units[u].uses;
        fresh.units[u].is_looked_up = table->units[u].is_looked_up;
        declare_again(&fresh, placed, table, u, table->units[u].n_trained > 0);
    }
    for (int u = 0; u < table->n_units; u++) {
        if (is_mixed(table, u)) {
            char *name = format_text("the frozen part of %s", table->units[u].name);
            const int part = table_add_unit(&fresh, name, N_SLOTS / 2 + table->units[u].slot);
            fresh.units[u].frozen_part = part;
            declare_again(&fresh, placed, table, u, false);
            free(name);
        }
        free(table->units[u].name);
    }
    memcpy(table->parameters, placed, bytes);  // they keep their addresses, which the model's files hold
    free(placed), free(table->units), free(table->cast_groups), free(fresh.parameters);
    table->units = fresh.units, table->n_units = fresh.n_units;
    table->cast_groups = fresh.cast_groups, table->n_cast_groups = fresh.n_cast_groups;
    table->cast_columns = fresh.cast_columns;
}
