#include "kernels/cuda/collectives/sm_probe.cuh"

#include <unistd.h>

#include "kernels/cuda/collectives/clock.cuh"

// The kernel ends by itself, since `queue` may wait for it. A gather of a few MB takes under a millisecond.
static constexpr uint64_t LONGEST_HOLD_NANOSECONDS = 2000000000;

enum Stage : int { QUEUED, HOLDING, GONE };

// `stages` (blocks) and `let_go` are in the host's memory.
static __global__ void hold_kernel(volatile Stage *stages, const volatile int *let_go) {
    stages[blockIdx.x] = HOLDING;
    __threadfence_system();
    const uint64_t start = nanoseconds_now();
    while (!*let_go && nanoseconds_now() - start < LONGEST_HOLD_NANOSECONDS) __nanosleep(100000);
    stages[blockIdx.x] = GONE;
    __threadfence_system();
}

bool ends_without_sms(const std::function<void()> &queue) {
    const int sms = gpu_properties().multiProcessorCount;
    void *shared = nullptr;
    CUDA_CHECK(cudaHostAlloc(&shared, (sms + 1) * sizeof(int), cudaHostAllocMapped));
    memset(shared, 0, (sms + 1) * sizeof(int));
    volatile Stage *stages = (Stage *)shared;
    volatile int *let_go = (int *)shared + sms;
    auto any_is = [&](Stage stage) {
        bool found = false;
        for (int i = 0; i < sms; i++) found |= stages[i] == stage;
        return found;
    };
    auto is_busy = [](Stream stream) { return cudaStreamQuery(cuda_stream(stream)) == cudaErrorNotReady; };

    device_synchronize();
    // A block with all the shared memory leaves room for no other on its SM.
    launch(hold_kernel, sms, 1, gpu_properties().sharedMemPerBlockOptin, stages, let_go);
    while (any_is(QUEUED) && is_busy(STREAM_COMPUTE)) usleep(100);
    queue();
    while (is_busy(STREAM_COLLECTIVE) && !any_is(GONE)) usleep(100);
    const bool all_still_hold = !any_is(GONE);
    *let_go = 1;
    device_synchronize();
    CUDA_CHECK(cudaFreeHost(shared));
    return all_still_hold;
}
