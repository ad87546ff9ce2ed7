#include "replay/replay.h"

#include "alloc/allocator.h"
#include "backend/simulated.h"
#include "base/map.h"

enum {
    /* The device runs this many events behind the host: about a full queue of kernel launches. */
    LAG_EVENTS = 2048,
    ALLOCATIONS_BETWEEN_CHECKS = 4096,
    CPU_ALIGNMENT_BYTES = 64,
};

typedef struct {
    uintptr_t address; /* 0 if it is empty, or did not fit */
    size_t size_bytes;
    tm_stream stream;
} live_block;

struct tm_replay {
    tm_replay_options options;
    tm_simulated *device;
    tm_allocator *allocator;
    tm_map live, streams;
    size_t live_bytes, pool_count;
    tm_stream last_stream;
    /* The recorded allocator's reserved bytes, their latest change if that was a fall, and how
     * often they have fallen since the last request. */
    uint64_t recorded_bytes, fall_bytes, fall_count;
    bool may_have_called_driver, must_empty_cache;
    tm_replay_result result;
};

static void
note_growth(void *context, const tm_alloc_event *event)
{
    tm_replay *self = context;
    tm_replay_result *result = &self->result;
    result->peak_reserved_bytes = TM_MAX(result->peak_reserved_bytes, event->reserved_bytes);
    result->peak_spilled_bytes = TM_MAX(result->peak_spilled_bytes, event->spilled_bytes);
    self->may_have_called_driver = true;
}

tm_replay *
tm_replay_new(const tm_replay_options *options)
{
    tm_replay *self = malloc(sizeof *self);
    if (self == NULL)
        return NULL;
    *self =
        (tm_replay){.options = *options, .live = TM_MAP_OF(live_block), .streams = TM_MAP_OF(bool)};
    self->device = tm_simulated_new(&(tm_simulated_options){.device_count = 1,
                                                            .total_bytes = 2 * TM_REPLAY_MAX_BYTES,
                                                            .granule_bytes = 2 * TM_MIB,
                                                            .host_bytes = options->spill_bytes});
    tm_allocator_options settings = {.alignment_bytes = options->is_cpu ? CPU_ALIGNMENT_BYTES : 0};
    if (self->device != NULL)
        self->allocator = tm_allocator_new(tm_simulated_backend(self->device), &settings);
    if (self->allocator == NULL) {
        tm_replay_delete(self);
        return NULL;
    }
    tm_allocator_set_limit(self->allocator, 0, options->limit_bytes, NULL);
    tm_allocator_set_spill_limit(self->allocator, 0, options->spill_bytes, NULL);
    tm_allocator_set_hook(self->allocator, note_growth, self,
                          TM_ALLOC_EVENT_BIT(TM_ALLOC_EVENT_SEGMENT_MAP));
    return self;
}

void
tm_replay_delete(tm_replay *self)
{
    if (self == NULL)
        return;
    tm_allocator_delete(self->allocator);
    tm_simulated_delete(self->device);
    tm_map_free(&self->live);
    tm_map_free(&self->streams);
    free(self);
}

static void
advance(tm_replay *self, tm_stream stream)
{
    self->result.events++;
    self->last_stream = stream;
    uint64_t number = tm_simulated_queue(self->device, (tm_stream_ref){0, stream});
    uint64_t lag = self->options.is_cpu ? 0 : LAG_EVENTS;
    if (number > lag)
        tm_simulated_finish(self->device, NULL, number - lag);
}

static bool
accept_every_stream(void *context, tm_stream stream)
{
    (void)context, (void)stream;
    return true;
}

/* Each pool keeps a use count of one until the replay ends, since a history does not say when its
 * graph was deleted. */
static tm_status
enter_pool(tm_replay *self, tm_pool_id pool, tm_error *error)
{
    bool is_new = tm_allocator_pool_uses(self->allocator, 0, pool) <= 0;
    if (is_new && ++self->pool_count > TM_REPLAY_MAX_POOLS)
        return tm_fail(error, TM_BAD_FILE, "there are more than the limit of %d private pools",
                       TM_REPLAY_MAX_POOLS);
    tm_status status = tm_allocator_begin_pool(
        self->allocator, 0, pool, (tm_stream_filter){.accepts = accept_every_stream}, error);
    return status == TM_OK && !is_new ? tm_allocator_release_pool(self->allocator, 0, pool, error)
                                      : status;
}

static tm_status
place(tm_replay *self, live_block *block, tm_pool_id pool, tm_error *error)
{
    bool is_private = (pool.first | pool.second) != 0;
    tm_status status = is_private ? enter_pool(self, pool, error) : TM_OK;
    if (status != TM_OK)
        return status;
    tm_alloc_failure failure;
    block->address =
        tm_allocator_alloc(self->allocator, 0, block->size_bytes, block->stream, 0, &failure);
    if (is_private)
        tm_allocator_end_pool(self->allocator, 0, pool, NULL);
    if (block->address != 0)
        return TM_OK;
    if (failure.error.status != TM_OUT_OF_MEMORY)
        return tm_fail(error, failure.error.status, "%s", failure.error.message);
    self->result.failed_requests++;
    return TM_OK;
}

