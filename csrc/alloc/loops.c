/* Makes a loop with fixed tensor shapes reach a steady state that needs no driver calls.
 *
 * If moved pages stayed where they were put, each iteration would start from a different layout and
 * miss in different places, for ever. So when a request has been seen before, the moves that serve
 * it are temporary: each page goes back to its previous address as soon as it is idle, and stays
 * mapped at both. Every iteration then starts from the same layout, misses at the same requests,
 * and finds the pages already mapped where it needs them. */
#include "alloc/internal.h"

enum {
    MAX_REMEMBERED_MISSES = 1 << 14,
    MAX_KEPT_ALIAS_RATIO = 32, /* the most bytes of kept aliases for each reserved byte */
};

tm_miss_history *
tm_loop_note_miss(tm_device *device, const tm_arena *arena, size_t size_bytes)
{
    if (device->misses.slot_words == 0 || device->misses.count == MAX_REMEMBERED_MISSES) {
        tm_map_free(&device->misses);
        device->misses = (tm_map)TM_MAP_OF(tm_miss_history);
    }
    uint64_t signature = tm_loop_signature(device, size_bytes), key = signature + arena->stream;
    bool was_seen = *tm_loop_slot(device, signature) == tm_loop_fingerprint(signature);
    /* The signature ignores small blocks, so tell small misses apart by how many granules the
     * active small blocks fill. */
    if (arena->size_class == TM_POOL_SMALL)
        key += (uint64_t)device->usage[0].active.bytes / device->facts.granule_bytes << 32;
    bool is_new = true;
    tm_miss_history *miss = tm_map_insert(&device->misses, key, &is_new);
    device->is_in_loop = !is_new || was_seen;
    /* Kept aliases cost only addresses, but a loop that has ended must not hold them for ever.
     * Changing the loop's number makes them ordinary aliases again. */
    if (device->kept_alias_bytes / MAX_KEPT_ALIAS_RATIO > tm_reserved_bytes(device)) {
        device->loop_number++;
        device->kept_alias_bytes = 0;
    }
    return miss;
}

void
tm_miss_add_address(tm_miss_history *miss, uintptr_t address)
{
    for (size_t index = 0; index < TM_COUNT_OF(miss->addresses); index++)
        if (miss->addresses[index] == address)
            return;
    miss->addresses[miss->address_count++ % TM_COUNT_OF(miss->addresses)] = address;
}

void
tm_loop_cancel_return(tm_device *device, tm_page *page)
{
    TM_ASSERT(page->return_to == NULL || device->scheduled_returns > 0);
    device->scheduled_returns -= page->return_to != NULL;
    page->return_to = NULL;
}

void
tm_loop_schedule_return(tm_device *device, tm_page *page, tm_mapping *old_home)
{
    TM_ASSERT(page->return_to == NULL && page->home != old_home);
    /* A page that another stream lent cannot go back until this stream has finished with it. */
    if (!device->is_in_loop || device->backend->remap != NULL ||
        old_home->range->arena->stream != page->home->range->arena->stream)
        return;
    page->return_to = old_home;
    if (page->home->kept_for_loop != device->loop_number)
        device->kept_alias_bytes += page->size_bytes;
    page->home->kept_for_loop = device->loop_number;
    device->scheduled_returns++;
}

static tm_block *
gap_of(const tm_mapping *alias)
{
    tm_block *gap = alias->range->arena->gaps;
    while (alias->address - gap->address >= gap->size_bytes)
        gap = gap->next;
    return gap;
}

void
tm_loop_return_pages(tm_device *device, tm_block *block, uintptr_t address, uintptr_t end)
{
    if (block->arena->is_plain || !device->allows_moves || tm_is_capturing(device) ||
        device->is_mapping)
        return;
    const tm_range *range = block->range;
    tm_block *anchor = block;
    while (anchor != NULL && anchor->state >= TM_FREE)
        anchor = anchor->before;
    while (address < end) {
        const tm_mapping *home = *tm_granule_at(device, range, address);
        tm_page *page = home->page;
        tm_mapping *return_to = page->return_to;
        address = tm_mapping_end(home);
        if (return_to == NULL)
            continue;
        block = tm_blocks_seek(anchor != NULL ? anchor : range->first, home->address);
        if (block->state != TM_FREE || tm_block_end(block) < address)
            continue;
        tm_block *gap = gap_of(return_to);
        tm_loop_cancel_return(device, page);
        if (!page->is_pinned)
            tm_page_place(
                device,
                &(tm_step){return_to->address, return_to->size_bytes, page, return_to, NULL}, block,
                &gap, NULL);
    }
}
