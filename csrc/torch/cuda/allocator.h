/* Installs our allocator as torch's CUDA allocator.
 *
 * We have torch construct a CUDAPluggableAllocator, and give that one object its own vtable, in
 * which nearly every method is ours. Other pluggable allocators, such as a MemPool's, are
 * unchanged. Torch's default ("stock") allocator stays alive but empty, and we forward to it the
 * calls that involve none of our memory. The "core" is the tm_allocator behind these methods. */
#ifndef TM_TORCH_CUDA_ALLOCATOR_H
#define TM_TORCH_CUDA_ALLOCATOR_H

#include "alloc/allocator.h"

/* NULL until it is installed and CUDA has started. Any thread. */
tm_allocator *tm_cuda_allocator(void);

/* The remaining functions need the GIL, which serialises them. */

/* What the installed headers declare. */
typedef struct {
    const char *const *methods; /* the signature in each slot of CUDAAllocator's vtable */
    size_t method_count;
    bool has_user_metadata, has_pool_stats, has_oom_rejections;
} tm_cuda_interface;

typedef struct {
    bool plain;
    /* Called with no lock held, while torch's stream sanitizer is on. */
    void (*tell_sanitizer)(uintptr_t address, bool is_allocated);
    /* Called once, under a device's lock, when memory first spills to the host. */
    void (*tell_of_spill)(void);
    void (*on_stranded)(void); /* see tm_allocator_options */
} tm_cuda_options;

/* Checks that the allocator can be installed, without installing it. Neither this nor installing
 * starts CUDA. */
tm_status tm_cuda_allocator_prepare(const tm_cuda_interface *interface, tm_error *error);

/* Call it directly after tm_cuda_allocator_prepare has succeeded. It cannot be undone. */
void tm_cuda_allocator_install(const tm_cuda_options *options);

/* Becomes false again if the program replaces our allocator before CUDA starts. */
bool tm_cuda_allocator_is_installed(void);

/* Whether it uses plain memory, or would if CUDA started now. */
bool tm_cuda_allocator_is_plain(void);

/* These may be called at any time after installing, even before CUDA has started. */
void tm_cuda_allocator_set_limit(int device, size_t limit_bytes);
void tm_cuda_allocator_set_spill_limit(int device, size_t limit_bytes);

/* Patches torch's current allocator so that it can open memory that another process shared from
 * ours. */
tm_status tm_cuda_accept_shared(const tm_cuda_interface *interface, tm_error *error);

/* tm_cuda_pool_uses returns how many graphs and MemPools own a private pool of the current
 * allocator, or -1 if that is unknown. It needs the vtable slot from tm_cuda_use_count_slot, which
 * is slow, so the caller caches it. */
size_t tm_cuda_use_count_slot(const tm_cuda_interface *interface);
int tm_cuda_pool_uses(size_t slot, int device, tm_pool_id pool);

/* Whether the bytes are a handle to shared memory that only torchmem can open. */
bool tm_cuda_is_own_handle(const char *bytes, size_t size);

/* See tm_allocator_bring_back. */
void tm_cuda_allocator_bring_back(void);

/* A copy of a vtable that is never freed, or NULL on failure. */
void **tm_vtable_copy(void *const *vtable, size_t slot_count, tm_error *error);

#endif
