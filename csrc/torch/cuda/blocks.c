/* The methods that allocate and free blocks. */
#include "torch/cuda/history.h"
#include "torch/cuda/internal.h"
#include "torch/memory_seam.h"

size_t tm_raw_alloc_slot, tm_raw_delete_slot;
atomic_bool tm_has_shared, tm_should_collect_shared;

static struct {
    size_t allocate, raw_deleter, raw_alloc_with_stream, enable;
} slots;

/* Set by torch.cuda.caching_allocator_enable(False). Requests then go to the stock allocator, which
 * calls cudaMalloc for each. */
static atomic_bool is_bypassed;

typedef __typeof__(tm_allocator_alloc) alloc_function;

static TM_NOINLINE uintptr_t
alloc_with_stack(alloc_function *alloc, tm_allocator *core, int device, size_t size_bytes,
                 tm_stream stream, tm_alloc_failure *failure)
{
    tm_cxx_shared_ptr stack = tm_history_begin(TM_TORCH_RECORD_STATE);
    uint64_t tag = stack.pointer != NULL ? tm_history_new_tag() : 0;
    uintptr_t address = alloc(core, device, size_bytes, stream, tag, failure);
    tm_history_end(stack);
    return address;
}

static inline uintptr_t
alloc_block(alloc_function *alloc, tm_allocator *core, int device, size_t size_bytes,
            tm_stream stream, tm_alloc_failure *failure)
{
    uintptr_t address = TM_UNLIKELY(tm_history_level >= TM_TORCH_RECORD_STATE)
                            ? alloc_with_stack(alloc, core, device, size_bytes, stream, failure)
                            : alloc(core, device, size_bytes, stream, 0, failure);
    tm_cxx_exception *exception = tm_callouts_finish();
    if (TM_UNLIKELY(exception != NULL)) {
        if (address != 0)
            tm_allocator_free(core, address);
        tm_cxx_rethrow(exception);
    }
    return address;
}

static inline void *
alloc_or_throw(int device, size_t size_bytes, tm_stream stream)
{
    if (size_bytes == 0)
        return NULL;
    tm_allocator *core = tm_torch_core(device);
    if (TM_UNLIKELY(size_bytes >> 60 != 0))
        tm_cxx_throw_out_of_memory("CUDA out of memory. Tried to allocate more than 1EB memory.");
    if (TM_UNLIKELY(tm_should_collect_shared)) {
        tm_should_collect_shared = false;
        tm_torch.collect_shared();
    }
    tm_alloc_failure failure;
    uintptr_t address = 0;
    /* Collecting shared blocks that other processes have finished with may make room. So the first
     * attempt must not count as running out of memory. */
    if (TM_UNLIKELY(tm_has_shared) && (address = alloc_block(tm_allocator_try_alloc, core, device,
                                                             size_bytes, stream, &failure)) == 0)
        tm_torch.collect_shared();
    if (TM_LIKELY(address == 0) &&
        TM_UNLIKELY((address = alloc_block(tm_allocator_alloc, core, device, size_bytes, stream,
                                           &failure)) == 0))
        tm_throw_failure(device, &failure);
    if (TM_UNLIKELY(tm_should_check_peers))
        tm_peers_check();
    if (TM_UNLIKELY(*tm_torch.is_sanitizing))
        tm_torch.options.tell_sanitizer(address, true);
    return (void *)address;
}

/* Asking the CUDA runtime takes longer than the rest of a request. */
static inline int8_t
current_device(void)
{
    return tm_torch.device_count == 1 ? 0 : tm_torch.current_device();
}

static inline tm_stream
current_stream(int8_t device)
{
    tm_torch_stream stream = tm_torch.current_stream(device);
    if (stream.id == 0)
        return 0;
    bool is_from_pool = stream.id % 2 == 1;
    if (is_from_pool && TM_UNLIKELY((tm_devices_with_listed_streams >> device & 1) == 0))
        tm_list_streams(stream);
    return tm_torch.stream_handle(&stream);
}

static TM_NOINLINE bool
free_with_stack(uintptr_t address)
{
    tm_cxx_shared_ptr stack = tm_history_begin(TM_TORCH_RECORD_ALL);
    bool was_ours = tm_allocator_free(tm_torch.core, address);
    tm_history_end(stack);
    return was_ours;
}

static inline bool
free_block(void *pointer)
{
    if (tm_is_in_callout()) {
        tm_callout_postpone(tm_torch_free, pointer);
        return true;
    }
    uintptr_t address = (uintptr_t)pointer;
    if (TM_UNLIKELY(*tm_torch.is_sanitizing))
        tm_torch.options.tell_sanitizer(address, false);
    bool was_ours = TM_UNLIKELY(tm_history_level >= TM_TORCH_RECORD_ALL)
                        ? free_with_stack(address)
                        : tm_allocator_free(tm_torch.core, address);
    tm_callouts_finish_or_throw();
    return was_ours;
}

void
tm_torch_free(void *address)
{
    if (address != NULL && TM_UNLIKELY(!free_block(address)))
        tm_cxx_throw("invalid device pointer: %p", address);
}

