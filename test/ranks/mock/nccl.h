// The calls of NCCL that the trainer makes, for gpu.cc to define. The build sets NCCL_VERSION_CODE.
#pragma once

#include <stddef.h>

#define NCCL_VERSION(major, minor, patch) ((major)*10000 + (minor)*100 + (patch))

enum ncclResult_t { ncclSuccess, ncclSystemError };
enum ncclDataType_t { ncclUint8 };
typedef struct MockCommunicator *ncclComm_t;
struct ncclUniqueId {
    char bytes[128];
};
struct ncclConfig_t {
    int maxCTAs, cgaClusterSize, CTAPolicy;
};
#define NCCL_CONFIG_INITIALIZER \
    {}

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t communicator);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config);
ncclResult_t ncclCommDestroy(ncclComm_t communicator);
ncclResult_t ncclCommAbort(ncclComm_t communicator);
ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t, void *stream);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t, int peer, ncclComm_t, void *stream);
ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t, int peer, ncclComm_t, void *stream);

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
#define NCCL_CTA_POLICY_ZERO 2
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
typedef void *ncclWindow_t;

ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommWindowRegister(ncclComm_t, void *memory, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t, ncclWindow_t window);
ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t, ncclComm_t, void *stream);
#endif
