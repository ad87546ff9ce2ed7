/* The caching allocator. It gets its memory from any backend (backend/backend.h).
 *
 *   block    a span of addresses that is allocated, waiting for other streams, or free
 *   page     a piece of physical memory. While no block uses it, it can be mapped at other
 *            addresses that need memory
 *   segment  a run of addresses with memory behind them: adjacent pages, or one plain allocation
 *            (such as a cudaMalloc)
 *   pool     blocks that are kept apart, for a CUDA graph or a MemPool; {0, 0} is the default
 *
 * Every function may be called on any thread and takes the device's lock. Callbacks run under that
 * lock and must not call the allocator. Device indices are from 0 to TM_MAX_DEVICES - 1. `error`
 * may be NULL. The allocator installs fork handlers, so a child never inherits a held lock. */
#ifndef TM_ALLOC_ALLOCATOR_H
#define TM_ALLOC_ALLOCATOR_H

#include "backend/backend.h"
#include "base/stats.h"
#include "base/vec.h"

#define TM_NO_LIMIT SIZE_MAX

typedef struct tm_allocator tm_allocator;

typedef struct {
    uint64_t first, second;
} tm_pool_id;

/* ---- Events ---- */

typedef enum {
    TM_ALLOC_EVENT_ALLOC,
    TM_ALLOC_EVENT_FREE_REQUESTED,
    TM_ALLOC_EVENT_FREE_COMPLETED, /* the last event that carries the block's tag */
    TM_ALLOC_EVENT_SEGMENT_ALLOC,
    TM_ALLOC_EVENT_SEGMENT_FREE,
    TM_ALLOC_EVENT_SEGMENT_MAP, /* a page move is an unmap and then a map */
    TM_ALLOC_EVENT_SEGMENT_UNMAP,
    TM_ALLOC_EVENT_OOM, /* `address` holds the device's free bytes */
} tm_alloc_event_kind;

typedef struct {
    tm_alloc_event_kind kind;
    int device;
    bool is_small;
    uintptr_t address;
    size_t size_bytes, requested_bytes;
    tm_stream stream;
    tm_pool_id pool;
    /* The block's tag. Other events carry the tag of the request that caused them, or 0. */
    uint64_t tag;
    size_t allocated_bytes, reserved_bytes,
        spilled_bytes; /* the device's totals, after the event */
} tm_alloc_event;

typedef void tm_alloc_hook(void *context, const tm_alloc_event *event);

#define TM_ALLOC_EVENT_BIT(kind) (1u << (kind))
#define TM_ALLOC_EVERY_EVENT 0xFFu

/* Replaces the hook. It receives the kinds of event whose bits are set in `kinds`. The other kinds
 * cost nothing. */
void tm_allocator_set_hook(tm_allocator *self, tm_alloc_hook *hook, void *context, unsigned kinds);

/* ---- Creation and deletion ---- */

typedef struct {
    size_t alignment_bytes; /* a power of two; 0 means 512 */
    bool plain;             /* never use virtual memory */
    /* Whether a forked child may go on using the allocator. If false, the child never calls the
     * backend or the hook: its frees still succeed, and whatever needs the backend fails with
     * TM_INVALID_STATE. */
    bool survives_fork;
    /* Free memory beyond this much is released at once; 0 means no bound. It applies only to a
     * backend that has no queued work, such as the host. */
    size_t max_idle_bytes;
    /* Optional. Called under the lock, when a spike is over but live blocks are still on the host.
     * It should arrange a call of tm_allocator_bring_back. */
    void (*on_stranded)(void);
} tm_allocator_options;

/* Calls nothing in the backend, which must outlive the allocator. NULL when memory runs out. */
tm_allocator *tm_allocator_new(tm_backend *backend, const tm_allocator_options *options);

/* Releases all memory, including live blocks. No other thread may be using the allocator. */
void tm_allocator_delete(tm_allocator *self);

/* ---- Blocks ---- */

