/* Giving memory back: emptying the cache, and the bound on idle memory. */
#include "alloc/internal.h"

static bool
is_releasable(const tm_pool *pool)
{
    return pool->uses == 0;
}

size_t
tm_releasable_bytes(const tm_device *device, const tm_block *block)
{
    if (!is_releasable(block->arena->pool))
        return 0;
    if (block->arena->is_plain)
        return block->size_bytes == block->range->size_bytes ? block->size_bytes : 0;
    size_t bytes = 0;
    for (const tm_page *page = tm_page_first_idle(device, block, block->address); page != NULL;
         page = tm_page_first_idle(device, block, tm_mapping_end(page->home)))
        bytes += page->is_on_host ? 0 : page->size_bytes;
    return bytes;
}

static tm_cache_info
measure_cache(tm_device *device, const tm_pool *only)
{
    tm_cache_info info = {0};
    TM_EACH_ARENA (device, arena) {
        if (only != NULL && arena->pool != only)
            continue;
        for (const tm_block *block = tm_bins_first_from(&arena->bins, 0); block != NULL;
             block = tm_bins_next(&arena->bins, block)) {
            info.releasable_bytes += tm_releasable_bytes(device, block);
            info.largest_free_bytes = TM_MAX(info.largest_free_bytes, block->size_bytes);
        }
    }
    return info;
}

void
tm_allocator_cache_info(tm_allocator *self, int index, tm_cache_info *out)
{
    tm_device *device = tm_device_lock(self, index, NULL);
    *out = device != NULL ? measure_cache(device, NULL) : (tm_cache_info){0};
    if (device != NULL)
        tm_device_unlock(device);
}

/* Which idle pages to release. */
typedef enum {
    EVERY_PAGE,
    DEVICE_PAGES,
    UNPINNED_PAGES,     /* Pinned ones go only when the cache is emptied. */
    SPILL_ARENAS_PAGES, /* Those that are not pinned. */
} page_choice;

/* The first such page from `address` on in the free block, or NULL. */
static tm_page *
first_chosen(const tm_device *device, const tm_block *block, uintptr_t address, page_choice choice)
{
    tm_page *page = tm_page_first_idle(device, block, address);
    while (page != NULL && ((choice == DEVICE_PAGES && page->is_on_host) ||
                            (choice >= UNPINNED_PAGES && page->is_pinned)))
        page = tm_page_first_idle(device, block, tm_mapping_end(page->home));
    return page;
}

static bool
holds_over(const tm_device *device, size_t goal_bytes)
{
    return tm_reserved_bytes(device) + tm_spilled_bytes(device) > goal_bytes;
}

/* Releases the idle pages of *block until the device holds at most `goal_bytes`. Afterwards *block
 * is the last block that was touched. */
static tm_status
release_idle_pages(tm_device *device, tm_block **block, size_t goal_bytes, page_choice choice,
                   tm_error *error)
{
    tm_page *page = first_chosen(device, *block, (*block)->address, choice);
    device->stats.num_device_free += page != NULL && holds_over(device, goal_bytes);
    while (page != NULL && holds_over(device, goal_bytes)) {
        tm_status status = tm_page_release(device, page, block, error);
        if (status != TM_OK || !tm_block_is((*block)->after, TM_FREE))
            return status;
        *block = (*block)->after;
        page = first_chosen(device, *block, (*block)->address, choice);
    }
    return TM_OK;
}

void
tm_trim(tm_device *device, tm_block *block)
{
    size_t goal_bytes = tm_active_bytes(device) + device->max_idle_bytes;
    tm_arena *arena = block->arena;
    if (tm_reserved_bytes(device) <= goal_bytes || !is_releasable(arena->pool))
        return;
    if (!arena->is_plain)
        release_idle_pages(device, &block, goal_bytes, EVERY_PAGE, NULL);
    if (device->is_plain && block->size_bytes == block->range->size_bytes)
        tm_arena_drop_ranges(device, arena, true, NULL);
}

static tm_status
unmap_aliases(tm_device *device, const tm_arena *arena, tm_error *error)
{
    for (const tm_block *gap = arena->gaps; gap != NULL; gap = gap->next) {
        uintptr_t address = gap->address;
        for (tm_mapping *alias;
             (alias = tm_mapping_first(device, gap->range, address, tm_block_end(gap)));) {
            address = tm_mapping_end(alias);
            tm_status status = tm_alias_unmap(device, alias, error);
            if (status != TM_OK)
                return status;
        }
    }
    return TM_OK;
}

static tm_status
release_arena(tm_device *device, tm_arena *arena, size_t goal_bytes, page_choice choice,
              tm_error *error)
{
    bool releases_pages = is_releasable(arena->pool) && !arena->is_plain;
    for (tm_range *range = arena->ranges; releases_pages && range != NULL; range = range->next) {
        for (tm_block *block = range->first; block != NULL; block = block->after) {
            tm_status status = block->state == TM_FREE
                                   ? release_idle_pages(device, &block, goal_bytes, choice, error)
                                   : TM_OK;
            if (status != TM_OK)
                return status;
        }
    }
    return tm_arena_drop_ranges(device, arena, is_releasable(arena->pool), error);
}

