#include "replay/sources.h"

#include "trace/requests.h"

/* Blocks are matched with their frees by address, so a replay without addresses would be wrong. */
static tm_status
check_addresses(const tm_event_source *source, int device, tm_error *error)
{
    if (source->end->lacks_addresses)
        return tm_fail(error, TM_BAD_FILE, "the snapshot's blocks have no addresses");
    for (size_t index = 0; index < source->history->events.count; index++) {
        const tm_history_event *event = &source->history->events.items[index];
        if (event->device == device && tm_history_is_block_event(event) &&
            event->address == TM_PROBE_UNKNOWN)
            return tm_fail(error, TM_BAD_FILE, "an event of the history has no address");
    }
    return TM_OK;
}

static bool
describes_dropped_moment(const tm_event *recorded)
{
    return recorded->type == TM_EVENT_DETAIL && recorded->value == TM_DETAIL_EARLIER_MOMENT;
}

/* No allocator is ever asked for borrowed memory. */
static bool
is_about_borrowed_block(const tm_read_event *event)
{
    bool has_block = event->kind == TM_READ_EXISTING || event->kind == TM_READ_ALLOCATE ||
                     event->kind == TM_READ_FREE;
    return has_block && event->recorded != NULL &&
           event->recorded->allocation->allocation.kind != TM_KIND_ALLOCATED;
}

/* A trace's details name a block by its serial. */
static uint64_t
key_of(const tm_read_event *event)
{
    return event->recorded != NULL ? event->recorded->allocation->allocation.serial
                                   : event->block.key;
}

static tm_status
replay_detail(tm_replay *self, tm_request_reader *requests, const tm_event *recorded,
              tm_error *error)
{
    tm_cursor detail = recorded->detail;
    if (recorded->value == TM_DETAIL_REQUEST)
        tm_request_note(requests, detail);
    if (recorded->value == TM_DETAIL_EMPTYING)
        tm_replay_empty_cache(self);
    if (recorded->value != TM_DETAIL_USE)
        return TM_OK;
    uint64_t serial = tm_get_varint(&detail);
    return tm_replay_record_stream(self, serial, tm_get_varint(&detail), error);
}

static tm_status
replay_event(tm_replay *self, tm_request_reader *requests, const tm_read_event *event,
             uint64_t last_event, tm_error *error)
{
    const tm_read_block *block = &event->block;
    const tm_event *recorded = event->recorded;
    tm_request request = {block->size_bytes, block->stream, {block->pool[0], block->pool[1]}};
    if (recorded != NULL && recorded->type == TM_EVENT_ALLOCATE)
        request = tm_request_take(requests, recorded->allocation->allocation.size_bytes);
    if (is_about_borrowed_block(event))
        return TM_OK;
    switch (event->kind) {
    case TM_READ_EXISTING:
    case TM_READ_ALLOCATE:
        return tm_replay_alloc(self, key_of(event), request.requested_bytes, request.stream,
                               (tm_replay_pool){request.pool[0], request.pool[1]}, error);
    case TM_READ_FREE:
    case TM_READ_RECLAIM:
        if (!block->is_pending)
            tm_replay_free(self, key_of(event));
        return TM_OK;
    case TM_READ_RESERVED:
        tm_replay_note_reserved(self, (uint64_t)TM_MAX(event->bytes, 0));
        return TM_OK;
    case TM_READ_CONTEXT:
        if (recorded != NULL && event->number == last_event && describes_dropped_moment(recorded))
            return tm_fail(error, TM_UNSUPPORTED, "the events before that moment were dropped");
        return recorded != NULL && recorded->type == TM_EVENT_DETAIL
                   ? replay_detail(self, requests, recorded, error)
                   : TM_OK;
    default:
        return TM_OK;
    }
}

tm_status
tm_replay_feed(tm_replay *self, const tm_event_source *source, int device, uint64_t last_event,
               tm_error *error)
{
    tm_status status = source->history != NULL ? check_addresses(source, device, error) : TM_OK;
    if (status != TM_OK)
        return status;
    tm_event_source unlabelled = *source;
    unlabelled.summary = NULL;
    tm_reader reader;
    tm_request_reader requests = {0};
    tm_reader_open(&reader, &unlabelled, device);
    for (const tm_read_event *event; status == TM_OK && (event = tm_reader_next(&reader)) != NULL &&
                                     event->number <= last_event;)
        status = replay_event(self, &requests, event, last_event, error);
    tm_status closing = tm_reader_close(&reader, status == TM_OK ? error : NULL);
    return status == TM_OK ? closing : status;
}
