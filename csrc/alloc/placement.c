/* The policy for a miss: where the block goes, and which pages go under it. Nothing here calls the
 * backend or changes more than scratch fields. */
#include "alloc/internal.h"

static size_t
granules_in(const tm_device *device, size_t size_bytes)
{
    return size_bytes >> __builtin_ctzll(device->facts.granule_bytes);
}

static bool
is_vacant(const tm_block *block)
{
    return block != NULL && block->state >= TM_FREE;
}

/* Pages of a private pool never move, because a graph's replays write to the pool's free blocks. */
static bool
can_move_now(const tm_device *device, const tm_arena *arena)
{
    return device->allows_moves && !tm_is_private(arena->pool) && !tm_is_capturing(device);
}

static void
mark_idle(const tm_device *device, tm_page *page, tm_block **anchor)
{
    while (is_vacant(*anchor))
        *anchor = (*anchor)->before;
    page->idle_in_scan = device->scan_number;
    page->anchor = *anchor;
}

static void
scan_block(tm_device *device, const tm_arena *taker, tm_block *block, tm_idle_pages *idle_pages,
           tm_page **last)
{
    tm_block *anchor = block;
    for (tm_page *page = tm_page_first_idle(device, block, block->address); page != NULL;
         page = tm_page_first_idle(device, block, tm_mapping_end(page->home))) {
        if (page->is_pinned)
            continue;
        bool is_own = block->arena->stream == taker->stream;
        *(is_own ? &idle_pages->own_bytes : &idle_pages->foreign_bytes) += page->size_bytes;
        if (!tm_lending_allows(device, taker, page)) {
            idle_pages->withheld_bytes += page->size_bytes;
            idle_pages->oldest_withheld =
                TM_MIN(idle_pages->oldest_withheld, tm_lending_freed_at(device, page));
            continue;
        }
        mark_idle(device, page, &anchor);
        size_t size = granules_in(device, page->size_bytes);
        page->next_idle = NULL;
        *(idle_pages->by_granules[size] != NULL ? &last[size]->next_idle
                                                : &idle_pages->by_granules[size]) = page;
        last[size] = page;
    }
}

void
tm_scan_idle_pages(tm_device *device, const tm_arena *arena, tm_idle_pages *out)
{
    *out = (tm_idle_pages){.oldest_withheld = UINT64_MAX};
    device->scan_number++;
    if (!can_move_now(device, arena))
        return;
    /* Small free blocks come first, which leaves the large ones whole for later requests. */
    tm_page *last[TM_COUNT_OF(out->by_granules)] = {0};
    unsigned first_bin = tm_bin_of(device->facts.granule_bytes);
    bool may_borrow = arena->timeline != NULL && !arena->is_for_spills;
    for (int borrows = 0; borrows <= may_borrow; borrows++) {
        for (const tm_arena *source = arena->pool->arenas; source != NULL; source = source->next) {
            if ((source->stream != arena->stream) != borrows || source->is_plain ||
                source->is_for_spills != arena->is_for_spills ||
                (borrows && source->timeline == NULL))
                continue;
            for (tm_block *block = tm_bins_first_from(&source->bins, first_bin); block != NULL;
                 block = tm_bins_next(&source->bins, block))
                scan_block(device, arena, block, out, last);
        }
    }
}

static bool
is_available(const tm_device *device, const tm_page *page, const tm_window *window)
{
    return page != NULL && page->idle_in_scan == device->scan_number &&
           page->claimed_by_plan != device->plan_number &&
           (page->home->address >= window->end || tm_mapping_end(page->home) <= window->address);
}

/* Whether the alias must stay mapped. Besides aliases that work may still use, that covers three
 * cases. During a capture every alias stays, because an unmap can wait for the device. A request in
 * a loop leaves the loop's aliases alone, although other requests may unmap them. And an alias
 * stays while its page is scheduled to return to it. */
