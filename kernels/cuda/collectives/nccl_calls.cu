// Collectives on GPUs are NCCL's.
#include "kernels/cuda/collectives/nccl_calls.cuh"

Communicator communicators[N_GROUPS];

void require_success(ncclResult_t result, Group group) {
    if (result == ncclSuccess) return;
    fail_run("NCCL failed: %s (%s). %s", ncclGetErrorString(result), ncclGetLastError(nullptr),
             communicators[group].advice);
}

ncclResult_t nccl_all_gather(void *out, const void *in, size_t bytes, Group group) {
    return ncclAllGather(in, out, bytes, ncclUint8, communicators[group].nccl, cuda_stream(STREAM_COLLECTIVE));
}

ncclResult_t nccl_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    ncclComm_t nccl = communicators[group].nccl;
    cudaStream_t stream = cuda_stream(STREAM_COLLECTIVE);
#if HAS_COPY_ENGINE_PATH
    return ncclAlltoAll(in, out, bytes, ncclUint8, nccl, stream);
#else
    require_success(ncclGroupStart(), group);
    for (int peer = 0; peer < group_size(group); peer++) {
        require_success(ncclSend((const char *)in + peer * bytes, bytes, ncclUint8, peer, nccl, stream), group);
        require_success(ncclRecv((char *)out + peer * bytes, bytes, ncclUint8, peer, nccl, stream), group);
    }
    return ncclGroupEnd();
#endif
}

void collective_all_gather(void *out, const void *in, size_t bytes, Group group) {
    OpScope scope("all_gather", 0, (double)bytes * (group_size(group) - 1), STREAM_COLLECTIVE);
    require_success(nccl_all_gather(out, in, bytes, group), group);
    count_launch();
}

void collective_all_to_all(void *out, const void *in, size_t bytes, Group group) {
    OpScope scope("all_to_all", 0, (double)bytes * (group_size(group) - 1), STREAM_COLLECTIVE);
    require_success(nccl_all_to_all(out, in, bytes, group), group);
    count_launch();
}

void disconnect(Group group, bool failed) {
    Communicator &own = communicators[group];
    if (!own.nccl) return;
    if (!failed) device_synchronize();
#if HAS_COPY_ENGINE_PATH
    // Before NCCL 2.29.7, a window that is still registered keeps its memory after the communicator has gone.
    if (own.window) ncclCommWindowDeregister(own.nccl, own.window);
    own.window = nullptr;
#endif
    if (failed) ncclCommAbort(own.nccl);
    if (!failed) require_success(ncclCommDestroy(own.nccl), group);
    own.nccl = nullptr;
}

void collectives_finalize(void) {
    disconnect(GROUP_SHARD, false);
    disconnect(GROUP_REPLICA, false);
}
