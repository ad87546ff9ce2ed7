/* Creating, mapping, moving and releasing pages, and undoing those steps when the backend fails. */
#include "alloc/internal.h"

tm_mapping *
tm_mapping_first(const tm_device *device, const tm_range *range, uintptr_t address, uintptr_t end)
{
    size_t granule_bytes = device->facts.granule_bytes;
    end = TM_MIN(end, range->untouched);
    if (address >= end)
        return NULL;
    tm_mapping **granule = tm_granule_at(device, range, address);
    for (address &= ~(granule_bytes - 1); address < end; address += granule_bytes, granule++)
        if (*granule != NULL)
            return *granule;
    return NULL;
}

tm_page *
tm_page_first_idle(const tm_device *device, const tm_block *block, uintptr_t address)
{
    while (address + device->facts.granule_bytes <= tm_block_end(block)) {
        const tm_mapping *home = *tm_granule_at(device, block->range, address);
        if (home->address >= address)
            return tm_mapping_end(home) <= tm_block_end(block) ? home->page : NULL;
        address = tm_mapping_end(home);
    }
    return NULL;
}

static void
set_granules(const tm_device *device, const tm_mapping *mapping, tm_mapping *value)
{
    tm_mapping **granules = tm_granule_at(device, mapping->range, mapping->address);
    for (size_t index = 0; index < mapping->size_bytes / device->facts.granule_bytes; index++)
        granules[index] = value;
}

static void
enter_mapping(const tm_device *device, tm_mapping *mapping)
{
    TM_ASSERT(tm_mapping_first(device, mapping->range, mapping->address, tm_mapping_end(mapping)) ==
              NULL);
    set_granules(device, mapping, mapping);
    mapping->range->untouched = TM_MAX(mapping->range->untouched, tm_mapping_end(mapping));
    if (mapping->page != NULL) {
        mapping->next = mapping->page->mappings;
        mapping->page->mappings = mapping;
    }
}

static void
delete_mapping(tm_device *device, tm_mapping *mapping)
{
    set_granules(device, mapping, NULL);
    if (mapping->page != NULL) {
        if (mapping->page->return_to == mapping)
            tm_loop_cancel_return(device, mapping->page);
        tm_mapping **link = &mapping->page->mappings;
        while (*link != mapping)
            link = &(*link)->next;
        *link = mapping->next;
    }
    free(mapping);
}

tm_status
tm_alias_unmap(tm_device *device, tm_mapping *alias, tm_error *error)
{
    TM_ASSERT(alias->page == NULL || alias->page->home != alias);
    TM_ASSERT(!tm_alias_may_be_in_use(alias) && !tm_is_capturing(device));
    tm_status status = TM_DRIVER(device, unmap, alias->address, alias->size_bytes, error);
    if (status == TM_OK)
        delete_mapping(device, alias);
    return status;
}

tm_status
tm_page_create(tm_device *device, size_t size_bytes, bool is_on_host, tm_page **out,
               tm_error *error)
{
    tm_page *page = calloc(1, sizeof *page);
    if (page == NULL)
        return tm_fail_no_memory(error);
    tm_status status = is_on_host
                           ? TM_DRIVER(device, create_on_host, size_bytes, &page->handle, error)
                           : TM_DRIVER(device, create, size_bytes, &page->handle, error);
    if (status != TM_OK) {
        free(page);
        return status;
    }
    page->size_bytes = size_bytes;
    page->is_on_host = is_on_host;
    page->serial = ++device->page_serial;
    *out = page;
    return TM_OK;
}

tm_status
tm_page_discard(tm_device *device, tm_page *page, tm_error *error)
{
    /* The driver keeps a released page until a flush has unmapped it. */
    for (tm_mapping *mapping = page->mappings; mapping != NULL; mapping = mapping->next)
        mapping->page = NULL;
    page->mappings = NULL;
    tm_status status = TM_DRIVER(device, release, page->handle, page->size_bytes, error);
    if (status == TM_OK) {
        free(page);
    } else {
        page->next_unreleased = device->unreleased;
        device->unreleased = page;
    }
    return status;
}

/* Takes ownership of `mapping`, even on failure. */
static tm_status
map_and_grant(tm_device *device, tm_mapping *mapping, tm_error *error)
{
    uintptr_t address = mapping->address;
    size_t size_bytes = mapping->size_bytes;
    const tm_page *page = mapping->page;
    bool remaps = page->home != NULL && device->backend->remap != NULL;
    tm_status status =
        remaps ? TM_DRIVER(device, remap, page->home->address, address, size_bytes, error)
               : TM_DRIVER(device, map, address, size_bytes, page->handle, error);
    if (status == TM_OK && !remaps) {
        status = TM_DRIVER(device, grant, address, size_bytes, device->accessors, error);
        if (status != TM_OK && device->accessors != device->required_accessors) {
            device->accessors = device->required_accessors;
            status = TM_DRIVER(device, grant, address, size_bytes, device->accessors, error);
        }
        /* Undo the mapping. No work has used the address, so there is nothing to wait for. If that
         * fails too, record it with no page, to be unmapped later. */
        if (status != TM_OK && TM_DRIVER(device, unmap, address, size_bytes, NULL) != TM_OK) {
            mapping->page = NULL;
            enter_mapping(device, mapping);
            return status;
        }
    }
    if (status == TM_OK)
        enter_mapping(device, mapping);
    else
        free(mapping);
    return status;
}

