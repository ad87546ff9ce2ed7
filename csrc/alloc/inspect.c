/* Reading the structure: segments and blocks, and the block at an address. */
#include "alloc/internal.h"

static tm_block_info
describe_block(const tm_device *device, const tm_block *block)
{
    bool is_free = block->state == TM_FREE;
    return (tm_block_info){
        .address = block->address,
        .size_bytes = block->size_bytes,
        .requested_bytes = is_free ? 0 : block->requested_bytes,
        .tag = is_free ? 0 : block->tag,
        .stream = block->arena->stream,
        .pool = block->arena->pool->id,
        .device = device->index,
        .state = (tm_block_state)block->state,
    };
}

static bool
is_in_segment(const tm_block *block)
{
    return block != NULL && block->state != TM_GAP;
}

static tm_segment_info
describe_segment_without_sums(const tm_device *device, const tm_block *block)
{
    const tm_arena *arena = block->arena;
    return (tm_segment_info){
        .address = block->address,
        .stream = arena->stream,
        .pool = arena->pool->id,
        .device = device->index,
        .is_small = arena->size_class == TM_POOL_SMALL,
        .is_virtual = !arena->is_plain,
    };
}

static tm_segment_info
describe_segment(const tm_device *device, const tm_block *block)
{
    tm_segment_info segment = describe_segment_without_sums(device, block);
    for (; is_in_segment(block); block = block->after) {
        segment.size_bytes += block->size_bytes;
        segment.block_count++;
        if (block->state == TM_ALLOCATED)
            segment.allocated_bytes += block->size_bytes;
        if (block->state == TM_FREE) {
            segment.releasable_bytes += tm_releasable_bytes(device, block);
        } else {
            segment.active_bytes += block->size_bytes;
            segment.requested_bytes += block->requested_bytes;
        }
    }
    return segment;
}

/* Reports the releasable memory in `run`, which spans adjacent blocks that are free or pending. */
static void
visit_releasable(const tm_device *device, const tm_block *run, const tm_allocator_visitor *visitor)
{
    const tm_range *range = run->range;
    if (visitor->releasable == NULL || range->arena->pool->uses > 0)
        return;
    if (range->arena->is_plain) {
        if (run->size_bytes == range->size_bytes)
            visitor->releasable(visitor->context, range->address, range->size_bytes);
        return;
    }
    for (const tm_page *page = tm_page_first_idle(device, run, run->address); page != NULL;
         page = tm_page_first_idle(device, run, tm_mapping_end(page->home)))
        if (!page->is_on_host)
            visitor->releasable(visitor->context, page->home->address, page->size_bytes);
}

/* Returns the gap after the segment, or NULL. */
static const tm_block *
visit_segment(const tm_device *device, const tm_block *block, const tm_allocator_visitor *visitor)
{
    tm_segment_info segment =
        (visitor->skips_sums ? describe_segment_without_sums : describe_segment)(device, block);
    visitor->segment(visitor->context, &segment);
    tm_block run = {.address = block->address, .range = block->range};
    for (; is_in_segment(block); block = block->after) {
        /* Records are taken from slabs in order, so the next blocks' records are probably near this
         * one in memory. */
        uintptr_t ahead = (uintptr_t)block + 32 * sizeof *block;
        __builtin_prefetch((const void *)ahead);
        __builtin_prefetch((const void *)(ahead + sizeof *block / 2));
        __builtin_prefetch((const void *)((uintptr_t)block - 16 * sizeof *block));
        tm_block_info info = describe_block(device, block);
        visitor->block(visitor->context, &info);
        if (block->state != TM_ALLOCATED) {
            run.size_bytes += block->size_bytes;
            continue;
        }
        if (run.size_bytes > 0)
            visit_releasable(device, &run, visitor);
        run.address = tm_block_end(block);
        run.size_bytes = 0;
    }
    visit_releasable(device, &run, visitor);
    return block;
}

static int
compare_ranges(const void *left, const void *right)
{
    const tm_range *a = *(const tm_range *const *)left, *b = *(const tm_range *const *)right;
    return (a->address > b->address) - (a->address < b->address);
}

