/* Allocating and freeing: a short path for a hit, and one general path for everything else. */
#include "alloc/internal.h"

#define MAX_IDLE_BYTES_UNDER_ADDRESS_LIMIT (32 * TM_MIB)

typedef struct {
    size_t requested_bytes, size_bytes;
    tm_stream stream;
    uint64_t tag;
    int size_class;
    bool is_final; /* otherwise the caller will free something and ask again */
    bool spills;
} request;

static tm_block *
allocate_in_hole(tm_device *device, const request *wanted, tm_block *hole, uintptr_t address)
{
    tm_loop_note(device, wanted->size_bytes);
    size_t size_bytes = hole->arena->splits ? wanted->size_bytes : hole->size_bytes;
    return tm_blocks_allocate_at(device, hole, address, size_bytes, wanted->requested_bytes,
                                 wanted->tag);
}

/* A limit on the process's address space (RLIMIT_AS or RLIMIT_DATA) counts our reserved addresses
 * and idle pages as if they were in use, which could starve other libraries. So once we see such a
 * limit, we switch to plain segments and cache very little. */
static void
adapt_to_address_limit(tm_device *device)
{
    tm_backend *backend = device->backend;
    if (device->is_plain || backend->has_address_limit == NULL ||
        !backend->has_address_limit(backend))
        return;
    tm_device_use_plain(device);
    device->max_idle_bytes = MAX_IDLE_BYTES_UNDER_ADDRESS_LIMIT;
    device->needs_cleanup = true;
    tm_flush(device, NULL);
}

static tm_status
serve(tm_device *device, const request *wanted, tm_block **out, tm_error *error)
{
    tm_pool *pool = tm_pool_for_stream(device, wanted->stream);
    tm_arena *arena =
        tm_arena_get(device, pool, wanted->stream, wanted->size_class, wanted->spills);
    if (arena == NULL || !tm_blocks_reserve(device, 2))
        return tm_fail_no_memory(error);
    if (arena->timeline != NULL)
        tm_lending_note_request(device, arena);
    if (tm_aliases_are_ageing(arena))
        tm_aliases_count_request(device, arena);
    else if (device->scopes.count == 0 && !arena->is_plain && device->spilling.countdown == 0 &&
             !device->lending.times_pages)
        device->recent_arenas[wanted->size_class == TM_POOL_LARGE] = arena;

    tm_block *hole = tm_bins_find(&arena->bins, wanted->size_bytes, SIZE_MAX);
    uintptr_t address = 0;
    if (hole == NULL) {
        tm_status status = arena->is_plain
                               ? tm_arena_add_range(device, arena, wanted->size_bytes, &hole, error)
                               : tm_grow(device, arena, wanted->size_bytes, &hole, &address, error);
        if (status != TM_OK)
            return status;
        if (!tm_blocks_reserve(device, 2))
            return tm_fail_no_memory(error);
    }
    *out = allocate_in_hole(device, wanted, hole, address != 0 ? address : hole->address);
    return TM_OK;
}

/* Returns NULL unless the pool has a free block that fits. It needs only device->lock. */
static tm_block *
take_cached(tm_device *device, const request *wanted, const tm_pool *pool)
{
    tm_arena *arena = tm_arena_find(device, pool, wanted->stream, wanted->size_class, false);
    if (arena == NULL || !tm_blocks_reserve(device, 2))
        return NULL;
    tm_block *hole = tm_bins_find(&arena->bins, wanted->size_bytes, SIZE_MAX);
    return hole != NULL ? allocate_in_hole(device, wanted, hole, hole->address) : NULL;
}

static tm_block *
borrow_from_pools(tm_device *device, const request *wanted)
{
    if (tm_is_private(tm_pool_for_stream(device, wanted->stream)))
        return NULL;
    tm_block *block = NULL;
    for (tm_pool *pool = device->default_pool.next; pool != NULL && block == NULL;
         pool = pool->next)
        block = pool->serves_on_oom ? take_cached(device, wanted, pool) : NULL;
    return block;
}

static tm_status
serve_tightly(tm_device *device, const request *wanted, tm_block **out, tm_error *error)
{
    device->is_retrying = true;
    tm_status status = serve(device, wanted, out, error);
    device->is_retrying = false;
    return status;
}

/* Tries the device once more, without its idle memory, and then a spill arena. */
static tm_status
serve_or_spill(tm_device *device, const request *wanted, tm_block **out, tm_error *error)
{
    tm_status status = serve_tightly(device, wanted, out, error);
    if (status != TM_OUT_OF_MEMORY || !tm_spill_is_possible(device, wanted->stream))
        return status;
    tm_spill_begin(device);
    request spill = *wanted;
    spill.spills = true;
    status = serve_tightly(device, &spill, out, error);
    device->stats.num_spills += status == TM_OK;
    return status;
}

