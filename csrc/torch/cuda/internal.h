/* Declarations shared by the files that implement torch's allocator methods.
 *
 * Lock order: the GIL, a device's lock, then the lock of the history or of the pool statistics.
 * Methods report failure by throwing a C++ exception, and must never throw with a lock held. */
#ifndef TM_TORCH_CUDA_INTERNAL_H
#define TM_TORCH_CUDA_INTERNAL_H

#include "torch/cuda/abi.h"
#include "torch/cuda/allocator.h"

#define TM_UNUSED __attribute__((unused))

/* ---- vtable.c ---- */

typedef struct {
    const char *signature; /* as headers.py spells it; rows with the same name are alternatives */
    void *replacement;     /* or NULL to keep torch's */
    size_t *slot;          /* if set, receives the slot, or 0 where this torch lacks the method */
    bool is_optional;
} tm_method;

/* Each table ends with a zeroed row. */
extern const tm_method tm_lifecycle_methods[], tm_block_methods[], tm_stats_methods[],
    tm_history_methods[], tm_snapshot_methods[], tm_pool_methods[], tm_checkpoint_methods[],
    tm_sharing_methods[];

/* A method's slot in CUDAAllocator's vtable. 0 if the method is absent, or if the library does not
 * match the headers. */
size_t tm_vtable_slot(const tm_cuda_interface *interface, const char *signature);

/* A copy of CUDAPluggableAllocator's vtable with our methods in it, or NULL on failure. */
void **tm_vtable_build(const tm_cuda_interface *interface, tm_error *error);

/* ---- lifecycle.c ---- */

typedef struct {
    /* Set before torch can call a method. */
    tm_cxx_object *stock;
    bool has_user_metadata, has_pool_stats, has_oom_rejections;
    tm_cuda_options options;

    /* Set when CUDA starts. device_count is set last, so a non-zero count means that `core` is
     * set. */
    tm_allocator *core;
    atomic_int device_count;

    /* Symbols from torch and from the CUDA runtime. */
    _Atomic(tm_cxx_object *) *current_allocator;
    int8_t (*current_device)(void);
    tm_torch_stream (*current_stream)(int8_t device);
    tm_stream (*stream_handle)(const tm_torch_stream *stream);
    void (*report_out_of_memory)(int64_t size, size_t allocated, size_t reserved, tm_torch_device);
    bool (*collect_shared)(void);
    const volatile bool *is_sanitizing;
    int (*clear_last_error)(void);
    int (*copy)(void *to, const void *from, size_t size, int kind, tm_stream stream);
    int (*copy_between)(void *to, int to_device, const void *from, int from_device, size_t size,
                        tm_stream stream);
} tm_torch_state;

extern tm_torch_state tm_torch;

/* Checks that this torch is supported. Resolves the symbols that tm_torch and cxx.h need, and every
 * method's slot. */
tm_status tm_torch_attach(const tm_cuda_interface *interface, tm_error *error);

/* Whether the allocator's name() is `name`. */
bool tm_torch_is_named(tm_cxx_object *allocator, const char *name);

/* From now on the core reports every kind of event, not only those that the profiler needs. */
void tm_torch_watch_every_event(void);

/* Whether the environment tells ProcessGroupNCCL to register each segment with the network. It
 * treats a segment as one allocation that never grows, which holds only for plain memory. */
bool tm_nccl_registers_every_segment(void);

/* ---- peers.c ---- */

/* Set when memory is reserved or released. The next request to finish then calls tm_peers_check,
 * with no lock held. */
extern atomic_bool tm_should_check_peers;
void tm_peers_check(void);

/* ---- stream_list.c ---- */

/* Call it with no lock held, when one of torch's pool streams is first seen on a device. */
extern _Atomic(uint64_t) tm_devices_with_listed_streams;
void tm_list_streams(tm_torch_stream pool_stream);

/* ---- callouts.c ----
 * A callout is a call from the core, under a device's lock, to code that is not ours: a pool's
 * filter, a trace tracker or a MemPool's allocator. That code may throw, or free a tensor or a
 * graph. Both the exception and the frees are postponed until the lock is released. */

/* How many threads are in a callout, or have an exception or calls postponed from one. */
extern atomic_int tm_callout_threads;

void tm_callout(void (*function)(void *), void *argument);
bool tm_is_in_callout_slowly(void);

static inline bool
tm_is_in_callout(void)
{
    return TM_UNLIKELY(tm_callout_threads != 0) && tm_is_in_callout_slowly();
}

/* Returns the core, for a call that will take its lock. Throws if CUDA has not started, if the
 * device does not exist, or inside a callout. */
static inline tm_allocator *
tm_torch_core(int device)
{
    if (TM_UNLIKELY(device < 0 || device >= tm_torch.device_count))
        tm_cxx_throw("Invalid device argument %d: did you call init?", device);
    if (tm_is_in_callout())
        tm_cxx_throw("torchmem's allocator cannot be used from a function that it has called, such "
                     "as a MemPool's allocator");
    return tm_torch.core;
}

/* Called inside a callout. Postpones the call until tm_callouts_finish. */
void tm_callout_postpone(void (*function)(void *), void *argument);
tm_cxx_exception *tm_callouts_finish_slowly(void);

/* Call it with no lock held. Makes the postponed calls, and returns the first exception that a
 * callout threw, or NULL. */
static inline tm_cxx_exception *
tm_callouts_finish(void)
{
    return TM_UNLIKELY(tm_callout_threads != 0) ? tm_callouts_finish_slowly() : NULL;
}

static inline void
tm_callouts_finish_or_throw(void)
{
    tm_cxx_exception *exception = tm_callouts_finish();
    if (TM_UNLIKELY(exception != NULL))
        tm_cxx_rethrow(exception);
}

/* A list of callbacks that torch attaches and never detaches. NULL is an empty list. */
typedef struct tm_listener {
    tm_cxx_function function;
    _Atomic(struct tm_listener *) next;
} tm_listener;

void tm_listeners_append(_Atomic(tm_listener *) *list, tm_cxx_function *function);

/* ---- blocks.c ---- */

/* The deleter of every block. */
void tm_torch_free(void *address);

/* The slots of raw_alloc and raw_delete, for calling other allocators. */
extern size_t tm_raw_alloc_slot, tm_raw_delete_slot;

/* When a shared block is freed while other processes still use it, torch holds on to it until
 * collect_shared finds that they have finished. So once any block has been shared, the first
 * request after each change in reserved memory calls collect_shared. */
extern atomic_bool tm_has_shared, tm_should_collect_shared;

/* ---- out_of_memory.c ---- */

void tm_attach_out_of_memory_observer(void *self, tm_cxx_function *observer);

/* Throws the exception for a failed request. For a lack of memory, it first notifies the profiler
 * and the out-of-memory observers. */
_Noreturn void tm_throw_failure(int device, const tm_alloc_failure *failure);

/* ---- stats.c ---- */

/* Call it for each segment event of a private pool. */
void tm_pool_stats_note(const tm_alloc_event *event);

/* A private pool's segment's number in order of creation, which is the same on every rank. -1 for
 * any other address. */
int32_t tm_pool_segment_number(uintptr_t address);

void tm_pool_stats_forget_in_child(void);

#endif
