/* Creating and deleting an allocator, opening its devices, forks, and settings. */
#include <pthread.h>
#include <string.h>

#include "alloc/internal.h"

enum {
    DEFAULT_ALIGNMENT_BYTES = 512
};

static struct {
    tm_lock lock;
    tm_allocator *first;
} all_allocators;

static tm_status
fail_in_forked_child(tm_error *error)
{
    return tm_fail(error, TM_INVALID_STATE, "the device cannot be used in a forked child");
}

static void
init_device(tm_allocator *self, int index, tm_backend *backend)
{
    self->devices[index] = (tm_device){
        .index = index,
        .backend = backend,
        .loop_number = 1,
        .allows_moves = true,
        .is_plain = self->options.plain,
        .limit_bytes = TM_NO_LIMIT,
        .fraction = 1,
        .accessors = (uint64_t)1 << index,
        .required_accessors = (uint64_t)1 << index,
        .max_idle_bytes = backend->event_record == NULL ? self->options.max_idle_bytes : 0,
    };
}

/* Locks only the allocators that survive a fork. Locking the others could stall or deadlock: a
 * thread may hold their lock while it waits for the device, or while its hook needs a lock that
 * another fork handler has taken. */
static void
before_fork(void)
{
    tm_lock_acquire(&all_allocators.lock);
    for (tm_allocator *self = all_allocators.first; self != NULL; self = self->next)
        for (int index = 0; self->options.survives_fork && index < TM_MAX_DEVICES; index++)
            tm_device_lock(self, index, NULL);
}

static void
after_fork(void)
{
    for (tm_allocator *self = all_allocators.first; self != NULL; self = self->next)
        for (int index = 0; self->options.survives_fork && index < TM_MAX_DEVICES; index++)
            tm_device_unlock(&self->devices[index]);
    tm_lock_release(&all_allocators.lock);
}

static void
after_fork_in_child(void)
{
    for (tm_allocator *self = all_allocators.first; self != NULL; self = self->next) {
        if (self->options.survives_fork) {
            /* The child shares each idle page with its parent, copy-on-write. When the parent
             * reused the page, the child would be left with a copy that nobody needs. So release
             * them. */
            for (uint64_t left = self->open_devices; left != 0; left &= left - 1)
                tm_flush(&self->devices[__builtin_ctzll(left)], NULL);
            continue;
        }
        /* Another thread may have been halfway through a change, so nothing is kept. */
        self->was_forked = true;
        self->open_devices = 0;
        for (int index = 0; index < TM_MAX_DEVICES; index++)
            self->devices[index] = (tm_device){
                .index = index, .is_abandoned = true, .limit_bytes = TM_NO_LIMIT, .fraction = 1};
    }
    after_fork();
}

static void
watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

tm_allocator *
tm_allocator_new(tm_backend *backend, const tm_allocator_options *options)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    tm_allocator *self = aligned_alloc(_Alignof(tm_allocator), sizeof *self);
    if (self == NULL)
        return NULL;
    memset(self, 0, sizeof *self);
    self->options = *options;
    self->alignment_mask =
        (options->alignment_bytes != 0 ? options->alignment_bytes : DEFAULT_ALIGNMENT_BYTES) - 1;
    for (int index = 0; index < TM_MAX_DEVICES; index++)
        init_device(self, index, backend);
    tm_lock_acquire(&all_allocators.lock);
    self->next = all_allocators.first;
    all_allocators.first = self;
    tm_lock_release(&all_allocators.lock);
    return self;
}

static void
delete_device(tm_device *device)
{
    for (size_t index = 0; index < device->scopes.count; index++) {
        tm_stream_filter filter = device->scopes.items[index].filter;
        if (filter.destroy != NULL)
            filter.destroy(filter.context);
    }
    TM_VEC_FREE(&device->scopes);
    device->hook_kinds = 0;
    device->capture_depth = 0;
    device->needs_cleanup = device->is_open;
    for (tm_pool *pool = &device->default_pool; pool != NULL; pool = pool->next) {
        pool->uses = 0;
        tm_pool_free_blocks(device, pool);
    }
    /* If the backend fails or cannot be used, its memory stays allocated until the process ends. */
    if (!device->is_abandoned)
        tm_flush(device, NULL);
    tm_streams_free_all(device);
    tm_lending_free_all(device);
    tm_blocks_free_all(device);
    TM_VEC_FREE(&device->steps);
    tm_map_free(&device->misses);
    free(device->recent_requests);
}

void
tm_allocator_delete(tm_allocator *self)
{
    if (self == NULL)
        return;
    tm_lock_acquire(&all_allocators.lock);
    tm_allocator **link = &all_allocators.first;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    tm_lock_release(&all_allocators.lock);
    for (int index = 0; index < TM_MAX_DEVICES; index++)
        delete_device(&self->devices[index]);
    free(self);
}

