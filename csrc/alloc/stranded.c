/* Brings back to the device the blocks that spilled and then outlived their spike, such as a
 * workspace that was first needed during it. Each host page is copied to a new device page, which
 * then takes its place at the same address. */
#include "alloc/internal.h"

enum {
    /* A live block has no memory while it waits for these calls, so we do not give up at once. */
    MAP_ATTEMPTS = 4
};

static tm_status
map_insistently(tm_device *device, uintptr_t address, const tm_page *page, tm_error *error)
{
    tm_status status = TM_DRIVER_ERROR;
    for (int attempt = 0; attempt < MAP_ATTEMPTS && status != TM_OK; attempt++)
        status = TM_DRIVER(device, map, address, page->size_bytes, page->handle, error);
    if (status != TM_OK)
        return status;
    status = TM_DRIVER_ERROR;
    for (int attempt = 0; attempt < MAP_ATTEMPTS && status != TM_OK; attempt++)
        status = TM_DRIVER(device, grant, address, page->size_bytes, device->accessors, error);
    if (status != TM_OK)
        TM_DRIVER(device, unmap, address, page->size_bytes, NULL);
    return status;
}

/* The copy needs an address for the new page. Any that was never used will do. */
static tm_status
copy_page(tm_device *device, const tm_page *from, tm_page *to, tm_error *error)
{
    tm_window window;
    tm_status status =
        tm_arena_fresh_window(device, from->home->range->arena, to->size_bytes, &window, error);
    tm_step step = {.address = window.address, .size_bytes = to->size_bytes, .page = to};
    if (status == TM_OK)
        status = tm_page_map(device, window.first->range, &step, error);
    if (status == TM_OK)
        status = TM_DRIVER(device, copy, step.address, from->home->address, to->size_bytes, error);
    return status == TM_OK ? tm_alias_unmap(device, step.alias, error) : status;
}

static void
account(tm_device *device, const tm_page *page, tm_alloc_event_kind kind)
{
    tm_device_account(device, page->home->range->arena, kind, page->home->address, page->size_bytes,
                      page->is_on_host);
}

/* Exchanges the memory of the two pages. */
static tm_status
replace_memory(tm_device *device, tm_page *page, tm_page *replacement, tm_error *error)
{
    uintptr_t address = page->home->address;
    TM_ASSERT(page->mappings == page->home && page->home->next == NULL);
    tm_status status = TM_DRIVER(device, unmap, address, page->size_bytes, error);
    if (status != TM_OK)
        return status;
    if ((status = map_insistently(device, address, replacement, error)) != TM_OK) {
        return map_insistently(device, address, page, NULL) == TM_OK
                   ? status
                   : tm_fail(error, TM_INVALID_STATE,
                             "the driver would not map a spilled tensor's memory again");
    }
    account(device, page, TM_ALLOC_EVENT_SEGMENT_UNMAP);
    tm_page_handle host_handle = page->handle;
    page->handle = replacement->handle;
    page->serial = replacement->serial;
    page->is_on_host = false;
    replacement->handle = host_handle;
    account(device, page, TM_ALLOC_EVENT_SEGMENT_MAP);
    return TM_OK;
}

static tm_status
bring_back_page(tm_device *device, tm_page *page, tm_error *error)
{
    tm_page *replacement;
    tm_status status = tm_page_create(device, page->size_bytes, false, &replacement, error);
    if (status != TM_OK)
        return status;
    status = copy_page(device, page, replacement, error);
    if (status == TM_OK)
        status = replace_memory(device, page, replacement, error);
    tm_page_discard(device, replacement, NULL);
    return status;
}

/* A library that calls record_stream, as gloo does, may go on to use the block from a thread of its
 * own. `block` is any block on the page. */
static bool
may_move(const tm_page *page, tm_block *block)
{
    for (block = tm_blocks_seek(block, page->home->address);
         block != NULL && block->address < tm_mapping_end(page->home); block = block->after)
        if (block->uses != NULL)
            return false;
    return page->is_on_host && !page->is_pinned;
}

typedef TM_VEC(tm_page *) page_list;

static bool
list_range(const tm_device *device, const tm_range *range, page_list *pages)
{
    uintptr_t address = range->address;
    for (tm_block *block = range->first; block != NULL; block = block->after) {
        if (block->state != TM_ALLOCATED)
            continue;
        for (address = TM_MAX(address, block->address); address < tm_block_end(block);) {
            const tm_mapping *home = *tm_granule_at(device, range, address);
            if (may_move(home->page, block) && !TM_VEC_PUSH(pages, home->page))
                return false;
            address = tm_mapping_end(home);
        }
    }
    return true;
}

static tm_status
bring_back(tm_device *device, page_list *pages, tm_error *error)
{
    for (const tm_arena *arena = device->default_pool.arenas; arena != NULL; arena = arena->next)
        for (const tm_range *range = arena->ranges; range != NULL; range = range->next)
            if (arena->is_for_spills && !list_range(device, range, pages))
                return tm_fail_no_memory(error);
    size_t wanted_bytes = 0;
    for (size_t index = 0; index < pages->count; index++)
        wanted_bytes += pages->items[index]->size_bytes;
    /* Taking the cache of a device that is still nearly full would only make it spill again. */
    size_t capacity_bytes = tm_reserved_bytes(device) + tm_spill_device_room(device);
    if (pages->count == 0 || tm_active_bytes(device) > capacity_bytes)
        return TM_OK;
    tm_status status = tm_make_room(device, wanted_bytes, error);
    size_t room_bytes = tm_spill_device_room(device);
    for (size_t index = 0; index < pages->count && status == TM_OK; index++) {
        if (pages->items[index]->size_bytes > room_bytes)
            continue;
        room_bytes -= pages->items[index]->size_bytes;
        status = bring_back_page(device, pages->items[index], error);
    }
    device->needs_cleanup |= status != TM_OK;
    return status;
}

tm_status
tm_allocator_bring_back(tm_allocator *self, tm_error *error)
{
    tm_status status = TM_OK;
    for (uint64_t left = self->open_devices; left != 0 && status == TM_OK; left &= left - 1) {
        tm_device *device = tm_device_lock(self, __builtin_ctzll(left), NULL);
        page_list pages = {0};
        /* Another device may have work queued on a live block, and we do not wait for those. */
        if (tm_spilled_bytes(device) > 0 && !tm_has_peers(device) && device->allows_moves &&
            device->scopes.count == 0 && !tm_is_capturing(device))
            status = bring_back(device, &pages, error);
        TM_VEC_FREE(&pages);
        tm_device_unlock(device);
    }
    return status;
}
