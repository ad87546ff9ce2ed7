/* Checks that the allocator's structures are consistent with each other. The tests rely on this as
 * their main check. */
#include "alloc/internal.h"

typedef struct {
    tm_device *device;
    const char *problem; /* the first one found */
    tm_device_stats sums;
    size_t spilled_bytes, block_count, pending_count, awaited_events, unrecorded_uses;
    size_t free_count, gap_count, reserved_bytes; /* of the current arena */
} audit;

static bool
require(audit *self, bool condition, const char *problem)
{
    if (!condition && self->problem == NULL)
        self->problem = problem;
    return condition;
}

static void
check_page(audit *self, const tm_mapping *mapping)
{
    const tm_page *page = mapping->page;
    bool is_listed = false, has_home = false;
    for (const tm_mapping *other = page->mappings; other != NULL; other = other->next) {
        is_listed |= other == mapping;
        has_home |= other == page->home;
        require(self, other->page == page, "a page lists another's mapping");
        const tm_arena *here = mapping->range->arena, *there = other->range->arena;
        require(self,
                (here->stream == there->stream ||
                 (here->timeline != NULL && there->timeline != NULL)) &&
                    here->pool == there->pool && here->is_for_spills == there->is_for_spills,
                "a page has changed its pool, or has been on a stream that is not listed");
    }
    if (page->is_on_host && page->home == mapping) {
        const tm_arena *arena = mapping->range->arena;
        require(self, arena->is_for_spills && !tm_is_private(arena->pool),
                "a host page is outside the default pool's spill arenas");
        require(self, self->device->spilling.countdown > 0, "nothing will release a host page");
    }
    require(self, is_listed && has_home, "a page does not list one of its mappings");
    require(self, page->size_bytes == mapping->size_bytes, "a mapping is not its page's size");
}

static void
check_mappings(audit *self, const tm_block *block)
{
    size_t granule_bytes = self->device->facts.granule_bytes;
    const tm_range *range = block->range;
    bool is_gap = block->state == TM_GAP;
    require(self, !is_gap || (block->address | block->size_bytes) % granule_bytes == 0,
            "a gap is not whole granules");
    require(self, is_gap || tm_block_end(block) <= range->untouched, "a block is past all pages");
    uintptr_t end = TM_MIN(tm_block_end(block), range->untouched);
    for (uintptr_t address = block->address & ~(granule_bytes - 1); address < end;
         address += granule_bytes) {
        const tm_mapping *mapping = *tm_granule_at(self->device, range, address);
        bool is_home = mapping != NULL && mapping->page != NULL && mapping->page->home == mapping;
        require(self, is_home != is_gap, "a block lacks a page, or a gap has one");
        if (mapping == NULL)
            continue;
        require(self, mapping->range == range && address - mapping->address < mapping->size_bytes,
                "a granule names a mapping that does not cover it");
        if (mapping->address == address && mapping->page != NULL)
            check_page(self, mapping);
        /* Blocks share granules, so each one is counted with the block that holds its start. */
        if (is_home && mapping->page->is_on_host && address >= block->address) {
            self->spilled_bytes += granule_bytes;
            tm_pool_stats_subtract(&self->sums.reserved_bytes, block->arena->size_class,
                                   (int64_t)granule_bytes);
        }
    }
}

static void
count_block(audit *self, const tm_block *block)
{
    tm_device_stats *sums = &self->sums;
    int size_class = block->arena->size_class;
    int64_t size_bytes = (int64_t)block->size_bytes;
    self->block_count++;
    self->free_count += block->state == TM_FREE;
    self->gap_count += block->state == TM_GAP;
    self->pending_count += block->state == TM_PENDING;
    self->awaited_events += block->awaited_events;
    for (const tm_stream_use *use = block->uses; use != NULL; use = use->next)
        self->unrecorded_uses++;
    if (block->state == TM_GAP)
        return;
    self->reserved_bytes += block->size_bytes;
    tm_pool_stats_add(&sums->reserved_bytes, size_class, size_bytes);
    if (block->state == TM_ALLOCATED) {
        tm_pool_stats_add(&sums->allocation, size_class, 1);
        tm_pool_stats_add(&sums->allocated_bytes, size_class, size_bytes);
    }
    if (block->state != TM_FREE) {
        tm_pool_stats_add(&sums->active, size_class, 1);
        tm_pool_stats_add(&sums->active_bytes, size_class, size_bytes);
        tm_pool_stats_add(&sums->requested_bytes, size_class, (int64_t)block->requested_bytes);
    } else if (block->arena->is_plain && block->size_bytes < block->range->size_bytes) {
        tm_pool_stats_add(&sums->inactive_split, size_class, 1);
        tm_pool_stats_add(&sums->inactive_split_bytes, size_class, size_bytes);
    }
}

