/* Serves a request from host memory when the device is full, and gives that memory back.
 *
 * Such a request gets a block in a spill arena. That arena takes whatever device pages are left,
 * and host pages for the rest. Ordinary requests never look in it, so a freed host page cannot
 * slow down a later tensor for which the device has room. What outlives the spike is moved by
 * stranded.c. */
#include "alloc/internal.h"

enum {
    /* Host pages are slow to create, so they stay while a spike goes on. This many requests with no
     * spill end it. */
    QUIET_REQUESTS = 256,
    /* If spills come back within half this many requests, as when every step is too large, the wait
     * grows to span the steps. */
    MAX_QUIET_REQUESTS = 32768,
    /* The driver needs memory of its own during a spike, for page tables and to load kernels. */
    MAX_MARGIN_BYTES = 256 << 20,
    MARGIN_SHARE = 128,
};

/* Graphs, other processes and network cards hold on to memory, so theirs must be the device's. */
bool
tm_spill_is_possible(tm_device *device, tm_stream stream)
{
    return device->spilling.limit_bytes > 0 && device->backend->create_on_host != NULL &&
           !device->is_plain && device->allows_moves && !tm_is_capturing(device) &&
           !tm_is_private(tm_pool_for_stream(device, stream));
}

size_t
tm_spill_room(const tm_device *device)
{
    return device->spilling.limit_bytes -
           TM_MIN(device->spilling.limit_bytes, tm_spilled_bytes(device));
}

tm_status
tm_spill_create_pages(tm_device *device, tm_error *error)
{
    size_t device_room = tm_device_room(device), host_room = tm_spill_room(device);
    for (size_t index = 0; index < device->steps.count; index++) {
        tm_step *step = &device->steps.items[index];
        if (step->page != NULL)
            continue;
        tm_status status = TM_OUT_OF_MEMORY;
        if (step->size_bytes <= device_room) {
            status = tm_page_create(device, step->size_bytes, false, &step->page, error);
            /* Other processes may have the rest, so do not ask again after a refusal. */
            device_room = status == TM_OK ? device_room - step->size_bytes : 0;
        }
        if (status == TM_OUT_OF_MEMORY && step->size_bytes <= host_room) {
            status = tm_page_create(device, step->size_bytes, true, &step->page, error);
            host_room -= step->size_bytes;
        }
        if (status != TM_OK)
            return status;
    }
    return TM_OK;
}

size_t
tm_spill_device_room(tm_device *device)
{
    size_t free_bytes, granule_bytes = device->facts.granule_bytes;
    if (device->backend->free_bytes(device->backend, device->index, &free_bytes, NULL) != TM_OK)
        return tm_device_room(device);
    size_t margin_bytes =
        TM_MIN(MAX_MARGIN_BYTES, device->facts.total_bytes / MARGIN_SHARE) & ~(granule_bytes - 1);
    return TM_MIN(tm_device_room_under_limit(device),
                  free_bytes - TM_MIN(free_bytes, margin_bytes));
}

void
tm_spill_begin(tm_device *device)
{
    tm_spilling *spilling = &device->spilling;
    size_t pause = spilling->last_at != 0 ? device->clock - spilling->last_at : SIZE_MAX;
    spilling->quiet_requests = pause <= MAX_QUIET_REQUESTS / 2
                                   ? TM_MAX(spilling->quiet_requests, 2 * pause)
                                   : QUIET_REQUESTS;
    spilling->last_at = device->clock;
    spilling->countdown = spilling->quiet_requests;
    spilling->device_bytes =
        tm_reserved_bytes(device) - device->sourced_bytes + tm_spill_device_room(device);
    device->recent_arenas[0] = device->recent_arenas[1] = NULL; /* A hit is not counted. */
}

bool
tm_spill_count_request(tm_device *device)
{
    tm_spilling *spilling = &device->spilling;
    TM_ASSERT(spilling->countdown > 0);
    /* Releasing waits for the device. A pool's scope may be a capture that is about to begin. */
    if (tm_is_capturing(device) || device->scopes.count > 0 || --spilling->countdown > 0)
        return false;
    spilling->device_bytes = 0;
    tm_release_spilled(device);
    /* What is left may stay for good, so look at it less and less often. */
    size_t wait =
        TM_MIN(MAX_QUIET_REQUESTS, TM_MAX(QUIET_REQUESTS, device->clock - spilling->last_at));
    for (const tm_arena *arena = device->default_pool.arenas; arena != NULL; arena = arena->next)
        if (arena->is_for_spills && arena->reserved_bytes > 0)
            spilling->countdown = wait;
    return tm_spilled_bytes(device) > 0;
}

tm_status
tm_allocator_set_spill_limit(tm_allocator *self, int index, size_t limit_bytes, tm_error *error)
{
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    device->spilling.limit_bytes = TM_MIN(limit_bytes, TM_MAX_REQUEST_BYTES);
    tm_device_unlock(device);
    return TM_OK;
}
