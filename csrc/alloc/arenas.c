/* Arenas and their ranges: reservations of addresses, or plain segments. */
#include "alloc/internal.h"

/* Plain segments use torch's sizes, which suit memory that can be freed only as a whole. */
#define PLAIN_UNIT_BYTES (2 * TM_MIB)
#define PLAIN_SHARED_BYTES (20 * TM_MIB)
#define MIN_HOST_RESERVATION_BYTES (16 * TM_MIB)

static bool
needs_plain(const tm_device *device, const tm_pool *pool)
{
    return device->is_plain || pool->is_plain || pool->never_splits;
}

tm_arena *
tm_arena_find(const tm_device *device, const tm_pool *pool, tm_stream stream, int size_class,
              bool is_for_spills)
{
    for (tm_arena *arena = pool->arenas; arena != NULL; arena = arena->next)
        if (arena->stream == stream && arena->size_class == size_class &&
            arena->is_plain == needs_plain(device, pool) && arena->splits != pool->never_splits &&
            arena->is_for_spills == is_for_spills)
            return arena;
    return NULL;
}

tm_arena *
tm_arena_get(tm_device *device, tm_pool *pool, tm_stream stream, int size_class, bool is_for_spills)
{
    tm_arena *arena = tm_arena_find(device, pool, stream, size_class, is_for_spills);
    if (arena != NULL)
        return arena;
    if ((arena = calloc(1, sizeof *arena)) == NULL)
        return NULL;
    arena->stream = stream;
    arena->size_class = size_class;
    arena->is_plain = needs_plain(device, pool);
    arena->splits = !pool->never_splits;
    arena->is_for_spills = is_for_spills;
    arena->generations = (tm_generations){.current = 1, .oldest_kept = 1};
    tm_lending_attach(device, arena);
    arena->pool = pool;
    arena->next = pool->arenas;
    return pool->arenas = arena;
}

static tm_status
allocate_segment(tm_device *device, tm_range *range, size_t size_bytes, tm_error *error)
{
    const tm_arena *arena = range->arena;
    const tm_pool_source *source = &arena->pool->source;
    size_t room_bytes =
        source->alloc != NULL ? tm_device_room_under_limit(device) : tm_device_room(device);
    range->size_bytes = tm_round_up(size_bytes, PLAIN_UNIT_BYTES);
    if (arena->size_class == TM_POOL_LARGE && size_bytes < PLAIN_SHARED_BYTES / 2 &&
        arena->splits && room_bytes >= PLAIN_SHARED_BYTES && !device->is_retrying)
        range->size_bytes = PLAIN_SHARED_BYTES;
    if (range->size_bytes > room_bytes)
        return TM_OUT_OF_MEMORY;
    if (source->alloc == NULL)
        return TM_DRIVER(device, plain_alloc, range->size_bytes, &range->address, error);
    range->address =
        source->alloc(source->context, device->index, range->size_bytes, arena->stream);
    return range->address != 0 ? TM_OK : TM_OUT_OF_MEMORY;
}

/* How many addresses to reserve for a new range. A GPU's address space is large but finite, and a
 * job may have a thousand private pools, so those get less. On the host, reserved addresses count
 * against any address limit that the program sets later, so ranges start small and grow with the
 * job. */
static size_t
reservation_bytes(const tm_device *device, const tm_arena *arena, size_t size_bytes)
{
    size_t total_bytes = device->facts.total_bytes;
    size_t bytes = device->backend->has_address_limit != NULL ? MIN_HOST_RESERVATION_BYTES
                   : arena->size_class == TM_POOL_SMALL       ? TM_GIB
                   : tm_is_private(arena->pool)               ? total_bytes / 8
                                                              : total_bytes;
    bytes = TM_MAX(bytes, 2 * TM_MAX(size_bytes, arena->reserved_bytes));
    return TM_MIN(bytes, TM_MAX_REQUEST_BYTES);
}

static tm_status
reserve_addresses(tm_device *device, tm_range *range, size_t size_bytes, tm_error *error)
{
    size_t granule_bytes = device->facts.granule_bytes;
    for (size_t bytes = reservation_bytes(device, range->arena, size_bytes);; bytes /= 4) {
        range->size_bytes = tm_round_up(TM_MAX(bytes, size_bytes), granule_bytes);
        range->granules = calloc(range->size_bytes / granule_bytes, sizeof *range->granules);
        if (range->granules == NULL)
            return tm_fail_no_memory(error);
        tm_status status = TM_DRIVER(device, reserve, range->size_bytes, &range->address, error);
        if (status == TM_OK)
            return TM_OK;
        free(range->granules);
        if (status != TM_OUT_OF_MEMORY || bytes <= size_bytes)
            return status;
    }
}

