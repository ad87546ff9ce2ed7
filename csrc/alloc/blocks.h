/* Splitting, merging, allocating and finding blocks. The caller holds the device's lock. A hit runs
 * only the inline functions.
 *
 * A "record" is a tm_block struct. Spare records are allocated ahead of time, so that a split
 * cannot fail. */
#ifndef TM_ALLOC_BLOCKS_H
#define TM_ALLOC_BLOCKS_H

#include "alloc/bins.h"
#include "alloc/counters.h"

/* Ensures that there are `count` spare records, and that the hash table is large enough for all
 * records. False when host memory runs out. */
bool tm_blocks_reserve(tm_device *device, size_t count);
void tm_blocks_free_all(tm_device *device);

/* Covers a new range with one free block or gap. Takes a spare record. */
tm_block *tm_blocks_start_range(tm_device *device, tm_range *range, tm_span_state state);
/* Undoes that, for a range that is one free block or gap again. */
void tm_blocks_end_range(tm_device *device, tm_range *range);

/* Turns part of a gap into free memory, or the reverse, and returns the merged block that holds it.
 * Takes up to two spare records. */
tm_block *tm_blocks_convert(tm_device *device, tm_block *block, uintptr_t address,
                            size_t size_bytes);

/* Keeps part of a free block from requests and from merging, and returns that part. Takes up to two
 * spare records. */
tm_block *tm_blocks_set_aside(tm_device *device, tm_block *block, uintptr_t address,
                              size_t size_bytes);
/* Undoes that, and returns the merged free block. */
tm_block *tm_blocks_put_back(tm_device *device, tm_block *block);

/* Allocates any part of a free block. Takes up to two spare records. */
tm_block *tm_blocks_allocate_at(tm_device *device, tm_block *hole, uintptr_t address,
                                size_t size_bytes, size_t requested_bytes, uint64_t tag);

/* Returns the block that contains the address, searching from another block of the same range. */
tm_block *tm_blocks_seek(tm_block *from, uintptr_t address);

/* These update torch's inactive_split statistics for a plain arena. Call each one before the split
 * or merge that it counts. */
void tm_blocks_count_carve(tm_device *device, const tm_block *hole, size_t offset_bytes,
                           size_t size_bytes);
void tm_blocks_count_merge(tm_device *device, const tm_block *block);

static inline uintptr_t
tm_block_end(const tm_block *block)
{
    return block->address + block->size_bytes;
}

static inline bool
tm_block_contains(const tm_block *block, uintptr_t address, size_t size_bytes)
{
    return block->address <= address && address + size_bytes <= tm_block_end(block);
}

static inline bool
tm_block_is(const tm_block *block, tm_span_state state)
{
    return block != NULL && block->state == state;
}

TM_ALWAYS_INLINE tm_block *
tm_blocks_take_spare(tm_device *device)
{
    TM_ASSERT(device->spare != NULL && device->spare_count > 0);
    tm_block *block = device->spare;
    device->spare = block->next;
    device->spare_count--;
    return block;
}

TM_ALWAYS_INLINE void
tm_blocks_give_spare(tm_device *device, tm_block *block)
{
    block->next = device->spare;
    device->spare = block;
    device->spare_count++;
}

TM_ALWAYS_INLINE tm_block **
tm_blocks_bucket(const tm_device *device, uintptr_t address)
{
    return &device->buckets[address * 0x9E3779B97F4A7C15u >> device->bucket_shift];
}

/* Returns the hash table's link to the allocated block that starts at the address. The link is NULL
 * if there is no such block. */
TM_ALWAYS_INLINE tm_block **
tm_blocks_find_link(const tm_device *device, uintptr_t address)
{
    tm_block **link = tm_blocks_bucket(device, address);
    while (*link != NULL && TM_UNLIKELY((*link)->address != address))
        link = &(*link)->next;
    return link;
}

TM_ALWAYS_INLINE void
tm_blocks_emit_event(const tm_device *device, tm_alloc_event_kind kind, const tm_block *block)
{
    if ((device->hook_kinds & TM_ALLOC_EVENT_BIT(kind)) == 0)
        return;
    tm_alloc_event event = {
        .kind = kind,
        .device = device->index,
        .is_small = block->arena->size_class == TM_POOL_SMALL,
        .address = block->address,
        .size_bytes = block->size_bytes,
        .requested_bytes = block->requested_bytes,
        .stream = block->arena->stream,
        .pool = block->arena->pool->id,
        .tag = block->tag,
        /* At FREE_REQUESTED the counters still count the block as allocated, so subtract it. */
        .allocated_bytes = tm_allocated_bytes(device) -
                           (kind == TM_ALLOC_EVENT_FREE_REQUESTED ? block->size_bytes : 0),
        .reserved_bytes = tm_reserved_bytes(device),
        .spilled_bytes = tm_spilled_bytes(device),
    };
    device->hook(device->hook_context, &event);
}

