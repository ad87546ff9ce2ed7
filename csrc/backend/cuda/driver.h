/* Loads NVIDIA's driver at run time, and prepares any thread to call it. */
#ifndef TM_BACKEND_CUDA_DRIVER_H
#define TM_BACKEND_CUDA_DRIVER_H

#include <cuda.h>

#include "backend/backend.h"

/* The names include their version suffixes. Otherwise a newer cuda.h could redirect a name to a
 * version that an older driver lacks. */
#define TM_CUDA_FUNCTIONS(X)                                                                       \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxPopCurrent_v2)                                                                          \
    X(cuCtxPushCurrent_v2)                                                                         \
    X(cuCtxSetCurrent)                                                                             \
    X(cuCtxSynchronize)                                                                            \
    X(cuDeviceCanAccessPeer)                                                                       \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetAttribute)                                                                        \
    X(cuDeviceGetCount)                                                                            \
    X(cuDevicePrimaryCtxGetState)                                                                  \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDeviceTotalMem_v2)                                                                         \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy_v2)                                                                           \
    X(cuEventQuery)                                                                                \
    X(cuEventRecord)                                                                               \
    X(cuGetErrorString)                                                                            \
    X(cuInit)                                                                                      \
    X(cuIpcGetMemHandle)                                                                           \
    X(cuMemAddressFree)                                                                            \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemAlloc_v2)                                                                               \
    X(cuMemCreate)                                                                                 \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemFree_v2)                                                                                \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemGetInfo_v2)                                                                             \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemMap)                                                                                    \
    X(cuMemRelease)                                                                                \
    X(cuMemSetAccess)                                                                              \
    X(cuMemUnmap)                                                                                  \
    X(cuMemcpyDtoD_v2)                                                                             \
    X(cuStreamQuery)                                                                               \
    X(cuStreamIsCapturing)                                                                         \
    X(cuThreadExchangeStreamCaptureMode)

typedef struct {
    void *library;
#define TM_CUDA_DECLARE(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    TM_CUDA_FUNCTIONS(TM_CUDA_DECLARE)
#undef TM_CUDA_DECLARE
} tm_cuda_functions;

/* Valid once tm_cuda_load or tm_cuda_enter has succeeded. The driver is never unloaded, so during
 * exit its functions return errors instead of crashing. */
extern tm_cuda_functions tm_cuda;

/* Loads and starts the driver, unless that has been done. */
tm_status tm_cuda_load(tm_error *error);

typedef enum {
    /* Use any context of the device, and afterwards restore the thread's previous context. */
    TM_CUDA_RESTORE_CONTEXT,
    /* The same, except that a thread that had no context keeps the device's primary context, as it
     * would after cudaMalloc. Libraries that call the driver directly rely on that. */
    TM_CUDA_KEEP_CONTEXT,
    /* Use the primary context. Synchronising it also waits for the green contexts made from it. */
    TM_CUDA_PRIMARY_CONTEXT,
} tm_cuda_context_mode;

typedef struct {
    CUdevice device;
    CUstreamCaptureMode capture_mode;
    bool has_pushed_context;
} tm_cuda_scope;

/* Makes a context of the device current, and relaxes this thread's capture mode: a capture on any
 * thread would otherwise forbid most of our calls. Loads the driver on first use. */
tm_status tm_cuda_enter(tm_cuda_scope *scope, int device, tm_cuda_context_mode mode,
                        tm_error *error);

/* Undoes tm_cuda_enter, and returns tm_cuda_check(result, call, error). */
tm_status tm_cuda_leave(tm_cuda_scope *scope, CUresult result, const char *call, tm_error *error);

/* Converts the result of the driver function named `call` to a status. */
tm_status tm_cuda_check(CUresult result, const char *call, tm_error *error);

/* Within a scope: lets each device whose bit is set read and write a run of whole mappings. */
CUresult tm_cuda_grant(uintptr_t address, size_t size_bytes, uint64_t accessors);

/* Makes sure that the user gets a hint if the driver rejects another library's call on our virtual
 * memory (refusals.c). Call it whenever virtual memory is in use. */
void tm_cuda_explain_refusals(void);

#endif
