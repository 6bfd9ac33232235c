#include "lib/state/fsdp.h"
#include "test/check.h"

// One rank with one unit that each pack uses twice, as a tied embedding is. Returns the norm of a gradient of ones.
static double step_with_reductions(int reductions) {
    static ParameterTable table;
    static Fsdp fsdp;
    static Arena arena;
    const int shape[MAX_PARAMETER_DIMS] = {16, 16}, unit = table_add_unit(&table, "the embedding", 0);
    table_add_parameter(&table, "", "weight", STORED_IN_UNIT, shape);
    table.units[unit].uses = 2;
    const Topology alone = {.shard_ranks = 1, .replicas = 1};
    Arena counted = arena_for_counting(sizeof(floatX));
    fsdp_lay_out(&fsdp, &counted, &table, alone, true);
    arena = arena_allocate(&counted, NULL);
    fsdp_lay_out(&fsdp, &arena, &table, alone, true);
    fsdp_start(&fsdp);

    fsdp_begin_step(&fsdp, 0, 0, 2);
    for (int r = 0; r < reductions; r++) {
        floatX *gradient = fsdp_gradient(&fsdp, unit);
        for (size_t i = 0; i < table.units[unit].elements; i++) gradient[i] = to_floatX(1);
        fsdp_reduce(&fsdp, unit);
    }
    return fsdp_finish_step(&fsdp);
}

static void a_step_needs_a_reduction_for_each_pack_and_use(void) {
    CHECK_FAILS(step_with_reductions(3), 1, "the gradient of the embedding was reduced 3 times in a step, not 4.*");
    CHECK_FAILS(step_with_reductions(5), 1, "* 5 times in a step, not 4.*");
    CHECK(step_with_reductions(4) == 4 * 16);
}

int main(void) {
    RUN(a_step_needs_a_reduction_for_each_pack_and_use);
    return tests_exit_status();
}