tm_device *
tm_device_lock(tm_allocator *self, int index, tm_error *error)
{
    if (index < 0 || index >= TM_MAX_DEVICES) {
        tm_error_set(error, TM_INVALID_ARGUMENT, "a device index lies between 0 and %d, unlike %d",
                     TM_MAX_DEVICES - 1, index);
        return NULL;
    }
    tm_lock_acquire(&self->devices[index].page_lock);
    tm_lock_acquire(&self->devices[index].lock);
    return &self->devices[index];
}

void
tm_device_unlock(tm_device *device)
{
    TM_ASSERT(tm_lock_is_held(&device->lock));
    tm_lock_release(&device->lock);
    tm_lock_release(&device->page_lock);
}

tm_status
tm_device_open(tm_allocator *self, tm_device *device, tm_error *error)
{
    if (device->is_abandoned)
        return fail_in_forked_child(error);
    if (device->is_open)
        return TM_OK;
    if (device->recent_requests == NULL)
        device->recent_requests =
            calloc((size_t)1 << TM_RECENT_REQUEST_BITS, sizeof *device->recent_requests);
    if (device->recent_requests == NULL || !tm_blocks_reserve(device, 1))
        return tm_fail_no_memory(error);
    tm_status status = device->backend->open(device->backend, device->index, &device->facts, error);
    if (status != TM_OK)
        return status;
    device->is_plain |= device->facts.granule_bytes == 0;
    device->is_open = true;
    self->open_devices |= (uint64_t)1 << device->index;
    self->likely_owner = device->index;
    return TM_OK;
}

void
tm_allocator_set_hook(tm_allocator *self, tm_alloc_hook *hook, void *context, unsigned kinds)
{
    for (int index = 0; index < TM_MAX_DEVICES; index++) {
        tm_device *device = tm_device_lock(self, index, NULL);
        device->hook = hook;
        device->hook_context = context;
        device->hook_kinds = hook != NULL && !device->is_abandoned ? kinds : 0;
        tm_device_unlock(device);
    }
}

void
tm_allocator_allow_moves(tm_allocator *self, bool is_allowed)
{
    for (int index = 0; index < TM_MAX_DEVICES; index++) {
        tm_device *device = tm_device_lock(self, index, NULL);
        device->allows_moves = is_allowed;
        tm_device_unlock(device);
    }
}

void
tm_device_use_plain(tm_device *device)
{
    device->is_plain = true;
    device->recent_arenas[0] = device->recent_arenas[1] = NULL;
}

void
tm_allocator_use_plain(tm_allocator *self)
{
    for (int index = 0; index < TM_MAX_DEVICES; index++) {
        tm_device *device = tm_device_lock(self, index, NULL);
        tm_device_use_plain(device);
        tm_device_unlock(device);
    }
}

void
tm_device_account(tm_device *device, tm_arena *arena, tm_alloc_event_kind kind, uintptr_t address,
                  size_t size_bytes, bool is_on_host)
{
    tm_device_stats *stats = &device->stats.torch;
    int64_t host_bytes = is_on_host ? (int64_t)size_bytes : 0;
    int64_t device_bytes = (int64_t)size_bytes - host_bytes;
    size_t sourced_bytes = arena->pool->source.alloc != NULL ? size_bytes : 0;
    if (kind == TM_ALLOC_EVENT_SEGMENT_ALLOC || kind == TM_ALLOC_EVENT_SEGMENT_MAP) {
        arena->reserved_bytes += size_bytes;
        device->sourced_bytes += sourced_bytes;
        tm_stat_add(&device->stats.spilled_bytes, host_bytes);
        tm_pool_stats_add(&stats->reserved_bytes, arena->size_class, device_bytes);
        tm_pool_stats_add(&stats->segment, arena->size_class, arena->is_plain);
    } else {
        TM_ASSERT(arena->reserved_bytes >= size_bytes && device->sourced_bytes >= sourced_bytes);
        arena->reserved_bytes -= size_bytes;
        device->sourced_bytes -= sourced_bytes;
        tm_stat_subtract(&device->stats.spilled_bytes, host_bytes);
        tm_pool_stats_subtract(&stats->reserved_bytes, arena->size_class, device_bytes);
        tm_pool_stats_subtract(&stats->segment, arena->size_class, arena->is_plain);
    }
    tm_block span = {.address = address,
                     .size_bytes = size_bytes,
                     .requested_bytes = size_bytes,
                     .arena = arena,
                     .tag = device->current_tag};
    tm_blocks_emit_event(device, kind, &span);
}

size_t
tm_device_limit(const tm_device *device)
{
    if (device->fraction >= 1)
        return device->limit_bytes;
    return TM_MIN(device->limit_bytes,
                  (size_t)(device->fraction * (double)device->facts.total_bytes));
}

