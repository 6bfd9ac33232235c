// The gated delta rule, token by token. S is (key dimension, value dimension).
#include "kernels/cpu/common.h"

// One value head of one example, in fp32.
typedef struct {
    int n, length;
    float *q, *k, *v;       // (length, n)
    const float *beta, *g;  // one value every gate_stride
    size_t gate_stride;
} Head;

typedef struct {
    float *q, *k, *v;  // (length, n); q and k +=
    float *b, *g;      // one value every gate_stride
} HeadGradients;

static Head load_head(const floatX *qkv, const float *beta, const float *g, DeltaShape shape, Example example, int h) {
    int n = shape.head_size, width = delta_qkv_width(shape), keys = delta_key_width(shape);
    int key_column = h / (shape.value_heads / shape.key_heads) * n;
    size_t first_gate = (size_t)example.start * shape.value_heads + h;
    return (Head){n,
                  example.length,
                  load_columns(qkv, width, example, key_column, n),
                  load_columns(qkv, width, example, keys + key_column, n),
                  load_columns(qkv, width, example, 2 * keys + h * n, n),
                  beta + first_gate,
                  g + first_gate,
                  shape.value_heads};
}

static void free_head(Head *head) { free(head->q), free(head->k), free(head->v); }

// out (n) = S^T x
static void read_state(float *out, const float *S, const float *x, int n) {
    memset(out, 0, n * sizeof *out);
    for (size_t i = 0; i < (size_t)n; i++) add_scaled(out, x[i], S + i * n, n);
}

// The state after token t from the one before, which `after` may be. error (n) = v - (exp(g) S)^T k.
static void advance(float *after, float *error, const float *before, const Head *head, size_t t) {
    int n = head->n;
    const float *k = head->k + t * n, *v = head->v + t * n;
    float decay = expf(head->g[t * head->gate_stride]), beta = head->beta[t * head->gate_stride];
    read_state(error, before, k, n);
    for (int j = 0; j < n; j++) error[j] = v[j] - decay * error[j];
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < n; j++) after[i * n + j] = decay * before[i * n + j] + k[i] * beta * error[j];
    }
}

void delta_rule_forward(floatX *out, void *saved, void *scratch, const floatX *qkv, const float *beta, const float *g,
                        DeltaShape shape, const PackLayout *pack) {
    (void)saved, (void)scratch;
    CPU_OP("delta_rule_forward");
    int n = shape.head_size, out_width = delta_value_width(shape);
    READS(qkv, (size_t)pack->rows * delta_qkv_width(shape));
    READS(beta, (size_t)pack->rows * shape.value_heads);
    READS(g, (size_t)pack->rows * shape.value_heads);
    WRITES(out, (size_t)pack->rows * out_width);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int e = 0; e < pack->n_examples; e++) {
        for (int h = 0; h < shape.value_heads; h++) {
            Example example = pack->examples[e];
            Head head = load_head(qkv, beta, g, shape, example, h);
            float *S = allocate((size_t)n * n, sizeof *S), error[n], o[n];
            for (size_t t = 0; t < (size_t)example.length; t++) {
                advance(S, error, S, &head, t);
                read_state(o, S, head.q + t * n, n);
                for (int j = 0; j < n; j++) o[j] /= sqrtf((float)n);
                store_floats(out + (example.start + t) * out_width + (size_t)h * n, o, n);
            }
            free(S);
            free_head(&head);
        }
    }
}

// dS holds the gradient of the state after token t on entry, and that of the state before it on return.
static void token_backward(const HeadGradients *d, float *dS, const float *d_out, const float *before,
                           const float *after, const float *error, const Head *head, size_t t) {
    int n = head->n;
    const float *q = head->q + t * n, *k = head->k + t * n;
    float decay = expf(head->g[t * head->gate_stride]), beta = head->beta[t * head->gate_stride];
    float scale = 1 / sqrtf((float)n), *d_v = d->v + t * n;
    for (size_t i = 0; i < (size_t)n; i++) {
        d->q[t * n + i] += scale * dot(after + i * n, d_out, n);
        add_scaled(dS + i * n, scale * q[i], d_out, n);
    }
    read_state(d_v, dS, k, n);
    for (int j = 0; j < n; j++) d_v[j] *= beta;
    d->b[t * head->gate_stride] = (1 - beta) * dot(d_v, error, n);
    double d_g = 0;
    for (size_t i = 0; i < (size_t)n; i++) {
        float *dS_row = dS + i * n;
        d->k[t * n + i] += beta * dot(dS_row, error, n) - decay * dot(before + i * n, d_v, n);
        for (int j = 0; j < n; j++) dS_row[j] = decay * (dS_row[j] - k[i] * d_v[j]);
        d_g += dot(dS_row, before + i * n, n);
    }
    d->g[t * head->gate_stride] = (float)d_g;
}