/* The device's state at the moment when a request failed. */
typedef struct {
    size_t requested_bytes, rounded_bytes;
    size_t total_bytes, free_bytes, limit_bytes;
    size_t allocated_bytes, reserved_bytes, spilled_bytes, spill_limit_bytes;
    size_t pending_bytes; /* freed, but awaiting other streams */
    size_t private_reserved_bytes, private_allocated_bytes;
    bool is_capturing;
} tm_oom_facts;

typedef struct {
    tm_error error;
    tm_oom_facts oom; /* set when error.status is TM_OUT_OF_MEMORY */
} tm_alloc_failure;

/* Returns the block's address. On failure it returns 0 and fills *failure, which is otherwise
 * untouched; the allocator stays usable. `size_bytes` must not be 0. `tag` is any value of the
 * caller's: it is stored with the block and reported in its events. */
uintptr_t tm_allocator_alloc(tm_allocator *self, int device, size_t size_bytes, tm_stream stream,
                             uint64_t tag, tm_alloc_failure *failure);

/* Like tm_allocator_alloc, for a caller that can free something and ask again if memory is short.
 * It does not empty the cache. Running out of memory is not counted, reported to the hook, or
 * described in failure->oom. */
uintptr_t tm_allocator_try_alloc(tm_allocator *self, int device, size_t size_bytes,
                                 tm_stream stream, uint64_t tag, tm_alloc_failure *failure);

/* Never waits and never fails. False if no live block starts at the address, on any device. */
bool tm_allocator_free(tm_allocator *self, uintptr_t address);

/* Notes that the stream `user` uses the block. After the block is freed, it is not reused until the
 * work queued on `user` by then has finished. Ignores addresses that are not ours, and the block's
 * own stream. */
tm_status tm_allocator_record_stream(tm_allocator *self, uintptr_t address, tm_stream_ref user,
                                     tm_error *error);

/* ---- Inspection ---- */

typedef enum {
    TM_BLOCK_ALLOCATED,
    TM_BLOCK_PENDING_FREE,
    TM_BLOCK_INACTIVE,
} tm_block_state;

typedef struct {
    uintptr_t address;
    size_t size_bytes, requested_bytes;
    uint64_t tag;
    tm_stream stream;
    tm_pool_id pool;
    int device;
    tm_block_state state;
} tm_block_info;

typedef struct {
    uintptr_t address;
    size_t size_bytes, allocated_bytes, active_bytes, requested_bytes;
    size_t releasable_bytes; /* what tm_allocator_empty_cache would return, pending frees aside */
    tm_stream stream;
    tm_pool_id pool;
    int device;
    bool is_small, is_virtual;
    size_t first_block, block_count; /* in tm_layout.blocks; they tile the segment in order */
} tm_segment_info;

/* A zeroed tm_layout is empty. */
typedef struct {
    TM_VEC(tm_segment_info) segments;
    TM_VEC(tm_block_info) blocks;
} tm_layout;

/* Appends the device's segments in order of address: those of `pool`, or all if it is NULL. */
tm_status tm_allocator_layout(tm_allocator *self, int device, const tm_pool_id *pool,
                              tm_layout *layout, tm_error *error);
void tm_layout_free(tm_layout *layout);

typedef struct {
    /* Optional. Called first, with an upper bound on the number of blocks, which also bounds the
     * number of segments. Returning false fails the walk with TM_NO_MEMORY. */
    bool (*reserve)(void *context, size_t block_count);
    void (*segment)(void *context, const tm_segment_info *segment); /* before its blocks */
    void (*block)(void *context, const tm_block_info *block);
    /* Optional. Called for each page of the current segment (or for the whole of a plain one) that
     * emptying the cache would release, once pending frees have completed. */
    void (*releasable)(void *context, uintptr_t address, size_t size_bytes);
    void *context;
    bool skips_sums; /* leaves segments' sizes and counts at 0, which saves a pass */
} tm_allocator_visitor;

/* Visits what tm_allocator_layout would list, without copying it. */
tm_status tm_allocator_walk(tm_allocator *self, int device, const tm_pool_id *pool,
                            const tm_allocator_visitor *visitor, tm_error *error);

/* Finds the live block that contains the address. This takes constant time if the block starts at
 * the address and `segment` is NULL. */
bool tm_allocator_find(tm_allocator *self, uintptr_t address, tm_block_info *block,
                       tm_segment_info *segment);