tm_status
tm_page_map(tm_device *device, tm_range *range, tm_step *step, tm_error *error)
{
    uintptr_t end = step->address + step->size_bytes;
    for (tm_mapping *alias; (alias = tm_mapping_first(device, range, step->address, end));) {
        tm_status status = tm_alias_unmap(device, alias, error);
        if (status != TM_OK)
            return status;
    }
    tm_mapping *mapping = malloc(sizeof *mapping);
    if (mapping == NULL)
        return tm_fail_no_memory(error);
    *mapping = (tm_mapping){.address = step->address,
                            .size_bytes = step->size_bytes,
                            .range = range,
                            .page = step->page};
    tm_status status = map_and_grant(device, mapping, error);
    if (status == TM_OK)
        step->alias = mapping;
    return status;
}

tm_block *
tm_page_vacate(tm_device *device, tm_page *page, tm_block *block)
{
    TM_ASSERT(block->state == TM_FREE &&
              tm_block_contains(block, page->home->address, page->size_bytes));
    tm_mapping *home = page->home;
    page->home = NULL;
    home->generation = block->arena->generations.current;
    block = tm_blocks_convert(device, block, home->address, home->size_bytes);
    tm_device_account(device, block->arena, TM_ALLOC_EVENT_SEGMENT_UNMAP, home->address,
                      home->size_bytes, page->is_on_host);
    return block;
}

tm_status
tm_page_place(tm_device *device, const tm_step *step, tm_block *source, tm_block **block,
              tm_error *error)
{
    if (!tm_blocks_reserve(device, 4))
        return tm_fail_no_memory(error);
    tm_page *page = step->page;
    tm_range *range = (*block)->range;
    tm_mapping *mapping = step->alias;
    TM_ASSERT((*block)->state == TM_GAP && step->size_bytes == page->size_bytes);
    TM_ASSERT(mapping == NULL || (mapping->page == page && mapping->address == step->address));
    TM_ASSERT((source != NULL) == (page->home != NULL));
    if (mapping == NULL) {
        tm_step mapped = *step;
        tm_status status = tm_page_map(device, range, &mapped, error);
        if (status != TM_OK)
            return status;
        mapping = mapped.alias;
        device->stats.page_moves += source != NULL;
    }
    if (source != NULL) {
        TM_ASSERT(source->arena->pool == range->arena->pool && !tm_is_private(range->arena->pool));
        TM_ASSERT(!page->is_pinned && device->allows_moves && !tm_is_capturing(device));
        bool is_adjacent = source->before == *block || source->after == *block;
        tm_mapping *old_home = page->home;
        tm_block *gap = tm_page_vacate(device, page, source);
        if (is_adjacent)
            *block = tm_blocks_seek(gap, step->address);
        if (device->backend->remap != NULL)
            delete_mapping(device, old_home);
    }
    page->home = mapping;
    range->arena->freed_at = device->clock;
    *block = tm_blocks_convert(device, *block, step->address, step->size_bytes);
    tm_device_account(device, range->arena, TM_ALLOC_EVENT_SEGMENT_MAP, step->address,
                      step->size_bytes, page->is_on_host);
    return TM_OK;
}

tm_status
tm_page_release(tm_device *device, tm_page *page, tm_block **block, tm_error *error)
{
    TM_ASSERT((*block)->arena->pool->uses == 0 && !tm_is_capturing(device));
    if (!tm_blocks_reserve(device, 2))
        return tm_fail_no_memory(error);
    tm_mapping *home = page->home;
    TM_ASSERT(page->mappings == home && home->next == NULL);
    tm_status status = TM_DRIVER(device, unmap, home->address, home->size_bytes, error);
    if (status != TM_OK)
        return status;
    *block = tm_page_vacate(device, page, *block);
    delete_mapping(device, home);
    return tm_page_discard(device, page, error);
}

static bool
list_pages(const tm_device *device, const tm_block *block, tm_page_list *pages)
{
    const tm_range *range = block->range;
    if (block->arena->is_plain)
        return TM_VEC_PUSH(
            pages, (tm_page_info){.address = range->address, .size_bytes = range->size_bytes});
    for (uintptr_t address = block->address; address < tm_block_end(block);) {
        const tm_mapping *home = *tm_granule_at(device, range, address);
        if (!TM_VEC_PUSH(pages, (tm_page_info){home->address, home->size_bytes, home->page->handle,
                                               home->page->serial}))
            return false;
        address = tm_mapping_end(home);
    }
    return true;
}

void
tm_pages_pin(const tm_device *device, const tm_block *block)
{
    TM_ASSERT(tm_lock_is_held(&device->lock));
    TM_ASSERT(block->state == TM_ALLOCATED || block->state == TM_PENDING);
    if (block->arena->is_plain)
        return;
    for (uintptr_t address = block->address; address < tm_block_end(block);) {
        const tm_mapping *home = *tm_granule_at(device, block->range, address);
        home->page->is_pinned = true;
        address = tm_mapping_end(home);
    }
}

static bool
has_host_pages(const tm_device *device, const tm_block *block)
{
    for (uintptr_t address = block->address;
         block->arena->is_for_spills && address < tm_block_end(block);) {
        const tm_mapping *home = *tm_granule_at(device, block->range, address);
        if (home->page->is_on_host)
            return true;
        address = tm_mapping_end(home);
    }
    return false;
}

tm_status
tm_allocator_pin(tm_allocator *self, uintptr_t address, tm_page_list *pages, tm_error *error)
{
    tm_device *device;
    const tm_block *block = tm_lock_block(self, address, &device);
    if (block == NULL)
        return tm_fail(error, TM_INVALID_ARGUMENT, "no live block holds the address %#zx", address);
    if (has_host_pages(device, block)) {
        tm_device_unlock(device);
        return tm_fail(error, TM_UNSUPPORTED, "it has spilled to host memory");
    }
    tm_pages_pin(device, block);
    bool is_listed = pages == NULL || list_pages(device, block, pages);
    tm_device_unlock(device);
    return is_listed ? TM_OK : tm_fail_no_memory(error);
}
