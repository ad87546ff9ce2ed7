#include "backend/cuda/backend.h"

#include <sched.h>

#include "backend/cuda/driver.h"
#include "os/host.h"

/* Makes one driver call between tm_cuda_enter and tm_cuda_leave, and evaluates to its status. */
#define CALL(device, mode, error, function, ...)                                                   \
    __extension__({                                                                                \
        tm_cuda_scope scope;                                                                       \
        tm_status entered = tm_cuda_enter(&scope, device, mode, error);                            \
        entered != TM_OK ? entered                                                                 \
                         : tm_cuda_leave(&scope, tm_cuda.function(__VA_ARGS__), #function, error); \
    })

#define UNUSED __attribute__((unused))

enum {
    SHARE_OF_HOST_LEFT_FREE = 16,
};

/* Each is written by `open`, and read afterwards, under its device's lock. */
static CUmemAllocationProp page_properties[TM_MAX_DEVICES];
static size_t granules_bytes[TM_MAX_DEVICES];

static bool
has_attribute(CUdevice device, CUdevice_attribute attribute)
{
    int value = 0;
    return tm_cuda.cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

/* Tests the properties by creating, mapping and releasing one page. Running out of memory counts as
 * success, since it does not show that they are unsupported. */
static bool
pages_work(const CUmemAllocationProp *properties, size_t granule_bytes)
{
    CUdeviceptr address;
    CUmemGenericAllocationHandle page;
    if (tm_cuda.cuMemAddressReserve(&address, granule_bytes, 0, 0, 0) != CUDA_SUCCESS)
        return false;
    CUresult result = tm_cuda.cuMemCreate(&page, granule_bytes, properties, 0);
    if (result == CUDA_SUCCESS) {
        result = tm_cuda.cuMemMap(address, granule_bytes, 0, page, 0);
        if (result == CUDA_SUCCESS) {
            result = tm_cuda_grant(address, granule_bytes, (uint64_t)1 << properties->location.id);
            tm_cuda.cuMemUnmap(address, granule_bytes);
        }
        tm_cuda.cuMemRelease(page);
    }
    tm_cuda.cuMemAddressFree(address, granule_bytes);
    return result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY;
}

/* The granule size for pages with these properties, or 0 if the driver cannot make them. */
static size_t
granule_for(const CUmemAllocationProp *properties)
{
    size_t bytes = 0;
    CUresult result = tm_cuda.cuMemGetAllocationGranularity(&bytes, properties,
                                                            CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    bool is_power_of_two = result == CUDA_SUCCESS && bytes != 0 && (bytes & (bytes - 1)) == 0;
    return is_power_of_two && pages_work(properties, bytes) ? bytes : 0;
}

/* Chooses the properties of the device's pages. A page can be shared with another process, or
 * registered with a network card, only if it was created with that property. Some drivers, such as
 * WSL's, advertise a property and then fail, so we test each combination, the most capable first.
 * Returns the granule size, or 0 if the device has no virtual memory. */
static size_t
describe_pages(CUdevice handle, int device)
{
    if (!has_attribute(handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED))
        return 0;
    bool can_share =
        has_attribute(handle, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    bool can_register =
        has_attribute(handle, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    for (int shares = can_share; shares >= 0; shares--) {
        for (int registers = can_register; registers >= 0; registers--) {
            page_properties[device] = (CUmemAllocationProp){
                .type = CU_MEM_ALLOCATION_TYPE_PINNED,
                .requestedHandleTypes =
                    shares ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
                .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                .allocFlags.gpuDirectRDMACapable = (unsigned char)registers,
            };
            size_t granule_bytes = granule_for(&page_properties[device]);
            if (granule_bytes != 0)
                return granule_bytes;
        }
    }
    return 0;
}

static tm_status
open_device(tm_backend *self UNUSED, int device, tm_device_facts *out, tm_error *error)
{
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_RESTORE_CONTEXT, error);
    if (status != TM_OK)
        return status;
    out->granule_bytes = granules_bytes[device] = describe_pages(scope.device, device);
    CUresult result = tm_cuda.cuDeviceTotalMem_v2(&out->total_bytes, scope.device);
    return tm_cuda_leave(&scope, result, "cuDeviceTotalMem", error);
}

static tm_status
free_bytes(tm_backend *self UNUSED, int device, size_t *out, tm_error *error)
{
    size_t total_bytes;
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemGetInfo_v2, out, &total_bytes);
}

static tm_status
plain_alloc(tm_backend *self UNUSED, int device, size_t size_bytes, uintptr_t *out, tm_error *error)
{
    CUdeviceptr address = 0;
    tm_status status =
        CALL(device, TM_CUDA_KEEP_CONTEXT, error, cuMemAlloc_v2, &address, size_bytes);
    *out = address;
    return status;
}

static tm_status
plain_free(tm_backend *self UNUSED, int device, uintptr_t address, size_t size_bytes UNUSED,
           tm_error *error)
{
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemFree_v2, address);
}

static tm_status
reserve(tm_backend *self UNUSED, int device, size_t size_bytes, uintptr_t *out, tm_error *error)
{
    CUdeviceptr address = 0;
    tm_status status = CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemAddressReserve, &address,
                            size_bytes, granules_bytes[device], 0, 0);
    *out = address;
    if (status == TM_OK)
        tm_cuda_explain_refusals();
    return status;
}

static tm_status
unreserve(tm_backend *self UNUSED, int device, uintptr_t address, size_t size_bytes,
          tm_error *error)
{
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemAddressFree, address, size_bytes);
}