static bool
must_stay(const tm_device *device, const tm_mapping *alias)
{
    return tm_alias_may_be_in_use(alias) || tm_is_capturing(device) ||
           (alias->kept_for_loop == device->loop_number && device->is_in_loop) ||
           (alias->page != NULL && alias->page->return_to == alias);
}

/* Starts a new plan, and claims for it each idle page that can move back to an alias in the window.
 * Sets window->missing_bytes, but stops counting once that exceeds `max_missing_bytes`. False if
 * the window overlaps an alias that must stay mapped. */
static bool
claim_aliases(tm_device *device, tm_window *window, size_t max_missing_bytes)
{
    device->plan_number++;
    window->missing_bytes = 0;
    for (const tm_block *gap = window->first;
         gap != NULL && gap->address < window->end && window->missing_bytes <= max_missing_bytes;
         gap = gap->after) {
        if (gap->state != TM_GAP)
            continue;
        uintptr_t address = TM_MAX(gap->address, window->address);
        uintptr_t end = TM_MIN(tm_block_end(gap), window->end);
        window->missing_bytes += end - address;
        for (tm_mapping *alias; (alias = tm_mapping_first(device, gap->range, address, end));) {
            if (alias->address >= address && is_available(device, alias->page, window)) {
                alias->page->claimed_by_plan = device->plan_number;
                alias->claimed_by_plan = device->plan_number;
                window->missing_bytes -= TM_MIN(tm_mapping_end(alias), end) - alias->address;
            } else if (must_stay(device, alias)) {
                return false;
            }
            address = tm_mapping_end(alias);
        }
    }
    return true;
}

/* False unless all the window's addresses are in free blocks or gaps. */
static bool
init_window(tm_window *window, tm_block *first, uintptr_t address, size_t size_bytes)
{
    *window = (tm_window){.first = first, .address = address, .end = address + size_bytes};
    const tm_block *last = first;
    while (is_vacant(last) && tm_block_end(last) < window->end)
        last = last->after;
    return is_vacant(last);
}

/* The free block just before the gap, or the gap itself if there is none. */
static tm_block *
vacant_start(tm_block *gap)
{
    return is_vacant(gap->before) ? gap->before : gap;
}

static bool
holds(const tm_block *block, const tm_mapping *home)
{
    return block != NULL && block->address <= home->address &&
           tm_mapping_end(home) <= tm_block_end(block);
}

/* Scans only the pages that have aliases in the window. A loop in its steady state does this on
 * every miss, so it avoids the cost of a full scan. */
static void
scan_aliased_pages(tm_device *device, const tm_window *window)
{
    const tm_range *range = window->first->range;
    tm_block *block = NULL, *anchor = NULL;
    device->scan_number++;
    for (const tm_mapping *alias = tm_mapping_first(device, range, window->address, window->end);
         alias != NULL;
         alias = tm_mapping_first(device, range, tm_mapping_end(alias), window->end)) {
        tm_page *page = alias->page;
        if (page == NULL || page->home == alias || page->is_pinned ||
            !tm_lending_allows(device, range->arena, page))
            continue;
        const tm_arena *arena = page->home->range->arena;
        if (!holds(block, page->home)) {
            block = tm_bins_first_from(&arena->bins, tm_bin_of(page->size_bytes));
            while (block != NULL && !holds(block, page->home))
                block = tm_bins_next(&arena->bins, block);
            anchor = block;
        }
        if (block != NULL)
            mark_idle(device, page, &anchor);
    }
}

bool
tm_window_revisit(tm_device *device, const tm_arena *arena, uintptr_t address, size_t size_bytes,
                  tm_window *out)
{
    tm_block *gap = arena->gaps;
    while (gap != NULL && (address >= tm_block_end(gap) || address < vacant_start(gap)->address))
        gap = gap->next;
    if (gap == NULL || !can_move_now(device, arena) ||
        !init_window(out, tm_blocks_seek(gap, address), address, size_bytes))
        return false;
    scan_aliased_pages(device, out);
    return claim_aliases(device, out, 0) && out->missing_bytes == 0;
}

