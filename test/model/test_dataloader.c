#include <math.h>

#include "dataloader.h"
#include "test/check.h"

static uint64_t n_draws;
static int draw(int bound) { return (int)(random_bits(2024, n_draws++) % bound); }

// Lengths of one of four kinds, random masks, and the example's number as its first token.
static Dataset random_dataset(int n_examples, int capacity) {
    Dataset data = dataset_synthetic(n_examples, capacity, capacity, 1, 0);
    int kind = draw(4);
    data.n_tokens = 0;
    for (int example = 0; example < n_examples; example++) {
        int any = 1 + draw(capacity), tiny = 1 + draw(MIN(capacity, 3));
        int length = kind == 0 ? any : kind == 1 ? tiny : kind == 2 ? (draw(4) ? tiny : any) : capacity + 1 - tiny;
        uint32_t *tokens = data.synthetic_tokens + data.n_tokens;
        for (int i = 0; i < length; i++) tokens[i] = (i ? draw(50) : example) | (draw(3) ? TOKEN_IS_TARGET : 0);
        data.tokens[example] = tokens;
        data.lengths[example] = length;
        data.n_tokens += length;
    }
    return data;
}

static void check_head_and_embedding_indices(const Pack *pack) {
    int n_targets = 0;
    for (int row = 0; row < pack->rows; row++) {
        CHECK(pack->target_of_row[row] == (pack->targets[row] < 0 ? -1 : n_targets));
        if (pack->targets[row] < 0) continue;
        CHECK(pack->row_of_target[n_targets] == row && pack->head_targets[n_targets] == pack->targets[row]);
        n_targets++;
    }
    CHECK(pack->n_supervised == n_targets && pack->head_rows == ROUND_UP(MAX(n_targets, 1), ROW_MULTIPLE));
    for (int i = n_targets; i < pack->head_rows; i++)
        CHECK(pack->row_of_target[i] == -1 && pack->head_targets[i] == -1);
    for (int i = 1; i < pack->rows; i++) {
        int a = pack->rows_by_token[i - 1], b = pack->rows_by_token[i];
        CHECK(MIN(a, b) >= 0 && MAX(a, b) < pack->rows);
        CHECK(pack->tokens[a] < pack->tokens[b] || (pack->tokens[a] == pack->tokens[b] && a < b));
    }
}

// Holds a pack against the data, counts its examples in `visits`, and returns its tiles.
static int check_pack(const Pack *pack, const DataLoader *loader, int *visits) {
    int row = 0, tiles = 0, n_tokens = 0, n_real = 0, longest = 0;
    for (int i = 0; i < pack->n_examples; i++) {
        int length = pack->lengths[i], example = pack->tokens[row];
        const uint32_t *stored = pack->is_padding[i] ? NULL : loader->data->tokens[example];
        CHECK(length > 0 && (!stored || length == loader->data->lengths[example]));
        for (int position = 0; position < length; position++, row++) {
            uint32_t next = stored && position + 1 < length ? stored[position + 1] : 0;
            CHECK(pack->tokens[row] == (stored ? (int)(stored[position] % TOKEN_IS_TARGET) : 0));
            CHECK(pack->targets[row] == (next >= TOKEN_IS_TARGET ? (int)(next - TOKEN_IS_TARGET) : -1));
            CHECK(pack->position_ids[row] == position);
        }
        tiles += CEIL_DIV(length, TILE_ROWS);
        if (!stored) continue;
        visits[example]++;
        n_real++;
        n_tokens += length;
        longest = MAX(longest, length);
    }
    int used_rows = loader->options.batching == BATCHING_PACKED ? n_tokens : n_real * longest;
    CHECK(row == pack->rows && n_tokens == pack->n_tokens && used_rows <= loader->options.capacity);
    CHECK(pack->rows == ROUND_UP(MAX(used_rows, 1), ROW_MULTIPLE));
    check_head_and_embedding_indices(pack);
    return tiles;
}