static tm_status
create(tm_backend *self UNUSED, int device, size_t size_bytes, tm_page_handle *out, tm_error *error)
{
    CUmemGenericAllocationHandle page = 0;
    tm_status status = CALL(device, TM_CUDA_KEEP_CONTEXT, error, cuMemCreate, &page, size_bytes,
                            &page_properties[device], 0);
    *out = page;
    return status;
}

static CUmemAllocationProp
host_properties(CUdevice device)
{
    int nearest_node = 0; /* The driver gives -1 on a machine without NUMA, and then wants 0. */
    tm_cuda.cuDeviceGetAttribute(&nearest_node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_HOST_NUMA, .id = TM_MAX(nearest_node, 0)},
    };
}

/* These pages are locked in memory. The kernel would rather kill a process than refuse them, so we
 * refuse first. */
static tm_status
create_on_host(tm_backend *self UNUSED, int device, size_t size_bytes, tm_page_handle *out,
               tm_error *error)
{
    tm_host_memory host = tm_host_usable_memory(TM_HOST_ROOT);
    if (size_bytes + host.total_bytes / SHARE_OF_HOST_LEFT_FREE > host.available_bytes)
        return tm_fail(error, TM_OUT_OF_MEMORY, "the host has too little free memory");
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_KEEP_CONTEXT, error);
    if (status != TM_OK)
        return status;
    CUmemAllocationProp properties = host_properties(scope.device);
    CUmemGenericAllocationHandle page = 0;
    CUresult result = tm_cuda.cuMemCreate(&page, size_bytes, &properties, 0);
    *out = page;
    return tm_cuda_leave(&scope, result, "cuMemCreate", error);
}

tm_status
tm_cuda_backend_try_host_page(tm_error *error)
{
    tm_status status = tm_cuda_load(error);
    if (status != TM_OK)
        return status;
    CUmemAllocationProp properties = host_properties(0);
    CUmemGenericAllocationHandle page;
    CUresult result = tm_cuda.cuMemCreate(&page, 2 * TM_MIB, &properties, 0);
    if (result == CUDA_SUCCESS)
        tm_cuda.cuMemRelease(page);
    return result == CUDA_ERROR_OUT_OF_MEMORY ? TM_OK : tm_cuda_check(result, "cuMemCreate", error);
}

static tm_status
release(tm_backend *self UNUSED, int device, tm_page_handle page, size_t size_bytes UNUSED,
        tm_error *error)
{
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemRelease, page);
}

static tm_status
map(tm_backend *self UNUSED, int device, uintptr_t address, size_t size_bytes, tm_page_handle page,
    tm_error *error)
{
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemMap, address, size_bytes, 0, page, 0);
}

static tm_status
grant(tm_backend *self UNUSED, int device, uintptr_t address, size_t size_bytes, uint64_t accessors,
      tm_error *error)
{
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_RESTORE_CONTEXT, error);
    if (status != TM_OK)
        return status;
    CUresult result = tm_cuda_grant(address, size_bytes, accessors);
    return tm_cuda_leave(&scope, result, "cuMemSetAccess", error);
}

static tm_status
unmap(tm_backend *self UNUSED, int device, uintptr_t address, size_t size_bytes, tm_error *error)
{
    return CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuMemUnmap, address, size_bytes);
}

static tm_status
event_create(tm_backend *self UNUSED, int device, tm_backend_event *out, tm_error *error)
{
    CUevent event = NULL;
    tm_status status = CALL(device, TM_CUDA_RESTORE_CONTEXT, error, cuEventCreate, &event,
                            CU_EVENT_DISABLE_TIMING);
    *out = (tm_backend_event)event;
    return status;
}

static void
event_destroy(tm_backend *self UNUSED, int device, tm_backend_event event)
{
    (void)CALL(device, TM_CUDA_RESTORE_CONTEXT, NULL, cuEventDestroy_v2, (CUevent)event);
}

bool
tm_cuda_backend_has_context(int device)
{
    CUdevice handle;
    unsigned flags;
    int is_active = 0;
    return tm_cuda.cuDeviceGet(&handle, device) == CUDA_SUCCESS &&
           tm_cuda.cuDevicePrimaryCtxGetState(handle, &flags, &is_active) == CUDA_SUCCESS &&
           is_active != 0;
}

