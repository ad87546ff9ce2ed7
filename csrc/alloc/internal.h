/* Functions that the allocator's files share. types.h has the glossary. Unless a comment says
 * otherwise, the caller holds both of the device's locks, and a failure leaves the structure valid.
 *
 * tm_allocator_delete takes no lock, since no other thread may be using the allocator. So the
 * functions that it reaches, which free and release, cannot assert that the lock is held. */
#ifndef TM_ALLOC_INTERNAL_H
#define TM_ALLOC_INTERNAL_H

#include "alloc/blocks.h"
#include "alloc/loops.h"

/* A backend call that counts towards driver_calls. */
#define TM_DRIVER(device, call, ...)                                                               \
    ((void)(device)->driver_calls++,                                                               \
     (device)->backend->call((device)->backend, (device)->index, __VA_ARGS__))

#define TM_EACH_ARENA(device, arena)                                                               \
    for (tm_pool *pool_ = &(device)->default_pool; pool_ != NULL; pool_ = pool_->next)             \
        for (tm_arena * (arena) = pool_->arenas; (arena) != NULL; (arena) = (arena)->next)

static inline size_t
tm_round_up(size_t value, size_t power_of_two)
{
    return (value + power_of_two - 1) & ~(power_of_two - 1);
}

static inline bool
tm_is_capturing(const tm_device *device)
{
    return device->capture_depth > 0;
}

static inline bool
tm_has_peers(const tm_device *device)
{
    return device->accessors != (uint64_t)1 << device->index;
}

static inline bool
tm_is_private(const tm_pool *pool)
{
    return (pool->id.first | pool->id.second) != 0;
}

/* ---- devices.c ---- */

/* Takes both locks. NULL, with *error set, for an index out of range. */
tm_device *tm_device_lock(tm_allocator *self, int index, tm_error *error);
void tm_device_unlock(tm_device *device);
tm_status tm_device_open(tm_allocator *self, tm_device *device, tm_error *error);
void tm_device_use_plain(tm_device *device);

/* The cap on reserved bytes, or TM_NO_LIMIT. */
size_t tm_device_limit(const tm_device *device);
/* How many more bytes the cap allows. */
size_t tm_device_room_under_limit(const tm_device *device);
/* How many more bytes of the device's memory may be reserved, given the cap and its capacity. */
size_t tm_device_room(const tm_device *device);

/* Updates the statistics and tells the hook when an arena gains or loses memory. `kind` is one of
 * the segment events. */
void tm_device_account(tm_device *device, tm_arena *arena, tm_alloc_event_kind kind,
                       uintptr_t address, size_t size_bytes, bool is_on_host);

/* ---- inspect.c ---- */

/* The allocated block that contains the address, or NULL. It needs only device->lock. */
tm_block *tm_find_block(tm_device *device, uintptr_t address);
/* Call it with no lock. The same on any device, which is then locked and stored in *owner. */
tm_block *tm_lock_block(tm_allocator *self, uintptr_t address, tm_device **owner);
tm_range *tm_pool_find_range(const tm_pool *pool, uintptr_t address);

/* ---- arenas.c ---- */

tm_arena *tm_arena_find(const tm_device *device, const tm_pool *pool, tm_stream stream,
                        int size_class, bool is_for_spills);
/* Finds or creates the arena. NULL when host memory runs out. */
tm_arena *tm_arena_get(tm_device *device, tm_pool *pool, tm_stream stream, int size_class,
                       bool is_for_spills);

/* Adds a range of at least this size. *out is its one block: a gap, or in a plain arena a free
 * block. A virtual arena's first range releases device->lock for a while. */
tm_status tm_arena_add_range(tm_device *device, tm_arena *arena, size_t size_bytes, tm_block **out,
                             tm_error *error);
/* Releases every range that has no mappings and, if `may_free_plain`, every plain range that is
 * wholly free. */
tm_status tm_arena_drop_ranges(tm_device *device, tm_arena *arena, bool may_free_plain,
                               tm_error *error);
/* Deletes the arenas that have no ranges, and then the pools that have no arenas, uses or scope. */
void tm_arenas_prune(tm_device *device);

