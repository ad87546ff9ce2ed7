/* The simulated devices' streams, the work queued on them, and events. */
#include "backend/simulated_state.h"

typedef struct {
    int device;
    tm_simulated_work awaited; /* number 0 if it was never recorded */
} event_record;

static bool
is_same(tm_stream_ref a, tm_stream_ref b)
{
    return a.device == b.device && a.stream == b.stream;
}

static tm_simulated_stream *
find_stream(const tm_simulated *self, tm_stream_ref ref)
{
    for (size_t index = 0; index < self->streams.count; index++)
        if (is_same(self->streams.items[index].ref, ref))
            return &self->streams.items[index];
    return NULL;
}

bool
tm_simulated_is_done_locked(const tm_simulated *self, tm_simulated_work work)
{
    if (work.number <= self->finished_everywhere)
        return true;
    const tm_simulated_stream *stream = find_stream(self, work.stream);
    return stream == NULL || work.number <= stream->finished;
}

static uint64_t
queue_locked(tm_simulated *self, tm_stream_ref ref)
{
    tm_simulated_stream *stream = find_stream(self, ref);
    self->last_work++;
    if (stream != NULL)
        stream->queued = self->last_work;
    else if (!TM_VEC_PUSH(&self->streams, (tm_simulated_stream){ref, self->last_work, 0}))
        tm_simulated_violate(self, "more streams than host memory holds", NULL);
    return self->last_work;
}

uint64_t
tm_simulated_queue(tm_simulated *self, tm_stream_ref stream)
{
    tm_lock_acquire(&self->lock);
    uint64_t number = queue_locked(self, stream);
    tm_lock_release(&self->lock);
    return number;
}

static bool
add_user(tm_simulated_span *span, tm_simulated_work work)
{
    for (size_t index = 0; index < span->users.count; index++) {
        if (is_same(span->users.items[index].stream, work.stream)) {
            span->users.items[index] = work;
            return true;
        }
    }
    return TM_VEC_PUSH(&span->users, work);
}

uint64_t
tm_simulated_touch(tm_simulated *self, tm_stream_ref stream, uintptr_t address, size_t size_bytes)
{
    tm_lock_acquire(&self->lock);
    tm_simulated_work work = {stream, queue_locked(self, stream)};
    for (uintptr_t end = address + size_bytes; address < end;) {
        tm_simulated_span *span = tm_simulated_span_at(&self->backed, address);
        if (span == NULL || (span->accessors >> stream.device & 1) == 0 || !add_user(span, work)) {
            tm_simulated_violate(self, "work on memory that its device cannot reach", NULL);
            break;
        }
        address = span->address + span->size_bytes;
    }
    tm_lock_release(&self->lock);
    return work.number;
}

static void
finish_locked(tm_simulated *self, tm_simulated_work work)
{
    tm_simulated_stream *stream = find_stream(self, work.stream);
    if (stream != NULL)
        stream->finished = TM_MAX(stream->finished, TM_MIN(work.number, stream->queued));
}

void
tm_simulated_finish(tm_simulated *self, const tm_stream_ref *stream, uint64_t number)
{
    tm_lock_acquire(&self->lock);
    if (stream != NULL)
        finish_locked(self, (tm_simulated_work){*stream, number});
    else if (number > self->finished_everywhere)
        self->finished_everywhere = TM_MIN(number, self->last_work);
    tm_lock_release(&self->lock);
}

bool
tm_simulated_is_done(tm_simulated *self, tm_stream_ref stream, uint64_t number)
{
    tm_lock_acquire(&self->lock);
    bool is_done = tm_simulated_is_done_locked(self, (tm_simulated_work){stream, number});
    tm_lock_release(&self->lock);
    return is_done;
}

void
tm_simulated_set_capturing(tm_simulated *self, int device, bool is_capturing)
{
    tm_lock_acquire(&self->lock);
    self->capturing_devices &= ~((uint64_t)1 << device);
    self->capturing_devices |= (uint64_t)is_capturing << device;
    tm_lock_release(&self->lock);
}

