#include "alloc/blocks.h"

#include <string.h>

#include "base/huge_pages.h"

/* Slabs double between these sizes, so that a walk over many blocks reads long runs of memory. */
#define SMALLEST_SLAB_BYTES (32 * TM_KIB)
#define LARGEST_SLAB_BYTES TM_HUGE_PAGE_BYTES

struct tm_slab {
    tm_slab *next;
    tm_block blocks[];
};

static size_t
bucket_count(const tm_device *device)
{
    return device->buckets != NULL ? (size_t)1 << (64 - device->bucket_shift) : 0;
}

static bool
grow_buckets(tm_device *device, size_t block_count)
{
    size_t old_count = bucket_count(device);
    if (old_count >= 4 * block_count)
        return true;
    unsigned shift = (unsigned)__builtin_clzll(4 * block_count - 1);
    tm_block **buckets = calloc((size_t)1 << (64 - shift), sizeof *buckets);
    if (buckets == NULL)
        return false;
    tm_block **old = device->buckets;
    device->buckets = buckets;
    device->bucket_shift = shift;
    for (size_t index = 0; index < old_count; index++) {
        for (tm_block *block = old[index], *next; block != NULL; block = next) {
            tm_block **bucket = tm_blocks_bucket(device, block->address);
            next = block->next;
            block->next = *bucket;
            *bucket = block;
        }
    }
    free(old);
    return true;
}

bool
tm_blocks_reserve(tm_device *device, size_t count)
{
    while (device->spare_count < count) {
        size_t slab_bytes =
            TM_MIN(TM_MAX(device->block_count * sizeof(tm_block), SMALLEST_SLAB_BYTES),
                   LARGEST_SLAB_BYTES);
        size_t added = (slab_bytes - sizeof(tm_slab)) / sizeof(tm_block);
        if (!grow_buckets(device, device->block_count + added))
            return false;
        tm_slab *slab = tm_huge_alloc(slab_bytes);
        if (slab == NULL)
            return false;
        memset(slab, 0, slab_bytes);
        slab->next = device->slabs;
        device->slabs = slab;
        device->block_count += added;
        for (size_t index = added; index-- > 0;)
            tm_blocks_give_spare(device, &slab->blocks[index]);
    }
    return true;
}

void
tm_blocks_free_all(tm_device *device)
{
    for (tm_slab *slab = device->slabs, *next; slab != NULL; slab = next) {
        next = slab->next;
        free(slab);
    }
    free(device->buckets);
}

/* Adds a free block to its bin, or a gap to its arena's list of gaps. */
static void
enlist(tm_block *block)
{
    tm_arena *arena = block->arena;
    if (block->state == TM_FREE) {
        tm_bins_insert(&arena->bins, block);
        return;
    }
    block->previous = NULL;
    block->next = arena->gaps;
    if (block->next != NULL)
        block->next->previous = block;
    arena->gaps = block;
}

static void
delist(const tm_block *block)
{
    if (block->state == TM_FREE) {
        tm_bins_remove(&block->arena->bins, block);
        return;
    }
    if (block->next != NULL)
        block->next->previous = block->previous;
    *(block->previous != NULL ? &block->previous->next : &block->arena->gaps) = block->next;
}

tm_block *
tm_blocks_start_range(tm_device *device, tm_range *range, tm_span_state state)
{
    range->first = tm_blocks_take_spare(device);
    *range->first = (tm_block){.address = range->address,
                               .size_bytes = range->size_bytes,
                               .arena = range->arena,
                               .range = range,
                               .state = (uint8_t)state};
    enlist(range->first);
    return range->first;
}

void
tm_blocks_end_range(tm_device *device, tm_range *range)
{
    TM_ASSERT(range->first->after == NULL && range->first->state >= TM_FREE);
    delist(range->first);
    tm_blocks_give_spare(device, range->first);
}

/* Cuts the front off a free block or gap that is in no list. The front has the same state. */
static tm_block *
split(tm_device *device, tm_block *block, size_t size_bytes)
{
    tm_block *front = tm_blocks_cut_front(device, block, size_bytes);
    front->state = block->state;
    return front;
}

