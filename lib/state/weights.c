#include "lib/state/weights.h"

#include "lib/state/cast_weights.h"
#include "lib/state/frozen_parts.h"

void weights_choose_trained(Weights *weights, const bool *frozen, const LoraOptions *lora, uint32_t seed) {
    for (int p = 0; p < weights->table.n_parameters; p++) {
        if (frozen[p]) table_freeze(&weights->table, p);
    }
    if (lora->rank == 0) table_split_off_frozen(&weights->table);
    adapters_declare(&weights->adapters, &weights->table, lora, seed);
    weights->trained = lora->rank > 0 ? &weights->of_adapters : &weights->of_model;
}

void weights_freeze_all(Weights *weights) {
    for (int p = 0; p < weights->table.n_parameters; p++) table_freeze(&weights->table, p);
    for (int p = 0; p < weights->adapters.table.n_parameters; p++) table_freeze(&weights->adapters.table, p);
}

bool weights_train(const Weights *weights, int parameter) {
    const int a = weights->adapters.a[parameter];
    return weights->table.parameters[parameter].trains || (a >= 0 && weights->adapters.table.parameters[a].trains);
}

UnitElements unit_elements(const Weights *weights, int unit, int chosen_experts) {
    const ParameterTable *table = &weights->table;
    UnitElements sum = {0, 0};
    for (const Parameter *p = table->parameters; p < table->parameters + table->n_parameters; p++) {
        if (!is_in_unit(p) || (p->unit != unit && p->unit != table->units[unit].frozen_part)) continue;
        const double elements = (double)matrix_out(p) * matrix_in(p) * (is_of_experts(p) ? chosen_experts : 1);
        sum.all += elements;
        sum.trained += p->trains ? elements : 0;
    }
    return sum;
}

void weights_lay_out(Weights *weights, Arena *arena, Topology topology, bool accumulates) {
    fsdp_lay_out(&weights->of_model, arena, &weights->table, topology, accumulates);
    fsdp_lay_out(&weights->of_adapters, arena, &weights->adapters.table, topology, accumulates);
    weights->joined = arena_take_floatx(arena, PART_SMALL, weights->table.joined_elements);
    weights->joined_gradient = arena_take_floatx(arena, PART_SMALL, weights->table.joined_elements);
}

// The largest that any stack of matrices needs. Experts have scales, and a B, each.
void weights_add_scratch(Weights *weights, ActivationTable *common) {
    const ParameterTable *table = &weights->table;
    size_t bytes = 0, scales = 0, diagonal = 0;
    for (int first = 0, end = 0; first < table->n_parameters; first = end) {
        const Parameter *matrix = &table->parameters[first];
        size_t elements = 0;
        for (; end < table->n_parameters && table->parameters[end].stack == first; end++) {
            elements += table->parameters[end].elements;
        }
        if (!is_in_unit(matrix)) continue;
        const size_t in = matrix_in(matrix);
        diagonal = MAX(diagonal, elements / in * adapters_joined_width(&weights->adapters, first, end - first));
        if (matrix->cast_group < 0) continue;
        bytes = MAX(bytes, elements);
        if (is_of_experts(matrix)) scales = MAX(scales, matrix_count(matrix) * in);
    }
    const BufferRow buffers[] = {
        {&weights->experts_scales, scales * sizeof(float), IN_BACKWARD, NEVER_KEPT},
        {&weights->block_diagonal, diagonal * common->arena->floatx_bytes, IN_LAYER, NEVER_KEPT},
        {&weights->by_columns, bytes, IN_BACKWARD, NEVER_KEPT},
    };
    activations_add_buffers(common, buffers, COUNT_OF(buffers));
}

void weights_start(Weights *weights) {
    fsdp_start(&weights->of_model);
    fsdp_start(&weights->of_adapters);
}

static int frozen_part_of(const Weights *weights, int unit) { return weights->table.units[unit].frozen_part; }

// Where a matrix of a unit, or of its frozen part, lies.
static UnitWeights weights_with(const Unit *unit, const Parameter *matrix) {
    return matrix->unit == unit->index ? unit->weights : unit->frozen_part;
}

static void join_stacks(const Weights *weights, const Unit *unit) {
    const Parameter *end = weights->table.parameters + weights->table.n_parameters;
    for (const Parameter *p = weights->table.parameters; p < end; p++) {
        if (p->joined_offset < 0 || (p->unit != unit->index && p->unit != frozen_part_of(weights, unit->index)))
            continue;
        device_copy(weights->joined + p->joined_offset, weights_with(unit, p).plain + p->offset,
                    p->elements * sizeof(floatX), STREAM_COMPUTE);
    }
}