static tm_status
enter_outside_capture(tm_simulated *self, int device, tm_error *error)
{
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status == TM_OK && (self->capturing_devices >> device & 1) != 0)
        return tm_simulated_violate(self, "events and waits during a capture", error);
    return status;
}

/* NULL, with *status set, if the call must fail or has failed already. */
static event_record *
find_event(tm_simulated *self, int device, tm_backend_event event, tm_status *status,
           tm_error *error)
{
    if (*status != TM_OK)
        return NULL;
    event_record *record = tm_map_find(&self->events, event);
    if (record != NULL && record->device == device)
        return record;
    *status = tm_simulated_violate(self, "using what is not an event of the device", error);
    return NULL;
}

static tm_status
create_event(tm_backend *backend, int device, tm_backend_event *out, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    event_record *record = tm_map_insert(&self->events, ++self->last_event, NULL);
    if (record == NULL)
        return tm_simulated_leave(self, tm_fail_no_memory(error));
    record->device = device;
    *out = self->last_event;
    return tm_simulated_leave(self, TM_OK);
}

static void
destroy_event(tm_backend *backend, int device, tm_backend_event event)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_lock_acquire(&self->lock);
    event_record *record = tm_map_find(&self->events, event);
    if (record != NULL && record->device == device)
        tm_map_remove(&self->events, record);
    else
        tm_simulated_violate(self, "destroying what is not an event of the device", NULL);
    tm_lock_release(&self->lock);
}

static tm_status
record_event(tm_backend *backend, int device, tm_backend_event event, tm_stream stream,
             tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = enter_outside_capture(self, device, error);
    event_record *record = find_event(self, device, event, &status, error);
    if (record != NULL) {
        tm_stream_ref ref = {device, stream};
        const tm_simulated_stream *found = find_stream(self, ref);
        record->awaited = (tm_simulated_work){ref, found != NULL ? found->queued : 0};
    }
    return tm_simulated_leave(self, status);
}

static tm_status
query_event(tm_backend *backend, int device, tm_backend_event event, bool *is_done, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = enter_outside_capture(self, device, error);
    const event_record *record = find_event(self, device, event, &status, error);
    if (record != NULL)
        *is_done = tm_simulated_is_done_locked(self, record->awaited);
    return tm_simulated_leave(self, status);
}

static tm_status
await_event(tm_backend *backend, int device, tm_backend_event event, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    const event_record *record = find_event(self, device, event, &status, error);
    if (record != NULL)
        finish_locked(self, record->awaited);
    return tm_simulated_leave(self, status);
}

static bool
stream_is_idle(tm_backend *backend, int device, tm_stream stream)
{
    tm_simulated *self = (tm_simulated *)backend;
    bool is_idle = enter_outside_capture(self, device, NULL) == TM_OK;
    const tm_simulated_stream *found = find_stream(self, (tm_stream_ref){device, stream});
    if (found != NULL)
        is_idle &=
            tm_simulated_is_done_locked(self, (tm_simulated_work){found->ref, found->queued});
    tm_simulated_leave(self, TM_OK);
    return is_idle;
}

static tm_status
synchronize(tm_backend *backend, int device, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = enter_outside_capture(self, device, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    self->report.synchronizations++;
    for (size_t index = 0; index < self->streams.count; index++)
        if (self->streams.items[index].ref.device == device)
            self->streams.items[index].finished = self->streams.items[index].queued;
    return tm_simulated_leave(self, TM_OK);
}

void
tm_simulated_init_work(tm_simulated *self)
{
    self->events = (tm_map)TM_MAP_OF(event_record);
    self->backend.event_create = create_event;
    self->backend.event_destroy = destroy_event;
    self->backend.event_record = record_event;
    self->backend.event_wait = await_event;
    self->backend.event_query = query_event;
    self->backend.stream_is_idle = stream_is_idle;
    self->backend.synchronize = synchronize;
}
