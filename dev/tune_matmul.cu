// Times cuBLASLt's algorithms for the products of one step, and prints an entry for kernels/cuda/matmul_table.cuh.
//
//     tune_matmul [--all] SIZE [PRODUCT...]      such as: tune_matmul 27B gate_up down
//
// It takes about two seconds a product, on a GPU that does nothing else. --all also lists the best candidates' TFLOP/s.
#include <stdio.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>

#include "kernels/cuda/matmul.cuh"

static constexpr int ROWS = 8192, HEAD_ROWS = 4096, VOCABULARY = 248320;
static constexpr double CLEAR_GAIN = 0.01;  // and it must win every round of the final

struct Layer {
    const char *name;
    int rows, out, in;
};

static std::vector<Layer> layers_of(const std::string &size) {
    static const struct {
        const char *size;
        int hidden, ffn;
        AttentionShape attention;
        DeltaShape delta;
    } models[] = {{"0.8B", 1024, 3584, {8, 2, 256, 64, true}, {16, 16, 128}},
                  {"2B", 2048, 6144, {8, 2, 256, 64, true}, {16, 16, 128}},
                  {"4B", 2560, 9216, {16, 4, 256, 64, true}, {16, 32, 128}},
                  {"9B", 4096, 12288, {16, 4, 256, 64, true}, {16, 32, 128}},
                  {"27B", 5120, 17408, {24, 4, 256, 64, true}, {16, 48, 128}}};
    for (const auto &model : models) {
        if (size != model.size) continue;
        return {{"gate_up", ROWS, 2 * model.ffn, model.hidden},
                {"down", ROWS, model.hidden, model.ffn},
                {"qkvz", ROWS, delta_qkvz_width(model.delta), model.hidden},
                {"out", ROWS, model.hidden, delta_value_width(model.delta)},  // attention's has the same shape
                {"qkv", ROWS, attention_projected_width(model.attention), model.hidden},
                {"ba", ROWS, 2 * model.delta.value_heads, model.hidden},
                {"head", HEAD_ROWS, VOCABULARY, model.hidden}};
    }
    fail_input("usage: tune_matmul [--all] 0.8B|2B|4B|9B|27B [gate_up|down|qkvz|out|qkv|ba|head]...");
}

static std::string to_text(const Algorithm &a) {
    char text[128];
    snprintf(text, sizeof text, "{%d, %d, %d, %d, %d, %d, %d, %d}", a.id, a.tile, a.stages, a.cluster, a.custom_option,
             a.swizzle, a.inner_shape, a.splits);
    return text;
}

struct Candidate {
    cublasLtMatmulAlgo_t algorithm;
    std::vector<double> rounds;  // seconds a product
    double mean;
};

// Pairs of blocks that together cover a nearly square piece of the result; larger clusters leave SMs idle.
static const std::pair<int, int> LARGE_TILES[] = {{CUBLASLT_MATMUL_TILE_128x256, CUBLASLT_CLUSTER_SHAPE_2x1x1},
                                                  {CUBLASLT_MATMUL_TILE_256x128, CUBLASLT_CLUSTER_SHAPE_1x2x1},
                                                  {CUBLASLT_MATMUL_TILE_128x320, CUBLASLT_CLUSTER_SHAPE_2x1x1},
                                                  {CUBLASLT_MATMUL_TILE_320x128, CUBLASLT_CLUSTER_SHAPE_1x2x1},
                                                  {CUBLASLT_MATMUL_TILE_192x192, CUBLASLT_CLUSTER_SHAPE_2x1x1},
                                                  {CUBLASLT_MATMUL_TILE_192x192, CUBLASLT_CLUSTER_SHAPE_1x2x1},
                                                  {CUBLASLT_MATMUL_TILE_256x160, CUBLASLT_CLUSTER_SHAPE_1x2x1}};

// The heuristic's suggestions, the first of them first; then that one with other tiles and options.
static std::vector<Candidate> candidates_for(const Product &product) {
    std::vector<Candidate> candidates;
    std::set<std::string> seen;
    auto add = [&](const Algorithm &settings) {
        auto algorithm = product.configure(settings);
        if (algorithm && seen.insert(to_text(settings)).second) candidates.push_back({*algorithm, {}, 0});
    };
    std::vector<cublasLtMatmulAlgo_t> suggested = product.suggestions(8);
    Algorithm settings = settings_of(suggested[0]);
    candidates.push_back({suggested[0], {}, 0});
    seen.insert(to_text(settings));
    for (const cublasLtMatmulAlgo_t &algorithm : suggested) add(settings_of(algorithm));
    for (auto [tile, cluster] : LARGE_TILES) {
        for (int option = 0; option < 8; option++) {
            settings.tile = tile, settings.cluster = cluster, settings.custom_option = option;
            add(settings);
        }
    }
    return candidates;
}

struct Bench {
    Product product;
    floatX *out, *a, *b;

