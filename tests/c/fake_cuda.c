/* Stands in for the CUDA runtime and driver, so that a CUDA build of torch starts with no GPU.
 *
 * Preload it. Device memory is host memory and copies are real, but kernels do nothing. It fails
 * the calls that the driver would: with no context, after a fork, or when a capture forbids them.
 * Handles and enumerations are plain integers here, with the values that cuda.h gives them. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define TOTAL_BYTES (4096 * MIB)

enum {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_CONTEXT = 201,
    NOT_READY = 600,
    ILLEGAL_IN_CAPTURE = 900,
    UNKNOWN = 999,
    DEVICE_COUNT = 2,
    RELAXED = 2,
    HOST_NODE = 3, /* a type of location */
    MAX_DESCRIPTORS = 1 << 14,
};

/* Tests read and write these through ctypes. */
atomic_int fake_is_busy;     /* Events do not complete until something waits. */
atomic_int fake_violations;  /* Calls that the driver would have refused. */
atomic_int fake_contexts;    /* A bit for each device that has had one. */
atomic_int fake_peer_grants; /* Mappings opened to a device that does not own them. */
atomic_int fake_peer_copies;
atomic_int fake_capture_query_error;
atomic_int fake_loses_race; /* Another thread begins a capture just before the next event. */
atomic_size_t fake_used_bytes;

static atomic_uintptr_t capturing_stream, captured_event, last_handle;
static atomic_ullong capture_id;
static atomic_int owning_process;
static atomic_bool is_newest_page_broken;
static size_t charged_bytes[MAX_DESCRIPTORS];
static void *plain_addresses[MAX_DESCRIPTORS];

/* A context is its device plus one. */
static _Thread_local uintptr_t contexts[8];
static _Thread_local int context_top, capture_mode, last_error;

static int
violation(int error, const char *call)
{
    fprintf(stderr, "fake CUDA: %s fails with %d\n", call, error);
    fake_violations++;
    return error;
}

static int
check_unsafe(const char *call)
{
    if (owning_process != 0 && owning_process != getpid())
        return violation(NOT_INITIALIZED, call);
    if (contexts[context_top] == 0)
        return violation(NO_CONTEXT, call);
    return capturing_stream != 0 && capture_mode != RELAXED ? violation(ILLEGAL_IN_CAPTURE, call)
                                                            : 0;
}

static int
give(void *out, uintptr_t value)
{
    memcpy(out, &value, sizeof value);
    return 0;
}

static int
give_int(int *out, int value)
{
    *out = value;
    return 0;
}

static int
give_handle(void *out)
{
    return give(out, last_handle += 256);
}

/* ---- The driver ---- */

int
cuInit(void)
{
    return 0;
}
int
cuDriverGetVersion(int *out)
{
    return give_int(out, 13000);
}
int
cuGetErrorString(int error, const char **out)
{
    (void)error;
    return give(out, (uintptr_t)"fake error");
}
int
cuDeviceGet(int *out, int device)
{
    return give_int(out, device);
}
int
cuDeviceGetCount(int *out)
{
    return give_int(out, DEVICE_COUNT);
}
int
cuDeviceCanAccessPeer(int *out)
{
    return give_int(out, getenv("FAKE_NO_PEERS") == NULL);
}
int
cuDeviceTotalMem_v2(size_t *out)
{
    return give(out, TOTAL_BYTES);
}
int
cuCtxGetCurrent(void *out)
{
    return give(out, contexts[context_top]);
}
int
cuCtxGetDevice(int *out)
{
    return give_int(out, (int)contexts[context_top] - 1);
}
int
cuCtxPopCurrent_v2(void *out)
{
    return give(out, contexts[context_top--]);
}
int
cuCtxPushCurrent_v2(uintptr_t context)
{
    contexts[++context_top] = context;
    return 0;
}
int
cuCtxSetCurrent(uintptr_t context)
{
    contexts[context_top] = context;
    return 0;
}

int
cuDeviceGetAttribute(int *out, int attribute)
{
    enum {
        VIRTUAL_MEMORY = 102,
        DESCRIPTOR_HANDLES = 103,
        RDMA = 110,
    };
    return give_int(out, (attribute == VIRTUAL_MEMORY && getenv("FAKE_NO_VIRTUAL") == NULL) ||
                             attribute == DESCRIPTOR_HANDLES || attribute == RDMA);
}

