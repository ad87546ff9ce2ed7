/* A simple reference model of the allocator's guarantees, checked against a simulated device.
 *
 * It knows nothing of bins or pages. It keeps a list of blocks. For each block it records the
 * physical memory that the simulated driver reports behind it, and the work that was queued on
 * it. */
#ifndef TESTS_ALLOCATOR_MODEL_H
#define TESTS_ALLOCATOR_MODEL_H

#include <string.h>

#include "alloc/allocator.h"
#include "backend/simulated.h"
#include "check.h"

enum {
    MODEL_DEVICES = 2,
    MODEL_STREAMS = 3, /* on each device */
    MODEL_USERS = MODEL_DEVICES * MODEL_STREAMS,
};

typedef struct {
    uint64_t location;
    size_t size_bytes;
} extent;

typedef struct {
    int device;
    tm_stream stream;
    tm_pool_id pool;
    uintptr_t address;
    size_t size_bytes, requested_bytes;
    uint64_t tag;
    bool is_freed, is_completed;
    uint64_t last_work[MODEL_USERS];
    uint64_t last_secret_work[MODEL_USERS]; /* with no record_stream */
    TM_VEC(extent) extents;
} model_block;

typedef struct {
    extent memory;
    tm_stream stream;
    tm_pool_id pool;
} ownership;

typedef struct {
    tm_simulated *driver;
    tm_allocator *allocator;
    /* Live blocks, and freed ones on which work is still queued. */
    TM_VEC(model_block) blocks;
    /* The pool and stream that first had each piece of physical memory. */
    TM_VEC(ownership) owners;
    tm_device_stats stats[MODEL_DEVICES];
    size_t spilled_bytes[MODEL_DEVICES];
    int64_t out_of_memory_events, loans;
    bool lends;
} model;

static inline tm_stream_ref
user_stream(int user)
{
    return (tm_stream_ref){user / MODEL_STREAMS, (tm_stream)(user % MODEL_STREAMS)};
}

static inline int
owner_of(const model_block *block)
{
    return block->device * MODEL_STREAMS + (int)block->stream;
}

static inline int
size_class_of(size_t requested_bytes)
{
    return requested_bytes <= TM_MIB ? TM_POOL_SMALL : TM_POOL_LARGE;
}

/* Whether any of the work is still queued, other than on the stream of `ignored_user`. */
static inline bool
is_busy(const model *self, const uint64_t *last_work, int ignored_user)
{
    for (int user = 0; user < MODEL_USERS; user++)
        if (user != ignored_user && last_work[user] != 0 &&
            !tm_simulated_is_done(self->driver, user_stream(user), last_work[user]))
            return true;
    return false;
}

static inline bool
shares_memory(const model_block *a, const model_block *b)
{
    for (const extent *x = a->extents.items; x < a->extents.items + a->extents.count; x++)
        for (const extent *y = b->extents.items; y < b->extents.items + b->extents.count; y++)
            if (x->location < y->location + y->size_bytes &&
                y->location < x->location + x->size_bytes)
                return true;
    return false;
}

static inline void
locate_block(const model *self, model_block *block)
{
    for (size_t offset = 0; offset < block->size_bytes;) {
        extent part;
        part.location =
            tm_simulated_locate(self->driver, block->address + offset, &part.size_bytes);
        CHECK(part.location != 0);
        part.size_bytes = TM_MIN(part.size_bytes, block->size_bytes - offset);
        for (size_t index = 0; index < block->extents.count; index++)
            CHECK(part.location - block->extents.items[index].location >=
                  block->extents.items[index].size_bytes);
        CHECK(TM_VEC_PUSH(&block->extents, part));
        offset += part.size_bytes;
    }
}

/* Checks that a live block still has the physical memory that it was allocated with. */
static inline void
check_unmoved(const model *self, const model_block *block)
{
    size_t offset = 0, run_bytes;
    for (size_t index = 0; index < block->extents.count; index++) {
        extent part = block->extents.items[index];
        CHECK(tm_simulated_locate(self->driver, block->address + offset, &run_bytes) ==
              part.location);
        offset += part.size_bytes;
    }
}

/* Checks torch's guarantee that memory serves one pool, and one stream unless streams are listed,
 * until it goes back to the driver. Memory that went back cannot match, because the simulated
 * driver never reuses a location. */
static inline void
check_ownership(model *self, const model_block *block)
{
    for (size_t index = 0; index < block->extents.count; index++) {
        extent part = block->extents.items[index];
        bool is_known = false;
        for (size_t at = 0; at < self->owners.count; at++) {
            const ownership *owner = &self->owners.items[at];
            uint64_t start = owner->memory.location, end = start + owner->memory.size_bytes;
            if (part.location >= end || start >= part.location + part.size_bytes)
                continue;
            CHECK(owner->pool.second == block->pool.second);
            CHECK(owner->stream == block->stream || (self->lends && block->pool.second == 0));
            self->loans += owner->stream != block->stream;
            is_known |= start <= part.location && part.location + part.size_bytes <= end;
        }
        CHECK(is_known ||
              TM_VEC_PUSH(&self->owners, (ownership){part, block->stream, block->pool}));
    }
}