static void check_whole_run(const Dataset *data, LoaderOptions options) {
    DataLoader loader = dataloader_create(data, options);
    Pack pack = pack_create(loader.max_rows);
    int *visits = allocate(data->n_examples, sizeof *visits), max_rows = 0, max_tiles = 0, step = 0;
    for (int epoch = 0; epoch < options.epochs; epoch++) {
        int n_packs = 0, first_step = step;
        for (; step < loader.n_steps && dataloader_step(&loader, step).epoch == epoch; step++) {
            StepData totals = dataloader_step(&loader, step);
            CHECK(totals.n_packs > 0 && totals.first_pack == n_packs && n_packs == (step - first_step) * options.batch);
            n_packs += totals.n_packs;
            for (int index = 0; index <= options.batch; index++) {
                dataloader_fill(&pack, &loader, step, index);
                int tiles = check_pack(&pack, &loader, visits);
                CHECK((pack.n_tokens > 0) == (index < totals.n_packs));
                max_rows = MAX(max_rows, pack.rows);
                max_tiles = MAX(max_tiles, tiles);
                totals.tokens -= pack.n_tokens;
                totals.supervised -= pack.n_supervised;
            }
            CHECK(totals.tokens == 0 && totals.supervised == 0);
        }
        CHECK(epoch > 0 || n_packs == loader.packs_per_epoch);
        for (int example = 0; example < data->n_examples; example++) CHECK(visits[example] == epoch + 1);
    }
    CHECK(step == loader.n_steps && loader.run_tokens == options.epochs * data->n_tokens);
    CHECK(max_rows == loader.max_rows && max_tiles == loader.max_tiles);
    free(visits);
    pack_free(&pack);
    dataloader_free(&loader);
}

static void every_example_comes_whole_once_an_epoch(void) {
    const int capacities[] = {1, 2, 63, 128, 129, 500};
    for (int trial = 0; trial < 180; trial++) {
        LoaderOptions options = {capacities[trial % 6], 1, 1, -1, (Batching)(trial / 6 % 3), trial};
        options.batch += draw(8);
        options.epochs += draw(3);
        Dataset data = random_dataset(1 + draw(draw(2) ? 5 : 400), options.capacity);
        check_whole_run(&data, options);
        dataset_close(&data);
    }
}

static bool same_pack(const Pack *a, const Pack *b) {
    return a->rows == b->rows && memcmp(a->tokens, b->tokens, a->rows * sizeof(int)) == 0;
}

// One run goes forwards a pack at a time; the other, with --steps and larger steps, is asked at random, as on resuming.
static void packs_depend_on_neither_batch_nor_order_of_asking(void) {
    Dataset data = dataset_synthetic(60, 0, 4096, 1000, 3);
    DataLoader single = dataloader_create(&data, (LoaderOptions){4096, 1, 9, -1, BATCHING_PACKED, 7});
    DataLoader triple = dataloader_create(&data, (LoaderOptions){4096, 3, 1, 40, BATCHING_PACKED, 7});
    Pack a = pack_create(4096), b = pack_create(4096);
    CHECK(triple.n_steps == 40 && dataloader_step(&triple, 39).epoch == triple.n_epochs - 1);
    uint64_t tokens = 0;
    for (int step = 0, single_step = 0; step < triple.n_steps; step++) {
        for (int index = 0; index < dataloader_step(&triple, step).n_packs; index++) {
            dataloader_step(&triple, draw(triple.n_steps));
            dataloader_fill(&a, &triple, step, index);
            dataloader_fill(&b, &single, single_step++, 0);
            CHECK(same_pack(&a, &b));
            tokens += a.n_tokens;
        }
    }
    CHECK(tokens == triple.run_tokens);
    CHECK_FAILS(dataloader_step(&triple, 40), EXIT_RUN_FAILED, "no step 40 in a run of 40");
    pack_free(&a);
    pack_free(&b);
    dataloader_free(&single);
    dataloader_free(&triple);
    dataset_close(&data);
}

enum { N_CHATS = 20000 };

static DataLoader load_chats(Dataset *data, Batching batching, uint32_t seed) {
    *data = dataset_synthetic(N_CHATS, 0, 8192, 1000, 5);
    return dataloader_create(data, (LoaderOptions){8192, 8, 2, -1, batching, seed});
}

static void free_both(DataLoader *loader, Dataset *data) {
    dataloader_free(loader);
    dataset_close(data);
}

static void packs_are_full(void) {
    for (int seed = 0; seed < 10; seed++) {
        Dataset data = dataset_synthetic(N_CHATS, 0, 8192, 1000, seed);
        DataLoader loader = dataloader_create(&data, (LoaderOptions){8192, 1, 1, -1, BATCHING_PACKED, seed});
        CHECK(loader.fill >= 0.995 && fabs(loader.fill * loader.n_steps * 8192 - (double)data.n_tokens) < 1);
        free_both(&loader, &data);
    }
}

// How many examples follow the same example in both orders: about one, if they are unrelated.
static int shared_neighbours(const int *a, const int *b) {
    static int follower[N_CHATS];
    int count = 0;
    for (int i = 0; i < N_CHATS; i++) follower[a[i]] = a[(i + 1) % N_CHATS];
    for (int i = 1; i < N_CHATS; i++) count += follower[b[i - 1]] == b[i];
    return count;
}