int
cuDevicePrimaryCtxRetain(void *out, int device)
{
    owning_process = getpid();
    fake_contexts |= 1 << device;
    return give(out, (uintptr_t)device + 1);
}

int
cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active)
{
    *flags = 0;
    return give_int(is_active, fake_contexts >> device & 1);
}

int
cuCtxSynchronize(void)
{
    if (capturing_stream != 0)
        return violation(ILLEGAL_IN_CAPTURE, __func__);
    fake_is_busy = 0;
    return check_unsafe(__func__);
}

int
cuThreadExchangeStreamCaptureMode(int *mode)
{
    int previous = capture_mode;
    capture_mode = *mode;
    return give_int(mode, previous);
}

int
cuStreamIsCapturing(uintptr_t stream, int *out)
{
    return give_int(out, stream != 0 && stream == capturing_stream);
}

int
cuStreamQuery(uintptr_t stream)
{
    if (stream != 0 && stream == capturing_stream)
        return violation(ILLEGAL_IN_CAPTURE, __func__);
    return fake_is_busy ? NOT_READY : check_unsafe(__func__);
}

int
cuMemcpyDtoD_v2(void *to, const void *from, size_t size_bytes)
{
    memcpy(to, from, size_bytes);
    return check_unsafe(__func__);
}

int
cuEventCreate(void *out)
{
    return give_handle(out) | check_unsafe(__func__);
}
int
cuEventDestroy_v2(void)
{
    return 0;
}
int
cuEventQuery(uintptr_t event)
{
    if (event == captured_event)
        return violation(ILLEGAL_IN_CAPTURE, __func__);
    return fake_is_busy ? NOT_READY : check_unsafe(__func__);
}

int
cuEventRecord(uintptr_t event, uintptr_t stream)
{
    if (atomic_exchange(&fake_loses_race, 0)) {
        capturing_stream = stream;
        captured_event = event;
        return 0;
    }
    if (event == captured_event)
        captured_event = 0;
    return stream != 0 && stream == capturing_stream ? violation(ILLEGAL_IN_CAPTURE, __func__)
                                                     : check_unsafe(__func__);
}

int
cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = TOTAL_BYTES - fake_used_bytes;
    return give(total_bytes, TOTAL_BYTES);
}

int
cuMemGetAllocationGranularity(size_t *out)
{
    return give(out, getenv("FAKE_LARGE_GRANULE") != NULL ? 8 * MIB : 2 * MIB);
}

/* CUmemAllocationProp */
typedef struct {
    int type, handle_types, location[2];
    void *metadata;
    unsigned char compression, is_rdma_capable;
} page_properties;

/* FAKE_BROKEN names the kinds of page that are advertised but do not work. */
static bool
is_broken(const page_properties *properties)
{
    const char *kind = getenv("FAKE_BROKEN");
    return kind != NULL && properties != NULL &&
           (strcmp(kind, "all") == 0 ||
            (strcmp(kind, "rdma") == 0 && properties->is_rdma_capable) ||
            (strcmp(kind, "shareable") == 0 && properties->handle_types != 0));
}

/* A page is a file in memory, and its handle the descriptor. */
int
cuMemCreate(uint64_t *out, size_t size_bytes, const page_properties *properties)
{
    bool is_on_host = properties != NULL && properties->location[0] == HOST_NODE;
    if (is_on_host && getenv("FAKE_OLD_DRIVER") != NULL)
        return INVALID_VALUE;
    int error = is_on_host && contexts[context_top] == 0 ? 0 : check_unsafe(__func__);
    is_newest_page_broken = is_broken(properties);
    size_t device_bytes = is_on_host ? 0 : size_bytes;
    if (error != 0 || device_bytes > TOTAL_BYTES - fake_used_bytes)
        return error != 0 ? error : OUT_OF_MEMORY;
    int page = memfd_create("page", MFD_CLOEXEC);
    if (page < 0 || page >= MAX_DESCRIPTORS || ftruncate(page, (off_t)size_bytes) != 0)
        return OUT_OF_MEMORY;
    fake_used_bytes += charged_bytes[page] = device_bytes;
    return give(out, (uintptr_t)page);
}

int
cuMemRelease(uint64_t page)
{
    fake_used_bytes -= charged_bytes[page];
    charged_bytes[page] = 0;
    return close((int)page) == 0 ? 0 : violation(INVALID_VALUE, __func__);
}