static tm_status
release_everything_idle(tm_device *device, const tm_pool *only, page_choice choice, tm_error *error)
{
    tm_status status = tm_streams_drain(device, error);
    bool is_for_all = choice != SPILL_ARENAS_PAGES;
    TM_EACH_ARENA (device, arena)
        if (status == TM_OK && (is_for_all || arena->is_for_spills))
            status = unmap_aliases(device, arena, error);
    TM_EACH_ARENA (device, arena)
        if (status == TM_OK && (is_for_all || arena->is_for_spills) &&
            (only == NULL || arena->pool == only))
            status = release_arena(device, arena, 0, choice, error);
    for (tm_page *page; status == TM_OK && (page = device->unreleased) != NULL;) {
        device->unreleased = page->next_unreleased;
        status = tm_page_discard(device, page, error);
    }
    return status;
}

tm_status
tm_flush(tm_device *device, tm_error *error)
{
    device->stats.num_sync_all_streams++;
    device->slack = (tm_slack){0};
    tm_map_free(&device->misses);
    /* As in torch, a call that has nothing to release does not wait for the device. */
    tm_status status = TM_OK;
    if (device->pending_count > 0 || device->needs_cleanup || tm_spilled_bytes(device) > 0 ||
        measure_cache(device, NULL).releasable_bytes > 0)
        status = release_everything_idle(device, NULL, EVERY_PAGE, error);
    device->needs_cleanup = status != TM_OK;
    tm_arenas_prune(device);
    return status;
}

tm_status
tm_flush_before_spill(tm_device *device, tm_error *error)
{
    if (device->pending_count == 0 && measure_cache(device, NULL).releasable_bytes == 0)
        return TM_OK;
    device->stats.num_sync_all_streams++;
    tm_status status = release_everything_idle(device, NULL, DEVICE_PAGES, error);
    device->needs_cleanup |= status != TM_OK;
    return status;
}

static bool
has_idle_spill_pages(tm_device *device)
{
    TM_EACH_ARENA (device, arena)
        for (const tm_block *block = tm_bins_first_from(&arena->bins, 0);
             arena->is_for_spills && block != NULL; block = tm_bins_next(&arena->bins, block))
            if (first_chosen(device, block, block->address, SPILL_ARENAS_PAGES) != NULL)
                return true;
    return false;
}

void
tm_release_spilled(tm_device *device)
{
    if (!has_idle_spill_pages(device))
        return;
    device->stats.num_sync_all_streams++;
    device->needs_cleanup |=
        release_everything_idle(device, NULL, SPILL_ARENAS_PAGES, NULL) != TM_OK;
}

tm_status
tm_make_room(tm_device *device, size_t room_bytes, tm_error *error)
{
    device->stats.num_sync_all_streams++;
    tm_status status = release_everything_idle(device, NULL, SPILL_ARENAS_PAGES, error);
    size_t lacking_bytes = room_bytes - TM_MIN(room_bytes, tm_spill_device_room(device));
    size_t held_bytes = tm_reserved_bytes(device) + tm_spilled_bytes(device);
    size_t goal_bytes = held_bytes - TM_MIN(held_bytes, lacking_bytes);
    TM_EACH_ARENA (device, arena)
        if (status == TM_OK && lacking_bytes > 0)
            status = unmap_aliases(device, arena, error);
    TM_EACH_ARENA (device, arena)
        if (status == TM_OK && lacking_bytes > 0)
            status = release_arena(device, arena, goal_bytes, UNPINNED_PAGES, error);
    device->needs_cleanup |= status != TM_OK;
    return status;
}

tm_status
tm_allocator_empty_cache(tm_allocator *self, tm_error *error)
{
    tm_status status = TM_OK;
    for (uint64_t left = self->open_devices; left != 0 && status == TM_OK; left &= left - 1) {
        tm_device *device = tm_device_lock(self, __builtin_ctzll(left), NULL);
        if (!tm_is_capturing(device) && !device->is_abandoned)
            status = tm_flush(device, error);
        tm_device_unlock(device);
    }
    return status;
}

tm_status
tm_allocator_empty_pool(tm_allocator *self, int index, tm_pool_id id, tm_error *error)
{
    tm_device *device = tm_device_lock(self, index, error);
    if (device == NULL)
        return TM_INVALID_ARGUMENT;
    tm_status status = TM_OK;
    const tm_pool *pool = tm_pool_find(device, id);
    if (pool != NULL && is_releasable(pool) && !tm_is_capturing(device) && !device->is_abandoned) {
        if (device->pending_count > 0 || measure_cache(device, pool).releasable_bytes > 0)
            status = release_everything_idle(device, pool, EVERY_PAGE, error);
        device->needs_cleanup |= status != TM_OK;
        tm_arenas_prune(device);
    }
    tm_device_unlock(device);
    return status;
}
