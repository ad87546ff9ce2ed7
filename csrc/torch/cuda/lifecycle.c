/* Installs the allocator, starts it when torch starts CUDA, and routes the core's events. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "backend/cuda/backend.h"
#include "torch/cuda/history.h"
#include "torch/cuda/internal.h"
#include "torch/linker.h"
#include "torch/memory_seam.h"

#define FRACTION_PARSER                                                                            \
    "_ZN3c104cuda20CUDACachingAllocator19CUDAAllocatorConfig29parsePerProcessMemoryFractionERKNS_" \
    "16CachingAllocator15ConfigTokenizerEm"

#define EVENTS_ALWAYS_NEEDED                                                                       \
    (TM_ALLOC_EVERY_EVENT & ~TM_ALLOC_EVENT_BIT(TM_ALLOC_EVENT_FREE_COMPLETED))

enum {
    CUDA_COPY_DEVICE_TO_DEVICE = 3 /* cudaMemcpyKind */
};

tm_torch_state tm_torch;

static struct {
    void **vtable;
    tm_cxx_object *self;
    size_t limits_bytes[TM_MAX_DEVICES], spill_limits_bytes[TM_MAX_DEVICES];
    size_t reported_spills_bytes[TM_MAX_DEVICES]; /* each under its device's lock */
    atomic_bool watches_every_event, has_spilled;

    void *create_pluggable; /* takes two std::functions, and returns a shared_ptr */
    void (*change_allocator)(const tm_cxx_shared_ptr *allocator);
    void (*register_allocator)(int8_t device_type, tm_cxx_object *allocator, uint8_t priority);
} lifecycle;

static struct {
    size_t init, initialized, get_fraction, enable_peer_access, name;
} slots;

/* ---- Events ---- */

static void
note_spilled_bytes(int device, size_t spilled_bytes)
{
    if (spilled_bytes == lifecycle.reported_spills_bytes[device])
        return;
    lifecycle.reported_spills_bytes[device] = spilled_bytes;
    tm_cuda_seam_report_spilled(device, spilled_bytes);
    if (!atomic_exchange(&lifecycle.has_spilled, true))
        tm_torch.options.tell_of_spill();
}

static void
on_event(void *context TM_UNUSED, const tm_alloc_event *event)
{
    if (event->kind == TM_ALLOC_EVENT_ALLOC || event->kind == TM_ALLOC_EVENT_FREE_REQUESTED) {
        int64_t size_bytes = (int64_t)event->size_bytes;
        tm_request request = {
            event->requested_bytes, event->stream, {event->pool.first, event->pool.second}};
        tm_cuda_seam_report(event->device, event->address,
                            event->kind == TM_ALLOC_EVENT_ALLOC ? size_bytes : -size_bytes,
                            event->allocated_bytes, event->reserved_bytes, &request);
    } else if (event->kind != TM_ALLOC_EVENT_FREE_COMPLETED && event->kind != TM_ALLOC_EVENT_OOM) {
        if (event->pool.first != 0 || event->pool.second != 0)
            tm_pool_stats_note(event);
        if (tm_has_shared)
            tm_should_collect_shared = true;
        if (tm_torch.device_count > 1)
            tm_should_check_peers = true;
        note_spilled_bytes(event->device, event->spilled_bytes);
    }
    if (TM_UNLIKELY(lifecycle.watches_every_event))
        tm_history_note(event);
}

static void
set_hook(void)
{
    tm_allocator_set_hook(tm_torch.core, on_event, NULL,
                          lifecycle.watches_every_event ? TM_ALLOC_EVERY_EVENT
                                                        : EVENTS_ALWAYS_NEEDED);
}

void
tm_torch_watch_every_event(void)
{
    lifecycle.watches_every_event = true;
    if (tm_torch.device_count != 0)
        set_hook();
}

static void
forget_in_child(void)
{
    tm_history_forget_in_child();
    tm_pool_stats_forget_in_child();
}

/* ---- Methods ---- */

/* PYTORCH_ALLOC_CONF's per_process_memory_fraction, as the stock allocator parsed it. Torch 2.9 has
 * no such setting, and we do not ask it, because its getter would make the device current. */
