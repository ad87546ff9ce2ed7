/* record_stream, and pending blocks: those that are freed but must wait for an event on each other
 * stream that used them. */
#include "alloc/internal.h"

static tm_use_queue *
get_queue(tm_device *device, tm_stream_ref user)
{
    for (tm_use_queue *queue = device->queues; queue != NULL; queue = queue->next)
        if (queue->user.stream == user.stream && queue->user.device == user.device)
            return queue;
    tm_use_queue *queue = calloc(1, sizeof *queue);
    if (queue == NULL)
        return NULL;
    queue->user = user;
    queue->next = device->queues;
    return device->queues = queue;
}

static bool
add_use(tm_device *device, tm_block *block, tm_stream_ref user)
{
    TM_ASSERT(tm_lock_is_held(&device->lock) && block->state == TM_ALLOCATED);
    if (device->is_abandoned || device->backend->event_record == NULL ||
        (user.stream == block->arena->stream && user.device == device->index))
        return true;
    tm_use_queue *queue = get_queue(device, user);
    if (queue == NULL)
        return false;
    for (tm_stream_use *use = block->uses; use != NULL; use = use->next) {
        if (use->queue == queue) {
            use->is_from_capture &= tm_is_capturing(device);
            return true;
        }
    }
    tm_stream_use *use = malloc(sizeof *use);
    if (use == NULL)
        return false;
    *use = (tm_stream_use){.next = block->uses,
                           .queue = queue,
                           .block = block,
                           .is_from_capture =
                               tm_is_capturing(device) && tm_is_private(block->arena->pool)};
    block->uses = use;
    queue->use_count++;
    return true;
}

tm_status
tm_allocator_record_stream(tm_allocator *self, uintptr_t address, tm_stream_ref user,
                           tm_error *error)
{
    if (user.device < 0 || user.device >= TM_MAX_DEVICES)
        return tm_fail(error, TM_INVALID_ARGUMENT, "there is no device %d", user.device);
    for (uint64_t left = self->open_devices; left != 0; left &= left - 1) {
        tm_device *device = &self->devices[__builtin_ctzll(left)];
        tm_lock_acquire(&device->lock);
        tm_block *block = tm_find_block(device, address);
        bool is_added = block != NULL && add_use(device, block, user);
        tm_lock_release(&device->lock);
        if (block != NULL)
            return is_added ? TM_OK : tm_fail_no_memory(error);
    }
    return TM_OK;
}

static void
delete_use(tm_stream_use *use)
{
    TM_ASSERT(use->queue->use_count > 0);
    use->queue->use_count--;
    free(use);
}

static tm_status
take_event(tm_backend *backend, int index, tm_event_list *spare, tm_backend_event *out,
           tm_error *error)
{
    if (spare->count == 0)
        return backend->event_create(backend, index, out, error);
    *out = spare->items[--spare->count];
    return TM_OK;
}

static void
give_event(tm_backend *backend, int index, tm_event_list *spare, tm_backend_event event)
{
    if (!TM_VEC_PUSH(spare, event))
        backend->event_destroy(backend, index, event);
}

/* Records an event for each of the block's uses, and moves the use to its stream's queue. After a
 * failure, the remaining uses stay in the block's list. */
static tm_status
record_events(tm_device *device, tm_block *block, tm_error *error)
{
    TM_ASSERT(block->state == TM_PENDING && !tm_is_capturing(device));
    tm_backend *backend = device->backend;
    for (tm_stream_use *use; (use = block->uses) != NULL;) {
        tm_use_queue *queue = use->queue;
        int index = queue->user.device;
        tm_status status = take_event(backend, index, &queue->spare_events, &use->event, error);
        if (status != TM_OK)
            return status;
        status = backend->event_record(backend, index, use->event, queue->user.stream, error);
        if (status != TM_OK) {
            give_event(backend, index, &queue->spare_events, use->event);
            return status;
        }
        block->uses = use->next;
        block->awaited_events++;
        use->next = NULL;
        *(queue->oldest != NULL ? &queue->newest->next : &queue->oldest) = use;
        queue->newest = use;
    }
    return TM_OK;
}

static void
drop_uses(const tm_device *device, tm_block *block,
          bool (*is_over)(const tm_device *, const tm_stream_use *))
{
    for (tm_stream_use **link = &block->uses, *use; (use = *link) != NULL;) {
        if (!is_over(device, use)) {
            link = &use->next;
            continue;
        }
        *link = use->next;
        delete_use(use);
    }
}