static tm_status
serve_or_flush(tm_device *device, const request *wanted, tm_block **out, tm_error *error)
{
    if (wanted->requested_bytes > TM_MAX_REQUEST_BYTES)
        return TM_OUT_OF_MEMORY;
    adapt_to_address_limit(device);
    tm_streams_poll(device);
    tm_status status = serve(device, wanted, out, error);
    if (status != TM_OUT_OF_MEMORY || !wanted->is_final)
        return status;
    if ((*out = borrow_from_pools(device, wanted)) != NULL)
        return TM_OK;
    if (tm_is_capturing(device))
        return status;
    device->stats.num_alloc_retries++;
    if (tm_spill_is_possible(device, wanted->stream)) {
        status = tm_flush_before_spill(device, error);
        if (status == TM_OK)
            status = serve_or_spill(device, wanted, out, error);
        if (status != TM_OUT_OF_MEMORY)
            return status;
    }
    /* This also releases the idle host pages, which may be another stream's. */
    status = tm_flush(device, error);
    if (status == TM_OK)
        status = serve_or_spill(device, wanted, out, error);
    if (status != TM_OUT_OF_MEMORY || device->spilling.device_bytes == 0)
        return status;
    device->spilling.device_bytes = 0; /* The driver's margin is better used than failing. */
    return serve_tightly(device, wanted, out, error);
}

static void
add_private_totals(tm_device *device, tm_oom_facts *facts)
{
    for (const tm_pool *pool = device->default_pool.next; pool != NULL; pool = pool->next) {
        for (const tm_arena *arena = pool->arenas; arena != NULL; arena = arena->next) {
            facts->private_reserved_bytes += arena->reserved_bytes;
            for (const tm_range *range = arena->ranges; range != NULL; range = range->next)
                for (const tm_block *block = range->first; block != NULL; block = block->after)
                    if (block->state == TM_ALLOCATED)
                        facts->private_allocated_bytes += block->size_bytes;
        }
    }
}

static void
report_out_of_memory(tm_device *device, const request *wanted, tm_alloc_failure *failure)
{
    size_t allocated_bytes = tm_allocated_bytes(device);
    tm_oom_facts *facts = &failure->oom;
    *facts = (tm_oom_facts){
        .requested_bytes = wanted->requested_bytes,
        .rounded_bytes = wanted->size_bytes,
        .total_bytes = device->facts.total_bytes,
        .limit_bytes = tm_device_limit(device),
        .allocated_bytes = allocated_bytes,
        .reserved_bytes = tm_reserved_bytes(device),
        .spilled_bytes = tm_spilled_bytes(device),
        .spill_limit_bytes = device->spilling.limit_bytes,
        .pending_bytes = tm_active_bytes(device) - allocated_bytes,
        .is_capturing = tm_is_capturing(device),
    };
    add_private_totals(device, facts);
    if (device->backend->free_bytes(device->backend, device->index, &facts->free_bytes, NULL) !=
        TM_OK)
        facts->free_bytes = 0;
    tm_error_set(&failure->error, TM_OUT_OF_MEMORY, "out of memory: tried to allocate %zu bytes",
                 wanted->requested_bytes);
    device->stats.num_ooms++;
    if (device->hook_kinds & TM_ALLOC_EVENT_BIT(TM_ALLOC_EVENT_OOM))
        device->hook(device->hook_context,
                     &(tm_alloc_event){.kind = TM_ALLOC_EVENT_OOM,
                                       .device = device->index,
                                       .address = facts->free_bytes,
                                       .size_bytes = wanted->size_bytes,
                                       .requested_bytes = wanted->requested_bytes,
                                       .stream = wanted->stream,
                                       .pool = tm_pool_for_stream(device, wanted->stream)->id,
                                       .tag = wanted->tag,
                                       .allocated_bytes = allocated_bytes,
                                       .reserved_bytes = facts->reserved_bytes,
                                       .spilled_bytes = facts->spilled_bytes});
}

/* Another thread holds the page lock, perhaps for a long miss. Serves the request if the cache can.
 * Otherwise it returns NULL, once it has that lock too. */
static tm_block *
take_cached_or_wait(tm_device *device, const request *wanted)
{
    if (wanted->requested_bytes - 1 < TM_MAX_REQUEST_BYTES) {
        tm_streams_poll(device);
        tm_block *block = take_cached(device, wanted, tm_pool_for_stream(device, wanted->stream));
        if (block != NULL)
            return block;
    }
    tm_lock_release(&device->lock);
    tm_lock_acquire(&device->page_lock);
    tm_lock_acquire(&device->lock);
    return NULL;
}

