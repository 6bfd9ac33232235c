// The preference objectives at the edges. test/model/test_preferences.py has their ordinary values.
#include <math.h>

#include "lib/run/objective.h"
#include "test/check.h"

static void losses_and_weights_stay_finite(void) {
    const double sums[] = {1e-6, 0, -1e-300, -1, -1e4, -1e7};  // rounding can leave one above 0
    for (int kind = OBJECTIVE_DPO; kind <= OBJECTIVE_ORPO; kind++) {
        const Objective objective = {kind, 1, 0.5, 0};
        for (int c = 0; c < COUNT_OF(sums); c++) {
            for (int r = 0; r < COUNT_OF(sums); r++) {
                const PairLoss pair = pair_loss(&objective, (Member){sums[c], -1, 1}, (Member){sums[r], -1, 1});
                CHECK(isfinite(pair.loss) && isfinite(pair.reward_margin));
                CHECK(isfinite((float)pair.d_chosen) && isfinite((float)pair.d_rejected));
            }
        }
    }
}

static void a_huge_gap_costs_its_size_or_nothing(void) {
    const Objective dpo = {OBJECTIVE_DPO, 1, 0, 0};
    const Member likely = {0, 0, 1}, unlikely = {-1e4, 0, 1};
    const PairLoss wrong = pair_loss(&dpo, unlikely, likely), right = pair_loss(&dpo, likely, unlikely);
    CHECK(wrong.loss == 1e4 && wrong.d_chosen == -1 && wrong.d_rejected == 1);
    CHECK(right.loss == 0 && right.d_chosen == 0 && right.d_rejected == 0);
}

int main(void) {
    RUN(losses_and_weights_stay_finite);
    RUN(a_huge_gap_costs_its_size_or_nothing);
    return tests_exit_status();
}
