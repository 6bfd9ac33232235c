#include "lib/state/optimizer.h"

#include <math.h>

#include "lib/base/error.h"
#include "lib/state/cast_weights.h"

static int warmup_steps(Amount warmup, int n_steps) {
    if (warmup.number < 0) warmup = (Amount){3, true};
    return warmup.is_percent ? round_up_share(warmup.number / 100, n_steps) : (int)warmup.number;
}

double learning_rate(const OptimizerOptions *options, int step, int n_steps) {
    int warmup = warmup_steps(options->warmup, n_steps);
    if (step <= warmup) return options->lr * step / warmup;
    double progress = (double)(step - 1 - warmup) / (n_steps - warmup);
    switch (options->schedule) {
        case SCHEDULE_LINEAR: return options->lr * (1 - progress);
        case SCHEDULE_COSINE: return options->lr * (1 + cos(M_PI * progress)) / 2;
        default: return options->lr;
    }
}

// Elements [first, end) of a share, which have one maximum or none.
static void update_run(Fsdp *fsdp, int unit, size_t first, size_t end, float *maximum, AdamStep step) {
    const Share *share = &fsdp->state.shares[unit];
    while (first < end) {
        const Piece piece = fsdp_acquire_piece(fsdp, unit, first, end - first);
        const Noise noise = {random_bits(fsdp->step_key, 0), share->first_index + first};
        adamw(share->weight + first, maximum, piece.moments.low_bits, piece.moments.m, piece.moments.v,
              share->gradient + first, piece.count, step, noise, piece.stream);
        fsdp_release_piece(fsdp, unit, &piece);
        first += piece.count;
    }
}

void optimizer_update(Fsdp *fsdp, const OptimizerOptions *options, double lr, double gradient_norm, int update) {
    AdamStep step = {
        .gradient_scale = options->clip > 0 ? (float)fmin(1, options->clip / (gradient_norm + 1e-6)) : 1,
        .one_minus_beta1 = (float)(1 - options->beta1),
        .one_minus_beta2 = (float)(1 - options->beta2),
        .eps = (float)options->eps,
        .step_size = (float)(lr / (1 - pow(options->beta1, update))),
        .second_correction = (float)(1 / (1 - pow(options->beta2, update))),
    };
    const Vectors *vectors = &fsdp->state.vectors;
    if (vectors->gradient) adamw_fp32(vectors->weight, vectors->m, vectors->v, vectors->gradient, vectors->size, step);

    // In the forward pass's order, so the next step's first gathers overlap the later units' updates.
    step.decay = (float)(lr * options->weight_decay);
    cast_clear_maxima(&fsdp->state);
    fsdp_begin_update(fsdp);
    for (int u = 0; u < fsdp->state.table->n_units; u++) {
        const Share *share = &fsdp->state.shares[u];
        if (!share->gradient) continue;
        float *maximum;
        for (size_t first = 0, count; first < share->count; first += count) {
            count = share_next_run(&maximum, &fsdp->state, u, first);
            update_run(fsdp, u, first, first + count, maximum, step);
        }
        fsdp_weights_updated(fsdp, u);
    }
}