static bool
precedes(const tm_window *a, const tm_window *b)
{
    return b->first == NULL ||
           tm_place_precedes(a->first->range, a->address, b->first->range, b->address);
}

tm_window
tm_window_fresh(const tm_arena *arena, size_t size_bytes)
{
    tm_window best = {.missing_bytes = SIZE_MAX};
    for (tm_block *gap = arena->gaps; gap != NULL; gap = gap->next) {
        tm_window window;
        if (gap->after == NULL && init_window(&window, gap, gap->range->untouched, size_bytes) &&
            precedes(&window, &best)) {
            best = window;
            best.missing_bytes = size_bytes;
        }
    }
    return best;
}

tm_window
tm_window_choose(tm_device *device, const tm_arena *arena, size_t size_bytes, bool *was_blocked)
{
    tm_window best = tm_window_fresh(arena, size_bytes);
    for (tm_block *gap = arena->gaps; gap != NULL; gap = gap->next) {
        tm_window window;
        if (!init_window(&window, vacant_start(gap), vacant_start(gap)->address, size_bytes))
            continue;
        if (!claim_aliases(device, &window, best.missing_bytes))
            *was_blocked = true;
        else if (window.missing_bytes < best.missing_bytes ||
                 (window.missing_bytes == best.missing_bytes && precedes(&window, &best)))
            best = window;
    }
    return best;
}

/* ---- Pages for a window ---- */

/* These bound the size of a new page, as the number of such pages that would fill the arena. The
 * largest size divides it into MIN_LARGE_PAGES, plus PAGES_PER_BLOCK for each active large block,
 * up to MAX_LARGE_PAGES. The smallest size divides it into MAX_SMALL_PAGES. */
enum {
    MIN_LARGE_PAGES = 128,
    PAGES_PER_BLOCK = 16,
    MAX_LARGE_PAGES = 768,
    MAX_SMALL_PAGES = 2048,
};

/* Sizes are in granules here. */
typedef struct {
    tm_device *device;
    const tm_window *window;
    tm_idle_pages idle_pages;
    size_t allowance, room, created;
    size_t min_page_size, max_page_size; /* of a new page */
} planner;

static tm_page *
peek_idle(planner *self, size_t size)
{
    tm_page **list = &self->idle_pages.by_granules[size];
    while (*list != NULL && !is_available(self->device, *list, self->window))
        *list = (*list)->next_idle;
    return *list;
}

/* Claims the largest idle page of at most `wanted` granules or, failing that, the smallest that
 * fits in `space`. NULL if there is neither. */
static tm_page *
take_idle(planner *self, size_t wanted, size_t space)
{
    tm_page *page = NULL;
    wanted = TM_MIN(wanted, space);
    for (size_t size = wanted; page == NULL && size > 0; size--)
        page = peek_idle(self, size);
    for (size_t size = wanted + 1; page == NULL && size <= space; size++)
        page = peek_idle(self, size);
    if (page != NULL)
        page->claimed_by_plan = self->device->plan_number;
    return page;
}

/* Chooses a page, new or idle, for the start of the `needed` granules. The page may be larger than
 * needed, up to `space`. */
static tm_step
choose_page(planner *self, size_t needed, size_t space)
{
    const tm_device *device = self->device;
    bool is_small = self->window->first->arena->size_class == TM_POOL_SMALL;
    space = is_small ? 1 : TM_MIN(space, TM_MAX_PAGE_GRANULES);
    /* Divide the need into equal pages that end where the block ends, so that freeing the block
     * leaves no page partly in use. */
    size_t page_count = (needed + self->max_page_size - 1) / self->max_page_size;
    size_t size = (needed + page_count - 1) / page_count;
    if (self->created + self->min_page_size <= self->room && !device->is_retrying)
        size = TM_MAX(size, self->min_page_size);
    size = TM_MIN(size, space);
    tm_page *page = self->created + size > self->allowance ? take_idle(self, needed, space) : NULL;
    if (page != NULL)
        return (tm_step){.page = page, .size_bytes = page->size_bytes};
    self->created += size;
    return (tm_step){.size_bytes = size * device->facts.granule_bytes};
}

