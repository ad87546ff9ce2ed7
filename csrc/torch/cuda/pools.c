/* The methods behind CUDA graphs and MemPool, and the one that empties the cache. */
#include "backend/cuda/backend.h"
#include "backend/cuda/driver.h"
#include "torch/cuda/history.h"
#include "torch/cuda/internal.h"
#include "torch/memory_seam.h"

/* 0 before torch 2.13, which does not say whether a pool's scope is a capture. */
static size_t mark_capture_slot;

static void
finish(tm_status status, const tm_error *error)
{
    tm_callouts_finish_or_throw();
    tm_cxx_throw_unless_ok(status, error);
}

/* ---- Routing ---- */

typedef struct {
    tm_cxx_function filter;
    int8_t device;
    bool stands_for_capture;
} scope;

typedef struct {
    tm_cxx_function *filter;
    tm_stream stream;
    bool is_accepted;
} filter_call;

static void
call_filter(void *argument)
{
    filter_call *call = argument;
    bool (*invoke)(void *, tm_stream *) = call->filter->invoke;
    call->is_accepted = invoke(call->filter, &call->stream);
}

static bool
scope_accepts(void *context, tm_stream stream)
{
    filter_call call = {&((scope *)context)->filter, stream, false};
    tm_callout(call_filter, &call);
    return call.is_accepted;
}

static void
mark_capture_begin(void *self TM_UNUSED, int8_t device)
{
    tm_error error;
    finish(tm_allocator_begin_capture(tm_torch_core(device), device, &error), &error);
}

static void
mark_capture_end(void *self TM_UNUSED, int8_t device)
{
    tm_allocator_end_capture(tm_torch_core(device), device);
    tm_callouts_finish_or_throw();
}

static void
destroy_scope(void *context)
{
    scope *ended = context;
    if (ended->stands_for_capture)
        tm_allocator_end_capture(tm_torch.core, ended->device);
    tm_cxx_function_destroy(&ended->filter);
    tm_cxx_delete(ended);
}

/* Guesses whether a new scope is a graph capture. A graph's filter accepts only streams that are
 * capturing. So a filter that accepts a stream that is not capturing belongs to something like
 * use_mem_pool, where it is safe to poll events and move idle pages. */
static bool
may_be_capture(int8_t device, tm_cxx_function *filter)
{
    tm_torch_stream current = tm_torch.current_stream(device);
    filter_call call = {filter, tm_torch.stream_handle(&current), false};
    call_filter(&call);
    return !call.is_accepted || tm_cuda_backend_may_be_capturing(device, call.stream);
}

static void
begin_allocate_to_pool(void *self, int8_t device, tm_pool_id pool, tm_cxx_function *filter)
{
    tm_allocator *core = tm_torch_core(device);
    bool stands_for_capture = mark_capture_slot == 0 && may_be_capture(device, filter);
    scope *begun = tm_cxx_new(sizeof *begun);
    *begun = (scope){tm_cxx_function_take(filter), device, stands_for_capture};
    if (stands_for_capture)
        mark_capture_begin(self, device);
    tm_error error;
    tm_stream_filter routing = {scope_accepts, destroy_scope, begun};
    finish(tm_allocator_begin_pool(core, device, pool, routing, &error), &error);
}

static void
end_allocate_to_pool(void *self TM_UNUSED, int8_t device, tm_pool_id pool)
{
    tm_error error;
    finish(tm_allocator_end_pool(tm_torch_core(device), device, pool, &error), &error);
}

/* ---- A MemPool's own allocator ---- */

typedef struct {
    tm_cxx_object *allocator;
    size_t size_bytes;
    void *address;
} source_call;

static void
call_raw_alloc(void *argument)
{
    source_call *call = argument;
    call->address = TM_CXX_VIRTUAL(call->allocator, tm_raw_alloc_slot, void *, void *,
                                   size_t)(call->allocator, call->size_bytes);
}

static void
call_raw_delete(void *argument)
{
    source_call *call = argument;
    TM_CXX_VIRTUAL(call->allocator, tm_raw_delete_slot, void, void *, void *)
    (call->allocator, call->address);
}

/* Calls a MemPool's allocator as torch does. It may call cudaMalloc during a capture, so we relax
 * the capture mode. If it runs out of memory, we clear the runtime's last error, which the next
 * kernel launch would otherwise report as its own. */
static uintptr_t
source_alloc(void *allocator, int device, size_t size_bytes, tm_stream stream TM_UNUSED)
{
    source_call call = {allocator, size_bytes, NULL};
    tm_cuda_scope relaxed;
    bool is_relaxed = tm_cuda_enter(&relaxed, device, TM_CUDA_KEEP_CONTEXT, NULL) == TM_OK;
    tm_callout(call_raw_alloc, &call);
    if (is_relaxed)
        tm_cuda_leave(&relaxed, CUDA_SUCCESS, "", NULL);
    if (call.address == NULL)
        tm_torch.clear_last_error();
    return (uintptr_t)call.address;
}

static void
source_free(void *allocator, int device TM_UNUSED, uintptr_t address, size_t size_bytes,
            tm_stream stream TM_UNUSED)
{
    tm_callout(call_raw_delete, &(source_call){allocator, size_bytes, (void *)address});
}

