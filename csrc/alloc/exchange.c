/* Exchanges small pages for large ones before they start to go back and forth between streams.
 *
 * A move takes the same time for a page of any size, and so does releasing one. A page that may be
 * lent, and that the borrower has finished with too, has no work queued at any of its addresses. So
 * it can go back to the driver with no wait, and the borrower creates a large page instead. */
#include "alloc/internal.h"

enum {
    SMALL_SHARE = 4 /* of the size that pages should have */
};

typedef struct {
    tm_device *device;
    const tm_arena *taker;
    size_t wanted_bytes, taken_bytes;
    tm_page *taken; /* linked by next_idle */
} harvest;

static bool
should_release(const harvest *self, const tm_page *page)
{
    const tm_device *device = self->device;
    return !page->is_pinned && page->size_bytes <= tm_lending_page_bytes(device) / SMALL_SHARE &&
           tm_lending_allows(device, self->taker, page) &&
           tm_lending_freed_at(device, page) < self->taker->timeline->done.any;
}

/* Returns the last block that it touched. */
static tm_block *
take_from(harvest *self, tm_block *block)
{
    tm_device *device = self->device;
    tm_page *page = tm_page_first_idle(device, block, block->address);
    while (page != NULL && self->taken_bytes < self->wanted_bytes && tm_blocks_reserve(device, 2)) {
        uintptr_t end = tm_mapping_end(page->home);
        if (should_release(self, page)) {
            tm_loop_cancel_return(device, page);
            block = tm_page_vacate(device, page, block);
            page->next_idle = self->taken;
            self->taken = page;
            self->taken_bytes += page->size_bytes;
            if (tm_block_end(block) != end || !tm_block_is(block->after, TM_FREE))
                break;
            block = block->after;
        }
        page = tm_page_first_idle(device, block, end);
    }
    return block;
}

static void
release_unlocked(tm_device *device, tm_page *pages)
{
    device->is_mapping = true;
    tm_lock_release(&device->lock);
    for (tm_page *page = pages, *next; page != NULL; page = next) {
        next = page->next_idle;
        tm_status status = TM_OK;
        for (tm_mapping *alias = page->mappings; alias != NULL; alias = alias->next)
            alias->generation = 0;
        while (page->mappings != NULL && status == TM_OK)
            status = tm_alias_unmap(device, page->mappings, NULL);
        device->needs_cleanup |= tm_page_discard(device, page, NULL) != TM_OK || status != TM_OK;
    }
    tm_lock_acquire(&device->lock);
    device->is_mapping = false;
}

size_t
tm_release_small_foreign_pages(tm_device *device, const tm_arena *taker, size_t wanted_bytes)
{
    harvest self = {.device = device, .taker = taker, .wanted_bytes = wanted_bytes};
    for (const tm_arena *arena = taker->pool->arenas; arena != NULL; arena = arena->next) {
        if (arena->stream == taker->stream || arena->timeline == NULL || arena->is_plain ||
            arena->is_for_spills || arena->size_class == TM_POOL_SMALL)
            continue;
        for (const tm_range *range = arena->ranges; range != NULL; range = range->next)
            for (tm_block *block = range->first; block != NULL && self.taken_bytes < wanted_bytes;
                 block = block->after)
                if (block->state == TM_FREE)
                    block = take_from(&self, block);
    }
    if (self.taken != NULL)
        release_unlocked(device, self.taken);
    return self.taken_bytes;
}
