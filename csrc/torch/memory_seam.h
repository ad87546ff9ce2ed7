/* Hooks the allocation and freeing of tensor memory. One observer sees every block, from torch's
 * allocators and from ours. One provider may replace torch's CPU allocator.
 *
 * Callbacks run on any thread, with or without the GIL, and for CUDA under the allocator's lock. A
 * free is always seen before its address can be handed out again. The hooks are installed only
 * while there is an observer or a provider. The setters need the GIL, which serialises them. */
#ifndef TM_TORCH_MEMORY_SEAM_H
#define TM_TORCH_MEMORY_SEAM_H

#include "base/status.h"
#include "trace/requests.h"

/* These callback tables must never be freed, since a thread may still be running a callback after
 * its table is withdrawn. */
typedef struct {
    void (*allocated)(uintptr_t address, size_t size_bytes);
    void (*freed)(uintptr_t address);
    void (*failed)(size_t size_bytes); /* as the exception leaves the allocator; may be NULL */
} tm_cpu_observer;

typedef struct {
    /* `change_bytes` is negative for a free, which has no request. The totals are the device's,
     * after the change. */
    void (*changed)(int device, uintptr_t address, int64_t change_bytes, size_t allocated_bytes,
                    size_t reserved_bytes, const tm_request *request);
    void (*used_on)(int device, uintptr_t address, uint64_t stream); /* record_stream */
    void (*emptied_cache)(void);
    void (*spilled)(int device, uint64_t spilled_bytes); /* the new total */
} tm_cuda_observer;

typedef struct {
    /* NULL passes the request on to torch's own allocator. May throw, with no lock held. */
    void *(*allocate)(size_t size_bytes);
    /* False for an address that it did not hand out, which torch then frees. */
    bool (*free)(void *address);
} tm_cpu_provider;

/* NULL withdraws the observer. */
tm_status tm_cpu_seam_observe(const tm_cpu_observer *observer, tm_error *error);
tm_status tm_cuda_seam_observe(const tm_cuda_observer *observer, tm_error *error);

/* A provider can never be removed, since its blocks may be freed at any later time. */
tm_status tm_cpu_seam_provide(const tm_cpu_provider *provider, tm_error *error);

/* Whether torch's own allocator uses the C library's heap. Some builds, such as those for Arm, have
 * a copy of mimalloc instead. Known once the CPU has been observed. */
bool tm_cpu_seam_uses_malloc(void);

/* Our CUDA allocator calls this once when it is installed, and then tm_cuda_seam_report for every
 * allocation and free, under its device lock, as the stock allocator reports its own. That tells
 * both the observer and torch.profiler. */
tm_status tm_cuda_seam_prepare_reports(tm_error *error);
void tm_cuda_seam_report(int device, uintptr_t address, int64_t change_bytes,
                         size_t allocated_bytes, size_t reserved_bytes, const tm_request *request);

/* These tell the observer, if there is one. */
void tm_cuda_seam_report_use(int device, uintptr_t address, uint64_t stream);
void tm_cuda_seam_report_emptying(void);
void tm_cuda_seam_report_spilled(int device, uint64_t spilled_bytes);

#endif
