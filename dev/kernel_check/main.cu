// kernel_check [--quick] [--skip WORD] [--shared-kib N] [WORD...] runs the cases whose names contain one of the words,
// or all of them. With --shared-kib, kernels take the forms that they have on a GPU with that much shared memory.
// A case's line gives each result's relative L2 error against the CPU twin (overall/worst row), then the speed.
#include <dlfcn.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <list>
#include <utility>

#include "dev/kernel_check/internal.cuh"

struct Case {
    Size size;
    std::string name;
    Action body;
};

static std::vector<Case> &cases() {
    static std::vector<Case> all;  // case files add to it before main() starts
    return all;
}

struct Error {
    std::string name;
    double overall, worst_row;  // the latter is NaN for an array of one row
};

static Size present_size;
static std::vector<Error> errors;
static std::string notes, complaints;
static char *workspace_memory;
static double copy_bytes_per_second;

void add_case(Size size, const std::string &name, Action body) { cases().push_back({size, name, body}); }
void note(const std::string &words) { notes += "  " + words; }

void note_error(const std::string &name, double overall, double worst_row) {
    for (Error &error : errors) {
        if (error.name != name) continue;
        error = {name, fmax(error.overall, overall), fmax(error.worst_row, worst_row)};
        return;
    }
    errors.push_back({name, overall, worst_row});
}

void expect(bool condition, const std::string &complaint) {
    if (!condition) complaints += "       " + complaint + "\n";
}

std::string text(const char *format, ...) {
    char result[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result, sizeof result, format, arguments);
    va_end(arguments);
    return result;
}

// The twins have the same names as the CUDA ops, so they live in a library of their own, next to this program.
void *twin_function(const char *name) {
    static auto path = std::filesystem::read_symlink("/proc/self/exe").replace_filename("libreference.so");
    static void *library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    void *function = library ? dlsym(library, name) : nullptr;
    if (!function) fail_run("cannot load the twin of %s: %s", name, dlerror());
    return function;
}

void *function_on_this_side(const char *name, void *cuda_function) {
    return on_twin ? twin_function(name) : cuda_function;
}

static std::vector<uint64_t> run_and_hash(const Action &ops, int workspace_byte) {
    set_bytes(workspace_memory, workspace_byte, WORKSPACE_BYTES);
    device_synchronize();
    ops();
    device_synchronize();
    std::vector<uint64_t> hashes;
    for (size_t i = 0; i < arrays.size() && !quick; i++) hashes.push_back(hash_of_gpu_values(arrays[i]));
    return hashes;
}

void run_gpu(const Action &ops) {
    std::list<Temporary> before;
    for (size_t i = 0; i < arrays.size() && !quick; i++) {
        device_copy(before.emplace_back(arrays[i]->bytes).data, arrays[i]->gpu, arrays[i]->bytes, STREAM_COMPUTE);
    }
    std::vector<uint64_t> first = run_and_hash(ops, 0xff);
    if (!quick) {
        auto copy = before.begin();
        for (Storage *storage : arrays) device_copy(storage->gpu, (copy++)->data, storage->bytes, STREAM_COMPUTE);
        std::vector<uint64_t> second = run_and_hash(ops, 0x7e);
        for (size_t i = 0; i < arrays.size(); i++) {
            expect(first[i] == second[i], arrays[i]->name + ": a second run gave other bits");
        }
    }
    check_guards();
}

void run_both(const Action &ops) {
    on_twin = true;
    OP(device_synchronize)();  // the twins check that streams wait for one another
    ops();
    OP(device_synchronize)();
    on_twin = false;
    run_gpu(ops);
}

// The ops' summed totals, from the run of median time. The flush leaves L2 full of writes, as the op before would in
// a step, and keeps the GPU busy while the host queues the ops.
static OpTotal median_run(const Action &ops) {
    constexpr size_t FLUSH_BYTES = 256 << 20;
    static void *flush = device_allocate(FLUSH_BYTES);
    std::vector<OpTotal> runs(11);
    for (OpTotal &run : runs) {
        profile_start();  // it waits for the GPU, so the flush comes after
        for (int value : {0x5a, 0xa5, 0x5a, 0xa5}) set_bytes(flush, value, FLUSH_BYTES);
        ops();
        Profile profile = profile_stop();
        for (int i = 0; i < profile.n_ops; i++) {
            run.seconds += profile.ops[i].seconds;
            run.flops += profile.ops[i].flops;
            run.bytes += profile.ops[i].bytes;
        }
    }
    std::sort(runs.begin(), runs.end(), [](const OpTotal &a, const OpTotal &b) { return a.seconds < b.seconds; });
    return runs[runs.size() / 2];
}