/* ---- pages.c ---- */

static inline tm_mapping **
tm_granule_at(const tm_device *device, const tm_range *range, uintptr_t address)
{
    TM_ASSERT(range->granules != NULL && address - range->address < range->size_bytes);
    return &range->granules[(address - range->address) >>
                            __builtin_ctzll(device->facts.granule_bytes)];
}

static inline uintptr_t
tm_mapping_end(const tm_mapping *mapping)
{
    return mapping->address + mapping->size_bytes;
}

/* The first mapping that overlaps the span, or NULL. */
tm_mapping *tm_mapping_first(const tm_device *device, const tm_range *range, uintptr_t address,
                             uintptr_t end);
/* The first page from `address` on that lies wholly in the free block, or NULL. */
tm_page *tm_page_first_idle(const tm_device *device, const tm_block *block, uintptr_t address);

/* Pins the pages under a block that is allocated or pending. */
void tm_pages_pin(const tm_device *device, const tm_block *block);

/* Unmaps an alias, which no work may be using. */
tm_status tm_alias_unmap(tm_device *device, tm_mapping *alias, tm_error *error);

tm_status tm_page_create(tm_device *device, size_t size_bytes, bool is_on_host, tm_page **out,
                         tm_error *error);
/* Releases a page that has no home. If the backend fails, the next flush tries again. */
tm_status tm_page_discard(tm_device *device, tm_page *page, tm_error *error);

/* Maps the step's page at its address, and sets step->alias. It needs only the page lock. */
tm_status tm_page_map(tm_device *device, tm_range *range, tm_step *step, tm_error *error);

/* Carries out one step of a plan: makes the step's address the home of its page. The page is either
 * new (`source` is NULL) or idle in the free block `source`. On entry *block is the gap that
 * contains the address. On success it is the free block that contains the page. */
tm_status tm_page_place(tm_device *device, const tm_step *step, tm_block *source, tm_block **block,
                        tm_error *error);

/* Turns an idle page's home into an alias, and returns the gap that holds it. Takes up to two spare
 * records. */
tm_block *tm_page_vacate(tm_device *device, tm_page *page, tm_block *block);

/* Unmaps and releases a page that is idle in *block. No queued work may be using it. Blocks may
 * merge, so *block is updated to a valid block of the same range. */
tm_status tm_page_release(tm_device *device, tm_page *page, tm_block **block, tm_error *error);

/* ---- streams.c ---- */

/* The second half of a free, for a block that record_stream was called on: makes it pending. */
void tm_streams_await(tm_device *device, tm_block *block);
/* Frees the pending blocks whose events have completed. Does nothing during a capture. */
void tm_streams_poll(tm_device *device);
/* Waits for all of the device's work, so that every alias may be unmapped, and for the events that
 * pending blocks await on other devices. A block stays pending if its event cannot be recorded. */
tm_status tm_streams_drain(tm_device *device, tm_error *error);
void tm_streams_free_all(tm_device *device);

static inline bool
tm_event_is_done(tm_backend *backend, int index, tm_backend_event event)
{
    bool is_done = false;
    return backend->event_query(backend, index, event, &is_done, NULL) == TM_OK && is_done;
}

/* ---- lending.c ---- */

void tm_lending_attach(const tm_device *device, tm_arena *arena);
void tm_lending_detach(tm_device *device, const tm_arena *arena);
void tm_lending_free_all(tm_device *device);
/* For an arena with a timeline. While pages are timed, the hit path must not be used. */
void tm_lending_note_request(tm_device *device, const tm_arena *arena);
/* While pages are timed, every free must call this. It needs only device->lock. */
void tm_lending_time_pages(tm_device *device, const tm_block *block);
/* No block on this idle page was freed after the time that this returns. */
uint64_t tm_lending_freed_at(const tm_device *device, const tm_page *page);
/* Whether the arena may take this idle page. If their streams differ, both must be listed. */
bool tm_lending_allows(const tm_device *device, const tm_arena *taker, const tm_page *page);
/* The size that pages should have to be worth lending, or 0 if none are likely to be lent. */
size_t tm_lending_page_bytes(const tm_device *device);
/* Asks the streams how far they have got, but gives up once a page freed at `oldest` is sure to
 * be unsafe. It releases device->lock for a while, so any window is then stale. */
