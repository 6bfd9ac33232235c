#include "lib/run/reference_pass.h"

#include <math.h>

#include "lib/run/pairs.h"

void reference_forget(Dataset *data) {
    data->reference_log_p = reallocate(data->reference_log_p, data->n_examples, sizeof *data->reference_log_p);
    for (int pair = 0; pair < data->n_examples; pair++) data->reference_log_p[pair] = (PairLogP){NAN, NAN};
}

static PairLogP *values_of(const DataLoader *loader, PackSpan span, int i) {
    return &loader->data->reference_log_p[loader->order[span.first + i]];
}

ReferencePass reference_pass_plan(DataLoader *loader, int n_steps) {
    lay_out_epoch(loader, 0);
    const int used = (int)MIN(loader->n_packs, (int64_t)n_steps * loader->options.batch);
    ReferencePass pass = {loader, .packs = allocate(used, sizeof(int))};
    for (int pack = 0; pack < used; pack++) {
        const PackSpan span = loader->packs[pack];
        bool is_known = true;
        for (int i = 0; i < span.count; i++) is_known = is_known && !isnan(values_of(loader, span, i)->chosen);
        if (!is_known) pass.packs[pass.n_packs++] = pack;
    }
    return pass;
}

int reference_pass_advance(ReferencePass *pass, Scorer scorer) {
    DataLoader *loader = pass->loader;
    const Topology *topology = &scorer.weights->trained->state.topology;
    const int *packs = pass->packs + pass->n_done, rank = topology_rank(topology);
    const int n_packs = MIN(topology_ranks(topology), pass->n_packs - pass->n_done);
    if (n_packs == 0) return 0;
    lay_out_epoch(loader, 0);
    dataloader_fill_from_epoch(scorer.pack, loader, rank < n_packs ? packs[rank] : -1);
    scorer.forward(scorer.model);
    Member *own = pack_members(scorer.pack, scorer.device_log_p);

    // The packs' members lie end to end. Each rank writes its own among zeros, so the sum over the ranks is exact.
    int n_members = 0, own_first = 0;
    for (int p = 0; p < n_packs; p++) {
        if (p == rank) own_first = n_members;
        n_members += 2 * loader->packs[packs[p]].count;
    }
    double *all = allocate(n_members, sizeof *all);
    for (int m = 0; m < 2 * scorer.pack->n_pairs; m++) all[own_first + m] = own[m].log_p;
    fsdp_sum(scorer.weights->trained, all, n_members);
    for (int p = 0, m = 0; p < n_packs; p++) {
        const PackSpan span = loader->packs[packs[p]];
        for (int i = 0; i < span.count; i++, m += 2) {
            if (!isfinite(all[m] + all[m + 1])) {
                fail_run("the reference gives a log-probability that is not finite. Check its weights.");
            }
            *values_of(loader, span, i) = (PairLogP){all[m], all[m + 1]};
        }
    }
    free(own), free(all);
    pass->n_done += n_packs;
    pass->own_tokens += scorer.pack->n_tokens;
    return n_packs;
}