typedef struct {
    tm_device_stats torch; /* as in torch, `segment` and `inactive_split` count only plain memory */
    int64_t num_alloc_retries, num_ooms, num_sync_all_streams, num_device_alloc, num_device_free;
    int64_t page_moves;   /* pages given a new mapping to serve another address */
    int64_t driver_calls; /* backend calls on memory and addresses; not those on events */
    /* Host pages. Segments and their events include these, but torch.reserved_bytes does not. */
    tm_stat spilled_bytes;
    int64_t num_spills; /* requests that the device had no room for, and that were served */
} tm_allocator_stats;

/* All zero for a device that was never used. None of these three calls the backend. */
void tm_allocator_get_stats(tm_allocator *self, int device, tm_allocator_stats *out);
void tm_allocator_reset_peaks(tm_allocator *self, int device);
void tm_allocator_reset_accumulated(tm_allocator *self, int device);

typedef struct {
    size_t releasable_bytes;   /* what tm_allocator_empty_cache would return, pending frees aside */
    size_t largest_free_bytes; /* the largest request that needs no new memory */
} tm_cache_info;

void tm_allocator_cache_info(tm_allocator *self, int device, tm_cache_info *out);

/* Checks every invariant of every device. TM_INVALID_STATE names the first broken one. */
tm_status tm_allocator_validate(tm_allocator *self, tm_error *error);

/* ---- Memory ---- */

/* On every device that is not capturing: waits for queued work, then releases each free page and
 * segment of the default pool and of private pools whose use count is 0. */
tm_status tm_allocator_empty_cache(tm_allocator *self, tm_error *error);

/* The same for one pool of one device. An unknown pool has nothing to release. */
tm_status tm_allocator_empty_pool(tm_allocator *self, int device, tm_pool_id pool, tm_error *error);

/* Cap the device's reserved bytes. A cap only stops growth: it releases nothing. The lower of the
 * limit and the fraction applies, and a fraction of 1 is no cap. None of these three calls the
 * backend. */
tm_status tm_allocator_set_limit(tm_allocator *self, int device, size_t limit_bytes,
                                 tm_error *error);
tm_status tm_allocator_set_fraction(tm_allocator *self, int device, double fraction,
                                    tm_error *error);
void tm_allocator_get_limits(tm_allocator *self, int device, size_t *limit_bytes, double *fraction);

/* Lets the device use up to this much host memory for requests that it has no room for. Only
 * virtual memory in the default pool spills, and only while pages may move. */
tm_status tm_allocator_set_spill_limit(tm_allocator *self, int device, size_t limit_bytes,
                                       tm_error *error);

/* Moves live blocks from host pages to the device, if it has room for them all. Their addresses
 * stay, but are unmapped for a moment, so no other thread may queue work on them during the call.
 * It waits for the device. A block that is pinned or was given to record_stream stays where it is,
 * as do those of a device with peers. TM_INVALID_STATE means that a live block was left unmapped.
 */
tm_status tm_allocator_bring_back(tm_allocator *self, tm_error *error);

/* Lets idle pages move between these streams, and those that were listed before. The list must have
 * every stream that the program may use without telling the allocator, and none that may be
 * destroyed. No page is lent while the allocator knows of a stream that is not listed. */
void tm_allocator_list_streams(tm_allocator *self, int device, const tm_stream *streams,
                               size_t count);

typedef enum {
    TM_PEER_REQUIRED,    /* a request fails if the peer cannot be given its new pages */
    TM_PEER_IF_POSSIBLE, /* if that fails, the peer gets no access to later pages */
} tm_peer_need;

/* Lets `peer` access the device's virtual memory, both present and future. The caller must enable
 * access to plain memory itself. */
tm_status tm_allocator_enable_peer(tm_allocator *self, int device, int peer, tm_peer_need need,
                                   tm_error *error);

typedef struct {
    uintptr_t address;
    size_t size_bytes;
    tm_page_handle handle; /* 0 for a plain segment */
    uint64_t serial;       /* unlike a handle, never reused on this device */
} tm_page_info;

typedef TM_VEC(tm_page_info) tm_page_list;