static void
retain_pool(void *self, int8_t device, tm_pool_id pool, tm_cxx_object *allocator)
{
    tm_pool_source source = {source_alloc, source_free, allocator};
    bool has_source = allocator != NULL && allocator != self;
    tm_error error;
    finish(tm_allocator_retain_pool(tm_torch_core(device), device, pool,
                                    has_source ? &source : NULL, &error),
           &error);
}

/* The reference is never released: a tensor from the pool may be freed at any later time. */
static void
retain_pool_shared(void *self, int8_t device, tm_pool_id pool, const tm_cxx_shared_ptr *allocator)
{
    retain_pool(self, device, pool, tm_cxx_shared_copy(*allocator).pointer);
}

/* ---- The rest ---- */

typedef struct {
    int8_t device;
    tm_pool_id pool;
} pool_use;

static void
release_postponed(void *argument)
{
    pool_use *use = argument;
    tm_allocator_release_pool(tm_torch.core, use->device, use->pool, NULL);
    tm_cxx_delete(use);
}

static void
release_pool(void *self TM_UNUSED, int8_t device, tm_pool_id pool)
{
    if (tm_is_in_callout()) { /* Python's collector is destroying a graph or a MemPool. */
        pool_use *use = tm_cxx_new(sizeof *use);
        *use = (pool_use){device, pool};
        tm_callout_postpone(release_postponed, use);
        return;
    }
    tm_error error;
    finish(tm_allocator_release_pool(tm_torch_core(device), device, pool, &error), &error);
}

static int
get_pool_use_count(void *self TM_UNUSED, int8_t device, tm_pool_id pool)
{
    /* In some releases MemPool's destructor asserts that this is 1, and it must not throw. */
    if (tm_is_in_callout())
        return 1;
    int uses = tm_allocator_pool_uses(tm_torch_core(device), device, pool);
    if (uses < 0)
        tm_cxx_throw("CUDA device %d has no such memory pool", device);
    return uses;
}

static void
set_option(int8_t device, tm_pool_id pool, tm_pool_option option, bool is_on)
{
    tm_error error;
    finish(tm_allocator_set_pool_option(tm_torch_core(device), device, pool, option, is_on, &error),
           &error);
}

static void
set_use_on_oom(void *self TM_UNUSED, int8_t device, tm_pool_id pool, bool is_on)
{
    /* MemPool's destructor turns the option off, and an exception there would end the process. So
     * skip turning it off wherever that could throw. */
    if (is_on ||
        (!tm_is_in_callout() && tm_allocator_pool_uses(tm_torch_core(device), device, pool) >= 0))
        set_option(device, pool, TM_POOL_USE_ON_OOM, is_on);
}

static void
turn_on_use_on_oom(void *self, int8_t device, tm_pool_id pool)
{
    set_use_on_oom(self, device, pool, true);
}

static void
set_no_split(void *self TM_UNUSED, int8_t device, tm_pool_id pool)
{
    set_option(device, pool, TM_POOL_NO_SPLIT, true);
}

static void
empty_cache(void *self TM_UNUSED, tm_pool_id pool)
{
    bool is_private = pool.first != 0 || pool.second != 0;
    tm_allocator *core = is_private || tm_torch.device_count == 0 ? NULL : tm_torch_core(0);
    tm_cxx_shared_ptr stack = tm_history_begin(TM_TORCH_RECORD_ALL);
    tm_error error;
    tm_status status = TM_OK;
    if (is_private) {
        /* The caller is MemPool's destructor, which must not throw. So errors are ignored, and
         * memory that cannot be released stays cached. */
        for (int device = 0; device < tm_torch.device_count && !tm_is_in_callout(); device++)
            tm_allocator_empty_pool(tm_torch.core, device, pool, NULL);
    } else if (core != NULL) {
        status = tm_allocator_empty_cache(core, &error);
        tm_cuda_seam_report_emptying();
    }
    tm_history_end(stack);
    finish(status, &error);
}

const tm_method tm_pool_methods[] = {
    {"void beginAllocateToPool(DeviceIndex, MempoolId_t, function<bool(void*)>)",
     begin_allocate_to_pool, NULL, false},
    {"void endAllocateToPool(DeviceIndex, MempoolId_t)", end_allocate_to_pool, NULL, false},
    {"void markCaptureBegin(DeviceIndex)", mark_capture_begin, &mark_capture_slot, true},
    {"void markCaptureEnd(DeviceIndex)", mark_capture_end, NULL, true},
    {"void createOrIncrefPool(DeviceIndex, MempoolId_t, CUDAAllocator*)", retain_pool, NULL, false},
    {"void createOrIncrefPool(DeviceIndex, MempoolId_t, shared_ptr<CUDAAllocator>)",
     retain_pool_shared, NULL, false},
    {"void releasePool(DeviceIndex, MempoolId_t)", release_pool, NULL, false},
    {"int getPoolUseCount(DeviceIndex, MempoolId_t)", get_pool_use_count, NULL, false},
    {"void setUseOnOOM(DeviceIndex, MempoolId_t)", turn_on_use_on_oom, NULL, false},
    {"void setUseOnOOM(DeviceIndex, MempoolId_t, bool)", set_use_on_oom, NULL, false},
    {"void setNoSplit(DeviceIndex, MempoolId_t)", set_no_split, NULL, true},
    {"void emptyCache(MempoolId_t)", empty_cache, NULL, false},
    {0},
};
