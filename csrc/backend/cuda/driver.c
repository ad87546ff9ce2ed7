#include "backend/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

tm_cuda_functions tm_cuda;

static pthread_once_t load_once = PTHREAD_ONCE_INIT;
static tm_error load_error;

/* These are never released. Two threads may both retain the same context, which is harmless. */
static _Atomic(CUcontext) primary_contexts[TM_MAX_DEVICES];

/* The driver's state does not survive a fork, and its locks may have been held. */
static void
refuse_in_child(void)
{
    tm_error_set(&load_error, TM_DRIVER_ERROR,
                 "CUDA cannot be used in a process that was forked after it started: use the "
                 "'spawn' start method");
}

static void
load(void)
{
    static const struct {
        const char *name;
        void **slot;
    } functions[] = {
#define DESCRIBE(name) {#name, (void **)&tm_cuda.name},
        TM_CUDA_FUNCTIONS(DESCRIBE)
#undef DESCRIBE
    };
    tm_cuda.library = dlopen("libcuda.so.1", RTLD_NOW);
    if (tm_cuda.library == NULL) {
        tm_error_set(&load_error, TM_DRIVER_ERROR, "cannot load NVIDIA's driver: %s", dlerror());
        return;
    }
    for (size_t index = 0; index < TM_COUNT_OF(functions); index++) {
        *functions[index].slot = dlsym(tm_cuda.library, functions[index].name);
        if (*functions[index].slot == NULL) {
            tm_error_set(&load_error, TM_DRIVER_ERROR, "NVIDIA's driver is too old: it lacks %s",
                         functions[index].name);
            return;
        }
    }
    pthread_atfork(NULL, NULL, refuse_in_child);
    tm_cuda_check(tm_cuda.cuInit(0), "cuInit", &load_error);
}

tm_status
tm_cuda_load(tm_error *error)
{
    pthread_once(&load_once, load);
    return load_error.status == TM_OK ? TM_OK
                                      : tm_fail(error, TM_DRIVER_ERROR, "%s", load_error.message);
}

tm_status
tm_cuda_check(CUresult result, const char *call, tm_error *error)
{
    if (result == CUDA_SUCCESS)
        return TM_OK;
    const char *text = NULL;
    if (tm_cuda.cuGetErrorString(result, &text) != CUDA_SUCCESS || text == NULL)
        text = "unknown error";
    tm_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? TM_OUT_OF_MEMORY : TM_DRIVER_ERROR;
    return tm_fail(error, status, "CUDA error: %s (%s returned %d)", text, call, (int)result);
}

static CUresult
make_current(tm_cuda_scope *scope, int device, tm_cuda_context_mode mode)
{
    CUcontext current = NULL, primary = primary_contexts[device];
    CUresult result = tm_cuda.cuDeviceGet(&scope->device, device);
    if (result == CUDA_SUCCESS && primary == NULL) {
        result = tm_cuda.cuDevicePrimaryCtxRetain(&primary, scope->device);
        if (result == CUDA_SUCCESS)
            primary_contexts[device] = primary;
    }
    if (result == CUDA_SUCCESS)
        result = tm_cuda.cuCtxGetCurrent(&current);
    if (result != CUDA_SUCCESS || current == primary)
        return result;
    if (current == NULL && mode == TM_CUDA_KEEP_CONTEXT)
        return tm_cuda.cuCtxSetCurrent(primary);

    /* If a context of this device is current, keep it. It may be a green context, and stream 0
     * means the default stream of the current context. */
    CUdevice current_device;
    if (current != NULL && mode != TM_CUDA_PRIMARY_CONTEXT &&
        tm_cuda.cuCtxGetDevice(&current_device) == CUDA_SUCCESS && current_device == scope->device)
        return CUDA_SUCCESS;
    result = tm_cuda.cuCtxPushCurrent_v2(primary);
    scope->has_pushed_context = result == CUDA_SUCCESS;
    return result;
}

tm_status
tm_cuda_enter(tm_cuda_scope *scope, int device, tm_cuda_context_mode mode, tm_error *error)
{
    *scope = (tm_cuda_scope){.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    if (tm_cuda_load(error) != TM_OK)
        return TM_DRIVER_ERROR;
    if (device < 0 || device >= TM_MAX_DEVICES)
        return tm_fail(error, TM_DRIVER_ERROR, "torchmem cannot serve CUDA device %d", device);

    CUresult result = make_current(scope, device, mode);
    if (result != CUDA_SUCCESS)
        return tm_cuda_check(result, "setting the context", error);
    result = tm_cuda.cuThreadExchangeStreamCaptureMode(&scope->capture_mode);
    CUcontext popped;
    if (result != CUDA_SUCCESS && scope->has_pushed_context)
        tm_cuda.cuCtxPopCurrent_v2(&popped);
    return tm_cuda_check(result, "cuThreadExchangeStreamCaptureMode", error);
}

tm_status
tm_cuda_leave(tm_cuda_scope *scope, CUresult result, const char *call, tm_error *error)
{
    tm_cuda.cuThreadExchangeStreamCaptureMode(&scope->capture_mode);
    CUcontext popped;
    if (scope->has_pushed_context)
        tm_cuda.cuCtxPopCurrent_v2(&popped);
    return tm_cuda_check(result, call, error);
}

CUresult
tm_cuda_grant(uintptr_t address, size_t size_bytes, uint64_t accessors)
{
    CUmemAccessDesc grants[TM_MAX_DEVICES];
    size_t count = 0;
    for (; accessors != 0; accessors &= accessors - 1)
        grants[count++] = (CUmemAccessDesc){
            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = __builtin_ctzll(accessors)},
            .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
    return tm_cuda.cuMemSetAccess(address, size_bytes, grants, count);
}