void tm_lending_update(tm_device *device, const tm_arena *borrower, uint64_t oldest);

/* ---- exchange.c ---- */

/* Releases up to about `wanted_bytes` of other streams' pages that are too small to be worth
 * lending, and returns their size. It releases device->lock for a while. */
size_t tm_release_small_foreign_pages(tm_device *device, const tm_arena *taker,
                                      size_t wanted_bytes);

/* ---- aliases.c ---- */

static inline bool
tm_alias_may_be_in_use(const tm_mapping *alias)
{
    return alias->generation >= alias->range->arena->generations.oldest_kept;
}

/* Whether the arena is counting down to a fence. While it is, each of its requests must call
 * tm_aliases_count_request. */
static inline bool
tm_aliases_are_ageing(const tm_arena *arena)
{
    return arena->generations.requests_left > 0;
}

/* Starts the countdown to a fence. Called after a request has moved pages, or has been kept from a
 * window by an alias. */
void tm_aliases_start_ageing(tm_device *device, tm_arena *arena);
void tm_aliases_count_request(tm_device *device, tm_arena *arena);
/* Polls the arena's fence, and returns whether more aliases may now be unmapped. Never waits. */
bool tm_aliases_poll(tm_device *device, tm_arena *arena);
/* Marks all the arena's aliases as safe to unmap. Call it only when the device has just finished
 * all its work, or when the arena has no aliases. */
void tm_aliases_expire(tm_device *device, tm_arena *arena);

/* ---- pools.c ---- */

tm_pool *tm_pool_find(tm_device *device, tm_pool_id id);
tm_pool *tm_pool_for_stream(tm_device *device, tm_stream stream);
bool tm_pool_is_routed_to(const tm_device *device, const tm_pool *pool);
/* Frees every allocated block of the pool. Those that were recorded on other streams become
 * pending. */
void tm_pool_free_blocks(tm_device *device, const tm_pool *pool);

/* ---- release.c ---- */

/* How much device memory in a free block emptying the cache would release. */
size_t tm_releasable_bytes(const tm_device *device, const tm_block *block);
/* Empties the cache of one device, which must not be capturing. */
tm_status tm_flush(tm_device *device, tm_error *error);
/* The same, but keeps idle host pages for the next spill, and waits only if that can make room. */
tm_status tm_flush_before_spill(tm_device *device, tm_error *error);
/* Releases the idle pages of spill arenas, unless they are pinned. */
void tm_release_spilled(tm_device *device);
/* Waits for the device. Then unmaps the aliases of spill arenas and releases their idle pages, and
 * the other arenas' until the device has this much room. */
tm_status tm_make_room(tm_device *device, size_t room_bytes, tm_error *error);
/* Releases the memory of a block that was just freed, until the device's free memory is within
 * max_idle_bytes. */
void tm_trim(tm_device *device, tm_block *block);

/* ---- placement.c ---- */

enum {
    TM_MAX_PAGE_GRANULES = 128
};

/* The idle pages that could move to an arena now. */
typedef struct {
    tm_page *by_granules[TM_MAX_PAGE_GRANULES + 1]; /* a list for each size, best page first */
    size_t own_bytes, foreign_bytes; /* the stream's idle pages, and other streams' */
    /* The foreign ones that are not yet known to be safe, and the earliest of their frees. */
    size_t withheld_bytes;
    uint64_t oldest_withheld;
} tm_idle_pages;

/* A candidate place for a request: a run of free blocks and gaps. */
typedef struct {
    tm_block *first; /* the block that contains `address`; NULL if no window was found */
    uintptr_t address, end;
    size_t missing_bytes; /* the bytes that need a driver call to map; SIZE_MAX if none was found */
} tm_window;

void tm_scan_idle_pages(tm_device *device, const tm_arena *arena, tm_idle_pages *out);

/* Returns the window with the fewest missing bytes, given the last scan of idle pages. Sets
 * *was_blocked if a window was rejected because of an alias that must stay mapped. */