    // Each candidate in turn runs `settling` times, then `timed` times between two events. Every other round goes
    // backwards, so that a drifting clock favours none.
    void race(std::vector<Candidate> &candidates, int rounds, int settling, int timed) const {
        std::vector<std::tuple<Candidate *, Event *, Event *>> laps;
        auto run = [&](const Candidate &candidate, int times) {
            for (int i = 0; i < times; i++) product.run(out, a, b, candidate.algorithm);
            Event *done = event_create(true);
            event_record(done, STREAM_COMPUTE);
            return done;
        };
        for (int round = 0, n = (int)candidates.size(); round < rounds; round++) {
            for (int i = 0; i < n; i++) {
                Candidate &candidate = candidates[round % 2 ? n - 1 - i : i];
                Event *start = run(candidate, settling);
                laps.emplace_back(&candidate, start, run(candidate, timed));
            }
        }
        for (auto [candidate, start, stop] : laps) {
            candidate->rounds.push_back(event_seconds(start, stop) / timed);
            candidate->mean += (candidate->rounds.back() - candidate->mean) / candidate->rounds.size();
            event_destroy(start);
            event_destroy(stop);
        }
    }
};

// Keeps the first suggestion and the fastest others, and forgets their times.
static void keep_best(std::vector<Candidate> &candidates, size_t others) {
    std::sort(candidates.begin() + 1, candidates.end(), [](auto &x, auto &y) { return x.mean < y.mean; });
    candidates.resize(MIN(candidates.size(), others + 1));
    for (Candidate &candidate : candidates) candidate.rounds.clear();
}

static void tune(const Bench &bench, const std::string &label, bool list_all) {
    ProductShape s = bench.product.shape;
    double teraflop = 2e-12 * s.m * s.n * s.k;
    std::vector<Candidate> candidates = candidates_for(bench.product);
    auto runs_in = [&](double seconds) { return (int)(seconds / MAX(teraflop / 700, 4e-5)) + 1; };
    auto list = [&] {
        for (size_t i = 0; list_all && i < candidates.size(); i++) {
            printf("// %s %.0f\n", to_text(settings_of(candidates[i].algorithm)).c_str(),
                   teraflop / candidates[i].mean);
        }
    };
    bench.race(candidates, 1, 0, 1);  // loads the kernels
    for (Candidate &candidate : candidates) candidate.rounds.clear();
    bench.race(candidates, teraflop > 5 ? 1 : 2, 0, runs_in(0.001));
    keep_best(candidates, 7);
    bench.race(candidates, 2, 0, runs_in(0.02));
    list();
    keep_best(candidates, 2);

    // At the power limit a frugal algorithm earns a higher clock, but only once it has run for a while.
    bench.race(candidates, 4, runs_in(0.025), runs_in(0.05));
    list();
    const Candidate &first = candidates[0];
    const Candidate &best =
        *std::min_element(candidates.begin(), candidates.end(), [](auto &x, auto &y) { return x.mean < y.mean; });
    bool clear = first.mean > best.mean * (1 + CLEAR_GAIN);
    for (size_t i = 0; i < first.rounds.size(); i++) clear &= first.rounds[i] > best.rounds[i];
    if (clear) {
        printf("{{%d, %d, %d, %d, %d, %d}, %s},  // %s: %.0f -> %.0f\n", s.m, s.n, s.k, s.a_transposed, s.b_transposed,
               s.accumulate, to_text(settings_of(best.algorithm)).c_str(), label.c_str(), teraflop / first.mean,
               teraflop / best.mean);
    } else {
        fprintf(stderr, "%s: the first suggestion stays, at %.0f TFLOP/s\n", label.c_str(), teraflop / first.mean);
    }
    fflush(stdout);
}

static void tune_layer(const std::string &size, Layer layer, bool list_all) {
    auto random_matrix = [](size_t rows, size_t columns, uint32_t key) {
        auto *matrix = (floatX *)device_allocate(rows * columns * sizeof(floatX));
        fill_random(matrix, rows * columns, 0.03f, {key, 0});
        return matrix;
    };
    auto [name, rows, out, in] = layer;
    floatX *x = random_matrix(rows, in, 1), *weight = random_matrix(out, in, 2), *y = random_matrix(rows, out, 3);
    floatX *result = random_matrix(MAX(rows, in), MAX(out, in), 4);
    auto run = [&](const char *direction, ProductShape shape, floatX *a, floatX *b) {
        tune({Product(shape, 16), result, a, b}, size + " " + layer.name + " " + direction, list_all);
    };
    run("forward", {rows, out, in, false, true, false}, x, weight);
    run("d_input", {rows, in, out, false, false, strcmp(name, "qkvz") == 0}, y, weight);  // adds to ba's
    run("d_weight", {out, in, rows, true, false, false}, y, x);
    if (strcmp(name, "head") == 0) run("d_weight +=", {out, in, rows, true, false, true}, y, x);
    for (floatX *matrix : {x, weight, y, result}) device_free(matrix);
}

int main(int argc, char **argv) {
    bool list_all = argc > 1 && strcmp(argv[1], "--all") == 0;
    int size_at = 1 + list_all;
    std::string size = size_at < argc ? argv[size_at] : "";
    std::vector<Layer> all = layers_of(size), layers;
    for (int i = size_at + 1; i < argc; i++) {
        auto named =
            std::find_if(all.begin(), all.end(), [&](Layer layer) { return strcmp(layer.name, argv[i]) == 0; });
        if (named == all.end()) layers_of("");
        layers.push_back(*named);
    }
    Device device = backend_init(0, 1, false);
    backend_set_workspace(device_allocate(WORKSPACE_BYTES));
    printf("{\"%s\", %zu, {\n", device.name, cublasLtGetVersion());
    for (Layer layer : layers.empty() ? all : layers) tune_layer(size, layer, list_all);
    printf("}},\n");
}
