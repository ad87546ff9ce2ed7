/* The allocator's internal structures. allocator.h defines block, page, segment and pool. The other
 * terms are:
 *
 *   arena    all the blocks of one pool, one stream and one size class (small or large)
 *   range    contiguous addresses that an arena owns: a reservation of virtual addresses, or one
 *            plain allocation. Its blocks tile it: they cover it in order, with no overlap
 *   plain    allocated in one piece, as by cudaMalloc, instead of being mapped page by page
 *   granule  the driver's unit of mapping, usually 2 MiB. A page is a whole number of granules
 *   pending  a block that the program has freed, but that work on other streams may still use
 *   hole     a free block that a request will be cut from
 *   gap      a block of addresses with no usable memory behind them
 *   mapping  one page mapped at one address. A page can have several mappings
 *   home     the mapping through which blocks now use the page
 *   alias    any other mapping of the page, left in a gap when the page moved. It stays mapped
 *            until another page needs its address, because queued work may still use it, and
 *            because the page can then move back with no driver call
 *   idle     a page that lies wholly inside one free block, so that it can move or be released
 *   hit      a request that fits in a free block. It touches only blocks and bins
 *   miss     a request that fits in no free block. Only then do we look for idle pages
 *   window   the run of free blocks and gaps where a miss will put its block
 *   plan     the list of pages, new or idle, that a miss will put in its window's gaps
 *   flush    emptying one device's cache
 *   spill    a block that the device had no room for, and that may have pages of host memory
 *   lend     to move an idle page to another stream. lending.c says when that is safe
 *   mark     an event that shows how far a stream has got
 *
 * A device has two locks. `page_lock` is taken first, and guards pages, mappings, gaps, pools and
 * settings. `lock` guards blocks, bins and counters. Most functions hold both. A hit or a free
 * takes only `lock`, and a miss releases that while it calls the driver, so the two do not wait for
 * each other. */
#ifndef TM_ALLOC_TYPES_H
#define TM_ALLOC_TYPES_H

#include "alloc/allocator.h"
#include "base/lock.h"
#include "base/map.h"

#define TM_ALWAYS_INLINE static inline __attribute__((always_inline))

#define TM_MAX_REQUEST_BYTES ((size_t)1 << 46)

typedef struct tm_block tm_block;
typedef struct tm_range tm_range;
typedef struct tm_arena tm_arena;
typedef struct tm_page tm_page;
typedef struct tm_pool tm_pool;
typedef struct tm_stream_use tm_stream_use;
typedef TM_VEC(tm_backend_event) tm_event_list;

/* The order matters: a state below TM_FREE means that the block is in use. */
typedef enum {
    TM_ALLOCATED = TM_BLOCK_ALLOCATED,
    TM_PENDING = TM_BLOCK_PENDING_FREE,
    TM_FREE = TM_BLOCK_INACTIVE,
    TM_GAP,
    TM_SET_ASIDE, /* free, but kept for the miss that is calling the driver */
} tm_span_state;

struct tm_block {
    uintptr_t address;
    size_t size_bytes;
    tm_block *before, *after; /* neighbours in the range */
    /* List links. A free block is in its bin's list and a gap is in its arena's list of gaps. The
     * other lists use only `next`: a hash bucket for an allocated block, device->deferred for a
     * pending one, and device->spare for an unused record. */
    tm_block *previous, *next;
    tm_arena *arena;
    uint16_t bin;
    uint8_t state;
    uint32_t awaited_events;
    tm_range *range;
    size_t requested_bytes; /* valid only if allocated or pending */
    uint64_t tag;
    tm_stream_use *uses; /* the streams given to record_stream whose events are not yet recorded */
};

enum {
    TM_BIN_STEP_BITS = 5, /* 32 bins to each doubling of size */
    TM_BIN_WORDS = 23,
    TM_BIN_COUNT = TM_BIN_WORDS * 64,
};

typedef struct {
    uint64_t used_words;
    uint64_t used_bins[TM_BIN_WORDS];
    tm_block *heads[TM_BIN_COUNT];
} tm_bins;

typedef struct tm_mapping {
    uintptr_t address;
    size_t size_bytes;
    tm_range *range;
    tm_page *page;            /* NULL if a failed mapping could not be undone */
    struct tm_mapping *next;  /* the same page's next mapping */
    uint64_t generation;      /* for an alias: its arena's generation when the page moved away */
    uint64_t kept_for_loop;   /* device->loop_number when a loop last moved the page here */
    uint64_t claimed_by_plan; /* the last plan that chose to move the page back here */
} tm_mapping;