/* Returns the part as a block of its own, which is in no list. */
static tm_block *
cut_out(tm_device *device, tm_block *block, uintptr_t address, size_t size_bytes)
{
    TM_ASSERT(block->state >= TM_FREE && tm_block_contains(block, address, size_bytes));
    delist(block);
    if (address > block->address)
        enlist(split(device, block, address - block->address));
    if (size_bytes < block->size_bytes) {
        tm_block *rest = block;
        block = split(device, rest, size_bytes);
        enlist(rest);
    }
    return block;
}

/* Makes a block that is in no list free, or a gap. Returns the merged block. */
static tm_block *
merge_as(tm_device *device, tm_block *block, tm_span_state state)
{
    block->state = (uint8_t)state;
    if (tm_block_is(block->after, state)) {
        delist(block->after);
        tm_blocks_absorb_after(device, block);
    }
    if (tm_block_is(block->before, state)) {
        block = block->before;
        delist(block);
        tm_blocks_absorb_after(device, block);
    }
    enlist(block);
    return block;
}

tm_block *
tm_blocks_convert(tm_device *device, tm_block *block, uintptr_t address, size_t size_bytes)
{
    TM_ASSERT(!block->arena->is_plain && (address | size_bytes) % device->facts.granule_bytes == 0);
    tm_span_state state = block->state == TM_GAP ? TM_FREE : TM_GAP;
    return merge_as(device, cut_out(device, block, address, size_bytes), state);
}

tm_block *
tm_blocks_set_aside(tm_device *device, tm_block *block, uintptr_t address, size_t size_bytes)
{
    TM_ASSERT(block->state == TM_FREE);
    block = cut_out(device, block, address, size_bytes);
    block->state = TM_SET_ASIDE;
    return block;
}

tm_block *
tm_blocks_put_back(tm_device *device, tm_block *block)
{
    TM_ASSERT(block->state == TM_SET_ASIDE);
    return merge_as(device, block, TM_FREE);
}

tm_block *
tm_blocks_allocate_at(tm_device *device, tm_block *hole, uintptr_t address, size_t size_bytes,
                      size_t requested_bytes, uint64_t tag)
{
    TM_ASSERT(hole->state == TM_FREE && tm_block_contains(hole, address, size_bytes));
    if (hole->arena->is_plain)
        tm_blocks_count_carve(device, hole, address - hole->address, size_bytes);
    if (address > hole->address) {
        delist(hole);
        enlist(split(device, hole, address - hole->address));
        enlist(hole);
    }
    return tm_blocks_allocate(device, hole, size_bytes, requested_bytes, tag);
}

tm_block *
tm_blocks_seek(tm_block *from, uintptr_t address)
{
    TM_ASSERT(address - from->range->address < from->range->size_bytes);
    while (address < from->address)
        from = from->before;
    while (address >= tm_block_end(from))
        from = from->after;
    return from;
}

static void
change(tm_pool_stats *stats, int size_class, int64_t amount)
{
    if (amount > 0)
        tm_pool_stats_add(stats, size_class, amount);
    else
        tm_pool_stats_subtract(stats, size_class, -amount);
}

static void
change_splits(tm_device *device, const tm_arena *arena, int64_t count, int64_t bytes)
{
    change(&device->stats.torch.inactive_split, arena->size_class, count);
    change(&device->stats.torch.inactive_split_bytes, arena->size_class, bytes);
}

void
tm_blocks_count_carve(tm_device *device, const tm_block *hole, size_t offset_bytes,
                      size_t size_bytes)
{
    bool was_split = hole->size_bytes < hole->range->size_bytes;
    int64_t left_count = (offset_bytes > 0) + (offset_bytes + size_bytes < hole->size_bytes);
    change_splits(device, hole->arena, left_count - was_split,
                  (int64_t)(was_split ? 0 : hole->size_bytes) - (int64_t)size_bytes);
}

void
tm_blocks_count_merge(tm_device *device, const tm_block *block)
{
    size_t before_bytes = tm_block_is(block->before, TM_FREE) ? block->before->size_bytes : 0;
    size_t after_bytes = tm_block_is(block->after, TM_FREE) ? block->after->size_bytes : 0;
    size_t merged_bytes = before_bytes + block->size_bytes + after_bytes;
    bool is_split = merged_bytes < block->range->size_bytes;
    change_splits(device, block->arena, is_split - (before_bytes > 0) - (after_bytes > 0),
                  (int64_t)(is_split ? merged_bytes : 0) - (int64_t)(before_bytes + after_bytes));
}
