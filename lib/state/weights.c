#include "lib/state/weights.h"

void weights_choose_trained(Weights *weights, const LoraOptions *lora, uint32_t seed) {
    adapters_declare(&weights->adapters, &weights->table, lora, seed);
    weights->trained = lora->rank > 0 ? &weights->of_adapters : &weights->of_model;
}

void weights_lay_out(Weights *weights, Arena *arena, Topology topology, bool accumulates) {
    fsdp_lay_out(&weights->of_model, arena, &weights->table, topology, accumulates);
    fsdp_lay_out(&weights->of_adapters, arena, &weights->adapters.table, topology, accumulates);
}

void weights_start(Weights *weights) {
    fsdp_start(&weights->of_model);
    fsdp_start(&weights->of_adapters);
}

void unit_prefetch(Weights *weights, int unit) {
    fsdp_prefetch(&weights->of_model, unit);
    if (weights->adapters.unit[unit] >= 0) fsdp_prefetch(&weights->of_adapters, weights->adapters.unit[unit]);
}

Unit unit_acquire(Weights *weights, int unit, bool with_gradient) {
    Unit whole = {.index = unit, .weights = fsdp_acquire(&weights->of_model, unit)};
    if (with_gradient && weights->table.units[unit].n_trained) whole.gradient = fsdp_gradient(&weights->of_model, unit);
    const int adapters = weights->adapters.unit[unit];
    if (adapters < 0) return whole;
    whole.adapters = fsdp_acquire(&weights->of_adapters, adapters).plain;
    if (with_gradient) whole.adapter_gradient = fsdp_gradient(&weights->of_adapters, adapters);
    return whole;
}

void unit_release(Weights *weights, const Unit *unit) {
    fsdp_release(&weights->of_model, unit->index);
    if (unit->gradient) fsdp_reduce(&weights->of_model, unit->index);
    const int adapters = weights->adapters.unit[unit->index];
    if (unit->adapters) fsdp_release(&weights->of_adapters, adapters);
    if (unit->adapter_gradient) fsdp_reduce(&weights->of_adapters, adapters);
}

Linear unit_linear(const Weights *weights, const Unit *unit, int first, int count) {
    const Parameter *matrix = &weights->table.parameters[first];
    const int in = (int)matrix->shape[1];
    int out = 0;
    for (int i = 0; i < count; i++) out += (int)matrix[i].shape[0];

    Linear linear = {.weight = {out, in}};
    linear.gradient = plain_tensor(unit->gradient ? unit->gradient + matrix->offset : NULL, out, in);
    linear.adapter = adapters_join(&weights->adapters, first, count, unit->adapters, unit->adapter_gradient);
    linear.adapter.block_diagonal = weights->block_diagonal;
    if (matrix->cast_group < 0) {
        linear.weight = plain_tensor(unit->weights.plain + matrix->offset, out, in);
        return linear;
    }
    float *scale = &weights->of_model.state.fp8_scales[matrix->cast_group].value;
    linear.format = FORMAT_E4M3;
    linear.weight.by_rows = operand_in(linear.format, unit->weights.bytes + matrix->offset, scale);
    linear.weight.by_columns = operand_in(linear.format, weights->by_columns, scale);
    linear.weight.ready = FORM_BY_ROWS;
    return linear;
}

Vector weights_vector(const Weights *weights, int parameter) {
    const Vectors *vectors = &weights->of_model.state.vectors;
    const Parameter *vector = &weights->table.parameters[parameter];
    return (Vector){vectors->weight + vector->offset, vector->trains ? vectors->gradient + vector->offset : NULL};
}
