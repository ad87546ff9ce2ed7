/* Decides when a page that one stream has freed may serve another.
 *
 * Torch reuses a freed block only on the stream that allocated it, and programs lean on that. They
 * read a block on a stream that they never pass to record_stream, or launch a kernel on a pointer
 * just after freeing it. So waiting for the block's own stream is not enough. A page is lent only
 * when every stream that torch can launch on has finished the work that it had when the page was
 * freed. Nothing here waits: we learn of progress from events, and from finding a stream idle.
 *
 * Time is device->clock. A request here takes two ticks of it, or three if it asks the other
 * streams. Streams' records need only the page lock. */
#include "alloc/internal.h"

enum {
    /* Frees are timed page by page until one stream has been alone for this long. */
    LONE_TICKS = 32768,
    /* A kernel on a freed pointer has been launched by the stream's next request, or this long
     * after the free, which is at least 64 requests. */
    LATE_LAUNCH_TICKS = 192,
    /* A mark costs a few microseconds, so a stream gets one only after this long, and once this
     * share of the reserved bytes has been freed. */
    TICKS_PER_MARK = 8,
    FREED_SHARE_PER_MARK = 16,
    MAX_FORMER_STREAMS = 256,
    /* Pages that go back and forth between streams are this large, if there are still this many.
     * Fewer moves then matter more than waste. */
    TRAVELLING_PAGE_GRANULES = 16,
    MIN_TRAVELLING_PAGES = 32,
};

static tm_stream_timeline *
find_timeline(const tm_device *device, tm_stream stream)
{
    for (size_t index = 0; index < device->lending.timelines.count; index++)
        if (device->lending.timelines.items[index]->stream == stream)
            return device->lending.timelines.items[index];
    return NULL;
}

static bool
add_timeline(tm_device *device, tm_stream stream)
{
    if (find_timeline(device, stream) != NULL)
        return true;
    tm_stream_timeline *timeline = calloc(1, sizeof *timeline);
    if (timeline == NULL || !TM_VEC_PUSH(&device->lending.timelines, timeline)) {
        free(timeline);
        return false;
    }
    timeline->stream = stream;
    return true;
}

void
tm_lending_attach(const tm_device *device, tm_arena *arena)
{
    arena->timeline = find_timeline(device, arena->stream);
}

void
tm_lending_detach(tm_device *device, const tm_arena *arena)
{
    tm_lending *lending = &device->lending;
    if (arena->timeline != NULL)
        return;
    for (size_t index = 0; index < lending->former_streams.count; index++)
        if (lending->former_streams.items[index] == arena->stream)
            return;
    lending->lacks_a_stream |= lending->former_streams.count == MAX_FORMER_STREAMS ||
                               !TM_VEC_PUSH(&lending->former_streams, arena->stream);
}

void
tm_allocator_list_streams(tm_allocator *self, int index, const tm_stream *streams, size_t count)
{
    tm_device *device = tm_device_lock(self, index, NULL);
    if (device == NULL)
        return;
    for (size_t at = 0; at < count && !device->is_abandoned; at++)
        device->lending.lacks_a_stream |= !add_timeline(device, streams[at]);
    TM_EACH_ARENA (device, arena)
        tm_lending_attach(device, arena);
    tm_device_unlock(device);
}

void
tm_lending_free_all(tm_device *device)
{
    for (size_t index = 0; index < device->lending.timelines.count; index++) {
        tm_stream_timeline *timeline = device->lending.timelines.items[index];
        for (size_t at = 0; at < TM_COUNT_OF(timeline->marks); at++)
            if (timeline->marks[at].event != 0)
                device->backend->event_destroy(device->backend, device->index,
                                               timeline->marks[at].event);
        free(timeline);
    }
    TM_VEC_FREE(&device->lending.timelines);
    TM_VEC_FREE(&device->lending.former_streams);
}

/* What the stream will have got past, once it has done the work that it has now. */
static tm_progress
progress_at(const tm_stream_timeline *timeline, uint64_t now)
{
    return (tm_progress){
        .any = now,
        .own = TM_MAX(timeline->last_request, now - TM_MIN(now, LATE_LAUNCH_TICKS)),
    };
}

static void
poll_marks(const tm_device *device, tm_stream_timeline *timeline)
{
    while (timeline->passed_marks < timeline->made_marks) {
        const tm_mark *mark = &timeline->marks[timeline->passed_marks % TM_MARKS_PER_STREAM];
        if (!tm_event_is_done(device->backend, device->index, mark->event))
            return;
        timeline->done = mark->progress;
        timeline->passed_marks++;
    }
}

static void
add_mark(const tm_device *device, tm_stream_timeline *timeline, uint64_t now)
{
    tm_backend *backend = device->backend;
    tm_mark *mark = &timeline->marks[timeline->made_marks % TM_MARKS_PER_STREAM];
    timeline->marked_at = now;
    if (timeline->made_marks - timeline->passed_marks == TM_MARKS_PER_STREAM)
        poll_marks(device, timeline);
    /* The oldest mark must stay, or a stream that is always far behind would never pass one. */
    if (timeline->made_marks - timeline->passed_marks == TM_MARKS_PER_STREAM)
        mark = &timeline->marks[--timeline->made_marks % TM_MARKS_PER_STREAM];
    if ((mark->event != 0 ||
         backend->event_create(backend, device->index, &mark->event, NULL) == TM_OK) &&
        backend->event_record(backend, device->index, mark->event, timeline->stream, NULL) ==
            TM_OK) {
        mark->progress = progress_at(timeline, now);
        timeline->made_marks++;
    }
}