/* The general path. Called with device->lock held, and releases it. */
static TM_NOINLINE uintptr_t
alloc_slowly(tm_allocator *self, tm_device *device, size_t requested_bytes, tm_stream stream,
             uint64_t tag, bool is_final, tm_alloc_failure *failure)
{
    request wanted = {
        .requested_bytes = requested_bytes, .stream = stream, .tag = tag, .is_final = is_final};
    wanted.size_bytes =
        TM_MAX(requested_bytes, tm_round_up(requested_bytes, self->alignment_mask + 1));
    wanted.size_class = wanted.size_bytes > TM_SMALL_POOL_MAX_BYTES ? TM_POOL_LARGE : TM_POOL_SMALL;

    tm_block *block = NULL;
    if (!tm_lock_try_acquire(&device->page_lock) &&
        (block = take_cached_or_wait(device, &wanted)) != NULL) {
        uintptr_t address = block->address;
        tm_lock_release(&device->lock);
        return address;
    }
    tm_error error;
    device->current_tag = tag;
    if (device->spilling.countdown > 0 && tm_spill_count_request(device) &&
        self->options.on_stranded != NULL)
        self->options.on_stranded();
    tm_status status = requested_bytes != 0
                           ? tm_device_open(self, device, &error)
                           : tm_fail(&error, TM_INVALID_ARGUMENT, "a block cannot be empty");
    if (status == TM_OK)
        status = serve_or_flush(device, &wanted, &block, &error);
    if (status == TM_OUT_OF_MEMORY && is_final)
        report_out_of_memory(device, &wanted, failure);
    else if (status == TM_OUT_OF_MEMORY)
        tm_error_set(&failure->error, status, "out of memory");
    else if (status != TM_OK)
        failure->error = error;
    device->current_tag = 0;
    uintptr_t address = status == TM_OK ? block->address : 0;
    tm_device_unlock(device);
    return address;
}

TM_ALWAYS_INLINE uintptr_t
alloc(tm_allocator *self, int index, size_t requested_bytes, tm_stream stream, uint64_t tag,
      bool is_final, tm_alloc_failure *failure)
{
    if (TM_UNLIKELY((unsigned)index >= TM_MAX_DEVICES)) {
        tm_error_set(&failure->error, TM_INVALID_ARGUMENT, "there is no device %d", index);
        return 0;
    }
    tm_device *device = &self->devices[index];
    size_t size_bytes = (requested_bytes + self->alignment_mask) & ~self->alignment_mask;
    tm_lock_acquire(&device->lock);
    tm_arena *arena = device->recent_arenas[size_bytes > TM_SMALL_POOL_MAX_BYTES];
    if (TM_LIKELY(arena != NULL && arena->stream == stream && device->pending_count == 0 &&
                  device->spare != NULL && requested_bytes - 1 < TM_MAX_REQUEST_BYTES)) {
        /* This path does not route to pools, count splits or age aliases. */
        TM_ASSERT(device->scopes.count == 0 && !arena->is_plain && !tm_aliases_are_ageing(arena));
        tm_block *hole = tm_bins_find(&arena->bins, size_bytes, TM_BIN_SEARCH_LIMIT);
        if (TM_LIKELY(hole != NULL)) {
            uintptr_t address = hole->address;
            tm_loop_note(device, size_bytes);
            tm_blocks_allocate(device, hole, size_bytes, requested_bytes, tag);
            tm_lock_release(&device->lock);
            return address;
        }
    }
    return alloc_slowly(self, device, requested_bytes, stream, tag, is_final, failure);
}

uintptr_t
tm_allocator_alloc(tm_allocator *self, int index, size_t requested_bytes, tm_stream stream,
                   uint64_t tag, tm_alloc_failure *failure)
{
    return alloc(self, index, requested_bytes, stream, tag, true, failure);
}

uintptr_t
tm_allocator_try_alloc(tm_allocator *self, int index, size_t requested_bytes, tm_stream stream,
                       uint64_t tag, tm_alloc_failure *failure)
{
    return alloc(self, index, requested_bytes, stream, tag, false, failure);
}

TM_ALWAYS_INLINE bool
free_on(tm_device *device, uintptr_t address)
{
    tm_lock_acquire(&device->lock);
    tm_block **link =
        TM_LIKELY(device->buckets != NULL) ? tm_blocks_find_link(device, address) : NULL;
    if (TM_UNLIKELY(link == NULL || *link == NULL)) {
        tm_lock_release(&device->lock);
        return false;
    }
    tm_block *block = tm_blocks_begin_free(device, link);
    if (TM_UNLIKELY(device->lending.times_pages))
        tm_lending_time_pages(device, block);
    if (TM_UNLIKELY(block->uses != NULL))
        tm_streams_await(device, block);
    else
        tm_finish_free(device, block);
    tm_lock_release(&device->lock);
    return true;
}

static TM_NOINLINE bool
free_elsewhere(tm_allocator *self, int tried, uintptr_t address)
{
    for (uint64_t left = self->open_devices & ~((uint64_t)1 << tried); left != 0;
         left &= left - 1) {
        int index = __builtin_ctzll(left);
        if (free_on(&self->devices[index], address)) {
            atomic_store_explicit(&self->likely_owner, index, memory_order_relaxed);
            return true;
        }
    }
    return self->was_forked; /* A child has forgotten its parent's blocks. */
}

bool
tm_allocator_free(tm_allocator *self, uintptr_t address)
{
    int index = atomic_load_explicit(&self->likely_owner, memory_order_relaxed);
    return TM_LIKELY(free_on(&self->devices[index], address)) ||
           free_elsewhere(self, index, address);
}
