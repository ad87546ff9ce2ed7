/* Decides when an alias may be unmapped, so that another page can be mapped at its address.
 *
 * Unmapping makes any work that is still queued on the alias fault, and that work may be on any
 * stream. Under torch's allocator, a program may read a freed block on a second stream without
 * calling record_stream. That is safe as long as it makes the block's own stream wait for the
 * reader before writing to a later allocation, which may have reused the memory.
 *
 * So an alias stays mapped until two things have happened. First, its arena has served many more
 * requests, by which time the program has queued any such wait. Second, a fence (an event recorded
 * on the arena's stream after those requests) has completed. */
#include "alloc/internal.h"

enum {
    REQUESTS_BEFORE_FENCE = 256
};

static void
drop_fence(tm_device *device, tm_generations *generations)
{
    if (generations->fence != 0)
        device->backend->event_destroy(device->backend, device->index, generations->fence);
    generations->fence = 0;
}

static void
end_generation(tm_generations *generations)
{
    generations->current++;
    generations->current_is_used = false;
    generations->requests_left = REQUESTS_BEFORE_FENCE;
}

void
tm_aliases_start_ageing(tm_device *device, tm_arena *arena)
{
    if (device->backend->event_record == NULL)
        return;
    if (tm_aliases_are_ageing(arena))
        arena->generations.current_is_used = true;
    else
        end_generation(&arena->generations);
    device->recent_arenas[arena->size_class == TM_POOL_LARGE] =
        /* The hit path does not count requests, so send this arena's requests to the slow path. */
        NULL;
}

static bool
record_fence(tm_device *device, tm_arena *arena)
{
    tm_backend *backend = device->backend;
    tm_generations *generations = &arena->generations;
    tm_backend_event fence;
    tm_aliases_poll(device, arena);
    if (generations->fence != 0 ||
        backend->event_create(backend, device->index, &fence, NULL) != TM_OK)
        return false;
    generations->fence = fence;
    generations->fenced = generations->current;
    if (backend->event_record(backend, device->index, fence, arena->stream, NULL) != TM_OK)
        drop_fence(device, generations);
    return generations->fence != 0;
}

/* If the fence cannot be recorded, as when the previous one has not completed, the countdown starts
 * again. */
void
tm_aliases_count_request(tm_device *device, tm_arena *arena)
{
    TM_ASSERT(tm_aliases_are_ageing(arena));
    tm_generations *generations = &arena->generations;
    if (tm_is_capturing(device) || --generations->requests_left > 0)
        return;
    if (!record_fence(device, arena) || generations->current_is_used)
        end_generation(generations);
}

bool
tm_aliases_poll(tm_device *device, tm_arena *arena)
{
    TM_ASSERT(!tm_is_capturing(device));
    tm_generations *generations = &arena->generations;
    if (generations->fence == 0 ||
        !tm_event_is_done(device->backend, device->index, generations->fence))
        return false;
    generations->oldest_kept = generations->fenced;
    drop_fence(device, generations);
    return true;
}

void
tm_aliases_expire(tm_device *device, tm_arena *arena)
{
    drop_fence(device, &arena->generations);
    uint64_t next = arena->generations.current + 1;
    arena->generations = (tm_generations){.current = next, .oldest_kept = next};
}