/* A pool's scope may be a capture, which a call on its stream would ruin. */
static bool
may_touch_streams(const tm_device *device)
{
    return device->scopes.count == 0 && !tm_is_capturing(device);
}

void
tm_lending_note_request(tm_device *device, const tm_arena *arena)
{
    tm_lending *lending = &device->lending;
    tm_stream_timeline *timeline = arena->timeline;
    uint64_t now = ++device->clock;
    timeline->last_request = now;
    if (lending->last_requester != timeline && lending->last_requester != NULL) {
        if (!lending->times_pages)
            lending->timed_since = now;
        lending->times_pages = true;
        lending->switched_at = now;
        device->recent_arenas[0] = device->recent_arenas[1] = NULL; /* A hit is not noted. */
    }
    lending->last_requester = timeline;
    if (now - lending->switched_at > LONE_TICKS)
        lending->times_pages = false;
    bool is_due = timeline->marked_at < lending->timed_since ||
                  (now - timeline->marked_at >= TICKS_PER_MARK &&
                   lending->freed_bytes - timeline->freed_bytes_at_mark >=
                       tm_reserved_bytes(device) / FREED_SHARE_PER_MARK);
    if (lending->times_pages && is_due && may_touch_streams(device)) {
        timeline->freed_bytes_at_mark = lending->freed_bytes;
        add_mark(device, timeline, now);
    }
}

void
tm_lending_time_pages(tm_device *device, const tm_block *block)
{
    device->lending.freed_bytes += block->size_bytes;
    for (uintptr_t address = block->address;
         !block->arena->is_plain && address < tm_block_end(block);) {
        const tm_mapping *home = *tm_granule_at(device, block->range, address);
        home->page->freed_at = device->clock;
        address = tm_mapping_end(home);
    }
}

uint64_t
tm_lending_freed_at(const tm_device *device, const tm_page *page)
{
    const tm_lending *lending = &device->lending;
    uint64_t arenas_last = page->home->range->arena->freed_at;
    return lending->times_pages ? TM_MIN(arenas_last, TM_MAX(page->freed_at, lending->timed_since))
                                : arenas_last;
}

bool
tm_lending_allows(const tm_device *device, const tm_arena *taker, const tm_page *page)
{
    const tm_arena *owner = page->home->range->arena;
    return owner->stream == taker->stream ||
           tm_lending_freed_at(device, page) <
               TM_MIN(taker->timeline->borrows_before, owner->timeline->done.own);
}

size_t
tm_lending_page_bytes(const tm_device *device)
{
    size_t peak_bytes = (size_t)device->stats.torch.reserved_bytes.pools[TM_POOL_ALL].peak;
    return device->lending.pages_travel && device->lending.times_pages
               ? TM_MIN(peak_bytes / MIN_TRAVELLING_PAGES,
                        TRAVELLING_PAGE_GRANULES * device->facts.granule_bytes)
               : 0;
}

/* An unlisted stream may have been destroyed, so we cannot ask it. Nor do we know a peer's. */
static bool
knows_every_stream(tm_device *device)
{
    TM_EACH_ARENA (device, arena)
        if (arena->timeline == NULL)
            return false;
    for (size_t index = 0; index < device->lending.former_streams.count; index++)
        if (find_timeline(device, device->lending.former_streams.items[index]) == NULL)
            return false;
    for (const tm_use_queue *queue = device->queues; queue != NULL; queue = queue->next)
        if (queue->user.device == device->index &&
            find_timeline(device, queue->user.stream) == NULL)
            return false;
    return !device->lending.lacks_a_stream && !tm_has_peers(device);
}

static void
catch_up(const tm_device *device, tm_stream_timeline *timeline, uint64_t now)
{
    if (device->backend->stream_is_idle(device->backend, device->index, timeline->stream)) {
        timeline->done = progress_at(timeline, now);
        timeline->passed_marks = timeline->made_marks;
        return;
    }
    poll_marks(device, timeline);
    if (now - timeline->marked_at >= TICKS_PER_MARK)
        add_mark(device, timeline, now);
}

/* The time before which all the other streams have finished, or 0 if that is not after `oldest`.
 * Most of torch's 129 streams are never used, so those that were seen at work are asked first. */
static uint64_t
ask_other_streams(const tm_device *device, const tm_stream_timeline *borrower, uint64_t now,
                  uint64_t oldest)
{
    uint64_t done = now;
    for (int wants_used = 1; wants_used >= 0; wants_used--) {
        for (size_t index = 0; index < device->lending.timelines.count; index++) {
            tm_stream_timeline *timeline = device->lending.timelines.items[index];
            bool is_used = (timeline->last_request | timeline->marked_at) != 0;
            if (timeline == borrower || is_used != wants_used)
                continue;
            catch_up(device, timeline, now);
            done = TM_MIN(done, timeline->done.any);
        }
        if (done <= oldest)
            return 0;
    }
    return done;
}

void
tm_lending_update(tm_device *device, const tm_arena *borrower, uint64_t oldest)
{
    if (!may_touch_streams(device) || !knows_every_stream(device))
        return;
    uint64_t now = ++device->clock;
    tm_lock_release(&device->lock);
    uint64_t done = ask_other_streams(device, borrower->timeline, now, oldest);
    if (done != 0)
        catch_up(device, borrower->timeline, now);
    tm_lock_acquire(&device->lock);
    borrower->timeline->borrows_before = TM_MAX(borrower->timeline->borrows_before, done);
}