tm_window tm_window_choose(tm_device *device, const tm_arena *arena, size_t size_bytes,
                           bool *was_blocked);
/* Whether the request can go at `address` with no driver call, because every page that the window
 * lacks is idle and still has an alias there. Scans only those pages, and replaces the last
 * scan. */
bool tm_window_revisit(tm_device *device, const tm_arena *arena, uintptr_t address,
                       size_t size_bytes, tm_window *out);
/* A window where nothing was ever mapped. */
tm_window tm_window_fresh(const tm_arena *arena, size_t size_bytes);

/* Fills device->steps with the pages that the window lacks, in order of address. It prefers new
 * pages for the first `allowance_bytes`, and idle pages after that. *new_bytes is the total size of
 * the new ones. False when host memory runs out. */
bool tm_window_plan(tm_device *device, const tm_window *window, const tm_idle_pages *idle_pages,
                    size_t allowance_bytes, size_t *new_bytes);

/* ---- loops.c ---- */

/* Records a miss, and sets device->is_in_loop. Returns the miss's history, which is valid until the
 * next call, or NULL when host memory runs out. */
tm_miss_history *tm_loop_note_miss(tm_device *device, const tm_arena *arena, size_t size_bytes);

void tm_miss_add_address(tm_miss_history *miss, uintptr_t address);

/* Arranges for a page that has just moved to go back to `old_home` once it is idle. Does nothing
 * outside a loop. */
void tm_loop_schedule_return(tm_device *device, tm_page *page, tm_mapping *old_home);
void tm_loop_cancel_return(tm_device *device, tm_page *page);
/* Moves back the pages that are scheduled to return and that became idle when the span from
 * `address` to `end` was freed. `block` is the free block that now contains the span. */
void tm_loop_return_pages(tm_device *device, tm_block *block, uintptr_t address, uintptr_t end);

/* The second half of a free: makes the block free, then moves back a loop's pages or releases
 * excess free memory. */
TM_ALWAYS_INLINE void
tm_finish_free(tm_device *device, tm_block *block)
{
    uintptr_t address = block->address, end = tm_block_end(block);
    block = tm_blocks_make_free(device, block);
    if (TM_LIKELY((device->scheduled_returns | device->max_idle_bytes) == 0) ||
        block->size_bytes < device->facts.granule_bytes)
        return;
    if (device->scheduled_returns != 0)
        tm_loop_return_pages(device, block, address, end);
    else
        tm_trim(device, block);
}

/* ---- slack.c ---- */

/* How far reserved bytes may grow before this request should move idle pages instead of creating
 * new ones. */
size_t tm_slack_goal_bytes(tm_device *device, size_t size_bytes);
void tm_slack_count_moves(tm_device *device, size_t moves);

/* ---- spill.c ---- */

bool tm_spill_is_possible(tm_device *device, tm_stream stream);
/* How many more bytes of host pages are allowed. */
size_t tm_spill_room(const tm_device *device);
/* How many more bytes of the device may be reserved, leaving the driver a margin. It asks the
 * driver. */
size_t tm_spill_device_room(tm_device *device);
/* Creates the new pages of the plan: on the device while it has room, and then on the host. */
tm_status tm_spill_create_pages(tm_device *device, tm_error *error);
/* Call it before each attempt to spill. It starts the countdown. */
void tm_spill_begin(tm_device *device);
/* While the countdown runs, every request must call this. Returns whether it has just ended with
 * live blocks still on the host. */
bool tm_spill_count_request(tm_device *device);

/* ---- growth.c ---- */

/* A window where nothing was ever mapped, in a new range if need be. */
tm_status tm_arena_fresh_window(tm_device *device, tm_arena *arena, size_t size_bytes,
                                tm_window *out, tm_error *error);

/* Handles a miss in a virtual arena. It may release device->lock for a while. On success the
 * request fits at *address, in the free block *hole. */
tm_status tm_grow(tm_device *device, tm_arena *arena, size_t size_bytes, tm_block **hole,
                  uintptr_t *address, tm_error *error);

#endif
