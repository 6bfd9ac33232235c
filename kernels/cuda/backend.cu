// The GPU, its memory, streams and events.
#include <cublasLt.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <stdlib.h>

#include <unordered_map>

#include "kernels/cuda/common/runtime.cuh"

static constexpr size_t COLLECTIVE_WORKSPACE_BYTES = 1 << 20;

static int gpu_index;
static cudaDeviceProp properties;
static cudaStream_t streams[N_STREAMS];
static char *workspace_memory;
static int collective_sms;

// Streams share a few hardware queues, so each is made only when it is first needed. Compute goes after the transfers
// when several have work: it will be waiting for them next. A smaller number is a higher priority.
cudaStream_t cuda_stream(Stream stream) {
    if (streams[stream]) return streams[stream];
    int lowest, highest;
    CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    const int priority = stream == STREAM_SPARE ? lowest : stream == STREAM_COMPUTE ? lowest - 1 : highest;
    CUDA_CHECK(cudaStreamCreateWithPriority(&streams[stream], cudaStreamNonBlocking, priority));
    return streams[stream];
}

const cudaDeviceProp &gpu_properties() { return properties; }
int sms_left_to_collectives() { return collective_sms; }
void leave_sms_to_collectives(int sms) { collective_sms = MIN(sms, properties.multiProcessorCount / 2); }

void limit_shared_memory(size_t bytes) {
    properties.sharedMemPerBlockOptin = MIN(properties.sharedMemPerBlockOptin, bytes);
}

// Dense bf16 rates from the data sheets; the first match counts.
static double data_sheet_flops(const char *name) {
    static const struct {
        const char *name;
        double teraflops;
    } rates[] = {{"H100 PCIe", 756}, {"H100 NVL", 835}, {"H200 NVL", 835}, {"H100", 989},  {"H200", 989},
                 {"A100", 312},      {"L40S", 362},     {"GB200", 2500},   {"B200", 2250}, {"RTX 5090", 209.5}};
    for (const auto &rate : rates) {
        if (strstr(name, rate.name)) return rate.teraflops * 1e12;
    }
    return 0;
}

static __global__ void probe_kernel() {}

Device backend_init(int local_rank, int) {
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    int driver = 0;
    if (error == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0) {
        fail_input("this build needs a driver for CUDA %d, and has one for %d.%d. Run `make CUDA_HOME=OLDER_TOOLKIT`.",
                   CUDART_VERSION / 1000, driver / 1000, driver % 1000 / 10);
    }
    if (error != cudaSuccess) {
        fail_input("this is the CUDA build, and it found no usable GPU (%s). For the CPU, run `make BACKEND=cpu`.",
                   cudaGetErrorString(error));
    }
    gpu_index = local_rank % count;
    CUDA_CHECK(cudaSetDevice(gpu_index));
    CUDA_CHECK(cudaGetDeviceProperties(&properties, gpu_index));
    cudaFuncAttributes attributes;
    if (cudaFuncGetAttributes(&attributes, probe_kernel) != cudaSuccess) {
        fail_input("this build has no code for the %s. Run `make GPU_ARCH=%d%d`; it needs 80 or more.", properties.name,
                   properties.major, properties.minor);
    }

    cuda_stream(STREAM_COMPUTE), cuda_stream(STREAM_COLLECTIVE);

    Device device = {};
    device.backend = "cuda";
    snprintf(device.name, sizeof device.name, "%s", properties.name);
    CUDA_CHECK(cudaDeviceGetPCIBusId(device.bus_id, sizeof device.bus_id, gpu_index));
    memcpy(device.uuid, &properties.uuid, sizeof device.uuid);
    device.visible_gpus = count;
    for (int other = 0; other < count; other++) {
        int reaches = 0;
        if (other != gpu_index) CUDA_CHECK(cudaDeviceCanAccessPeer(&reaches, gpu_index, other));
        device.direct_peers += reaches;
    }
    device.is_gpu = true;
    device.has_fp8 = 10 * properties.major + properties.minor >= 89;
    CUDA_CHECK(cudaMemGetInfo(&device.free_bytes, &device.memory_bytes));
    device.sharers = 1;
    device.peak_flops = data_sheet_flops(properties.name);
    return device;
}

size_t backend_free_bytes(void) {
    size_t free_bytes, total_bytes;
    CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
    return free_bytes;
}

const char *backend_libraries(void) {
    static char text[128];
    int driver = 0;
    cudaDriverGetVersion(&driver);
    int used = snprintf(text, sizeof text, "CUDA %d.%d, cuBLASLt %zu", CUDART_VERSION / 1000,
                        CUDART_VERSION % 1000 / 10, cublasLtGetVersion());
    if (driver)
        snprintf(text + used, sizeof text - used, ", a driver for CUDA %d.%d", driver / 1000, driver % 1000 / 10);
    return text;
}

void backend_set_workspace(void *memory) { workspace_memory = (char *)memory; }

