#include "torch/request_seam.h"

#include "torch/cuda/abi.h"
#include "torch/cuda/allocator.h"
#include "torch/linker.h"
#include "torch/stats_seam.h"

static struct {
    tm_torch_stream (*current_stream)(int8_t device);
    tm_stream (*stream_handle)(const tm_torch_stream *stream);
    void *allocate;
    void (*record_stream)(void *self, const tm_torch_data_ptr *block, tm_torch_stream stream);
    void (*empty_cache)(void *self, tm_pool_id pool);
    void (*begin_pool)(void *self, int8_t device, tm_pool_id pool, tm_cxx_function *filter);
} torch;

/* A copy is never freed, since another thread may still be calling through it. */
static struct {
    tm_cxx_object *allocator;
    void *const *original;
    void **copy;
} patch;

static _Thread_local tm_request current;

static void
forget_request(const int *unused)
{
    (void)unused;
    current = (tm_request){0};
}

static tm_torch_data_ptr *
allocate(tm_torch_data_ptr *out, void *self, size_t size_bytes)
{
    __attribute__((cleanup(forget_request), unused)) int also_if_it_throws = 0;
    current = (tm_request){.requested_bytes = size_bytes};
    tm_cxx_call_for_result(torch.allocate, out, self, size_bytes);
    return out;
}
TM_DEFINE_RESULT_ENTRY(allocate);

static void
record_stream(void *self, const tm_torch_data_ptr *block, tm_torch_stream stream)
{
    torch.record_stream(self, block, stream);
    if (block->device.index == stream.device.index)
        tm_cuda_seam_report_use(stream.device.index, (uintptr_t)block->data,
                                torch.stream_handle(&stream));
}

static void
empty_cache(void *self, tm_pool_id pool)
{
    torch.empty_cache(self, pool);
    if ((pool.first | pool.second) == 0)
        tm_cuda_seam_report_emptying();
}

/* Stands in for a pool's filter, which the allocator asks on the thread that makes the request. */
typedef struct {
    tm_cxx_function filter;
    tm_pool_id pool;
    atomic_int copies;
} routing;

static bool
route(const tm_cxx_function *self, tm_stream *stream)
{
    routing *inner = self->storage[0];
    bool (*invoke)(void *, tm_stream *) = inner->filter.invoke;
    if (!invoke(&inner->filter, stream))
        return false;
    current.pool[0] = inner->pool.first;
    current.pool[1] = inner->pool.second;
    return true;
}

static bool
manage_routing(void *destination, const void *source, int operation)
{
    routing *inner = *(routing *const *)source;
    if (operation == TM_CXX_FUNCTION_CLONE) {
        inner->copies++;
        *(routing **)destination = inner;
    } else if (operation != TM_CXX_FUNCTION_DESTROY) {
        *(void **)destination = NULL;
    } else if (--inner->copies == 0) {
        tm_cxx_function_destroy(&inner->filter);
        free(inner);
    }
    return false;
}

static void
begin_pool(void *self, int8_t device, tm_pool_id pool, tm_cxx_function *filter)
{
    routing *inner = malloc(sizeof *inner);
    if (inner != NULL) { /* The caller destroys what is left in *filter. */
        *inner = (routing){tm_cxx_function_take(filter), pool, 1};
        *filter = (tm_cxx_function){{inner}, manage_routing, route};
    }
    torch.begin_pool(self, device, pool, filter);
}

static void
wrap(const char *method, void *wrapper, void *original)
{
    size_t slot = tm_allocator_slot_of(method);
    if (slot == 0 || patch.copy[slot] == wrapper)
        return;
    *(void **)original = patch.copy[slot];
    patch.copy[slot] = wrapper;
}

void
tm_request_seam_attach(void)
{
    tm_cxx_object *allocator = tm_current_cuda_allocator();
    if (allocator == NULL || tm_cuda_allocator_is_installed() ||
        (patch.allocator != NULL && patch.allocator != allocator) ||
        tm_seam_check_enabled("requests", NULL) != TM_OK)
        return;
    torch.stream_handle = tm_find_symbol("libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
    if (torch.stream_handle == NULL)
        return;
    torch.current_stream = tm_find_symbol("libc10_cuda.so", "_ZN3c104cuda20getCurrentCUDAStreamEa");
    if (allocator->vtable != patch.original && allocator->vtable != patch.copy) {
        void **copy = tm_vtable_copy(allocator->vtable, TM_MOST_ALLOCATOR_METHODS, NULL);
        if (copy == NULL)
            return;
        patch.allocator = allocator;
        patch.original = allocator->vtable;
        patch.copy = copy;
        wrap("8allocateEm", TM_RESULT_ENTRY(allocate), &torch.allocate);
        wrap("12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE", record_stream,
             &torch.record_stream);
        wrap("10emptyCacheESt4pairIyyE", empty_cache, &torch.empty_cache);
        wrap("19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE", begin_pool,
             &torch.begin_pool);
    }
    tm_publish_writes();
    allocator->vtable = patch.copy;
}

/* Opening a shared tensor may have replaced the vtable again. Our wrappers then stay. */
void
tm_request_seam_detach(void)
{
    if (patch.allocator != NULL && patch.allocator->vtable == patch.copy)
        patch.allocator->vtable = patch.original;
}

tm_request
tm_request_seam_take(int device, size_t size_bytes)
{
    tm_request request = current;
    current = (tm_request){0};
    if (request.requested_bytes == 0 || request.requested_bytes > size_bytes)
        request.requested_bytes = size_bytes;
    if (torch.current_stream != NULL) {
        tm_torch_stream stream = torch.current_stream((int8_t)device);
        request.stream = stream.id != 0 ? torch.stream_handle(&stream) : 0;
    }
    return request;
}
