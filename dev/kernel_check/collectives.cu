#include "dev/kernel_check/harness.cuh"
#include "kernels/cuda/collectives/sm_probe.cuh"
#include "kernels/cuda/common/runtime.cuh"

static __global__ void empty_kernel() {}

// A copy from the host stands for a gather on the copy engines, which takes two GPUs.
static void check_sm_probe() {
    constexpr size_t BYTES = 1 << 20;
    void *device = device_allocate(BYTES), *host = nullptr;
    CUDA_CHECK(cudaMallocHost(&host, BYTES));
    Action copy = [&] {
        CUDA_CHECK(cudaMemcpyAsync(device, host, BYTES, cudaMemcpyHostToDevice, cuda_stream(STREAM_COLLECTIVE)));
    };
    Action kernel = [] { launch_on(STREAM_COLLECTIVE, empty_kernel, 1, 1, 0); };
    copy(), kernel();  // a first use may wait for the whole GPU
    expect(ends_without_sms(copy), "a copy engine's work seems to need an SM");
    expect(!ends_without_sms(kernel), "a kernel seems to need no SM");
    CUDA_CHECK(cudaFreeHost(host));
    device_free(device);
}

static void check_stand_in(int width, int sms) {
    constexpr int PIECES = 3;
    auto in = normal("in", PIECES, width), out = poisoned("out", PIECES, width);
    const size_t bytes = width * sizeof(floatX);
    run_gpu([&] {
        device_synchronize();
        collective_emulate((floatX *)out, (floatX *)in, bytes, bytes, PIECES, {0, sms});
    });
    expect_same_bits(out, in);
}

CASES {
    add_case(LARGE, "collectives: the probe tells a copy from a kernel", check_sm_probe);
    for (int width : {8 * 20001, 10001}) {
        add_case(SMALL, text("collectives: stand-in on 2 SMs, 3 x %d", width), [=] { check_stand_in(width, 2); });
    }
}
