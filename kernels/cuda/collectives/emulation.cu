// A benchmark's stand-ins for collectives: local copies that last as long as the link would take.
#include <time.h>

#include <vector>

#include "kernels/cuda/collectives/clock.cuh"

void collectives_emulate_sms(int sms) { leave_sms_to_collectives(sms); }

// ---------------------------------------------------------------------------------------------------------------
// For NCCL's kernels: each block takes an SM for itself, copies, and then holds it.

static constexpr int THREADS = 1024, LOADS_IN_FLIGHT = 8;

// As nccl_start.cu has NCCL's blocks. Single ones would break up the pairs of SMs that the products' blocks need.
#if __CUDA_ARCH_LIST__ >= 900
#define IN_PAIRS __cluster_dims__(2)
#else
#define IN_PAIRS
#endif

template <typename Word>
static __global__ IN_PAIRS void __launch_bounds__(THREADS)
    transfer_kernel(Word *out, const Word *in, size_t in_stride, size_t words, int pieces, uint64_t nanoseconds) {
    const uint64_t start = nanoseconds_now();
    const size_t threads = (size_t)gridDim.x * THREADS;
    for (int p = 0; p < pieces; p++, out += words, in += in_stride) {
        if (out == in) continue;
        size_t at = blockIdx.x * THREADS + threadIdx.x;
        for (; at + (LOADS_IN_FLIGHT - 1) * threads < words; at += LOADS_IN_FLIGHT * threads) {
            Word loaded[LOADS_IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) loaded[i] = __ldcg(in + at + i * threads);
#pragma unroll
            for (int i = 0; i < LOADS_IN_FLIGHT; i++) out[at + i * threads] = loaded[i];
        }
        for (; at < words; at += threads) out[at] = in[at];
    }
    while (threadIdx.x == 0 && nanoseconds_now() - start < nanoseconds) __nanosleep(1000);
}

// More shared memory would shrink L1, and with it the loads in flight. No product's block fits beside this much.
static constexpr size_t TRANSFER_SHARED_BYTES = 96 << 10;

template <typename Word>
static void transfer_on_sms(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, EmulatedLink link) {
    launch_on(STREAM_COLLECTIVE, transfer_kernel<Word>, ROUND_UP(link.sms, 2), THREADS, TRANSFER_SHARED_BYTES,
              (Word *)out, (const Word *)in, in_stride / sizeof(Word), bytes / sizeof(Word), pieces,
              (uint64_t)(link.seconds * 1e9));
}

// ---------------------------------------------------------------------------------------------------------------
// For the copy engines. The driver copies within a GPU on its SMs, so compute pays for these copies in full. Asking for
// the copy engines is no remedy: CUDA 13.0 ignores that, and later ones are reported to manage a quarter of NVLink's
// rate. The link's time is held from the host.

static timespec link_free_at;

static void CUDART_CB start_transfer(void *nanoseconds) {
    clock_gettime(CLOCK_MONOTONIC, &link_free_at);
    long total = link_free_at.tv_nsec + (long)(intptr_t)nanoseconds;
    link_free_at = {link_free_at.tv_sec + total / 1000000000, total % 1000000000};
}

static void CUDART_CB finish_transfer(void *) {
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &link_free_at, nullptr);
}

static void transfer_by_driver(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, double seconds) {
    cudaStream_t stream = cuda_stream(STREAM_COLLECTIVE);
    std::vector<void *> targets;
    std::vector<const void *> sources;
    for (int p = 0; p < pieces; p++) {
        char *target = (char *)out + p * bytes;
        const char *source = (const char *)in + p * in_stride;
        if (target != source) targets.push_back(target), sources.push_back(source);
    }
    if (seconds > 0) CUDA_CHECK(cudaLaunchHostFunc(stream, start_transfer, (void *)(intptr_t)(seconds * 1e9)));
#if CUDART_VERSION >= 13000
    std::vector<size_t> sizes(targets.size(), bytes);
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    size_t first = 0;
    CUDA_CHECK(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first, 1,
                                    stream));
    count_launch();
#else
    for (size_t p = 0; p < targets.size(); p++) device_copy(targets[p], sources[p], bytes, STREAM_COLLECTIVE);
#endif
    if (seconds > 0) CUDA_CHECK(cudaLaunchHostFunc(stream, finish_transfer, nullptr));
}

void collective_emulate(void *out, const void *in, size_t in_stride, size_t bytes, int pieces, EmulatedLink link) {
    OpScope scope("emulated_collective", 0, (double)bytes * (pieces - 1), STREAM_COLLECTIVE);
    if (link.sms == 0) return transfer_by_driver(out, in, in_stride, bytes, pieces, link.seconds);
    const bool is_aligned = ((size_t)out | (size_t)in | in_stride | bytes) % sizeof(uint4) == 0;
    (is_aligned ? transfer_on_sms<uint4> : transfer_on_sms<uint8_t>)(out, in, in_stride, bytes, pieces, link);
}
