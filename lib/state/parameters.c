#include "lib/state/parameters.h"

#include "lib/base/error.h"

#define VECTOR_ALIGNMENT 64

int table_add_unit(ParameterTable *table, const char *name, int slot) {
    table->units = reallocate(table->units, table->n_units + 1, sizeof(UnitShape));
    UnitShape *unit = &table->units[table->n_units];
    *unit =
        (UnitShape){.name = format_text("%s", name), .slot = slot, .uses = 1, .first_cast_group = table->n_cast_groups};
    unit->frozen_part = -1;
    if (table->n_units > 0) unit->first_index = unit[-1].first_index + unit[-1].elements;
    return table->n_units++;
}

int table_add_parameter(ParameterTable *table, const char *prefix, const char *name, Storage storage,
                        const int shape[MAX_PARAMETER_DIMS]) {
    Parameter parameter = {
        .name = format_text("%s%s", prefix, name), .elements = 1, .storage = storage, .trains = true, .cast_group = -1};
    parameter.stack = table->n_parameters, parameter.joined_offset = -1;
    for (int d = 0; d < MAX_PARAMETER_DIMS && shape[d] > 0; d++) {
        parameter.shape[parameter.n_dims++] = shape[d];
        parameter.elements *= shape[d];
    }
    if (storage == STORED_IN_UNIT) {
        parameter.unit = table->n_units - 1;
        parameter.offset = table->units[parameter.unit].elements;
        table->units[parameter.unit].elements += parameter.elements;
        table->units[parameter.unit].n_trained++;
    } else {
        table->n_trained_vectors++;
        parameter.offset = table->vector_elements;
        table->vector_elements += ROUND_UP(parameter.elements, VECTOR_ALIGNMENT);
    }
    table->total_elements += parameter.elements;
    table->parameters = reallocate(table->parameters, table->n_parameters + 1, sizeof(Parameter));
    table->parameters[table->n_parameters] = parameter;
    return table->n_parameters++;
}

void table_freeze(ParameterTable *table, int parameter) {
    Parameter *frozen = &table->parameters[parameter];
    if (frozen->trains) *(is_in_unit(frozen) ? &table->units[frozen->unit].n_trained : &table->n_trained_vectors) -= 1;
    frozen->trains = false;
}

void table_cast_matrix(ParameterTable *table, bool joins_group) {
    Parameter *matrix = &table->parameters[table->n_parameters - 1];
    if (!joins_group) {
        table->cast_groups = reallocate(table->cast_groups, table->n_cast_groups + 1, sizeof(CastGroup));
        table->cast_groups[table->n_cast_groups++] = (CastGroup){
            matrix->offset, 0, matrix_in(matrix), table->cast_rows, table->cast_columns, is_of_experts(matrix)};
        if (!is_of_experts(matrix)) table->cast_columns += matrix_in(matrix);
        table->units[matrix->unit].n_cast_groups++;
    }
    matrix->cast_group = table->n_cast_groups - 1;
    table->cast_groups[matrix->cast_group].elements += matrix->elements;
    table->cast_rows += (size_t)matrix_count(matrix) * matrix_out(matrix);
}

size_t table_plain_elements(const ParameterTable *table, int unit) {
    const UnitShape *shape = &table->units[unit];
    return shape->n_cast_groups > 0 ? table->cast_groups[shape->first_cast_group].offset : shape->elements;
}