static double seconds_to_copy(size_t bytes_moved) {
    Temporary from(bytes_moved / 2), to(bytes_moved / 2);
    fill_random((floatX *)from.data, bytes_moved / 2 / sizeof(floatX), 1, {});
    Action copy = [&] {
        OpScope scope("copy", 0, bytes_moved);
        device_copy(to.data, from.data, bytes_moved / 2, STREAM_COMPUTE);
    };
    return median_run(copy).seconds;
}

void time_gpu(const char *label, const Action &ops) {
    constexpr double BRIEF_BYTES = 100e6;  // under this, starting and ending are much of any kernel's time
    if (present_size == SMALL) return;
    OpTotal run = median_run(ops);
    double bytes_per_second = run.bytes / run.seconds;
    note(text("| %s %.3f ms ", label, run.seconds * 1e3) +
         (run.flops > 0
              ? text("%.0f TFLOP/s", run.flops / run.seconds * 1e-12)
              : text("%.0f GB/s %.0f%%", bytes_per_second * 1e-9, 100 * bytes_per_second / copy_bytes_per_second)));
    if (run.flops == 0 && run.bytes < BRIEF_BYTES) {
        note(text("(%.0f%% of as small a copy)", 100 * seconds_to_copy((size_t)run.bytes) / run.seconds));
    }
}

static void measure_copy() {
    constexpr size_t BYTES_MOVED = (size_t)2 << 30;
    copy_bytes_per_second = BYTES_MOVED / seconds_to_copy(BYTES_MOVED);
    printf("%s: a copy moves %.0f GB/s, which is 100%% below\n", gpu_properties().name, copy_bytes_per_second * 1e-9);
}

static void check_timing() {
    constexpr double DELAY = 100e-6;
    Temporary word(4);
    OpTotal run = median_run([&] {
        OpScope scope("a slow launch", 0, 4);
        for (double end = seconds_now() + DELAY; seconds_now() < end;) continue;
        set_bytes(word.data, 0, 4);
    });
    note(text("an empty op takes %.3f ms", run.seconds * 1e3));
    expect(run.seconds < DELAY, "the time includes that of the host");
}

CASES { add_case(LARGE, "timing leaves the host out", check_timing); }

static bool passes(const Case &c) {
    notes = complaints = "";
    present_size = c.size;
    next_seed = (uint32_t)std::hash<std::string>()(c.name);
    printf("%-44s", c.name.c_str());
    fflush(stdout);  // a crash or a hang then names its case
    c.body();
    free_arrays();
    printf(complaints.empty() ? " ok  " : " FAIL");
    for (const Error &error : std::exchange(errors, {})) {
        printf("  %s %.1e", error.name.c_str(), error.overall);
        if (!std::isnan(error.worst_row)) printf("/%.1e", error.worst_row);
    }
    printf("%s\n%s", notes.c_str(), complaints.c_str());
    return complaints.empty();
}

int main(int argc, char **argv) {
    std::vector<std::string> words, skipped;
    long shared_kib = 0;
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--quick") == 0) {
            quick = true;
        } else if (strcmp(argv[i], "--skip") == 0 && i + 1 < argc) {
            skipped.push_back(argv[++i]);
        } else if (strcmp(argv[i], "--shared-kib") == 0 && i + 1 < argc) {
            shared_kib = strtol(argv[++i], nullptr, 10);
            if (shared_kib < 99)
                fail_input("--shared-kib: expected 99 or more, which every GPU has, found %s", argv[i]);
        } else if (argv[i][0] == '-') {
            fail_input("unknown flag %s. Usage: kernel_check [--quick] [--skip WORD] [--shared-kib N] [WORD...]",
                       argv[i]);
        } else {
            words.push_back(argv[i]);
        }
    }
    std::vector<Case> chosen;
    for (const Case &c : cases()) {
        auto in_name = [&](const std::string &word) { return c.name.find(word) != std::string::npos; };
        bool named = words.empty() || std::any_of(words.begin(), words.end(), in_name);
        if (std::any_of(skipped.begin(), skipped.end(), in_name)) continue;
        if (named && (c.size == SMALL || !quick)) chosen.push_back(c);
    }
    if (chosen.empty()) fail_input("no case has such a name. Run kernel_check --quick alone to see some.");

    // Cases reuse one another's host pages; faulting in new ones would take longer than the twins do.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    ((decltype(&backend_init))twin_function("backend_init"))(0, 1);
    ((decltype(&backend_set_workspace))twin_function("backend_set_workspace"))(allocate(WORKSPACE_BYTES, 1));
    backend_init(0, 1);
    if (shared_kib) limit_shared_memory((size_t)shared_kib << 10);
    workspace_memory = (char *)device_allocate(WORKSPACE_BYTES);
    backend_set_workspace(workspace_memory);
    if (!quick) measure_copy();

    int passed = (int)std::count_if(chosen.begin(), chosen.end(), passes), failed = (int)chosen.size() - passed;
    printf("%d passed, %d failed\n", passed, failed);
    return failed > 0;
}