static bool
walk(tm_device *device, const tm_pool_id *id, const tm_allocator_visitor *visitor)
{
    TM_VEC(const tm_range *) ranges = {0};
    const tm_pool *only = id != NULL ? tm_pool_find(device, *id) : NULL;
    bool fits = visitor->reserve == NULL ||
                visitor->reserve(visitor->context, device->block_count - device->spare_count);
    TM_EACH_ARENA (device, arena)
        for (const tm_range *range = arena->ranges; range != NULL; range = range->next)
            if (fits && (id == NULL || arena->pool == only))
                fits = TM_VEC_PUSH(&ranges, range);
    if (ranges.count > 1)
        qsort(ranges.items, ranges.count, sizeof *ranges.items, compare_ranges);
    for (size_t index = 0; fits && index < ranges.count; index++)
        for (const tm_block *block = ranges.items[index]->first; block != NULL;)
            block = block->state == TM_GAP ? block->after : visit_segment(device, block, visitor);
    TM_VEC_FREE(&ranges);
    return fits;
}

tm_status
tm_allocator_walk(tm_allocator *self, int index, const tm_pool_id *id,
                  const tm_allocator_visitor *visitor, tm_error *error)
{
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    bool fits = walk(device, id, visitor);
    tm_device_unlock(device);
    return fits ? TM_OK : tm_fail_no_memory(error);
}

static bool
reserve_layout(void *context, size_t block_count)
{
    tm_layout *layout = context;
    return TM_VEC_RESERVE(&layout->blocks, layout->blocks.count + block_count) &&
           TM_VEC_RESERVE(&layout->segments, layout->segments.count + block_count);
}

static void
add_segment(void *context, const tm_segment_info *segment)
{
    tm_layout *layout = context;
    tm_segment_info *added = &layout->segments.items[layout->segments.count++];
    *added = *segment;
    added->first_block = layout->blocks.count;
}

static void
add_block(void *context, const tm_block_info *block)
{
    tm_layout *layout = context;
    layout->blocks.items[layout->blocks.count++] = *block;
}

tm_status
tm_allocator_layout(tm_allocator *self, int index, const tm_pool_id *id, tm_layout *layout,
                    tm_error *error)
{
    tm_allocator_visitor visitor = {reserve_layout, add_segment, add_block, .context = layout};
    return tm_allocator_walk(self, index, id, &visitor, error);
}

void
tm_layout_free(tm_layout *layout)
{
    TM_VEC_FREE(&layout->segments);
    TM_VEC_FREE(&layout->blocks);
}

tm_range *
tm_pool_find_range(const tm_pool *pool, uintptr_t address)
{
    for (const tm_arena *arena = pool->arenas; arena != NULL; arena = arena->next)
        for (tm_range *range = arena->ranges; range != NULL; range = range->next)
            if (address - range->address < range->size_bytes)
                return range;
    return NULL;
}

tm_block *
tm_find_block(tm_device *device, uintptr_t address)
{
    tm_block *block = *tm_blocks_find_link(device, address);
    for (const tm_pool *pool = &device->default_pool; block == NULL && pool != NULL;
         pool = pool->next) {
        const tm_range *range = tm_pool_find_range(pool, address);
        if (range != NULL)
            block = tm_blocks_seek(range->first, address);
    }
    return tm_block_is(block, TM_ALLOCATED) ? block : NULL;
}

tm_block *
tm_lock_block(tm_allocator *self, uintptr_t address, tm_device **owner)
{
    for (uint64_t left = self->open_devices; left != 0; left &= left - 1) {
        *owner = tm_device_lock(self, __builtin_ctzll(left), NULL);
        tm_block *block = tm_find_block(*owner, address);
        if (block != NULL)
            return block;
        tm_device_unlock(*owner);
    }
    return NULL;
}

bool
tm_allocator_find(tm_allocator *self, uintptr_t address, tm_block_info *info,
                  tm_segment_info *segment)
{
    tm_device *device;
    const tm_block *block = tm_lock_block(self, address, &device);
    if (block == NULL)
        return false;
    if (info != NULL)
        *info = describe_block(device, block);
    if (segment != NULL) {
        while (block->before != NULL && block->before->state != TM_GAP)
            block = block->before;
        *segment = describe_segment(device, block);
    }
    tm_device_unlock(device);
    return true;
}