/* The default alignment is exactly the least that a mapping needs. */
int
cuMemAddressReserve(void *out, size_t size_bytes, size_t alignment)
{
    char *start = mmap(NULL, size_bytes + 10 * MIB, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uintptr_t aligned = ((uintptr_t)start | (8 * MIB - 1)) + 1;
    return start == MAP_FAILED ? OUT_OF_MEMORY : give(out, aligned + (alignment ? 0 : 2 * MIB));
}

int
cuMemAddressFree(void *address, size_t size_bytes)
{
    return munmap(address, size_bytes);
}

int
cuMemMap(void *address, size_t size_bytes, size_t offset, uint64_t page)
{
    struct stat file;
    if (fstat((int)page, &file) != 0 || offset != 0 || (size_t)file.st_size != size_bytes)
        return violation(INVALID_VALUE, __func__);
    mmap(address, size_bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, (int)page, 0);
    return 0;
}

int
cuMemSetAccess(void *address, size_t size_bytes, const int (*grants)[3], size_t count)
{
    if (is_newest_page_broken)
        return UNKNOWN;
    for (size_t index = 0; index < count; index++)
        fake_peer_grants += grants[index][1] != (int)contexts[context_top] - 1;
    return mprotect(address, size_bytes, PROT_READ | PROT_WRITE);
}

int
cuMemUnmap(void *address, size_t size_bytes)
{
    mmap(address, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED,
         -1, 0);
    return 0;
}

int
cuMemExportToShareableHandle(int *out, uint64_t page)
{
    return give_int(out, dup((int)page));
}
int
cuMemImportFromShareableHandle(void *out, uintptr_t descriptor)
{
    return give(out, (uintptr_t)dup((int)descriptor));
}

int
cuMemAlloc_v2(void **out, size_t size_bytes)
{
    uint64_t page;
    int error = cuMemCreate(&page, size_bytes, NULL);
    if (error != 0)
        return error;
    *out = plain_addresses[page] =
        mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, (int)page, 0);
    return 0;
}

static int
find_plain(const void *address)
{
    int page = MAX_DESCRIPTORS - 1;
    while (page >= 0 && plain_addresses[page] != address)
        page--;
    return page;
}

int
cuMemFree_v2(void *address)
{
    int page = find_plain(address);
    if (address == NULL || page < 0)
        return address == NULL ? 0 : violation(INVALID_VALUE, __func__);
    plain_addresses[page] = NULL;
    munmap(address, charged_bytes[page]);
    return cuMemRelease((uint64_t)page);
}

typedef struct {
    char path[64];
} ipc_handle;

int
cuIpcGetMemHandle(ipc_handle *out, void *address)
{
    *out = (ipc_handle){0};
    snprintf(out->path, sizeof out->path, "/proc/%d/fd/%d", getpid(), find_plain(address));
    return find_plain(address) >= 0 ? 0 : violation(INVALID_VALUE, __func__);
}

/* ---- The runtime, which gives a thread a context when it needs one ---- */

int
cudaSetDevice(int device)
{
    return cuDevicePrimaryCtxRetain(&contexts[context_top], device);
}

static int
settle(void)
{
    return contexts[context_top] == 0 ? cudaSetDevice(0) : 0;
}

int
cudaGetDevice(int *out)
{
    return give_int(out, contexts[context_top] != 0 ? (int)contexts[context_top] - 1 : 0);
}
int
cudaMalloc(void **out, size_t size_bytes)
{
    settle();
    int error = cuMemAlloc_v2(out, size_bytes);
    return error != 0 ? last_error = error : 0;
}
int
cudaPeekAtLastError(void)
{
    return last_error;
}
int
cudaGetLastError(void)
{
    int error = last_error;
    last_error = 0;
    return error;
}
int
cudaEventQuery(void)
{
    return fake_is_busy ? NOT_READY : 0;
}
int
cudaDeviceSynchronize(void)
{
    return fake_is_busy = 0;
}
int
cudaDriverGetVersion(int *out)
{
    return give_int(out, 13000);
}
int
cudaDeviceGetAttribute(int *out)
{
    return give_int(out, 1);
}
int
cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    return give_int(greatest, -3);
}
int
cudaMemcpy(void *to, const void *from, size_t size_bytes)
{
    memmove(to, from, size_bytes);
    return 0;
}
int
cudaMemsetAsync(void *to, int byte, size_t size_bytes)
{
    memset(to, byte, size_bytes);
    return 0;
}
int
cudaHostAlloc(void **out, size_t size_bytes)
{
    return posix_memalign(out, 4096, size_bytes);
}
int
cudaGraphGetNodes(void *graph, void *nodes, size_t *count)
{
    (void)graph, (void)nodes;
    return give(count, 1);
}

