// The router of a mixture of experts, and the moves between tokens and sorted rows.
#include "kernels/cpu/common.h"
#include "kernels/experts.h"

static size_t choices_in(const Routing *routing) { return (size_t)routing->tokens * routing->shape.chosen; }

// One token's. A NaN counts as the lowest logit, so that the choices are k different experts whatever happens.
static void choose(int *choices, const float *logits, RouterShape shape) {
    bool taken[MAX_EXPERTS] = {false};
    for (int j = 0; j < shape.chosen; j++) {
        int best = 0;
        for (int e = 1; e < shape.experts; e++) {
            if (taken[best] || (!taken[e] && fmaxf(logits[e], -INFINITY) > fmaxf(logits[best], -INFINITY))) best = e;
        }
        taken[best] = true;
        choices[j] = best;
    }
}

static void softmax(float *x, int n, float largest) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += x[i] = expf(x[i] - largest);
    for (int i = 0; i < n; i++) x[i] /= sum;
}

static void sort_by_expert(const Routing *routing, const float *probabilities) {
    const int E = routing->shape.experts, k = routing->shape.chosen;
    int *next_row = allocate(E, sizeof *next_row);
    memset(routing->counts, 0, E * sizeof(int));
    for (size_t i = 0; i < choices_in(routing); i++) {
        if (routing->choices[i] >= 0) routing->counts[routing->choices[i]]++;
    }
    routing->first_row[0] = 0;
    for (int e = 0; e < E; e++) {
        next_row[e] = routing->first_row[e];
        routing->first_row[e + 1] = next_row[e] + ROUND_UP(routing->counts[e], EXPERT_ROW_MULTIPLE);
    }
    memset(routing->row_weights, 0, sorted_rows(routing->shape, routing->tokens) * sizeof(float));
    for (size_t t = 0; t < (size_t)routing->tokens; t++) {
        const int *choices = routing->choices + t * k;
        int *rows = routing->rows + t * k;
        float sum = 0;
        for (int j = 0; j < k; j++) rows[j] = choices[j] < 0 ? -1 : next_row[choices[j]]++;
        for (int j = 0; j < k && rows[j] >= 0; j++) sum += probabilities[t * E + choices[j]];
        for (int j = 0; j < k && rows[j] >= 0; j++) {
            routing->row_weights[rows[j]] = probabilities[t * E + choices[j]] / (routing->shape.normalizes ? sum : 1);
        }
    }
    free(next_row);
}

// Row by row, so that a token's logits do not depend on its place in the pack.
void multiply_into_fp32(float *out, const floatX *a, const floatX *b, int m, int n, int k) {
    CPU_OP_ON(STREAM_COMPUTE, "router_logits", 2.0 * m * n * k);
    READS(a, (size_t)m * k);
    READS(b, (size_t)n * k);
    WRITES(out, (size_t)m * n);
    float *weights = allocate((size_t)n * k, sizeof *weights);
    load_floats(weights, b, (size_t)n * k);
#pragma omp parallel
    {
        float *row = allocate(k, sizeof *row);
#pragma omp for
        for (size_t i = 0; i < (size_t)m; i++) {
            load_floats(row, a + i * k, k);
            for (size_t j = 0; j < (size_t)n; j++) out[i * n + j] = dot(row, weights + j * k, k);
        }
        free(row);
    }
    free(weights);
}

void route_by_logits(const Routing *routing, float *probabilities, const float *bias, const int *marks) {
    CPU_OP("route");
    const size_t T = routing->tokens, E = routing->shape.experts, k = routing->shape.chosen;
    READS(bias, E);
    READS(marks, T);
    WRITES(probabilities, T * E);
    WRITES((char *)routing->choices, routing_bytes(routing->shape, routing->tokens));
#pragma omp parallel for
    for (size_t t = 0; t < T; t++) {
        float *logits = probabilities + t * E;
        int *choices = routing->choices + t * k;
        if (marks[t] < 0) {
            memset(logits, 0, E * sizeof *logits);
            for (size_t j = 0; j < k; j++) choices[j] = -1;
            continue;
        }
        if (bias) add_scaled(logits, 1, bias, (int)E);
        choose(choices, logits, routing->shape);
        softmax(logits, (int)E, logits[choices[0]]);
    }
    sort_by_expert(routing, probabilities);
}

void add_expert_load(float *counts, float *probability_sums, const Routing *routing, const float *probabilities) {
    CPU_OP("add_expert_load");
    const size_t T = routing->tokens, E = routing->shape.experts;
    READS(routing->counts, E);
    READS(probabilities, probability_sums ? T * E : 0);
    WRITES(counts, E);
    WRITES(probability_sums, E);
    for (size_t e = 0; counts && e < E; e++) counts[e] += (float)routing->counts[e];
    for (size_t e = 0; probability_sums && e < E; e++) {
        double sum = 0;
        for (size_t t = 0; t < T; t++) sum += probabilities[t * E + e];
        probability_sums[e] += (float)sum;
    }
}

