#include "lib/run/pairs.h"

Member *pack_members(const Pack *pack, const float *device_log_p) {
    float *log_p = allocate(pack->head_rows, sizeof *log_p);
    device_download(log_p, device_log_p, pack->head_rows * sizeof *log_p);
    Member *members = allocate(2 * (size_t)pack->n_pairs, sizeof *members);
    for (int example = 0, start = 0, m = 0; example < pack->n_examples; start += pack->lengths[example++]) {
        if (pack->is_padding[example]) continue;
        for (int row = start; row < start + pack->lengths[example]; row++) {
            if (pack->target_of_row[row] < 0) continue;
            members[m].log_p += log_p[pack->target_of_row[row]];
            members[m].targets++;
        }
        const PairLogP reference = pack->reference_log_p[m / 2];
        members[m].reference_log_p = m % 2 == 0 ? reference.chosen : reference.rejected;
        m++;
    }
    free(log_p);
    return members;
}

void pairs_judge(PairSums *sums, const Objective *objective, const Pack *pack, const float *device_log_p,
                 float *device_weights, int pairs_in_step) {
    Member *members = pack_members(pack, device_log_p);
    float *weights = allocate(pack->head_rows, sizeof *weights), *next = weights;
    for (int m = 0; m < 2 * pack->n_pairs; m += 2) {
        const Member chosen = members[m], rejected = members[m + 1];
        const PairLoss pair = pair_loss(objective, chosen, rejected);
        sums->pairs++;
        sums->loss += pair.loss;
        sums->wins += pair.reward_margin > 0;
        sums->reward_margin += pair.reward_margin;
        sums->chosen_log_p += chosen.log_p;
        sums->rejected_log_p += rejected.log_p;
        // The head differentiates -sum(weight * log_p).
        for (int i = 0; i < chosen.targets; i++) *next++ = (float)(-pair.d_chosen / pairs_in_step);
        for (int i = 0; i < rejected.targets; i++) *next++ = (float)(-pair.d_rejected / pairs_in_step);
    }
    if (device_weights) device_upload(device_weights, weights, pack->head_rows * sizeof *weights);
    free(members), free(weights);
}

double pairs_mean_loss(PairSums *sums, const Fsdp *fsdp) {
    double values[sizeof *sums / sizeof(double)];
    memcpy(values, sums, sizeof values);
    fsdp_sum(fsdp, values, COUNT_OF(values));
    memcpy(sums, values, sizeof values);
    return sums->loss / sums->pairs;
}