static void
check_range(audit *self, const tm_arena *arena, const tm_range *range)
{
    uintptr_t address = range->address;
    const tm_block *before = NULL;
    for (const tm_block *block = range->first; block != NULL; block = block->after) {
        if (!require(self,
                     block->address == address && block->size_bytes > 0 &&
                         block->before == before &&
                         tm_block_end(block) <= range->address + range->size_bytes &&
                         block->range == range && block->arena == arena,
                     "blocks do not tile their range"))
            return;
        bool is_vacant = block->state >= TM_FREE;
        require(self, block->state != TM_SET_ASIDE, "a block was never put back");
        require(self, !is_vacant || !tm_block_is(before, block->state),
                "neighbours are not merged");
        require(self, !is_vacant || block->uses == NULL, "a free block has recorded streams");
        require(self, (block->state == TM_PENDING) == (block->awaited_events > 0),
                "a block's state does not match the events that it awaits");
        require(self,
                (block->state == TM_ALLOCATED) ==
                    (*tm_blocks_find_link(self->device, address) == block),
                "the address table does not hold exactly the allocated blocks");
        if (arena->is_plain)
            require(self, block->state != TM_GAP, "a plain segment has a gap");
        else
            check_mappings(self, block);
        count_block(self, block);
        address = tm_block_end(block);
        before = block;
    }
    require(self, address == range->address + range->size_bytes,
            "blocks stop short of their range");
    tm_pool_stats_add(&self->sums.segment, arena->size_class, arena->is_plain);
}

static size_t
count_list(audit *self, const tm_arena *arena, const tm_block *head, tm_span_state state)
{
    size_t count = 0;
    for (const tm_block *block = head, *previous = NULL; block != NULL;
         previous = block, block = block->next, count++)
        if (!require(self,
                     block->state == state && block->arena == arena &&
                         block->previous == previous &&
                         (state == TM_GAP ||
                          (block->bin == head->bin && block->bin == tm_bin_of(block->size_bytes))),
                     "a block is in the wrong list"))
            break;
    return count;
}

static void
check_arena(audit *self, const tm_arena *arena)
{
    self->free_count = self->gap_count = self->reserved_bytes = 0;
    for (const tm_range *range = arena->ranges; range != NULL; range = range->next)
        check_range(self, arena, range);
    const tm_bins *bins = &arena->bins;
    size_t binned_count = 0;
    for (unsigned word = 0; word < TM_BIN_WORDS; word++) {
        uint64_t used = 0;
        for (unsigned bin = word * 64; bin < (word + 1) * 64; bin++) {
            if (bins->heads[bin] == NULL)
                continue;
            used |= (uint64_t)1 << bin % 64;
            require(self, bins->heads[bin]->bin == bin, "a block heads the wrong bin");
            binned_count += count_list(self, arena, bins->heads[bin], TM_FREE);
        }
        require(self,
                used == bins->used_bins[word] && (used != 0) == (bins->used_words >> word & 1),
                "a bitmap does not match its bins");
    }
    require(self, binned_count == self->free_count, "the bins do not hold every free block");
    require(self, count_list(self, arena, arena->gaps, TM_GAP) == self->gap_count,
            "a gap is not listed");
    require(self, arena->reserved_bytes == self->reserved_bytes, "an arena's size is wrong");
}

static void
check_waits(audit *self)
{
    const tm_device *device = self->device;
    size_t waits = 0, events = 0, uses = 0;
    for (const tm_block *block = device->deferred; block != NULL; block = block->next)
        waits++;
    for (const tm_use_queue *queue = device->queues; queue != NULL; queue = queue->next) {
        uses += queue->use_count;
        for (const tm_stream_use *use = queue->oldest; use != NULL; use = use->next, events++)
            require(self, use->block->state == TM_PENDING, "an event's block is not pending");
    }
    require(self, waits + events == self->awaited_events, "blocks await events that do not exist");
    require(self, uses == events + self->unrecorded_uses, "the count of stream uses is wrong");
    require(self, device->pending_count == self->pending_count, "the pending count is wrong");
}

static void
check_device(audit *self)
{
    tm_device *device = self->device;
    TM_EACH_ARENA (device, arena)
        check_arena(self, arena);
    check_waits(self);
    require(self, self->spilled_bytes == tm_spilled_bytes(device), "the spilled bytes are wrong");
    require(self, self->block_count + device->spare_count == device->block_count,
            "block records have been lost");
    tm_counters_sync(device);
    const tm_stat *kept = (const tm_stat *)&device->stats.torch;
    const tm_stat *summed = (const tm_stat *)&self->sums;
    for (size_t index = 0; index < sizeof(tm_device_stats) / sizeof(tm_stat); index++)
        require(self,
                kept[index].current == summed[index].current &&
                    kept[index].peak >= kept[index].current,
                "a statistic does not match the blocks");
}

tm_status
tm_allocator_validate(tm_allocator *self, tm_error *error)
{
    for (uint64_t left = self->open_devices; left != 0; left &= left - 1) {
        int index = __builtin_ctzll(left);
        audit result = {.device = tm_device_lock(self, index, NULL)};
        check_device(&result);
        tm_device_unlock(result.device);
        if (result.problem != NULL)
            return tm_fail(error, TM_INVALID_STATE, "on device %d, %s", index, result.problem);
    }
    return TM_OK;
}