/* Pins the pages under the live block that contains `address`, for memory that is exported to
 * another process or registered with a device. They never move again, and are released only by
 * emptying the cache once they are free. Unless `pages` is NULL, appends them to it in order (or
 * the block's one plain segment). Fails with TM_UNSUPPORTED for a block that has host pages. */
tm_status tm_allocator_pin(tm_allocator *self, uintptr_t address, tm_page_list *pages,
                           tm_error *error);

/* Allows or forbids all page moves; they are allowed by default. Forbid them when a library
 * registers memory and we cannot tell which. */
void tm_allocator_allow_moves(tm_allocator *self, bool is_allowed);

/* From now on every new block comes from a plain segment. Live blocks stay where they are. */
void tm_allocator_use_plain(tm_allocator *self);

/* ---- Private pools and graph capture ---- */

/* A MemPool's own source of plain segments. `alloc` returns 0 when it has no memory. */
typedef struct {
    uintptr_t (*alloc)(void *context, int device, size_t size_bytes, tm_stream stream);
    void (*free)(void *context, int device, uintptr_t address, size_t size_bytes, tm_stream stream);
    void *context;
} tm_pool_source;

/* `destroy`, if set, is called with no lock held when the scope ends or fails to begin. */
typedef struct {
    bool (*accepts)(void *context, tm_stream stream);
    void (*destroy)(void *context);
    void *context;
} tm_stream_filter;

/* Creates the pool with a use count of 1, or increments its count. `source` may be NULL, and is
 * ignored if the pool exists. A pool that is created here has plain segments, because NCCL
 * registers each segment of a MemPool as one unit. */
tm_status tm_allocator_retain_pool(tm_allocator *self, int device, tm_pool_id pool,
                                   const tm_pool_source *source, tm_error *error);
/* Decrements the use count. At 0 the pool's free memory becomes releasable; its live blocks stay
 * valid. */
tm_status tm_allocator_release_pool(tm_allocator *self, int device, tm_pool_id pool,
                                    tm_error *error);
/* Returns the use count, or -1 if there is no such pool. A forked child has forgotten its parent's
 * pools, and returns 1 so that the objects that own them can be destroyed there. */
int tm_allocator_pool_uses(tm_allocator *self, int device, tm_pool_id pool);

typedef enum {
    TM_POOL_USE_ON_OOM, /* its free blocks serve the default pool as a last resort */
    TM_POOL_NO_SPLIT,   /* each new block is a plain segment of its own */
} tm_pool_option;

tm_status tm_allocator_set_pool_option(tm_allocator *self, int device, tm_pool_id pool,
                                       tm_pool_option option, bool is_on, tm_error *error);

/* Begins a scope: retains the pool, and routes to it the requests whose stream the filter accepts.
 * If several scopes accept a stream, the newest wins. A pool has at most one scope at a time.
 * Ending a scope does not release the pool. */
tm_status tm_allocator_begin_pool(tm_allocator *self, int device, tm_pool_id pool,
                                  tm_stream_filter filter, tm_error *error);
tm_status tm_allocator_end_pool(tm_allocator *self, int device, tm_pool_id pool, tm_error *error);

/* Mark the start and end of a graph capture, which a pool's scope alone does not imply. The calls
 * nest. In between, the allocator does not poll events, wait, move pages or release memory on the
 * device. Both calls pin the pages of all live blocks. If torch does not say which scopes are
 * captures, call them for every scope that may be one. */
tm_status tm_allocator_begin_capture(tm_allocator *self, int device, tm_error *error);
void tm_allocator_end_capture(tm_allocator *self, int device);

/* Restores a checkpoint, which is the pool's earlier tm_allocator_layout. Frees each live block of
 * the pool, then allocates the TM_BLOCK_ALLOCATED entries of `blocks` again, with the same
 * addresses, sizes and tags. The hook sees the frees and the allocations. Changes nothing if any of
 * those entries is no longer in the pool's memory. */
tm_status tm_allocator_restore_pool(tm_allocator *self, int device, tm_pool_id pool,
                                    const tm_block_info *blocks, size_t count, tm_error *error);

#endif