/* Cuts the front off a block, as a new record that is in no list. */
TM_ALWAYS_INLINE tm_block *
tm_blocks_cut_front(tm_device *device, tm_block *block, size_t size_bytes)
{
    TM_ASSERT(size_bytes > 0 && size_bytes < block->size_bytes);
    tm_block *front = tm_blocks_take_spare(device);
    front->address = block->address;
    front->size_bytes = size_bytes;
    front->arena = block->arena;
    front->range = block->range;
    front->before = block->before;
    front->after = block;
    *(front->before != NULL ? &front->before->after : &block->range->first) = front;
    block->before = front;
    block->address += size_bytes;
    block->size_bytes -= size_bytes;
    return front;
}

/* Allocates the front of a free block. Takes up to one spare record. */
TM_ALWAYS_INLINE tm_block *
tm_blocks_allocate(tm_device *device, tm_block *hole, size_t size_bytes, size_t requested_bytes,
                   uint64_t tag)
{
    TM_ASSERT(tm_lock_is_held(&device->lock));
    TM_ASSERT(hole->state == TM_FREE && requested_bytes <= size_bytes);
    TM_ASSERT(*tm_blocks_find_link(device, hole->address) == NULL);
    tm_arena *arena = hole->arena;
    tm_block *block = hole;
    if (hole->size_bytes == size_bytes) {
        tm_bins_remove(&arena->bins, hole);
    } else {
        block = tm_blocks_cut_front(device, hole, size_bytes);
        /* If the hole is first in its bin and still belongs there, it is still the smallest, so it
         * need not be reinserted. */
        if (hole->previous != NULL || tm_bin_of(hole->size_bytes) != hole->bin) {
            tm_bins_remove(&arena->bins, hole);
            tm_bins_insert(&arena->bins, hole);
        }
    }
    device->clock++;
    block->state = TM_ALLOCATED;
    block->requested_bytes = requested_bytes;
    block->tag = tag;
    tm_block **bucket = tm_blocks_bucket(device, block->address);
    block->next = *bucket;
    *bucket = block;

    tm_counters_add(device, block);
    tm_blocks_emit_event(device, TM_ALLOC_EVENT_ALLOC, block);
    return block;
}

/* The first half of a free: removes the block from the hash table, and tells the hook. */
TM_ALWAYS_INLINE tm_block *
tm_blocks_begin_free(tm_device *device, tm_block **link)
{
    tm_block *block = *link;
    TM_ASSERT(tm_block_is(block, TM_ALLOCATED));
    *link = block->next; /* NOLINT(clang-analyzer-core.NullDereference): the block exists */
    block->arena->freed_at = device->clock;
    tm_blocks_emit_event(device, TM_ALLOC_EVENT_FREE_REQUESTED, block);
    return block;
}

/* Merges the next block into `block`. */
TM_ALWAYS_INLINE void
tm_blocks_absorb_after(tm_device *device, tm_block *block)
{
    tm_block *after = block->after;
    TM_ASSERT(after->before == block && after->address == tm_block_end(block));
    block->size_bytes += after->size_bytes;
    block->after = after->after;
    if (block->after != NULL)
        block->after->before = block;
    tm_blocks_give_spare(device, after);
}

/* The second half of a free, once no other stream uses the block. Merges it with its free
 * neighbours, and returns the merged block. */
TM_ALWAYS_INLINE tm_block *
tm_blocks_make_free(tm_device *device, tm_block *block)
{
    TM_ASSERT(block->state == TM_ALLOCATED || block->state == TM_PENDING);
    TM_ASSERT(block->uses == NULL && block->awaited_events == 0);
    tm_arena *arena = block->arena;
    tm_totals_change(&tm_usage_of(device, arena->size_class)->active, block, -1);
    tm_blocks_emit_event(device, TM_ALLOC_EVENT_FREE_COMPLETED, block);
    if (TM_UNLIKELY(arena->is_plain))
        tm_blocks_count_merge(device, block);

    if (tm_block_is(block->after, TM_FREE)) {
        tm_bins_remove(&arena->bins, block->after);
        tm_blocks_absorb_after(device, block);
    }
    if (tm_block_is(block->before, TM_FREE)) {
        block = block->before;
        tm_bins_remove(&arena->bins, block);
        tm_blocks_absorb_after(device, block);
    }
    block->state = TM_FREE;
    tm_bins_insert(&arena->bins, block);
    return block;
}

#endif