// Through p = softmax(logits), d_logit = p (d_p - p . d_p). Normalized weights are a softmax of their own, over the
// chosen logits alone.
static void token_backward(float *d_logits, const float *d_row_weights, int parts, const float *d_probability,
                           const float *p, const Routing *routing, size_t t) {
    const RouterShape shape = routing->shape;
    const int *choices = routing->choices + t * shape.chosen, *rows = routing->rows + t * shape.chosen;
    float along = 0;
    for (int j = 0; j < shape.chosen; j++) {
        float d_weight = 0;
        for (int part = 0; part < parts; part++) d_weight += d_row_weights[(size_t)rows[j] * parts + part];
        along += d_logits[choices[j]] = routing->row_weights[rows[j]] * d_weight;
    }
    if (shape.normalizes) {
        for (int j = 0; j < shape.chosen; j++) d_logits[choices[j]] -= routing->row_weights[rows[j]] * along;
    } else {
        add_scaled(d_logits, -along, p, shape.experts);
    }
    if (!d_probability) return;
    along = dot(p, d_probability, shape.experts);
    for (int e = 0; e < shape.experts; e++) d_logits[e] += p[e] * (d_probability[e] - along);
}

void route_backward(floatX *d_logits, const float *d_row_weights, int parts, const float *d_probability,
                    const float *probabilities, const Routing *routing) {
    CPU_OP("route_backward");
    const size_t T = routing->tokens, E = routing->shape.experts;
    const bool reads_probabilities = d_probability || !routing->shape.normalizes;
    READS((char *)routing->choices, routing_bytes(routing->shape, routing->tokens));
    READS(d_row_weights, (size_t)sorted_rows(routing->shape, routing->tokens) * parts);
    READS(d_probability, E);
    READS(probabilities, reads_probabilities ? T * E : 0);
    WRITES(d_logits, T * E);
#pragma omp parallel for
    for (size_t t = 0; t < T; t++) {
        float d[MAX_EXPERTS];
        memset(d, 0, E * sizeof *d);
        if (routing->choices[t * routing->shape.chosen] >= 0) {
            token_backward(d, d_row_weights, parts, d_probability, reads_probabilities ? probabilities + t * E : NULL,
                           routing, t);
        }
        store_floats(d_logits + t * E, d, E);
    }
}

static void copy_rows(void *sorted, const void *x, size_t row_bytes, const Routing *routing) {
    READS((const char *)x, routing->tokens * row_bytes);
    WRITES((char *)sorted, sorted_rows(routing->shape, routing->tokens) * row_bytes);
    memset(sorted, 0, routing->first_row[routing->shape.experts] * row_bytes);
    for (size_t i = 0; i < choices_in(routing); i++) {
        const char *from = (const char *)x + i / routing->shape.chosen * row_bytes;
        if (routing->rows[i] >= 0) memcpy((char *)sorted + routing->rows[i] * row_bytes, from, row_bytes);
    }
}

void copy_to_experts(Tensor *sorted, const Tensor *x, unsigned forms, const Routing *routing) {
    CPU_OP("copy_to_experts");
    if (forms & ~x->ready) fail_run("the experts read a form that no op has written. This is a bug in train_qwen.");
    READS(routing->rows, choices_in(routing));
    if (forms & FORM_PLAIN) copy_rows(sorted->plain, x->plain, x->columns * sizeof(floatX), routing);
    if (forms & FORM_BY_ROWS) {
        copy_rows(sorted->by_rows.data, x->by_rows.data, x->columns, routing);
        copy_rows(sorted->by_rows.scales, x->by_rows.scales, sizeof(float), routing);
    }
    sorted->ready = forms;
}

void sum_from_experts(Tensor *out, const floatX *sorted, const Routing *routing, bool accumulate) {
    CPU_OP("sum_from_experts");
    const size_t width = out->columns, k = routing->shape.chosen;
    READS(routing->rows, choices_in(routing));
    READS(sorted, sorted_rows(routing->shape, routing->tokens) * width);
    WRITES(out->plain, routing->tokens * width);
#pragma omp parallel for
    for (size_t t = 0; t < (size_t)routing->tokens; t++) {
        const int *rows = routing->rows + t * k;
        for (size_t i = 0; i < width; i++) {
            float sum = accumulate ? to_float(out->plain[t * width + i]) : 0;
            for (size_t j = 0; j < k && rows[j] >= 0; j++) sum += to_float(sorted[rows[j] * width + i]);
            out->plain[t * width + i] = to_floatX(sum);
        }
    }
    out->ready = FORM_PLAIN;
}