size_t
tm_device_room_under_limit(const tm_device *device)
{
    size_t limit_bytes = tm_device_limit(device);
    return limit_bytes - TM_MIN(limit_bytes, tm_reserved_bytes(device));
}

/* Memory from a pool's own source is not counted against the device's capacity. It may be managed
 * memory, or the source may have unmapped it, so only the driver knows how much of the device it
 * takes. */
size_t
tm_device_room(const tm_device *device)
{
    size_t total_bytes = device->spilling.device_bytes != 0 ? device->spilling.device_bytes
                                                            : device->facts.total_bytes;
    size_t taken_bytes = TM_MIN(total_bytes, tm_reserved_bytes(device) - device->sourced_bytes);
    return TM_MIN(tm_device_room_under_limit(device), total_bytes - taken_bytes);
}

tm_status
tm_allocator_set_limit(tm_allocator *self, int index, size_t limit_bytes, tm_error *error)
{
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    device->limit_bytes = limit_bytes;
    tm_device_unlock(device);
    return TM_OK;
}

tm_status
tm_allocator_set_fraction(tm_allocator *self, int index, double fraction, tm_error *error)
{
    if (!(fraction >= 0 && fraction <= 1))
        return tm_fail(error, TM_INVALID_ARGUMENT,
                       "a memory fraction lies between 0 and 1, unlike %g", fraction);
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    device->fraction = fraction;
    tm_device_unlock(device);
    return TM_OK;
}

void
tm_allocator_get_limits(tm_allocator *self, int index, size_t *limit_bytes, double *fraction)
{
    tm_device *device = tm_device_lock(self, index, NULL);
    *limit_bytes = device != NULL ? device->limit_bytes : TM_NO_LIMIT;
    *fraction = device != NULL ? device->fraction : 1;
    if (device != NULL)
        tm_device_unlock(device);
}

/* Grants access to every mapping of the range. That includes aliases, because a page moves back to
 * an alias with no driver call. */
static tm_status
grant_range(tm_device *device, const tm_range *range, uint64_t accessors, tm_error *error)
{
    uintptr_t end = range->address + range->size_bytes;
    for (const tm_mapping *mapping = tm_mapping_first(device, range, range->address, end);
         mapping != NULL; mapping = tm_mapping_first(device, range, tm_mapping_end(mapping), end)) {
        tm_status status =
            TM_DRIVER(device, grant, mapping->address, mapping->size_bytes, accessors, error);
        if (status != TM_OK)
            return status;
    }
    return TM_OK;
}

tm_status
tm_allocator_enable_peer(tm_allocator *self, int index, int peer, tm_peer_need need,
                         tm_error *error)
{
    if (peer < 0 || peer >= TM_MAX_DEVICES)
        return tm_fail(error, TM_INVALID_ARGUMENT, "there is no device %d", peer);
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    uint64_t accessors = device->accessors | (uint64_t)1 << peer;
    tm_status status = device->is_abandoned ? fail_in_forked_child(error) : TM_OK;
    if (accessors != device->accessors) {
        TM_EACH_ARENA (device, arena)
            for (tm_range *range = arena->ranges; range != NULL; range = range->next)
                if (status == TM_OK && !arena->is_plain)
                    status = grant_range(device, range, accessors, error);
    }
    if (status == TM_OK)
        device->accessors = accessors;
    if (status == TM_OK && need == TM_PEER_REQUIRED)
        device->required_accessors |= (uint64_t)1 << peer;
    tm_device_unlock(device);
    return status;
}

void
tm_allocator_get_stats(tm_allocator *self, int index, tm_allocator_stats *out)
{
    *out = (tm_allocator_stats){0};
    if (index < 0 || index >= TM_MAX_DEVICES)
        return;
    tm_device *device = &self->devices[index];
    tm_lock_acquire(&device->lock);
    tm_counters_sync(device);
    *out = device->stats;
    out->driver_calls = device->driver_calls;
    tm_lock_release(&device->lock);
}

void
tm_allocator_reset_peaks(tm_allocator *self, int index)
{
    tm_device *device = tm_device_lock(self, index, NULL);
    if (device == NULL)
        return;
    tm_counters_sync(device);
    tm_device_stats_reset_peaks(&device->stats.torch);
    device->stats.spilled_bytes.peak = device->stats.spilled_bytes.current;
    tm_device_unlock(device);
}

void
tm_allocator_reset_accumulated(tm_allocator *self, int index)
{
    tm_device *device = tm_device_lock(self, index, NULL);
    if (device == NULL)
        return;
    tm_counters_sync(device);
    tm_device_stats_reset_accumulated(&device->stats.torch);
    tm_stat spilled = {device->stats.spilled_bytes.current, device->stats.spilled_bytes.peak, 0, 0};
    device->stats = (tm_allocator_stats){.torch = device->stats.torch, .spilled_bytes = spilled};
    device->driver_calls = 0;
    tm_device_unlock(device);
}