bool
tm_cuda_backend_can_access(int accessor, int owner)
{
    CUdevice from, to;
    int can_access = 0;
    return tm_cuda.cuDeviceGet(&from, accessor) == CUDA_SUCCESS &&
           tm_cuda.cuDeviceGet(&to, owner) == CUDA_SUCCESS &&
           tm_cuda.cuDeviceCanAccessPeer(&can_access, from, to) == CUDA_SUCCESS && can_access != 0;
}

bool
tm_cuda_backend_may_be_capturing(int device, tm_stream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    return stream != 0 && (CALL(device, TM_CUDA_RESTORE_CONTEXT, NULL, cuStreamIsCapturing,
                                (CUstream)stream, &capture) != TM_OK ||
                           capture != CU_STREAM_CAPTURE_STATUS_NONE);
}

static CUresult
check_not_capturing(tm_stream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = tm_cuda.cuStreamIsCapturing((CUstream)stream, &capture);
    return result == CUDA_SUCCESS && capture != CU_STREAM_CAPTURE_STATUS_NONE
               ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
               : result;
}

static tm_status
event_record(tm_backend *self UNUSED, int device, tm_backend_event event, tm_stream stream,
             tm_error *error)
{
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_RESTORE_CONTEXT, error);
    if (status != TM_OK)
        return status;
    /* Never use an event recorded on a capturing stream: it becomes part of the graph, and querying
     * it would invalidate the capture. The allocator may not know of the capture, because other
     * libraries never tell it and torch tells it only after the start. We check both before and
     * after, since another thread may begin a capture between any two calls. */
    CUresult result = check_not_capturing(stream);
    if (result == CUDA_SUCCESS)
        result = tm_cuda.cuEventRecord((CUevent)event, (CUstream)stream);
    if (result == CUDA_SUCCESS)
        result = check_not_capturing(stream);
    return tm_cuda_leave(&scope, result, "cuEventRecord", error);
}

static tm_status
event_query(tm_backend *self UNUSED, int device, tm_backend_event event, bool *is_done,
            tm_error *error)
{
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_RESTORE_CONTEXT, error);
    if (status != TM_OK)
        return status;
    CUresult result = tm_cuda.cuEventQuery((CUevent)event);
    *is_done = result == CUDA_SUCCESS;
    return tm_cuda_leave(&scope, result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result,
                         "cuEventQuery", error);
}

static tm_status
event_wait(tm_backend *self, int device, tm_backend_event event, tm_error *error)
{
    bool is_done = false;
    tm_status status;
    while ((status = event_query(self, device, event, &is_done, error)) == TM_OK && !is_done)
        sched_yield();
    return status;
}

static tm_status
synchronize(tm_backend *self UNUSED, int device, tm_error *error)
{
    tm_cuda_scope scope;
    tm_status status = tm_cuda_enter(&scope, device, TM_CUDA_PRIMARY_CONTEXT, error);
    if (status != TM_OK)
        return status;
    return tm_cuda_leave(&scope, tm_cuda.cuCtxSynchronize(), "cuCtxSynchronize", error);
}

static bool
stream_is_idle(tm_backend *self UNUSED, int device, tm_stream stream)
{
    tm_cuda_scope scope;
    if (tm_cuda_enter(&scope, device, TM_CUDA_RESTORE_CONTEXT, NULL) != TM_OK)
        return false;
    bool is_idle = check_not_capturing(stream) == CUDA_SUCCESS &&
                   tm_cuda.cuStreamQuery((CUstream)stream) == CUDA_SUCCESS;
    return tm_cuda_leave(&scope, CUDA_SUCCESS, "cuStreamQuery", NULL) == TM_OK && is_idle;
}

static tm_status
copy(tm_backend *self, int device, uintptr_t to, uintptr_t from, size_t size_bytes, tm_error *error)
{
    tm_status status =
        CALL(device, TM_CUDA_PRIMARY_CONTEXT, error, cuMemcpyDtoD_v2, to, from, size_bytes);
    return status == TM_OK ? synchronize(self, device, error) : status;
}

tm_backend *
tm_cuda_backend(void)
{
    static tm_backend backend = {
        .open = open_device,
        .free_bytes = free_bytes,
        .plain_alloc = plain_alloc,
        .plain_free = plain_free,
        .reserve = reserve,
        .unreserve = unreserve,
        .create = create,
        .create_on_host = create_on_host,
        .copy = copy,
        .release = release,
        .map = map,
        .grant = grant,
        .unmap = unmap,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_query = event_query,
        .event_wait = event_wait,
        .stream_is_idle = stream_is_idle,
        .synchronize = synchronize,
    };
    return &backend;
}
