#include "kernels/experts.h"

// Each array starts at a multiple of 16 bytes.
static size_t choice_words(RouterShape shape, int tokens) { return ROUND_UP((size_t)tokens * shape.chosen, 4); }
static size_t expert_words(RouterShape shape) { return ROUND_UP((size_t)shape.experts + 1, 4); }

size_t routing_bytes(RouterShape shape, int max_tokens) {
    return (2 * choice_words(shape, max_tokens) + 2 * expert_words(shape) + sorted_rows(shape, max_tokens)) * 4;
}

Routing routing_in(void *memory, RouterShape shape, int tokens) {
    Routing routing = {.shape = shape, .tokens = tokens, .choices = memory};
    routing.rows = routing.choices + choice_words(shape, tokens);
    routing.counts = routing.rows + choice_words(shape, tokens);
    routing.first_row = routing.counts + expert_words(shape);
    routing.row_weights = (float *)(routing.first_row + expert_words(shape));
    return routing;
}

void route(const Routing *routing, float *probabilities, const floatX *x, const floatX *router, const float *bias,
           const int *marks, int width) {
    multiply_into_fp32(probabilities, x, router, routing->tokens, routing->shape.experts, width);
    route_by_logits(routing, probabilities, bias, marks);
}