static inline void
model_add(model *self, const tm_alloc_event *event)
{
    model_block block = {event->device,    event->stream,     event->pool,
                         event->address,   event->size_bytes, event->requested_bytes,
                         .tag = event->tag};
    CHECK(block.address % 512 == 0 && block.size_bytes >= block.requested_bytes);
    locate_block(self, &block);
    check_ownership(self, &block);
    for (size_t index = self->blocks.count; index-- > 0;) {
        model_block *other = &self->blocks.items[index];
        if (other->is_completed && !is_busy(self, other->last_work, -1) &&
            !is_busy(self, other->last_secret_work, -1)) {
            TM_VEC_FREE(&other->extents);
            *other = self->blocks.items[--self->blocks.count];
        } else if (shares_memory(&block, other)) {
            CHECK(other->is_completed && !is_busy(self, other->last_work, owner_of(&block)));
            CHECK(other->stream == block.stream ||
                  !is_busy(self, other->last_secret_work, owner_of(&block)));
        }
    }
    CHECK(TM_VEC_PUSH(&self->blocks, block));
}

static inline model_block *
model_find(const model *self, uintptr_t address)
{
    for (size_t index = 0; index < self->blocks.count; index++)
        if (self->blocks.items[index].address == address && !self->blocks.items[index].is_completed)
            return &self->blocks.items[index];
    return NULL;
}

static inline void
model_follow_block(model *self, const tm_alloc_event *event)
{
    tm_device_stats *stats = &self->stats[event->device];
    int size_class = size_class_of(event->requested_bytes);
    int64_t size_bytes = (int64_t)event->size_bytes;
    CHECK(event->is_small == (size_class == TM_POOL_SMALL));
    if (event->kind == TM_ALLOC_EVENT_ALLOC) {
        model_add(self, event);
        tm_pool_stats_add(&stats->allocation, size_class, 1);
        tm_pool_stats_add(&stats->allocated_bytes, size_class, size_bytes);
        tm_pool_stats_add(&stats->active, size_class, 1);
        tm_pool_stats_add(&stats->active_bytes, size_class, size_bytes);
        tm_pool_stats_add(&stats->requested_bytes, size_class, (int64_t)event->requested_bytes);
        return;
    }
    model_block *block = model_find(self, event->address);
    CHECK(block != NULL && block->tag == event->tag && block->size_bytes == event->size_bytes);
    CHECK(block->is_freed == (event->kind == TM_ALLOC_EVENT_FREE_COMPLETED));
    check_unmoved(self, block);
    if (event->kind == TM_ALLOC_EVENT_FREE_REQUESTED) {
        block->is_freed = true;
        tm_pool_stats_subtract(&stats->allocation, size_class, 1);
        tm_pool_stats_subtract(&stats->allocated_bytes, size_class, size_bytes);
    } else {
        CHECK(!is_busy(self, block->last_work, owner_of(block)));
        block->is_completed = true;
        tm_pool_stats_subtract(&stats->active, size_class, 1);
        tm_pool_stats_subtract(&stats->active_bytes, size_class, size_bytes);
        tm_pool_stats_subtract(&stats->requested_bytes, size_class,
                               (int64_t)block->requested_bytes);
    }
}

/* The allocator's hook. */
static inline void
model_follow(void *context, const tm_alloc_event *event)
{
    model *self = context;
    tm_device_stats *stats = &self->stats[event->device];
    int size_class = event->is_small ? TM_POOL_SMALL : TM_POOL_LARGE;
    /* model_check compares the sum of these claims with the driver's count of host pages. */
    size_t *spilled_bytes = &self->spilled_bytes[event->device];
    if (event->spilled_bytes != *spilled_bytes) {
        CHECK(event->pool.second == 0);
        CHECK(event->kind == TM_ALLOC_EVENT_SEGMENT_MAP ||
              event->kind == TM_ALLOC_EVENT_SEGMENT_UNMAP);
        *spilled_bytes +=
            event->kind == TM_ALLOC_EVENT_SEGMENT_MAP ? event->size_bytes : -event->size_bytes;
        CHECK(event->spilled_bytes == *spilled_bytes);
        return;
    }
    switch (event->kind) {
    case TM_ALLOC_EVENT_SEGMENT_ALLOC:
    case TM_ALLOC_EVENT_SEGMENT_MAP:
        tm_pool_stats_add(&stats->reserved_bytes, size_class, (int64_t)event->size_bytes);
        tm_pool_stats_add(&stats->segment, size_class, event->kind == TM_ALLOC_EVENT_SEGMENT_ALLOC);
        break;
    case TM_ALLOC_EVENT_SEGMENT_FREE:
    case TM_ALLOC_EVENT_SEGMENT_UNMAP:
        tm_pool_stats_subtract(&stats->reserved_bytes, size_class, (int64_t)event->size_bytes);
        tm_pool_stats_subtract(&stats->segment, size_class,
                               event->kind == TM_ALLOC_EVENT_SEGMENT_FREE);
        break;
    case TM_ALLOC_EVENT_OOM:
        self->out_of_memory_events++;
        break;
    default:
        model_follow_block(self, event);
    }
    CHECK((int64_t)event->allocated_bytes == stats->allocated_bytes.pools[TM_POOL_ALL].current);
    CHECK((int64_t)event->reserved_bytes == stats->reserved_bytes.pools[TM_POOL_ALL].current);
}

