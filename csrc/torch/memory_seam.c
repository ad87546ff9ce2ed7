#include "torch/memory_seam.h"

#include <stdatomic.h>

#include "torch/layouts.h"
#include "torch/linker.h"
#include "torch/request_seam.h"

#define ALLOC_CPU "_ZN3c109alloc_cpuEm"
#define FREE_CPU "_ZN3c108free_cpuEPv"
#define REPORT_MEMORY "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

static struct {
    void *(*alloc)(size_t);
    void (*free)(void *);
    tm_rebinding alloc_hook, free_hook;
    _Atomic(const tm_cpu_observer *) observer;
    _Atomic(const tm_cpu_provider *) provider;
    atomic_bool uses_malloc;
} cpu;

static struct {
    void (*report)(void *, int64_t, size_t, size_t, tm_torch_device);
    tm_rebinding report_hook;
    _Atomic(const tm_cuda_observer *) observer;
} cuda;

static inline void
report_if_unserved(const size_t *size_bytes)
{
    if (TM_LIKELY(*size_bytes == 0))
        return;
    const tm_cpu_observer *observer = cpu.observer;
    if (observer != NULL && observer->failed != NULL)
        observer->failed(*size_bytes);
}

static void *
on_alloc_cpu(size_t size_bytes)
{
    /* The cleanup function also runs if an exception unwinds this frame, and costs nothing
     * otherwise. */
    __attribute__((cleanup(report_if_unserved))) size_t unserved_bytes = size_bytes;
    const tm_cpu_provider *provider = cpu.provider;
    void *address = provider != NULL && size_bytes != 0 ? provider->allocate(size_bytes) : NULL;
    if (address == NULL)
        address = cpu.alloc(size_bytes);
    unserved_bytes = 0; /* NOLINT(clang-analyzer-deadcode.DeadStores) */
    const tm_cpu_observer *observer = cpu.observer;
    if (observer != NULL && address != NULL)
        observer->allocated((uintptr_t)address, size_bytes);
    return address;
}

static void
on_free_cpu(void *address)
{
    const tm_cpu_observer *observer = cpu.observer;
    if (observer != NULL && address != NULL)
        observer->freed((uintptr_t)address);
    const tm_cpu_provider *provider = cpu.provider;
    if (provider == NULL || !provider->free(address))
        cpu.free(address);
}

static void
unhook_cpu_if_unused(void)
{
    if (cpu.observer != NULL || cpu.provider != NULL)
        return;
    tm_rebinding_undo(&cpu.alloc_hook);
    tm_rebinding_undo(&cpu.free_hook);
}

static tm_status
hook_cpu(tm_error *error)
{
    tm_status status = tm_seam_check_enabled("cpu", error);
    if (status != TM_OK)
        return status;
    if (cpu.alloc == NULL || cpu.free == NULL) {
        cpu.alloc = tm_find_symbol("libc10.so", ALLOC_CPU);
        cpu.free = tm_find_symbol("libc10.so", FREE_CPU);
        cpu.uses_malloc = tm_library_imports("libc10.so", "posix_memalign");
    }
    if (cpu.alloc == NULL || cpu.free == NULL)
        return tm_fail(error, TM_UNSUPPORTED, "libc10.so lacks c10::alloc_cpu or c10::free_cpu");
    status = tm_rebind(&cpu.free_hook, "libc10.so", FREE_CPU, on_free_cpu, error);
    if (status == TM_OK)
        status = tm_rebind(&cpu.alloc_hook, "libc10.so", ALLOC_CPU, on_alloc_cpu, error);
    if (status != TM_OK)
        unhook_cpu_if_unused();
    return status;
}

tm_status
tm_cpu_seam_observe(const tm_cpu_observer *observer, tm_error *error)
{
    tm_status status = observer != NULL ? hook_cpu(error) : TM_OK;
    if (status == TM_OK)
        cpu.observer = observer;
    unhook_cpu_if_unused();
    return status;
}

tm_status
tm_cpu_seam_provide(const tm_cpu_provider *provider, tm_error *error)
{
    tm_status status = hook_cpu(error);
    if (status == TM_OK)
        cpu.provider = provider;
    return status;
}

bool
tm_cpu_seam_uses_malloc(void)
{
    return cpu.uses_malloc;
}

static void
on_report(void *address, int64_t change_bytes, size_t allocated_bytes, size_t reserved_bytes,
          tm_torch_device device)
{
    const tm_cuda_observer *observer = cuda.observer;
    if (observer != NULL && device.type == TM_TORCH_DEVICE_CUDA) {
        tm_request request = change_bytes > 0
                                 ? tm_request_seam_take(device.index, (size_t)change_bytes)
                                 : (tm_request){0};
        observer->changed(device.index, (uintptr_t)address, change_bytes, allocated_bytes,
                          reserved_bytes, &request);
    }
    cuda.report(address, change_bytes, allocated_bytes, reserved_bytes, device);
}

tm_status
tm_cuda_seam_prepare_reports(tm_error *error)
{
    if (cuda.report == NULL)
        cuda.report = tm_find_symbol("libc10.so", REPORT_MEMORY);
    if (cuda.report == NULL)
        return tm_fail(error, TM_UNSUPPORTED, "libc10.so lacks c10::reportMemoryUsageToProfiler");
    return TM_OK;
}

void
tm_cuda_seam_report(int device, uintptr_t address, int64_t change_bytes, size_t allocated_bytes,
                    size_t reserved_bytes, const tm_request *request)
{
    const tm_cuda_observer *observer = cuda.observer;
    if (observer != NULL)
        observer->changed(device, address, change_bytes, allocated_bytes, reserved_bytes, request);
    cuda.report((void *)address, change_bytes, allocated_bytes, reserved_bytes,
                (tm_torch_device){TM_TORCH_DEVICE_CUDA, (int8_t)device});
}

void
tm_cuda_seam_report_use(int device, uintptr_t address, uint64_t stream)
{
    const tm_cuda_observer *observer = cuda.observer;
    if (observer != NULL)
        observer->used_on(device, address, stream);
}

void
tm_cuda_seam_report_emptying(void)
{
    const tm_cuda_observer *observer = cuda.observer;
    if (observer != NULL)
        observer->emptied_cache();
}

void
tm_cuda_seam_report_spilled(int device, uint64_t spilled_bytes)
{
    const tm_cuda_observer *observer = cuda.observer;
    if (observer != NULL)
        observer->spilled(device, spilled_bytes);
}

tm_status
tm_cuda_seam_observe(const tm_cuda_observer *observer, tm_error *error)
{
    if (observer == NULL) {
        cuda.observer = NULL;
        tm_rebinding_undo(&cuda.report_hook);
        tm_request_seam_detach();
        return TM_OK;
    }
    tm_status status = tm_seam_check_enabled("cuda", error);
    if (status == TM_OK)
        status = tm_cuda_seam_prepare_reports(error);
    if (status == TM_OK)
        status = tm_rebind(&cuda.report_hook, "libc10_cuda.so", REPORT_MEMORY, on_report, error);
    if (status != TM_OK)
        return status;
    tm_request_seam_attach();
    cuda.observer = observer;
    return TM_OK;
}