static tm_torch_data_ptr *
allocate(tm_torch_data_ptr *out, void *self TM_UNUSED, size_t size_bytes)
{
    tm_cxx_object *stock = tm_torch.stock;
    if (TM_UNLIKELY(is_bypassed)) {
        tm_cxx_call_for_result(stock->vtable[slots.allocate], out, stock, size_bytes);
        return out;
    }
    int8_t device = current_device();
    void *address = alloc_or_throw(device, size_bytes, current_stream(device));
    *out = (tm_torch_data_ptr){address, tm_torch_free, address, {TM_TORCH_DEVICE_CUDA, device}};
    return out;
}
TM_DEFINE_RESULT_ENTRY(allocate);

static void *
raw_alloc_with_stream(void *self TM_UNUSED, size_t size_bytes, tm_stream stream)
{
    tm_cxx_object *stock = tm_torch.stock;
    if (TM_UNLIKELY(is_bypassed))
        return TM_CXX_VIRTUAL(stock, slots.raw_alloc_with_stream, void *, void *, size_t,
                              tm_stream)(stock, size_bytes, stream);
    return alloc_or_throw(current_device(), size_bytes, stream);
}

static void *
raw_alloc(void *self, size_t size_bytes)
{
    if (TM_UNLIKELY(is_bypassed))
        return raw_alloc_with_stream(self, size_bytes, 0);
    int8_t device = current_device();
    return alloc_or_throw(device, size_bytes, current_stream(device));
}

static void
raw_delete(void *self TM_UNUSED, void *address)
{
    if (address == NULL || (tm_torch.device_count != 0 && free_block(address)))
        return;
    tm_cxx_object *stock = tm_torch.stock; /* It frees an uncached block, or throws. */
    TM_CXX_VIRTUAL(stock, tm_raw_delete_slot, void, void *, void *)(stock, address);
}

static void *
raw_deleter(void *self TM_UNUSED)
{
    tm_cxx_object *stock = tm_torch.stock;
    return is_bypassed ? TM_CXX_VIRTUAL(stock, slots.raw_deleter, void *, void *)(stock)
                       : (void *)tm_torch_free;
}

static void
enable(void *self TM_UNUSED, bool is_on)
{
    TM_CXX_VIRTUAL(tm_torch.stock, slots.enable, void, void *, bool)(tm_torch.stock, is_on);
    is_bypassed = !is_on;
}

static bool
is_enabled(void *self TM_UNUSED)
{
    return !is_bypassed;
}

static void
record_stream(void *self TM_UNUSED, const tm_torch_data_ptr *block, tm_torch_stream stream)
{
    if (block->data == NULL || block->deleter != tm_torch_free)
        return;
    tm_stream_ref user = {stream.device.index, tm_torch.stream_handle(&stream)};
    tm_error error;
    tm_status status = tm_allocator_record_stream(tm_torch_core(user.device),
                                                  (uintptr_t)block->data, user, &error);
    tm_cxx_throw_unless_ok(status, &error);
    if (block->device.index == user.device)
        tm_cuda_seam_report_use(user.device, (uintptr_t)block->data, user.stream);
}

static void *
get_base_allocation(void *self TM_UNUSED, void *address, size_t *size_bytes)
{
    tm_block_info block;
    tm_segment_info segment;
    if (tm_torch.device_count == 0 ||
        !tm_allocator_find(tm_torch_core(0), (uintptr_t)address, &block, &segment))
        tm_cxx_throw("invalid device pointer: %p", address);
    if (size_bytes != NULL)
        *size_bytes = segment.size_bytes;
    return (void *)segment.address;
}

static void
refuse_address(void)
{
    tm_cxx_throw("torchmem's allocator cannot allocate at a given address. Run this program "
                 "without torchmem.install() or --allocator");
}

/* Torch calls these observers when it rejects a request without trying to allocate. We try every
 * request, so they would never be called. */
static void
ignore_rejection_observer(void *self TM_UNUSED, tm_cxx_function *observer TM_UNUSED)
{
}

const tm_method tm_block_methods[] = {
    {"DataPtr allocate(size_t)", TM_RESULT_ENTRY(allocate), &slots.allocate, false},
    {"DeleterFnPtr raw_deleter()", raw_deleter, &slots.raw_deleter, false},
    {"void* raw_alloc(size_t)", raw_alloc, &tm_raw_alloc_slot, false},
    {"void* raw_alloc_with_stream(size_t, void*)", raw_alloc_with_stream,
     &slots.raw_alloc_with_stream, false},
    {"void raw_delete(void*)", raw_delete, &tm_raw_delete_slot, false},
    {"void enable(bool)", enable, &slots.enable, false},
    {"bool isEnabled()", is_enabled, NULL, false},
    {"void recordStream(const DataPtr&, CUDAStream)", record_stream, NULL, false},
    {"void* getBaseAllocation(void*, size_t*)", get_base_allocation, NULL, false},
    {"DataPtr allocateWithAddress(size_t, void*)", refuse_address, NULL, true},
    {"void attachOutOfMemoryObserver(OutOfMemoryObserver)", tm_attach_out_of_memory_observer, NULL,
     false},
    {"void attachOomRejectionObserver(OomRejectionObserver)", ignore_rejection_observer, NULL,
     true},
    {0},
};
