#include "lib/run/objective.h"

#include <float.h>
#include <math.h>

// log(1 + exp(x)) and its derivative, for any x.
static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }
static double sigmoid(double x) { return exp(-softplus(-x)); }

// How much likelier the model finds a member than the reference does, as a logarithm.
static double gain(Member member) { return member.log_p - member.reference_log_p; }
static double mean_log_p(Member member) { return member.log_p / member.targets; }

static PairLoss dpo(const Objective *o, Member c, Member r) {
    const double reward_margin = o->beta * (gain(c) - gain(r)), push = o->beta * sigmoid(-reward_margin);
    return (PairLoss){softplus(-reward_margin), -push, push, reward_margin};
}

// DPO pushes the members apart for ever. IPO wants a gap of 1 / (2 beta) a token, and no more.
static PairLoss ipo(const Objective *o, Member c, Member r) {
    const double miss = gain(c) / c.targets - gain(r) / r.targets - 1 / (2 * o->beta);
    return (PairLoss){miss * miss, 2 * miss / c.targets, -2 * miss / r.targets, o->beta * (gain(c) - gain(r))};
}

static PairLoss simpo(const Objective *o, Member c, Member r) {
    const double reward_margin = o->beta * (mean_log_p(c) - mean_log_p(r));
    const double push = o->beta * sigmoid(o->margin - reward_margin);
    return (PairLoss){softplus(o->margin - reward_margin), -push / c.targets, push / r.targets, reward_margin};
}

// 1 - p, for p = exp(mean_log_p). The head computes in fp32, so a p that is nearer to 1 than this is only rounding.
static double doubt(Member member) {
    return -expm1(mean_log_p(member) > -FLT_EPSILON ? -FLT_EPSILON : mean_log_p(member));
}

// log(p / (1 - p)). Its derivative by mean_log_p is 1 / (1 - p).
static double log_odds(Member member) { return mean_log_p(member) - log(doubt(member)); }

static PairLoss orpo(const Objective *o, Member c, Member r) {
    const double gap = log_odds(c) - log_odds(r), push = o->beta * sigmoid(-gap);
    return (PairLoss){o->beta * softplus(-gap) - mean_log_p(c), (-push / doubt(c) - 1) / c.targets,
                      push / doubt(r) / r.targets, o->beta * (mean_log_p(c) - mean_log_p(r))};
}

PairLoss pair_loss(const Objective *objective, Member chosen, Member rejected) {
    PairLoss (*const objectives[])(const Objective *, Member, Member) = {
        [OBJECTIVE_DPO] = dpo, [OBJECTIVE_IPO] = ipo, [OBJECTIVE_SIMPO] = simpo, [OBJECTIVE_ORPO] = orpo};
    PairLoss result = objectives[objective->kind](objective, chosen, rejected);
    result.loss -= objective->sft_weight * mean_log_p(chosen);
    result.d_chosen -= objective->sft_weight / chosen.targets;
    return result;
}