static void take_joined_gradients(const Weights *weights, const Unit *unit) {
    const Parameter *end = weights->table.parameters + weights->table.n_parameters;
    for (const Parameter *p = weights->table.parameters; p < end; p++) {
        if (p->joined_offset < 0 || p->unit != unit->index) continue;
        device_copy(unit->gradient + p->offset, weights->joined_gradient + p->joined_offset,
                    p->elements * sizeof(floatX), STREAM_COMPUTE);
    }
}

void unit_prefetch(Weights *weights, int unit) {
    fsdp_prefetch(&weights->of_model, unit);
    if (frozen_part_of(weights, unit) >= 0) fsdp_prefetch(&weights->of_model, frozen_part_of(weights, unit));
    if (weights->adapters.unit[unit] >= 0) fsdp_prefetch(&weights->of_adapters, weights->adapters.unit[unit]);
}

void unit_prefetch_from_host(Weights *weights, int unit) {
    fsdp_prefetch_from_host(&weights->of_model,
                            frozen_part_of(weights, unit) >= 0 ? frozen_part_of(weights, unit) : unit);
}

Unit unit_acquire(Weights *weights, int unit, bool with_gradient) {
    Unit whole = {.index = unit, .weights = fsdp_acquire(&weights->of_model, unit)};
    if (frozen_part_of(weights, unit) >= 0) {
        whole.frozen_part = fsdp_acquire(&weights->of_model, frozen_part_of(weights, unit));
        join_stacks(weights, &whole);
    }
    if (with_gradient) fsdp_ready_for_backward(&weights->of_model);
    if (with_gradient && weights->table.units[unit].n_trained) whole.gradient = fsdp_gradient(&weights->of_model, unit);
    const int adapters = weights->adapters.unit[unit];
    if (adapters < 0) return whole;
    whole.adapters = fsdp_acquire(&weights->of_adapters, adapters).plain;
    if (with_gradient) whole.adapter_gradient = fsdp_gradient(&weights->of_adapters, adapters);
    return whole;
}

void unit_release(Weights *weights, const Unit *unit) {
    if (frozen_part_of(weights, unit->index) >= 0) {
        if (unit->gradient) take_joined_gradients(weights, unit);
        fsdp_release(&weights->of_model, frozen_part_of(weights, unit->index));
    }
    fsdp_release(&weights->of_model, unit->index);
    if (unit->gradient) fsdp_reduce(&weights->of_model, unit->index);
    const int adapters = weights->adapters.unit[unit->index];
    if (unit->adapters) fsdp_release(&weights->of_adapters, adapters);
    if (unit->adapter_gradient) fsdp_reduce(&weights->of_adapters, adapters);
}

Linear unit_linear(const Weights *weights, const Unit *unit, int first, int count) {
    const Parameter *matrix = &weights->table.parameters[first];
    const int in = matrix_in(matrix);
    int out = 0;
    for (int i = 0; i < count; i++) out += matrix_count(&matrix[i]) * matrix_out(&matrix[i]);

    Linear linear = {.weight = {.rows = out, .columns = in}};
    linear.experts.count = is_of_experts(matrix) ? matrix_count(matrix) : 0;
    if (matrix->joined_offset >= 0) {
        linear.weight = plain_tensor(weights->joined + matrix->joined_offset, out, in);
        linear.gradient =
            plain_tensor(unit->gradient ? weights->joined_gradient + matrix->joined_offset : NULL, out, in);
        return linear;
    }
    const UnitWeights whole = weights_with(unit, matrix);
    linear.gradient = plain_tensor(unit->gradient && matrix->trains ? unit->gradient + matrix->offset : NULL, out, in);
    linear.adapter = adapters_join(&weights->adapters, first, count, unit->adapters, unit->adapter_gradient);
    linear.adapter.block_diagonal = weights->block_diagonal;
    if (matrix->cast_group < 0) {
        linear.weight = plain_tensor(whole.plain + matrix->offset, out, in);
        return linear;
    }
    const State *state = &weights->of_model.state;
    const Operand by_rows = cast_group_operand(state, matrix->cast_group, whole.bytes);
    float *column_scales = by_rows.format == FORMAT_E4M3 ? by_rows.scales
                           : is_of_experts(matrix)
                               ? weights->experts_scales
                               : state->column_scales + weights->table.cast_groups[matrix->cast_group].first_column;
    for (int direction = 0; direction < COUNT_OF(linear.format); direction++) linear.format[direction] = by_rows.format;
    linear.weight.by_rows = by_rows;
    linear.weight.by_columns = operand_in(by_rows.format, weights->by_columns, column_scales);
    linear.weight.ready = FORM_BY_ROWS;
    return linear;
}

Vector weights_vector(const Weights *weights, int parameter) {
    const Vectors *vectors = &weights->of_model.state.vectors;
    const Parameter *vector = &weights->table.parameters[parameter];
    return (Vector){vectors->weight + vector->offset, vector->trains ? vectors->gradient + vector->offset : NULL};
}