struct tm_page {
    tm_page_handle handle;
    size_t size_bytes;
    uint64_t serial;
    tm_mapping *home, *mappings;
    tm_mapping *return_to; /* the alias that it moves back to once idle (loops.c), or NULL */
    tm_page *next_unreleased;
    uint64_t freed_at; /* when a block on it was last freed, while pages were being timed */
    bool is_pinned, is_on_host;

    /* The remaining fields are scratch space, valid only during one miss. */
    uint64_t idle_in_scan;    /* the last scan that found the page idle and movable */
    uint64_t claimed_by_plan; /* the last plan that chose to use the page */
    /* Where to start searching for the page's block: an earlier block that is in use, so that no
     * move can merge it away. NULL means the start of the range. */
    tm_block *anchor;
    tm_page *next_idle; /* the next in a list of idle pages */
};

struct tm_range {
    uintptr_t address;
    size_t size_bytes;
    tm_arena *arena;
    tm_range *next;
    uint64_t number; /* in order of creation on the device */
    tm_block *first;
    uintptr_t untouched;   /* no address from this one on has ever been mapped */
    tm_mapping **granules; /* the mapping that covers each granule; NULL for a plain range */
};

/* An arena's aliases are grouped into generations by age. aliases.c explains when a generation may
 * be unmapped. */
typedef struct {
    uint64_t current;     /* the generation that new aliases join; starts at 1 */
    uint64_t oldest_kept; /* aliases of earlier generations may be unmapped */
    /* Requests until a fence is recorded for the generations before the current one. 0 if no
     * countdown is running. */
    size_t requests_left;
    /* Whether the current generation needs a countdown of its own when this one ends. */
    bool current_is_used;
    tm_backend_event fence; /* recorded on the stream and not yet seen to complete; or 0 */
    uint64_t fenced;        /* what oldest_kept becomes when the fence completes */
} tm_generations;

/* A stream has finished all its work on the blocks that were freed before these times. */
typedef struct {
    uint64_t any, own; /* any stream's blocks, and its own */
} tm_progress;

typedef struct {
    tm_backend_event event; /* 0 until it is first needed */
    tm_progress progress;
} tm_mark;

enum {
    TM_MARKS_PER_STREAM = 16
};

/* What we know of a listed stream. */
typedef struct {
    tm_stream stream;
    tm_progress done;
    uint64_t borrows_before; /* every other stream has finished the blocks freed before this */
    uint64_t last_request, marked_at, freed_bytes_at_mark;
    uint64_t made_marks, passed_marks; /* counts, which index the ring below */
    tm_mark marks[TM_MARKS_PER_STREAM];
} tm_stream_timeline;

/* The state of lending.c. */
typedef struct {
    bool times_pages;    /* several streams are making requests */
    bool pages_travel;   /* a stream has wanted memory while others had much of it idle */
    bool lacks_a_stream; /* one could not be recorded */
    uint64_t timed_since, switched_at, freed_bytes;
    const tm_stream_timeline *last_requester;
    TM_VEC(tm_stream_timeline *) timelines;
    TM_VEC(tm_stream) former_streams; /* of deleted arenas, if they were not listed then */
} tm_lending;

struct tm_arena {
    tm_stream stream;
    uint64_t freed_at;            /* the last time that it gained free memory */
    tm_stream_timeline *timeline; /* NULL if the stream is not listed */
    int size_class;               /* TM_POOL_SMALL or TM_POOL_LARGE */
    bool is_plain, splits, is_for_spills;
    tm_pool *pool;
    tm_arena *next;
    tm_range *ranges;
    tm_block *gaps;
    size_t reserved_bytes;
    tm_generations generations;
    tm_bins bins;
};

struct tm_pool {
    tm_pool_id id;
    tm_pool *next;
    tm_arena *arenas;
    tm_pool_source source;
    int uses;
    bool is_plain, serves_on_oom, never_splits;
};

typedef struct {
    tm_pool *pool;
    tm_stream_filter filter;
} tm_pool_scope;

/* The events that pending blocks wait for on one stream, oldest first. */
typedef struct tm_use_queue {
    tm_stream_ref user;
    struct tm_use_queue *next;
    tm_stream_use *oldest, *newest;
    size_t use_count; /* also counts the uses that are still in their block's list */
    tm_event_list spare_events;
} tm_use_queue;

/* One block's use on another stream. record_stream allocates this record, so that freeing the block
 * never has to allocate. */
struct tm_stream_use {
    tm_stream_use *next;
    tm_use_queue *queue;
    tm_block *block;
    tm_backend_event event;
    bool is_from_capture;
};

