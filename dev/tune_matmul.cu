// Times cuBLASLt's algorithms for the products of one step, and prints an entry for
// kernels/cuda/matmul/matmul_table.cuh.
//
//     tune_matmul bf16|fp8|lora SIZE [ROWS] [LAYER...]      such as: tune_matmul fp8 27B gate_up down
//
// It takes about a second a product, on a GPU that does nothing else. `lora` times the adapters' products at rank 16.
#include <stdio.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>

#include "kernels/cuda/matmul/library.cuh"

static constexpr int USUAL_ROWS = 8192, MOST_ROWS = 65536, HEAD_ROWS = 4096, LORA_RANK = 16;
static const char USAGE[] =
    "usage: tune_matmul bf16|fp8|lora 0.8B|2B|4B|9B|27B|Qwen2.5-7B [ROWS] [gate_up|down|qkvz|out|qkv|ba|head]...";
static constexpr double CLEAR_GAIN = 0.01, CLEAR_NARROW_GAIN = 0.05;  // and it must win every round of the final

struct Layer {
    const char *name;
    int rows, out, in;
    int modules;  // that it joins, each with an adapter; 0 where it stays in bf16
};

static std::vector<Layer> layers_of(const std::string &size, int rows) {
    static const struct {
        const char *size;
        int hidden, ffn, vocabulary;
        AttentionShape attention;
        DeltaShape delta;  // zeros where every mixer is attention
    } models[] = {{"0.8B", 1024, 3584, 248320, {8, 2, 256, 64, true}, {16, 16, 128}},
                  {"2B", 2048, 6144, 248320, {8, 2, 256, 64, true}, {16, 16, 128}},
                  {"4B", 2560, 9216, 248320, {16, 4, 256, 64, true}, {16, 32, 128}},
                  {"9B", 4096, 12288, 248320, {16, 4, 256, 64, true}, {16, 32, 128}},
                  {"27B", 5120, 17408, 248320, {24, 4, 256, 64, true}, {16, 48, 128}},
                  {"Qwen2.5-7B", 3584, 18944, 152064, {28, 4, 128, 128, false}, {}}};
    for (const auto &model : models) {
        if (size != model.size) continue;
        const Layer all[] = {{"gate_up", rows, 2 * model.ffn, model.hidden, 2},
                             {"down", rows, model.hidden, model.ffn, 1},
                             {"qkvz", rows, delta_qkvz_width(model.delta), model.hidden, 2},
                             {"out", rows, model.hidden, attention_out_width(model.attention), 1},  // of both mixers
                             {"qkv", rows, attention_projected_width(model.attention), model.hidden, 3},
                             {"ba", rows, 2 * model.delta.value_heads, model.hidden, 0},
                             {"head", MIN(rows, HEAD_ROWS), model.vocabulary, model.hidden, 0}};
        std::vector<Layer> layers;
        std::copy_if(std::begin(all), std::end(all), back_inserter(layers), [](Layer layer) { return layer.out > 0; });
        return layers;
    }
    fail_input("%s", USAGE);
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
static std::vector<Candidate> candidates_for(const LibraryProduct &product) {
    std::vector<Candidate> candidates;
    std::set<std::string> seen;
    auto add = [&](const Algorithm &settings) {
        auto algorithm = product.configure(settings);
        if (algorithm && seen.insert(to_text(settings)).second) candidates.push_back({*algorithm, {}, 0});
    };
    std::vector<cublasLtMatmulAlgo_t> suggested = product.suggestions(16);
    Algorithm settings = settings_of(suggested[0]);
    candidates.push_back({suggested[0], {}, 0});
    seen.insert(to_text(settings));
    for (const cublasLtMatmulAlgo_t &algorithm : suggested) add(settings_of(algorithm));
    if (product.shape.is_narrow()) return candidates;
    for (auto [tile, cluster] : LARGE_TILES) {
        for (int option = 0; option < 8; option++) {
            settings.tile = tile, settings.cluster = cluster, settings.custom_option = option;
            add(settings);
        }
    }
    return candidates;
}

struct Bench {
    LibraryProduct product;
    floatX *out;
    Operand a, b;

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

static void tune(const Bench &bench, const std::string &label) {
    ProductShape s = bench.product.shape;
    std::vector<Candidate> candidates = candidates_for(bench.product);
    double work = s.is_narrow() ? s.bytes() * 1e-9 : s.flops() * 1e-12;
    double expected_seconds = work / (s.is_narrow() ? 2500 : s.inputs == IN_BF16 ? 700 : 1250);
    double brevity = s.is_narrow() ? 0.05 : 1;  // they do not reach the power limit
    auto runs_in = [&](double seconds) { return (int)(brevity * seconds / expected_seconds) + 1; };

    bench.race(candidates, 1, 0, 1);  // loads the kernels
    keep_best(candidates, candidates.size());
    bench.race(candidates, expected_seconds > 0.002 ? 1 : 2, 0, runs_in(0.0005));
    keep_best(candidates, 6);
    bench.race(candidates, 2, 0, runs_in(0.01));
    keep_best(candidates, 2);

    // At the power limit a frugal algorithm earns a higher clock, but only once it has run for a while.
    bench.race(candidates, 4, runs_in(0.015), runs_in(0.035));
    const Candidate &first = candidates[0];
    const Candidate &best =
        *std::min_element(candidates.begin(), candidates.end(), [](auto &x, auto &y) { return x.mean < y.mean; });
    bool clear = first.mean > best.mean * (1 + (s.is_narrow() ? CLEAR_NARROW_GAIN : CLEAR_GAIN));
    for (size_t i = 0; i < first.rounds.size(); i++) clear &= first.rounds[i] > best.rounds[i];
    if (clear) {
        const char *inputs[] = {"", ", IN_E4M3", ", IN_E4M3_FAST"};
        printf("{{%d, %d, %d, %d, %d, %d%s}, %s},  // %s: %.0f -> %.0f\n", s.m, s.n, s.k, s.a_transposed,
               s.b_transposed, s.accumulate, inputs[s.inputs], to_text(settings_of(best.algorithm)).c_str(),
               label.c_str(), work / first.mean, work / best.mean);
    } else {
        fprintf(stderr, "%s: the first suggestion stays, at %.0f\n", label.c_str(), work / first.mean);
    }
    fflush(stdout);
}

static void tune_layer(const std::string &label, Layer layer, bool fp8) {
    std::vector<void *> memory;
    auto take = [&](size_t bytes) { return memory.emplace_back(device_allocate(bytes)); };
    auto random_matrix = [&](size_t rows, size_t columns) {
        auto *x = (floatX *)take(rows * columns * sizeof(floatX));
        fill_random(x, rows * columns, 0.03f, {(uint32_t)memory.size(), 0});
        if (!fp8) return plain_operand(x);
        Operand cast = operand_in(FORMAT_E4M3, take(rows * columns), (float *)take(sizeof(float)));
        auto *maximum = (float *)take(sizeof(float));
        measure_maximum(maximum, x, rows * columns);
        cast_e4m3((uint8_t *)cast.data, nullptr, cast.scales, x, maximum, rows, columns);
        return cast;
    };
    int rows = layer.rows, out = layer.out, in = layer.in;
    Operand x = random_matrix(rows, in), weight = random_matrix(out, in), y = random_matrix(rows, out);
    auto *result = (floatX *)take((size_t)MAX(rows, in) * MAX(out, in) * sizeof(floatX));
    auto run = [&](const char *direction, ProductShape shape, Operand a, Operand b) {
        if (fp8)
            shape = {
                shape.m, shape.n, shape.k, false, true, shape.accumulate, shape.a_transposed ? IN_E4M3 : IN_E4M3_FAST};
        tune({LibraryProduct(shape, 16), result, a, b}, label + " " + direction);
    };
    run("forward", {rows, out, in, false, true, false}, x, weight);
    run("d_input", {rows, in, out, false, false, strcmp(layer.name, "qkvz") == 0}, y, weight);  // adds to ba's
    run("d_weight", {out, in, rows, true, false, false}, y, x);
    if (strcmp(layer.name, "head") == 0) run("d_weight +=", {out, in, rows, true, false, true}, y, x);
    for (void *block : memory) device_free(block);
}

int main(int argc, char **argv) {
    std::string mode = argc > 2 ? argv[1] : "";
    if (mode != "bf16" && mode != "fp8" && mode != "lora") fail_input("%s", USAGE);
    bool rows_given = argc > 3 && isdigit(argv[3][0]);
    long rows = rows_given ? strtol(argv[3], nullptr, 10) : USUAL_ROWS;
    if (rows <= 0 || rows > MOST_ROWS || rows % ROW_MULTIPLE != 0) {
        fail_input("ROWS is a multiple of %d, up to %d; found %s.", ROW_MULTIPLE, MOST_ROWS, argv[3]);
    }
    std::vector<Layer> all = layers_of(argv[2], (int)rows), layers;
    for (int i = 3 + rows_given; i < argc; i++) {
        auto named =
            std::find_if(all.begin(), all.end(), [&](Layer layer) { return strcmp(layer.name, argv[i]) == 0; });
        if (named == all.end()) fail_input("%s", USAGE);
        layers.push_back(*named);
    }
    Device device = backend_init(0, 1);
    backend_set_workspace(device_allocate(WORKSPACE_BYTES));
    printf("{\"%s\", %zu, {\n", device.name, cublasLtGetVersion());
    for (Layer layer : layers.empty() ? all : layers) {
        std::string label = std::string(argv[2]) + " " + layer.name;
        int width = layer.modules * LORA_RANK;
        if (mode == "lora" && width > 0) {
            tune_layer(label + " A", {"", layer.rows, width, layer.in, 0}, false);
            tune_layer(label + " B", {"", layer.rows, layer.out, width, 0}, false);
        } else if (mode == "bf16" || width > 0) {
            tune_layer(label, layer, mode == "fp8");
        }
    }
    printf("}},\n");
}