/* Other threads may go on while an arena gets its first range, since no window can point into it.
 * They might use up the spare records, so we hold one back. */
static tm_status
reserve_first_addresses(tm_device *device, tm_range *range, size_t size_bytes, tm_error *error)
{
    tm_block *spare = tm_blocks_take_spare(device);
    tm_lock_release(&device->lock);
    tm_status status = reserve_addresses(device, range, size_bytes, error);
    tm_lock_acquire(&device->lock);
    tm_blocks_give_spare(device, spare);
    return status;
}

tm_status
tm_arena_add_range(tm_device *device, tm_arena *arena, size_t size_bytes, tm_block **out,
                   tm_error *error)
{
    TM_ASSERT(tm_lock_is_held(&device->lock));
    tm_range *range = tm_blocks_reserve(device, 1) ? calloc(1, sizeof *range) : NULL;
    if (range == NULL)
        return tm_fail_no_memory(error);
    range->arena = arena;
    tm_status status = arena->is_plain ? allocate_segment(device, range, size_bytes, error)
                       : arena->ranges == NULL
                           ? reserve_first_addresses(device, range, size_bytes, error)
                           : reserve_addresses(device, range, size_bytes, error);
    if (status != TM_OK) {
        free(range);
        return status;
    }
    range->number = device->range_count++;
    range->untouched = range->address;
    range->next = arena->ranges;
    arena->ranges = range;
    *out = tm_blocks_start_range(device, range, arena->is_plain ? TM_FREE : TM_GAP);
    if (arena->is_plain) {
        device->stats.num_device_alloc++;
        tm_device_account(device, arena, TM_ALLOC_EVENT_SEGMENT_ALLOC, range->address,
                          range->size_bytes, false);
    }
    return TM_OK;
}

static tm_status
free_segment(tm_device *device, const tm_range *range, tm_error *error)
{
    TM_ASSERT(range->arena->pool->uses == 0 && !tm_is_capturing(device));
    tm_arena *arena = range->arena;
    const tm_pool_source *source = &arena->pool->source;
    tm_status status = TM_OK;
    if (source->alloc != NULL)
        source->free(source->context, device->index, range->address, range->size_bytes,
                     arena->stream);
    else
        status = TM_DRIVER(device, plain_free, range->address, range->size_bytes, error);
    if (status != TM_OK)
        return status;
    device->stats.num_device_free++;
    tm_device_account(device, arena, TM_ALLOC_EVENT_SEGMENT_FREE, range->address, range->size_bytes,
                      false);
    return TM_OK;
}

static bool
is_unused(const tm_device *device, const tm_range *range, bool may_free_plain)
{
    if (range->first->after != NULL)
        return false;
    if (range->arena->is_plain)
        return may_free_plain && range->first->state == TM_FREE;
    return tm_mapping_first(device, range, range->address, range->untouched) == NULL;
}

tm_status
tm_arena_drop_ranges(tm_device *device, tm_arena *arena, bool may_free_plain, tm_error *error)
{
    for (tm_range **link = &arena->ranges, *range; (range = *link) != NULL;) {
        if (!is_unused(device, range, may_free_plain)) {
            link = &range->next;
            continue;
        }
        tm_status status = arena->is_plain ? free_segment(device, range, error)
                                           : TM_DRIVER(device, unreserve, range->address,
                                                       range->size_bytes, error);
        if (status != TM_OK)
            return status;
        *link = range->next;
        tm_blocks_end_range(device, range);
        free(range->granules);
        free(range);
    }
    return TM_OK;
}

static void
prune_pool(tm_device *device, tm_pool *pool)
{
    for (tm_arena **link = &pool->arenas, *arena; (arena = *link) != NULL;) {
        if (arena->ranges != NULL) {
            link = &arena->next;
            continue;
        }
        *link = arena->next;
        tm_aliases_expire(device, arena);
        tm_lending_detach(device, arena);
        free(arena);
    }
}

void
tm_arenas_prune(tm_device *device)
{
    device->recent_arenas[0] = device->recent_arenas[1] = NULL;
    prune_pool(device, &device->default_pool);
    for (tm_pool **link = &device->default_pool.next, *pool; (pool = *link) != NULL;) {
        prune_pool(device, pool);
        if (pool->arenas != NULL || pool->uses > 0 || tm_pool_is_routed_to(device, pool)) {
            link = &pool->next;
            continue;
        }
        *link = pool->next;
        free(pool);
    }
}