typedef struct tm_slab tm_slab;

/* One page that a plan puts at an address. */
typedef struct {
    uintptr_t address;
    size_t size_bytes;
    tm_page *page;     /* NULL until a new one is created */
    tm_mapping *alias; /* set if the page is already mapped there */
    tm_block *source;  /* set if the page's block has been set aside */
} tm_step;

enum {
    TM_RECENT_REQUEST_BITS = 15
};

/* What we remember about a recurring miss: one with the same size and the same live bytes. */
typedef struct {
    /* Where its block was placed before. There are several addresses because different requests in
     * one iteration can have the same signature. */
    uintptr_t addresses[4];
    uint32_t address_count;
    uint32_t driver_misses; /* how many times it has needed a driver call */
} tm_miss_history;

/* The state of slack.c, reset by each flush. */
typedef struct {
    size_t peak_active_bytes;
    size_t moves, excess_moves; /* all page moves, and those over the budget */
    size_t move_budget;         /* the budget earned so far, as of the last miss */
} tm_slack;

/* The state of spill.c. */
typedef struct {
    size_t limit_bytes;
    size_t countdown;      /* requests until the spike is over; 0 if there is none */
    size_t quiet_requests; /* where the countdown starts */
    uint64_t last_at;      /* the time of the last spill */
    size_t device_bytes;   /* during a spike, the most that the device may reserve; or 0 */
} tm_spilling;

typedef struct {
    int64_t count, bytes, requested_bytes;
} tm_totals;

/* The blocks of one size class. */
typedef struct {
    tm_totals active; /* allocated or pending */
    tm_totals added;  /* allocated since the last tm_counters_sync */
    tm_totals pending;
} tm_usage;

typedef struct {
    _Alignas(64) tm_lock lock;
    unsigned hook_kinds;
    /* The small and the large arena that the hit path may use. NULL sends requests to the slow
     * path, as while a pool's scope is open. */
    tm_arena *recent_arenas[2];
    size_t pending_count;
    tm_block *spare;
    size_t spare_count;
    uint16_t *recent_requests; /* a hash table of fingerprints: see loops.h */
    tm_block **buckets;        /* a hash table of allocated blocks, by address */
    unsigned bucket_shift;
    int index;
    tm_alloc_hook *hook;
    void *hook_context;
    size_t max_idle_bytes, scheduled_returns;
    uint64_t clock; /* rises with each request */
    tm_lending lending;
    tm_usage usage[2];        /* small, large */
    tm_allocator_stats stats; /* the block statistics are stale until tm_counters_sync */

    tm_lock page_lock;
    bool is_mapping; /* a miss has released `lock` to call the driver */
    _Atomic(int64_t) driver_calls;
    tm_backend *backend;
    /* A device is abandoned in a forked child, which must not call the backend. */
    bool is_open, is_abandoned, allows_moves;
    bool is_plain; /* new blocks come from plain segments; older virtual ones may remain */
    tm_device_facts facts;
    size_t limit_bytes;
    double fraction;
    size_t sourced_bytes; /* the reserved bytes that came from pools' own sources */
    uint64_t accessors, required_accessors; /* a bit for each device */
    uint64_t current_tag;                   /* of the request being served */
    bool is_retrying; /* the request has run out of memory once, so take no more than it needs */
    tm_spilling spilling;

    tm_slab *slabs;
    size_t block_count;
    tm_pool default_pool; /* heads the list of pools */
    TM_VEC(tm_pool_scope) scopes;
    int capture_depth;
    tm_use_queue *queues;
    tm_block *deferred;  /* pending blocks whose events are not all recorded */
    tm_page *unreleased; /* unmapped pages that the backend failed to take back */
    bool needs_cleanup;  /* a failure may have left unused ranges, mappings or pages */

    uint64_t range_count, page_serial, scan_number, plan_number;
    tm_slack slack;
    TM_VEC(tm_step) steps;
    tm_map misses;
    bool is_in_loop; /* the request being served has been seen before */
    /* Mappings whose kept_for_loop equals loop_number are reserved for the running loop. This is
     * their total size. */
    size_t kept_alias_bytes;
    uint64_t loop_number;
} tm_device;

struct tm_allocator {
    size_t alignment_mask;
    atomic_int likely_owner; /* the device that last owned an address that was looked up */
    _Atomic(uint64_t) open_devices;
    tm_allocator_options options;
    bool was_forked;
    tm_allocator *next;
    tm_device devices[TM_MAX_DEVICES];
};

#endif