static inline void
model_start(model *self, const tm_simulated_options *device, const tm_allocator_options *options)
{
    *self = (model){.driver = tm_simulated_new(device)};
    CHECK(self->driver != NULL);
    self->allocator = tm_allocator_new(tm_simulated_backend(self->driver), options);
    CHECK(self->allocator != NULL);
    tm_allocator_set_hook(self->allocator, model_follow, self, TM_ALLOC_EVERY_EVENT);
}

static inline void
list_streams(tm_allocator *allocator)
{
    for (int user = 0; user < MODEL_USERS; user++) {
        tm_stream_ref ref = user_stream(user);
        tm_allocator_list_streams(allocator, ref.device, &ref.stream, 1);
    }
}

static inline void
check_driver(tm_simulated *driver)
{
    const char *violation = tm_simulated_inspect(driver).violation;
    if (violation != NULL)
        fprintf(stderr, "the driver forbids %s\n", violation);
    CHECK(violation == NULL);
}

static inline void
check_structure(tm_allocator *allocator)
{
    tm_error error;
    tm_status status = tm_allocator_validate(allocator, &error);
    if (status != TM_OK)
        fprintf(stderr, "%s\n", error.message);
    CHECK(status == TM_OK);
}

static inline void
check_layout(const model *self, int device)
{
    tm_layout layout = {0};
    CHECK(tm_allocator_layout(self->allocator, device, NULL, &layout, NULL) == TM_OK);
    int64_t reserved_bytes = 0, active_count = 0;
    uintptr_t address = 0;
    for (size_t index = 0; index < layout.segments.count; index++) {
        const tm_segment_info *segment = &layout.segments.items[index];
        CHECK(segment->address >= address);
        address = segment->address;
        for (size_t at = 0; at < segment->block_count; at++) {
            const tm_block_info *info = &layout.blocks.items[segment->first_block + at];
            const model_block *block = model_find(self, info->address);
            CHECK(info->address == address &&
                  (block == NULL) == (info->state == TM_BLOCK_INACTIVE));
            CHECK(block == NULL || (block->is_freed == (info->state == TM_BLOCK_PENDING_FREE) &&
                                    block->tag == info->tag && block->stream == segment->stream));
            active_count += block != NULL;
            address += info->size_bytes;
        }
        CHECK(address == segment->address + segment->size_bytes);
        reserved_bytes += (int64_t)segment->size_bytes;
    }
    reserved_bytes -= (int64_t)self->spilled_bytes[device];
    CHECK(reserved_bytes == self->stats[device].reserved_bytes.pools[TM_POOL_ALL].current);
    CHECK(active_count == self->stats[device].active.pools[TM_POOL_ALL].current);
    tm_layout_free(&layout);
}

static inline void
model_check(const model *self)
{
    check_driver(self->driver);
    check_structure(self->allocator);
    size_t reserved_bytes = 0, spilled_bytes = 0;
    for (int device = 0; device < MODEL_DEVICES; device++) {
        tm_allocator_stats stats;
        tm_allocator_get_stats(self->allocator, device, &stats);
        /* These two depend on placement, so only the validator can recount them. */
        stats.torch.inactive_split = stats.torch.inactive_split_bytes = (tm_pool_stats){0};
        CHECK(memcmp(&stats.torch, &self->stats[device], sizeof stats.torch) == 0);
        reserved_bytes += (size_t)stats.torch.reserved_bytes.pools[TM_POOL_ALL].current;
        CHECK((size_t)stats.spilled_bytes.current == self->spilled_bytes[device]);
        spilled_bytes += self->spilled_bytes[device];
        check_layout(self, device);
    }
    tm_simulated_report report = tm_simulated_inspect(self->driver);
    CHECK(report.failures > 0 ? reserved_bytes <= report.used_bytes
                              : reserved_bytes == report.used_bytes);
    CHECK(report.failures > 0 ? spilled_bytes <= report.host_used_bytes
                              : spilled_bytes == report.host_used_bytes);
}

/* Deleting the allocator must give everything back, whatever has failed before. */
static inline void
model_finish(model *self)
{
    tm_simulated_fail(self->driver, 0, 0, false);
    model_check(self);
    tm_allocator_delete(self->allocator);
    check_driver(self->driver);
    tm_simulated_report report = tm_simulated_inspect(self->driver);
    CHECK(report.objects == 0 && report.used_bytes == 0 && report.host_used_bytes == 0);
    tm_simulated_delete(self->driver);
    for (size_t index = 0; index < self->blocks.count; index++)
        TM_VEC_FREE(&self->blocks.items[index].extents);
    TM_VEC_FREE(&self->blocks);
    TM_VEC_FREE(&self->owners);
}

#endif