int
cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size_bytes)
{
    fake_peer_copies += to_device != from_device;
    return cudaMemcpy(to, from, size_bytes);
}

/* The start of cudaDeviceProp, which is the same in CUDA 12 and 13. */
int
cudaGetDeviceProperties(void *out)
{
    struct {
        char name[256], identifiers[32];
        size_t total_bytes;
    } properties = {.name = "Fake", .total_bytes = TOTAL_BYTES};
    memcpy(out, &properties, sizeof properties);
    for (int *number = (int *)((char *)out + sizeof properties); (char *)number < (char *)out + 700;
         number++)
        *number = 9; /* The capability, and counts that torch divides by. */
    return 0;
}

int
cudaIpcOpenMemHandle(void **out, ipc_handle handle)
{
    struct stat file;
    int page = open(handle.path, O_RDWR);
    if (page < 0 || fstat(page, &file) != 0)
        return INVALID_VALUE;
    *out = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, page, 0);
    return close(page);
}

int
cudaStreamBeginCapture(uintptr_t stream)
{
    capturing_stream = stream;
    capture_id++;
    return 0;
}
int
cudaStreamEndCapture(void *stream, void *graph)
{
    (void)stream;
    capturing_stream = 0;
    return give_handle(graph);
}

int
cudaStreamGetCaptureInfo(uintptr_t stream, int *status, unsigned long long *id)
{
    if (id != NULL)
        *id = capture_id;
    return cuStreamIsCapturing(stream, status) | fake_capture_query_error;
}

static int
unsupported(void)
{
    return 801;
}

int
cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, uint64_t flags,
                                 int *result)
{
    (void)version, (void)flags;
    void *function = dlsym(RTLD_DEFAULT, name);
    *out = function != NULL ? function : (void *)unsupported;
    return result != NULL ? give_int(result, 0) : 0;
}

int
succeed(void)
{
    return 0;
}
int
create_handle(void *out)
{
    return give_handle(out);
}

#define SAME_AS(target) __attribute__((alias(#target))) __typeof__(target)

SAME_AS(cuDeviceGetCount) cudaGetDeviceCount;
SAME_AS(cuDeviceCanAccessPeer) cudaDeviceCanAccessPeer;
SAME_AS(cuMemFree_v2) cudaFree;
SAME_AS(cuMemGetInfo_v2) cudaMemGetInfo;
SAME_AS(cuIpcGetMemHandle) cudaIpcGetMemHandle;
SAME_AS(cuStreamIsCapturing) cudaStreamIsCapturing;
SAME_AS(cuThreadExchangeStreamCaptureMode) cudaThreadExchangeStreamCaptureMode;
SAME_AS(cudaDriverGetVersion) cudaRuntimeGetVersion;
SAME_AS(cudaGetDeviceProperties) cudaGetDeviceProperties_v2;
SAME_AS(cudaMemcpy) cudaMemcpyAsync;
SAME_AS(cudaStreamGetCaptureInfo) cudaStreamGetCaptureInfo_v2;
SAME_AS(cudaDeviceSynchronize) cudaEventSynchronize, cudaStreamSynchronize;
SAME_AS(create_handle)
cudaEventCreateWithFlags, cudaGraphInstantiate, cudaGraphInstantiateWithFlags,
    cudaIpcOpenEventHandle, cudaStreamCreateWithPriority, __cudaGetKernel;
SAME_AS(succeed)
cudaDeviceEnablePeerAccess, cudaEventDestroy, cudaEventRecord, cudaEventRecordWithFlags,
    cudaFreeHost, cudaGraphDestroy, cudaGraphExecDestroy, cudaGraphLaunch, cudaIpcCloseMemHandle,
    cudaIpcGetEventHandle, cudaLaunchKernel, cudaLaunchKernelExC, cudaStreamWaitEvent,
    __cudaLaunchKernel;