void *workspace(size_t bytes, Stream stream) {
    bool compute = stream == STREAM_COMPUTE;
    size_t limit = compute ? WORKSPACE_BYTES - COLLECTIVE_WORKSPACE_BYTES : COLLECTIVE_WORKSPACE_BYTES;
    if (!workspace_memory || bytes > limit) fail_run("an op needs %zu bytes of workspace and has %zu", bytes, limit);
    return workspace_memory + (compute ? COLLECTIVE_WORKSPACE_BYTES : 0);
}

void allow_shared_memory(const void *kernel, size_t bytes) {
    static std::unordered_map<const void *, size_t> allowed;
    if (bytes <= allowed[kernel]) return;
    if (bytes > properties.sharedMemPerBlockOptin) {
        fail_run("a kernel needs %zu bytes of shared memory, and the %s has %zu", bytes, properties.name,
                 properties.sharedMemPerBlockOptin);
    }
    CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes));
    allowed[kernel] = bytes;
}

OpScope::OpScope(const char *name, double flops, double bytes, Stream stream) {
    nvtxRangePushA(name);
    op_begin(name, stream, flops, bytes);
}

OpScope::~OpScope() {
    op_end();
    nvtxRangePop();
}

void *device_allocate(size_t bytes) {
    void *memory = nullptr;
    if (cudaMalloc(&memory, bytes) != cudaSuccess) {
        fail_run("cannot allocate %.2f GiB on the %s, which has %.2f GiB free. Is another program using it?",
                 bytes / 0x1p30, properties.name, backend_free_bytes() / 0x1p30);
    }
    CUDA_CHECK(cudaMemset(memory, 0, bytes));
    device_synchronize();
    return memory;
}

void device_free(void *memory) { CUDA_CHECK(cudaFree(memory)); }

void device_zero(void *memory, size_t bytes, Stream stream) {
    CUDA_CHECK(cudaMemsetAsync(memory, 0, bytes, cuda_stream(stream)));
    count_launch();
}

void device_forget(void *, size_t) {}

void device_copy(void *out, const void *in, size_t bytes, Stream stream) {
    CUDA_CHECK(cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, cuda_stream(stream)));
    count_launch();
}

// A copy from pageable memory returns once the driver has staged the bytes.
void device_upload(void *device, const void *host, size_t bytes) {
    CUDA_CHECK(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, streams[STREAM_COMPUTE]));
}

void device_download(void *host, const void *device, size_t bytes) {
    profile_catch_up();
    CUDA_CHECK(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, streams[STREAM_COMPUTE]));
    stream_synchronize(STREAM_COMPUTE);
}

void stream_synchronize(Stream stream) { CUDA_CHECK(cudaStreamSynchronize(cuda_stream(stream))); }
void device_synchronize(void) { CUDA_CHECK(cudaDeviceSynchronize()); }

cudaStream_t stream_of_this_thread() {
    if (!streams[STREAM_COMPUTE]) return nullptr;
    CUDA_CHECK(cudaSetDevice(gpu_index));  // a new thread starts on the first GPU
    return cudaStreamPerThread;
}

void device_copy_aside(void *out, const void *in, size_t bytes) {
    cudaStream_t stream = stream_of_this_thread();
    CUDA_CHECK(cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, stream));
    CUDA_CHECK(cudaStreamSynchronize(stream));
}

bool host_pin(void *memory, size_t bytes) {
    if (!stream_of_this_thread()) return false;
    if (cudaHostRegister(memory, bytes, cudaHostRegisterDefault) == cudaSuccess) return true;
    cudaGetLastError();  // or this thread's next launch would report it
    return false;
}

void host_unpin(void *memory) {
    if (stream_of_this_thread()) CUDA_CHECK(cudaHostUnregister(memory));
}

void pinned_copy(void *out, const void *in, size_t bytes, Stream stream) {
    OpScope scope("pinned_copy", 0, (double)bytes, stream);
    CUDA_CHECK(cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, cuda_stream(stream)));
    count_launch();
}

void *device_address(void *memory) {
    cudaPointerAttributes attributes;
    CUDA_CHECK(cudaPointerGetAttributes(&attributes, memory));
    if (!attributes.devicePointer) fail_run("the %s cannot reach pinned memory of the host", properties.name);
    return attributes.devicePointer;
}

Event *event_create(bool timed) {
    cudaEvent_t event;
    CUDA_CHECK(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming));
    return (Event *)event;
}

void event_destroy(Event *event) { CUDA_CHECK(cudaEventDestroy((cudaEvent_t)event)); }
void event_record(Event *event, Stream stream) { CUDA_CHECK(cudaEventRecord((cudaEvent_t)event, cuda_stream(stream))); }
void stream_wait(Stream stream, Event *event) {
    CUDA_CHECK(cudaStreamWaitEvent(cuda_stream(stream), (cudaEvent_t)event));
}

bool event_reached(Event *event) {
    cudaSetDevice(gpu_index);  // a new thread starts on the first GPU
    return cudaEventQuery((cudaEvent_t)event) == cudaSuccess;
}

double event_seconds(Event *start, Event *stop) {
    float milliseconds;
    CUDA_CHECK(cudaEventSynchronize((cudaEvent_t)stop));
    CUDA_CHECK(cudaEventElapsedTime(&milliseconds, (cudaEvent_t)start, (cudaEvent_t)stop));
    return milliseconds * 1e-3;
}