/* The first alias from `address` on that a new page must not cover, or NULL. */
static tm_mapping *
next_obstacle(const tm_device *device, const tm_block *gap, uintptr_t address)
{
    uintptr_t end = address + device->facts.granule_bytes * TM_MAX_PAGE_GRANULES;
    end = TM_MIN(end, tm_block_end(gap));
    for (tm_mapping *alias; (alias = tm_mapping_first(device, gap->range, address, end));) {
        if (alias->claimed_by_plan == device->plan_number || must_stay(device, alias))
            return alias;
        address = tm_mapping_end(alias);
    }
    return NULL;
}

static bool
fill_gap(planner *self, const tm_block *gap)
{
    tm_device *device = self->device;
    uintptr_t end = tm_round_up(self->window->end, device->facts.granule_bytes);
    end = TM_MIN(end, tm_block_end(gap));
    for (uintptr_t address = TM_MAX(gap->address, self->window->address); address < end;) {
        tm_mapping *obstacle = next_obstacle(device, gap, address);
        uintptr_t bound = obstacle != NULL ? obstacle->address : tm_block_end(gap);
        tm_step step = obstacle != NULL && bound == address
                           ? (tm_step){0, obstacle->size_bytes, obstacle->page, obstacle, NULL}
                           : choose_page(self, granules_in(device, TM_MIN(end, bound) - address),
                                         granules_in(device, bound - address));
        step.address = address;
        address += step.size_bytes;
        if (!TM_VEC_PUSH(&device->steps, step))
            return false;
    }
    return true;
}

/* Sets the bounds on the size of new pages. A driver call takes the same time for a page of any
 * size, which favours large pages. But about half a page at each end of a free block is shared with
 * a neighbour and cannot move, which favours small ones. So a page is a fixed share of its arena,
 * which keeps that waste near 1% at every scale. An arena with few blocks has few such ends, and
 * can afford larger pages. */
static void
size_new_pages(planner *self)
{
    const tm_device *device = self->device;
    const tm_arena *arena = self->window->first->arena;
    size_t arena_size = granules_in(device, arena->reserved_bytes + self->window->missing_bytes);
    /* Waste matters only relative to the peak, so scale by that. A job that empties the cache in
     * every step then does not start again from the smallest pages. */
    size_t peak =
        granules_in(device, (size_t)device->stats.torch.reserved_bytes.pools[TM_POOL_ALL].peak);
    size_t scale = tm_is_private(arena->pool) ? arena_size : TM_MAX(arena_size, peak);
    size_t block_count = (size_t)device->usage[1].active.count;
    size_t page_count = TM_MIN(MIN_LARGE_PAGES + PAGES_PER_BLOCK * block_count, MAX_LARGE_PAGES);
    self->max_page_size = TM_MAX(1, TM_MIN(scale / page_count, TM_MAX_PAGE_GRANULES));
    self->max_page_size =
        TM_MAX(self->max_page_size, granules_in(device, tm_lending_page_bytes(device)));
    self->min_page_size = TM_MAX(1, TM_MIN(arena_size / MAX_SMALL_PAGES, TM_MAX_PAGE_GRANULES));
}

bool
tm_window_plan(tm_device *device, const tm_window *window, const tm_idle_pages *idle_pages,
               size_t allowance_bytes, size_t *new_bytes)
{
    tm_window claimed = *window;
    claim_aliases(device, &claimed, SIZE_MAX);
    planner self = {
        .device = device,
        .window = window,
        .idle_pages = *idle_pages,
        .allowance = granules_in(device, allowance_bytes),
        .room = granules_in(device, tm_device_room(device)),
    };
    size_new_pages(&self);
    device->steps.count = 0;
    for (const tm_block *block = window->first; block != NULL && block->address < window->end;
         block = block->after)
        if (block->state == TM_GAP && !fill_gap(&self, block))
            return false;
    *new_bytes = self.created * device->facts.granule_bytes;
    return true;
}