static tm_status
add_stream(tm_replay *self, tm_stream stream, tm_error *error)
{
    bool is_new;
    if (tm_map_insert(&self->streams, stream, &is_new) == NULL)
        return tm_fail_no_memory(error);
    if (self->streams.count > TM_REPLAY_MAX_STREAMS)
        return tm_fail(error, TM_BAD_FILE, "there are more than the limit of %d streams",
                       TM_REPLAY_MAX_STREAMS);
    if (is_new)
        tm_allocator_list_streams(self->allocator, 0, &stream, 1);
    return TM_OK;
}

static tm_status
admit(tm_replay *self, uint64_t size_bytes, tm_stream stream, tm_error *error)
{
    if (++self->result.allocations % ALLOCATIONS_BETWEEN_CHECKS == 0 &&
        self->options.should_go_on != NULL && !self->options.should_go_on(self->options.context))
        return tm_fail(error, TM_INTERRUPTED, "the replay was interrupted");
    if (size_bytes > TM_REPLAY_MAX_BYTES - self->live_bytes)
        return tm_fail(error, TM_BAD_FILE, "more than the limit of %zu GiB is alive at once",
                       TM_REPLAY_MAX_BYTES / TM_GIB);
    if (self->live.count == TM_REPLAY_MAX_LIVE)
        return tm_fail(error, TM_BAD_FILE, "more than the limit of %zu blocks are alive at once",
                       TM_REPLAY_MAX_LIVE);
    return add_stream(self, stream, error);
}

static void
note_driver_calls(tm_replay *self)
{
    tm_allocator_stats stats;
    tm_allocator_get_stats(self->allocator, 0, &stats);
    if ((uint64_t)stats.driver_calls != self->result.driver_calls)
        self->result.last_driver_event = self->result.events;
    self->result.driver_calls = (uint64_t)stats.driver_calls;
    self->result.page_moves = (uint64_t)stats.page_moves;
    self->may_have_called_driver = false;
}

tm_status
tm_replay_alloc(tm_replay *self, uint64_t key, uint64_t size_bytes, uint64_t stream,
                tm_replay_pool pool, tm_error *error)
{
    tm_replay_free(self, key);
    tm_status status = admit(self, size_bytes, stream, error);
    if (status != TM_OK)
        return status;
    if ((self->must_empty_cache || self->fall_count > 0) &&
        (status = tm_allocator_empty_cache(self->allocator, error)) != TM_OK)
        return status;
    self->fall_count = self->fall_bytes = 0;
    self->must_empty_cache = false;
    live_block *block = tm_map_insert(&self->live, key, NULL);
    if (block == NULL)
        return tm_fail_no_memory(error);
    *block = (live_block){.size_bytes = size_bytes, .stream = stream};
    self->live_bytes += size_bytes;
    self->result.peak_requested_bytes = TM_MAX(self->result.peak_requested_bytes, self->live_bytes);
    advance(self, stream);
    if (size_bytes == 0)
        return TM_OK;
    status = place(self, block, (tm_pool_id){pool.first, pool.second}, error);
    if (self->may_have_called_driver || block->address == 0)
        note_driver_calls(self);
    return status;
}

bool
tm_replay_free(tm_replay *self, uint64_t key)
{
    live_block *block = tm_map_find(&self->live, key);
    if (block == NULL)
        return false;
    advance(self, block->stream);
    tm_allocator_free(self->allocator, block->address);
    self->live_bytes -= block->size_bytes;
    tm_map_remove(&self->live, block);
    return true;
}

tm_status
tm_replay_record_stream(tm_replay *self, uint64_t key, uint64_t stream, tm_error *error)
{
    live_block *block = tm_map_find(&self->live, key);
    if (block == NULL || block->address == 0)
        return TM_OK;
    tm_status status = add_stream(self, stream, error);
    if (status != TM_OK)
        return status;
    tm_stream_ref user = {0, stream};
    tm_simulated_queue(self->device, user);
    return tm_allocator_record_stream(self->allocator, block->address, user, error);
}

void
tm_replay_empty_cache(tm_replay *self)
{
    self->must_empty_cache = true;
}

tm_status
tm_replay_one_more(tm_replay *self, uint64_t size_bytes, tm_error *error)
{
    uint64_t key = 0;
    while (tm_map_find(&self->live, key) != NULL)
        key--;
    return tm_replay_alloc(self, key, size_bytes, self->last_stream, (tm_replay_pool){0}, error);
}

void
tm_replay_note_reserved(tm_replay *self, uint64_t reserved_bytes)
{
    if (reserved_bytes == self->recorded_bytes)
        return;
    /* In a history of our own allocator, a page move is a fall and then an equal rise. */
    bool has_fallen = reserved_bytes < self->recorded_bytes;
    if (has_fallen)
        self->fall_count++;
    else if (reserved_bytes - self->recorded_bytes == self->fall_bytes)
        self->fall_count--;
    self->fall_bytes = has_fallen ? self->recorded_bytes - reserved_bytes : 0;
    self->recorded_bytes = reserved_bytes;
    if (reserved_bytes > self->result.recorded_peak_reserved_bytes)
        self->result.recorded_peak_reserved_bytes = reserved_bytes;
}

tm_replay_result
tm_replay_get_result(const tm_replay *self)
{
    tm_replay_result result = self->result;
    result.streams = self->streams.count;
    result.pools = self->pool_count;
    return result;
}
