#include "lib/run/self_check.h"

#include <math.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "lib/ranks/bug_report.h"
#include "lib/ranks/placement.h"
#include "lib/ranks/ranks.h"
#include "lib/ranks/transport.h"
#include "lib/ranks/watchdog.h"
#include "lib/run/plan.h"

#define MOST_BYTES ((size_t)256 << 20)
#define TIMED_REPEATS 3
#define LARGE_MODEL_GIB 22  // it is there twice: split over the ranks, and whole

static void report_settings(void) {
    const char *starts[] = {"NCCL_", "TRAIN_QWEN_", "CUDA_VISIBLE_DEVICES="};
    for (char **setting = environ; *setting; setting++) {
        for (int i = 0; i < COUNT_OF(starts); i++) {
            if (strncmp(*setting, starts[i], strlen(starts[i])) == 0) bug_report_add("set: %s", *setting);
        }
    }
}

// From here on, all that the run says goes into the report too.
Device self_check_start(const Options *options) {
    ranks_keep_bug_report();
    struct utsname system;
    uname(&system);
    bug_report_add("%s | %s | %s %s %s", backend_libraries(), transport_name(), system.sysname, system.release,
                   system.machine);
    report_settings();
    Device device = device_start(options);
    placement_report(&device);
    return device;
}

// How well collectives hide depends on the tokens a rank and not on the model's width, so a narrow one will do.
Config self_check_config(Options *options, const Device *device) {
    const double free_gib = (double)device->free_bytes / 0x1p30;
    const bool has_room = ranks_minimum(free_gib) >= LARGE_MODEL_GIB;
    const bool large = device->is_gpu && device->sharers == 1 && has_room;
    if (!option_given(options, "tokens") && !large) options->tokens = 128;
    int scale = large ? 16 : 1;
    char *text = format_text(
        "{\"model_type\": \"qwen3_5_text\", \"vocab_size\": %d, \"hidden_size\": %d, \"intermediate_size\": %d, "
        "\"num_hidden_layers\": %d, \"num_attention_heads\": %d, \"num_key_value_heads\": %d, "
        "\"linear_num_key_heads\": %d, \"linear_num_value_heads\": %d, \"linear_key_head_dim\": 128, "
        "\"linear_value_head_dim\": 128}",
        512 * scale, 128 * scale, 384 * scale, large ? 12 : 4, large ? 8 : 2, large ? 2 : 1, scale, large ? 16 : 3);
    Json *root = json_parse(text, strlen(text), "the self-check's model");
    Config config = config_from_json(root);
    json_free(root);
    free(text);
    return config;
}

static int world_rank_of(Group group, int member) {
    int shard_ranks = group_size(GROUP_SHARD);
    return group == GROUP_SHARD ? group_rank(GROUP_REPLICA) * shard_ranks + member
                                : member * shard_ranks + group_rank(GROUP_SHARD);
}

// Rank r sends the words random_bits(r, 0), random_bits(r, 1), ..., so each receiver knows what must arrive.
static void check_collective(char *memory, size_t bytes, Group group, bool gather) {
    const char *name = gather ? "all-gather" : "all-to-all";
    int ranks = group_size(group);
    size_t piece = bytes / 2 / ranks / 256 * 256, words = piece / sizeof(uint32_t);
    char *in = memory, *out = memory + piece * ranks;
    uint32_t *host = allocate(words * ranks, sizeof *host);
    for (size_t i = 0; i < words * ranks; i++) host[i] = random_bits(this_rank(), i);
    device_upload(in, host, piece * ranks);
    device_zero(out, piece * ranks, STREAM_COMPUTE);

    double start = 0;
    for (int repeat = 0; repeat <= TIMED_REPEATS; repeat++) {
        if (repeat <= 1) {
            device_synchronize();
            ranks_barrier();
            start = seconds_now();
        }
        watch_on_stream_begin(name, "of the self-check");
        (gather ? collective_all_gather : collective_all_to_all)(out, in, piece, group);
        watch_on_stream_end();
    }
    device_synchronize();
    double rate = (double)piece * (ranks - 1) * TIMED_REPEATS / (seconds_now() - start);

    device_download(host, out, piece * ranks);
    for (size_t i = 0; i < words * ranks; i++) {
        int sender = world_rank_of(group, (int)(i / words));
        if (host[i] != random_bits(sender, (gather ? 0 : group_rank(group) * words) + i % words)) {
            fail_run("self-check: the %s delivered wrong bytes from rank %d. Check the links and NCCL's set-up.", name,
                     sender);
        }
    }
    free(host);
    say("%s over %d ranks %s: right, %.1f GB/s into the slowest rank, in pieces of %.1f MB", name, ranks,
        group == GROUP_SHARD ? "of a shard group" : "of different groups", ranks_minimum(rate) / 1e9,
        (double)piece / 1e6);
}

void self_check_collectives(const Arena *arena) {
    watch_activity("the self-check");
    size_t bytes = MIN(arena->size[PART_SLOTS], MOST_BYTES);
    if (rank_count() == 1) say("one rank has no collectives to check; start several with mpirun");
    for (Group group = GROUP_SHARD; group < N_GROUPS; group++) {
        if (group_size(group) == 1) continue;
        check_collective(arena->base[PART_SLOTS], bytes, group, true);
        check_collective(arena->base[PART_SLOTS], bytes, group, false);
    }
    ranks_barrier();
    device_zero(arena->base[PART_SLOTS], bytes, STREAM_COMPUTE);
    device_synchronize();
}

// The relative error of the part of a tensor's gradient that all ranks hold between them.
static double gradient_error(const State *shared, const State *alone, const Parameter *parameter) {
    Range range = state_range(shared, parameter, is_in_unit(parameter) ? shared->topology.shard_rank : 0);
    double squares[2] = {0, 0};
    if (range.count > 0) {
        float *found = allocate(2 * range.count, sizeof *found), *expected = found + range.count;
        device_synchronize();
        state_read(found, shared, parameter, ARRAY_GRADIENT, range);
        state_read(expected, alone, parameter, ARRAY_GRADIENT, range);
        for (size_t i = 0; i < range.count; i++) {
            double difference = (double)found[i] - expected[i];
            squares[0] += difference * difference;
            squares[1] += (double)expected[i] * expected[i];
        }
        free(found);
    }
    ranks_sum(squares, COUNT_OF(squares), GROUP_WORLD);
    return sqrt(squares[0] / squares[1]);
}

void self_check_gradients(const State *shared, const State *alone) {
    // One rank rounds to bf16 after each pack, by 2.3e-3 each time on average; fp32 sums differ in their order only.
    double limit = (sizeof(floatX) == sizeof(bf16) ? 4e-3 : 1e-5) * sqrt(rank_count() + 2), worst = 0;
    for (int p = 0; p < shared->table->n_parameters; p++) {
        const Parameter *parameter = &shared->table->parameters[p];
        double error = gradient_error(shared, alone, parameter);
        if (!(error <= limit)) {
            fail_run(
                "self-check: the gradient of %s differs from one rank's by %.1e, and %.1e is the limit. A GPU or "
                "a link is faulty.",
                parameter->name, error, limit);
        }
        worst = MAX(worst, error);
    }
    say("gradients over %d ranks: as one rank's; the worst tensor differs by %.1e, and the limit is %.1e", rank_count(),
        worst, limit);
}

void self_check_finish(const Profile *profile, const Device *device) {
    profile_print_wait(profile, device);
    if (this_rank() == 0) bug_report_print("passed", "");
}