/* A use inside a capture needs no event, because the graph itself orders it. */
static bool
is_captured(const tm_device *device, const tm_stream_use *use)
{
    (void)device;
    return use->is_from_capture;
}

static bool
is_on_own_device(const tm_device *device, const tm_stream_use *use)
{
    return use->queue->user.device == device->index;
}

/* Postpones recording the block's events. Being on the deferred list counts as one awaited event,
 * which keeps the block pending. */
static void
defer(tm_device *device, tm_block *block)
{
    block->awaited_events++;
    block->next = device->deferred;
    device->deferred = block;
}

static void
end_one_wait(tm_device *device, tm_block *block)
{
    TM_ASSERT(block->state == TM_PENDING && block->awaited_events > 0 && device->pending_count > 0);
    if (--block->awaited_events > 0)
        return;
    device->pending_count--;
    tm_totals_change(&tm_usage_of(device, block->arena->size_class)->pending, block, -1);
    tm_finish_free(device, block);
}

void
tm_streams_await(tm_device *device, tm_block *block)
{
    TM_ASSERT(block->state == TM_ALLOCATED && block->uses != NULL);
    block->state = TM_PENDING;
    device->pending_count++;
    tm_totals_change(&tm_usage_of(device, block->arena->size_class)->pending, block, 1);
    if (tm_is_capturing(device))
        drop_uses(device, block, is_captured);
    if (tm_is_capturing(device) || device->is_abandoned ||
        record_events(device, block, NULL) != TM_OK)
        defer(device, block);
}

static void
record_deferred(tm_device *device)
{
    for (tm_block **link = &device->deferred, *block; (block = *link) != NULL;) {
        if (record_events(device, block, NULL) != TM_OK) {
            link = &block->next;
            continue;
        }
        *link = block->next;
        end_one_wait(device, block);
    }
}

static void
finish_oldest(tm_device *device, tm_use_queue *queue)
{
    tm_stream_use *use = queue->oldest;
    queue->oldest = use->next;
    give_event(device->backend, queue->user.device, &queue->spare_events, use->event);
    end_one_wait(device, use->block);
    delete_use(use);
}

void
tm_streams_poll(tm_device *device)
{
    if (device->pending_count == 0 || tm_is_capturing(device))
        return;
    record_deferred(device);
    for (tm_use_queue *queue = device->queues; queue != NULL; queue = queue->next)
        while (queue->oldest != NULL &&
               tm_event_is_done(device->backend, queue->user.device, queue->oldest->event))
            finish_oldest(device, queue);
}

tm_status
tm_streams_drain(tm_device *device, tm_error *error)
{
    tm_backend *backend = device->backend;
    if (backend->synchronize == NULL)
        return TM_OK;
    TM_ASSERT(!tm_is_capturing(device));
    tm_status status = backend->synchronize(backend, device->index, error);
    if (status != TM_OK)
        return status;
    for (tm_block *block = device->deferred; block != NULL; block = block->next)
        drop_uses(device, block, is_on_own_device);
    record_deferred(device);
    /* Another device may be capturing a graph, and waiting for all of its work would ruin the
     * capture. So we wait only for the events that our own blocks need. */
    for (tm_use_queue *queue = device->queues; queue != NULL; queue = queue->next) {
        if (queue->oldest != NULL && queue->user.device != device->index)
            status = backend->event_wait(backend, queue->user.device, queue->newest->event, error);
        if (status != TM_OK)
            return status;
        while (queue->oldest != NULL)
            finish_oldest(device, queue);
    }
    /* This comes last, because freeing those blocks may move a loop's pages back, which leaves new
     * aliases. */
    TM_EACH_ARENA (device, arena)
        tm_aliases_expire(device, arena);
    return TM_OK;
}

static void
destroy_events(const tm_device *device, int index, tm_event_list *events)
{
    while (events->count > 0 && !device->is_abandoned)
        device->backend->event_destroy(device->backend, index, events->items[--events->count]);
    TM_VEC_FREE(events);
}

void
tm_streams_free_all(tm_device *device)
{
    for (tm_use_queue *queue; (queue = device->queues) != NULL; free(queue)) {
        device->queues = queue->next;
        destroy_events(device, queue->user.device, &queue->spare_events);
    }
}