static void each_epoch_and_seed_has_its_own_order(void) {
    Dataset data[2];
    DataLoader a = load_chats(&data[0], BATCHING_PACKED, 0), b = load_chats(&data[1], BATCHING_PACKED, 1);
    for (int epochs = 0; epochs < 4; epochs++) {
        lay_out_epoch(&a, epochs / 2);
        lay_out_epoch(&b, epochs % 2);
        CHECK(shared_neighbours(a.order, b.order) < 20);
    }
    b.options.seed = 0;
    lay_out_epoch(&b, 0);
    CHECK(shared_neighbours(a.order, b.order) < 20);
    lay_out_epoch(&a, 0);
    CHECK(shared_neighbours(a.order, b.order) == N_CHATS - 1);
    free_both(&a, &data[0]);
    free_both(&b, &data[1]);
}

// The variance of length within groups of consecutive packs, over that of all examples: 1 for groups drawn at random,
// 0 for groups of like lengths.
static double variance_within(const DataLoader *loader, int packs_in_group) {
    const int *lengths = loader->data->lengths;
    double total = 0, within = 0, degrees = 0, mean = (double)loader->data->n_tokens / N_CHATS;
    for (int first = 0; first < loader->n_packs; first += packs_in_group) {
        double sum = 0, squares = 0;
        int count = 0;
        for (int pack = first; pack < MIN(first + packs_in_group, loader->n_packs); pack++) {
            for (int i = 0; i < loader->packs[pack].count; i++, count++) {
                double deviation = lengths[loader->order[loader->packs[pack].first + i]] - mean;
                sum += deviation;
                squares += deviation * deviation;
            }
        }
        total += squares;
        within += squares - sum * sum / count;
        degrees += count - 1;
    }
    return within / degrees / (total / (N_CHATS - 1));
}

static void packs_and_steps_mix_lengths(void) {
    Dataset data[3];
    DataLoader packed = load_chats(&data[0], BATCHING_PACKED, 1), sorted = load_chats(&data[1], BATCHING_SORTED, 1);
    DataLoader padded = load_chats(&data[2], BATCHING_PADDED, 1);
    CHECK(variance_within(&packed, 1) > 0.9 && variance_within(&packed, 8) > 0.97);
    CHECK(variance_within(&packed, 64) > 0.995);  // no drift from short to long over the epoch
    CHECK(variance_within(&sorted, 1) < 0.01 && variance_within(&sorted, 8) > 0.7);  // sorted, then shuffled as batches
    CHECK(padded.fill < 0.65 && sorted.fill > 0.85 && sorted.fill < packed.fill);
    free_both(&packed, &data[0]);
    free_both(&sorted, &data[1]);
    free_both(&padded, &data[2]);
}

// A packer that only looks for what fits would leave the long ones to the end.
static void long_examples_among_short_ones_are_not_put_off(void) {
    Dataset data = dataset_synthetic(N_CHATS, 8000, 8192, 1000, 1);
    for (int example = 0; example < N_CHATS; example++) data.lengths[example] = example % 20 ? 100 : 8000;
    DataLoader loader = dataloader_create(&data, (LoaderOptions){8192, 1, 1, -1, BATCHING_PACKED, 1});
    int early = 0;
    for (int i = 0; i < N_CHATS / 2; i++) early += data.lengths[loader.order[i]] == 8000;
    CHECK(abs(early - 500) < PACKING_WINDOW + 50);
    free_both(&loader, &data);
}

static void runs_without_steps_still_have_a_plan(void) {
    Dataset data = dataset_synthetic(10, 200, 400, 1000, 1), none = dataset_open(".", "val");
    DataLoader idle = dataloader_create(&data, (LoaderOptions){400, 2, 1, 0, BATCHING_PACKED, 1});
    DataLoader empty = dataloader_create(&none, (LoaderOptions){400, 2, 1, 5, BATCHING_PACKED, 1});
    CHECK(idle.n_steps == 0 && idle.run_tokens == 0 && idle.packs_per_epoch == 5 && idle.fill == 1);
    CHECK(idle.max_rows == 512 && idle.max_tiles == 4 + 4 + 2);
    CHECK(empty.n_steps == 0 && empty.max_rows == ROW_MULTIPLE);
    CHECK_REFUSED(dataloader_create(&data, (LoaderOptions){199, 2, 1, -1, BATCHING_PACKED, 1}),
                  "*10 of 10 examples are longer than --tokens 199*raise --tokens to 200*--max-tokens 199.");
    free_both(&idle, &data);
    free_both(&empty, &none);
}

int main(void) {
    RUN(every_example_comes_whole_once_an_epoch);
    RUN(packs_depend_on_neither_batch_nor_order_of_asking);
    RUN(packs_are_full);
    RUN(each_epoch_and_seed_has_its_own_order);
    RUN(packs_and_steps_mix_lengths);
    RUN(long_examples_among_short_ones_are_not_put_off);
    RUN(runs_without_steps_still_have_a_plan);
    return tests_exit_status();
}