static double
configured_fraction(int device)
{
    if (tm_find_symbol("libc10_cuda.so", FRACTION_PARSER) == NULL)
        return 1.0;
    tm_cxx_object *stock = tm_torch.stock;
    return TM_CXX_VIRTUAL(stock, slots.get_fraction, double, void *, int8_t)(stock, (int8_t)device);
}

static bool
is_switched_on(const char *variable)
{
    static const char *const words[] = {"1", "y", "yes", "t", "true"}; /* those that c10d accepts */
    const char *value = getenv(variable);
    for (size_t index = 0; value != NULL && index < TM_COUNT_OF(words); index++)
        if (strcasecmp(value, words[index]) == 0)
            return true;
    return false;
}

bool
tm_nccl_registers_every_segment(void)
{
    return is_switched_on("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
           is_switched_on("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
}

bool
tm_cuda_allocator_is_plain(void)
{
    return tm_torch.options.plain || (tm_torch.core == NULL && tm_nccl_registers_every_segment());
}

/* The core is created here, when CUDA starts, instead of at installation. A core is unusable in a
 * forked child, yet a child that was forked before CUDA started must be able to use CUDA. */
static void
init(void *self TM_UNUSED, int device_count)
{
    tm_cxx_object *stock = tm_torch.stock;
    TM_CXX_VIRTUAL(stock, slots.init, void, void *, int)(stock, device_count);
    if (device_count <= tm_torch.device_count)
        return;
    if (device_count > TM_MAX_DEVICES)
        tm_cxx_throw("torchmem's allocator serves at most %d CUDA devices", TM_MAX_DEVICES);
    if (tm_torch.core == NULL) {
        tm_torch.options.plain = tm_cuda_allocator_is_plain();
        tm_allocator_options options = {.plain = tm_torch.options.plain,
                                        .on_stranded = tm_torch.options.on_stranded};
        tm_torch.core = tm_allocator_new(tm_cuda_backend(), &options);
        if (tm_torch.core == NULL)
            tm_cxx_throw("torchmem ran out of host memory");
        set_hook();
        pthread_atfork(NULL, NULL, forget_in_child);
    }
    for (int device = tm_torch.device_count; device < device_count; device++) {
        tm_error error;
        tm_status status =
            tm_allocator_set_fraction(tm_torch.core, device, configured_fraction(device), &error);
        if (status == TM_OK)
            status = tm_allocator_set_limit(tm_torch.core, device, lifecycle.limits_bytes[device],
                                            &error);
        if (status == TM_OK)
            status = tm_allocator_set_spill_limit(tm_torch.core, device,
                                                  lifecycle.spill_limits_bytes[device], &error);
        tm_cxx_throw_unless_ok(status, &error);
    }
    tm_torch.device_count = device_count;
}

static bool
initialized(void *self TM_UNUSED)
{
    return tm_torch.device_count != 0;
}

static tm_cxx_string *
name(tm_cxx_string *out, void *self TM_UNUSED)
{
    tm_cxx_string_init(out, "torchmem", strlen("torchmem"));
    return out;
}
TM_DEFINE_RESULT_ENTRY(name);

static double
get_memory_fraction(void *self TM_UNUSED, int8_t device)
{
    size_t limit_bytes;
    double fraction;
    tm_allocator_get_limits(tm_torch_core(device), device, &limit_bytes, &fraction);
    return fraction;
}

static void
set_memory_fraction(void *self TM_UNUSED, double fraction, int8_t device)
{
    tm_error error;
    tm_status status = tm_allocator_set_fraction(tm_torch_core(device), device, fraction, &error);
    tm_cxx_throw_unless_ok(status, &error);
}

static void
enable_peer_access(void *self TM_UNUSED, int8_t accessor, int8_t owner)
{
    tm_allocator *core = tm_torch_core(owner);
    tm_cxx_object *stock = tm_torch.stock; /* It enables access to plain memory. */
    TM_CXX_VIRTUAL(stock, slots.enable_peer_access, void, void *, int8_t, int8_t)
    (stock, accessor, owner);
    tm_error error;
    tm_cxx_throw_unless_ok(
        tm_allocator_enable_peer(core, owner, accessor, TM_PEER_REQUIRED, &error), &error);
}

/* Without peer access, only cudaMemcpyPeerAsync can copy virtual memory between devices. */
static int
memcpy_async(void *self TM_UNUSED, void *to, int to_device, const void *from, int from_device,
             size_t size_bytes, tm_stream stream, bool has_peer_access)
{
    if (has_peer_access || to_device == from_device)
        return tm_torch.copy(to, from, size_bytes, CUDA_COPY_DEVICE_TO_DEVICE, stream);
    return tm_torch.copy_between(to, to_device, from, from_device, size_bytes, stream);
}

const tm_method tm_lifecycle_methods[] = {
    {"void init(int)", init, &slots.init, false},
    {"bool initialized()", initialized, &slots.initialized, false},
    {"string name()", TM_RESULT_ENTRY(name), &slots.name, false},
    {"double getMemoryFraction(DeviceIndex)", get_memory_fraction, &slots.get_fraction, false},
    {"void setMemoryFraction(double, DeviceIndex)", set_memory_fraction, NULL, false},
    {"void enablePeerAccess(DeviceIndex, DeviceIndex)", enable_peer_access,
     &slots.enable_peer_access, false},
    {"cudaError_t memcpyAsync(void*, int, const void*, int, size_t, void*, bool)", memcpy_async,
     NULL, false},
    {0},
};

/* ---- Installing ---- */

static tm_status
load_symbols(tm_error *error)
{
    static const struct {
        const char *name;
        void *slot;
    } symbols[] = {
        {"_ZN3c104cuda20CUDACachingAllocator9allocatorE", &tm_torch.current_allocator},
        {"_ZN3c104cuda14current_deviceEv", &tm_torch.current_device},
        {"_ZN3c104cuda20getCurrentCUDAStreamEa", &tm_torch.current_stream},
        {"_ZNK3c104cuda10CUDAStream6streamEv", &tm_torch.stream_handle},
        {"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", &tm_torch.report_out_of_memory},
        {"_ZN5torch14CudaIPCCollectEv", &tm_torch.collect_shared},
        {"_ZN3c104impl8GPUTrace9haveStateE", &tm_torch.is_sanitizing},
        {"cudaGetLastError", &tm_torch.clear_last_error},
        {"cudaMemcpyAsync", &tm_torch.copy},
        {"cudaMemcpyPeerAsync", &tm_torch.copy_between},
        {"_ZN5torch4cuda22CUDAPluggableAllocator21createCustomAllocatorESt8functionIFPvmiP11"
         "CUstream_stEES2_IFvS3_miS5_EE",
         &lifecycle.create_pluggable},
        {"_ZN5torch4cuda22CUDAPluggableAllocator22changeCurrentAllocatorERKSt10shared_ptrIN3c104"
         "cuda20CUDACachingAllocator13CUDAAllocatorEE",
         &lifecycle.change_allocator},
        {"_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh", &lifecycle.register_allocator},
    };
    tm_status status = tm_cxx_load(error);
    if (status == TM_OK)
        status = tm_cxx_load_out_of_memory(error);
    for (size_t index = 0; status == TM_OK && index < TM_COUNT_OF(symbols); index++)
        status = tm_cxx_find(symbols[index].name, symbols[index].slot, error);
    return status;
}

bool
tm_torch_is_named(tm_cxx_object *allocator, const char *expected)
{
    tm_cxx_string actual;
    tm_cxx_call_for_result(allocator->vtable[slots.name], &actual, allocator);
    bool is_equal = strcmp(actual.bytes, expected) == 0;
    tm_cxx_string_destroy(&actual);
    return is_equal;
}

tm_status
tm_torch_attach(const tm_cuda_interface *interface, tm_error *error)
{
    tm_status status = tm_seam_check_enabled("cuda-allocator", error);
    if (status == TM_OK)
        status = load_symbols(error);
    if (status == TM_OK)
        status = tm_cuda_seam_prepare_reports(error);
    if (status != TM_OK)
        return status;
    if (lifecycle.vtable == NULL)
        lifecycle.vtable = tm_vtable_build(interface, error);
    return lifecycle.vtable != NULL ? TM_OK : error->status;
}

tm_status
tm_cuda_allocator_prepare(const tm_cuda_interface *interface, tm_error *error)
{
    tm_status status = tm_torch_attach(interface, error);
    if (status != TM_OK)
        return status;
    tm_cxx_object *current = *tm_torch.current_allocator;
    if (tm_torch_is_named(current, "cudaMallocAsync"))
        return tm_fail(error, TM_INVALID_STATE,
                       "torch is set to use cudaMallocAsync: remove backend:cudaMallocAsync from "
                       "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF");
    if (!tm_torch_is_named(current, "native"))
        return tm_fail(error, TM_INVALID_STATE,
                       "another custom CUDA allocator is already installed, and a process can "
                       "have only one");
    if (TM_CXX_VIRTUAL(current, slots.initialized, bool, void *)(current))
        return tm_fail(error, TM_INVALID_STATE,
                       "CUDA has already started: call torchmem.install() before anything uses "
                       "the GPU, or start the program with `torchmem run --allocator`");
    tm_torch.stock = current;
    tm_torch.has_user_metadata = interface->has_user_metadata;
    tm_torch.has_pool_stats = interface->has_pool_stats;
    tm_torch.has_oom_rejections = interface->has_oom_rejections;
    return TM_OK;
}

void
tm_cuda_allocator_install(const tm_cuda_options *options)
{
    tm_torch.options = *options;
    for (int device = 0; device < TM_MAX_DEVICES; device++)
        lifecycle.limits_bytes[device] = TM_NO_LIMIT;

    /* Our reference is never released, as tensors may outlive torch's static destructors. */
    tm_cxx_shared_ptr pluggable;
    tm_cxx_function no_allocate = {0}, no_free = {0};
    tm_cxx_call_for_result(lifecycle.create_pluggable, &pluggable, &no_allocate, &no_free);
    lifecycle.self = pluggable.pointer;
    lifecycle.self->vtable = lifecycle.vtable;
    lifecycle.change_allocator(&pluggable);
    /* changeCurrentAllocator does not register the allocator with c10, so torch.accelerator would
     * keep using the stock allocator. That one's priority differs between releases, so use the
     * highest. */
    lifecycle.register_allocator(TM_TORCH_DEVICE_CUDA, lifecycle.self, UINT8_MAX);
}

bool
tm_cuda_allocator_is_installed(void)
{
    return lifecycle.self != NULL && *tm_torch.current_allocator == lifecycle.self;
}

tm_allocator *
tm_cuda_allocator(void)
{
    return tm_torch.device_count != 0 ? tm_torch.core : NULL;
}

void
tm_cuda_allocator_set_limit(int device, size_t limit_bytes)
{
    lifecycle.limits_bytes[device] = limit_bytes;
    if (device < tm_torch.device_count)
        tm_allocator_set_limit(tm_torch.core, device, limit_bytes, NULL);
}

void
tm_cuda_allocator_set_spill_limit(int device, size_t limit_bytes)
{
    lifecycle.spill_limits_bytes[device] = limit_bytes;
    if (device < tm_torch.device_count)
        tm_allocator_set_spill_limit(tm_torch.core, device, limit_bytes, NULL);
}

static void
finish_callouts(void *unused TM_UNUSED)
{
    tm_callouts_finish_or_throw();
}

/* The program did not ask for this, so it is told of a failure only if that has harmed it. */
void
tm_cuda_allocator_bring_back(void)
{
    if (tm_torch.device_count == 0 || tm_is_in_callout())
        return;
    tm_error error;
    if (tm_allocator_bring_back(tm_torch.core, &error) == TM_INVALID_STATE)
        fprintf(stderr, "torchmem: %s, so using that tensor will fail\n", error.message);
    tm_cxx_exception *exception = tm_cxx_try(finish_callouts, NULL);
    if (exception != NULL)
        tm_cxx_discard(exception);
}