// Keeps the state at each tile's start, then rebuilds one tile's states at a time, last tile first.
static void head_backward(const HeadGradients *d, const float *d_out, const Head *head) {
    size_t n = head->n, size = n * n, tiles = CEIL_DIV(head->length, TILE_ROWS);
    float *starts = allocate(tiles * size, sizeof(float)), *dS = allocate(size, sizeof(float));
    float *states = allocate((MIN(head->length, TILE_ROWS) + 1) * size, sizeof(float));
    float *errors = allocate(TILE_ROWS * n, sizeof(float));
    for (size_t t = 0; t < (tiles - 1) * TILE_ROWS; t++) {
        float *next_start = starts + (t / TILE_ROWS + 1) * size;
        advance(next_start, errors, t % TILE_ROWS == 0 ? next_start - size : next_start, head, t);
    }
    for (size_t tile = tiles; tile-- > 0;) {
        size_t first = tile * TILE_ROWS, count = MIN(TILE_ROWS, head->length - first);
        memcpy(states, starts + tile * size, size * sizeof(float));
        for (size_t i = 0; i < count; i++) {
            advance(states + (i + 1) * size, errors + i * n, states + i * size, head, first + i);
        }
        for (size_t i = count; i-- > 0;) {
            const float *before = states + i * size;
            token_backward(d, dS, d_out + (first + i) * n, before, before + size, errors + i * n, head, first + i);
        }
    }
    free(starts), free(dS), free(states), free(errors);
}

void delta_rule_backward(floatX *d_qkv, float *d_b, float *d_g, void *scratch, const floatX *d_out, const void *saved,
                         const floatX *qkv, const float *beta, const float *g, DeltaShape shape,
                         const PackLayout *pack) {
    (void)saved, (void)scratch;
    CPU_OP("delta_rule_backward");
    int n = shape.head_size, width = delta_qkv_width(shape), keys = delta_key_width(shape);
    int group = shape.value_heads / shape.key_heads;
    size_t gates = (size_t)pack->rows * shape.value_heads;
    READS(d_out, gates * n);
    READS(qkv, (size_t)pack->rows * width);
    READS(beta, gates);
    READS(g, gates);
    WRITES(d_qkv, (size_t)pack->rows * width);
    WRITES(d_b, gates);
    WRITES(d_g, gates);
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int e = 0; e < pack->n_examples; e++) {
        for (int key_head = 0; key_head < shape.key_heads; key_head++) {
            Example example = pack->examples[e];
            size_t size = (size_t)example.length * n;
            float *d_q = allocate(3 * size, sizeof *d_q), *d_k = d_q + size, *d_v = d_k + size;
            for (int h = key_head * group; h < (key_head + 1) * group; h++) {
                size_t first_gate = (size_t)example.start * shape.value_heads + h;
                HeadGradients d = {d_q, d_k, d_v, d_b + first_gate, d_g + first_gate};
                Head head = load_head(qkv, beta, g, shape, example, h);
                float *d_o = load_columns(d_out, delta_value_width(shape), example, h * n, n);
                head_backward(&d, d_o, &head);
                store_columns(d_qkv, width, example, 2 * keys + h * n, n, d_v);
                free(d_o);
                free_head(&head);
            }
            store_columns(d_qkv, width, example, key_head * n, n, d_q);
            store_columns(d_qkv, width, example, keys + key_head * n, n, d_k);
            free(d_q);
        }
    }
}

const char *delta_rule_requirement(DeltaShape shape) { return shape.head_size % 8 ? "a multiple of 8" : NULL; }
