/* Handles a miss in a virtual arena: decides how much new memory the device may reserve, and
 * carries out the plan that placement.c makes. */
#include "alloc/internal.h"

enum {
    /* Saving less than 1/WORTHWHILE_SHARE of the reserved bytes is not worth extra page moves. */
    WORTHWHILE_SHARE = 1024,
    /* Nor is less than this share worth asking the other streams how far they have got. */
    WORTH_ASKING_SHARE = 128,
    /* Once other streams have this share idle, pages are likely to go back and forth. */
    TRAVEL_SHARE = 16,
    /* How often one request of a loop may need the driver before it is given new pages. */
    MAX_DRIVER_MISSES = 12,
    /* check_free_memory skips plans that create less than this. */
    MIN_CHECKED_BYTES = 256 << 20,
};

typedef struct {
    tm_device *device;
    tm_arena *arena;
    size_t size_bytes;
    tm_miss_history *history; /* of this miss in earlier iterations of a loop; may be NULL */
    tm_idle_pages idle_pages;
    tm_window window;
    bool was_blocked; /* a window was rejected because of an alias that must stay mapped */
    size_t allowance_bytes, new_bytes;
} miss;

/* How many bytes of new pages the miss may create even though it could move idle pages instead. */
static size_t
allowance(const miss *self)
{
    tm_device *device = self->device;
    if (self->arena->is_for_spills)
        return 0;
    size_t goal_bytes = tm_slack_goal_bytes(device, self->size_bytes);
    goal_bytes -= TM_MIN(goal_bytes, tm_reserved_bytes(device));
    return TM_MIN(tm_device_room(device), goal_bytes);
}

/* If temporary moves have not brought a loop to a steady state, it gets new pages. */
static bool
never_settles(const miss *self)
{
    return self->history != NULL && self->window.missing_bytes > 0 &&
           self->device->backend->remap == NULL &&
           ++self->history->driver_misses > MAX_DRIVER_MISSES;
}

tm_status
tm_arena_fresh_window(tm_device *device, tm_arena *arena, size_t size_bytes, tm_window *out,
                      tm_error *error)
{
    *out = tm_window_fresh(arena, size_bytes);
    if (out->first != NULL)
        return TM_OK;
    tm_block *gap;
    tm_status status = tm_arena_add_range(device, arena, size_bytes, &gap, error);
    *out = tm_window_fresh(arena, size_bytes);
    return status;
}

static tm_status
find_window(miss *self, tm_error *error)
{
    tm_device *device = self->device;
    tm_arena *arena = self->arena;
    const tm_miss_history *history = self->history;
    for (size_t index = 0; history != NULL && index < TM_COUNT_OF(history->addresses); index++)
        if (history->addresses[index] != 0 &&
            tm_window_revisit(device, arena, history->addresses[index], self->size_bytes,
                              &self->window))
            return TM_OK;
    tm_scan_idle_pages(device, arena, &self->idle_pages);
    self->window = tm_window_choose(device, arena, self->size_bytes, &self->was_blocked);
    if (self->was_blocked && self->window.missing_bytes > 0 && !tm_is_capturing(device) &&
        tm_aliases_poll(device, arena))
        self->window = tm_window_choose(device, arena, self->size_bytes, &self->was_blocked);
    return self->window.first != NULL
               ? TM_OK
               : tm_arena_fresh_window(device, arena, self->size_bytes, &self->window, error);
}

static bool
plan(miss *self, const tm_window *window)
{
    return tm_window_plan(self->device, window, &self->idle_pages, self->allowance_bytes,
                          &self->new_bytes);
}

/* Plans the chosen window, or a window at never-used addresses if that needs much less new memory.
 * The chosen window needs the fewest driver calls, but its gaps may be too small for the idle
 * pages. Pages of any size fit at fresh addresses, although every page must then be moved there.
 * False when host memory runs out. */
static bool
plan_least_growth(miss *self)
{
    if (!plan(self, &self->window))
        return false;
    size_t new_bytes = self->new_bytes;
    size_t worthwhile_bytes = tm_reserved_bytes(self->device) / WORTHWHILE_SHARE;
    if (new_bytes <= self->allowance_bytes + worthwhile_bytes)
        return true;
    tm_window fresh;
    if (tm_arena_fresh_window(self->device, self->arena, self->size_bytes, &fresh, NULL) != TM_OK)
        return true;
    if (!plan(self, &fresh))
        return false;
    if (self->new_bytes + worthwhile_bytes >= new_bytes)
        return plan(self, &self->window);
    self->window = fresh;
    return true;
}

static void
abandon_plan(tm_device *device)
{
    for (size_t index = 0; index < device->steps.count; index++) {
        const tm_step *step = &device->steps.items[index];
        if (step->source != NULL)
            tm_blocks_put_back(device, step->source);
        if (step->page != NULL && step->page->home == NULL)
            tm_page_discard(device, step->page, NULL);
    }
}

/* Fails early if a large plan cannot fit. Pages are created one by one, so such a plan would
 * otherwise take all the memory that other processes have left before it failed. Some drivers can
 * allocate more than they report as free, so before failing we try to create one page of the whole
 * size. */
static tm_status
check_free_memory(const miss *self, tm_error *error)
{
    tm_device *device = self->device;
    size_t free_bytes;
    if (self->new_bytes < MIN_CHECKED_BYTES ||
        device->backend->free_bytes(device->backend, device->index, &free_bytes, NULL) != TM_OK ||
        self->new_bytes <= free_bytes)
        return TM_OK;
    tm_page *page;
    tm_status status = tm_page_create(device, self->new_bytes, false, &page, error);
    return status == TM_OK ? tm_page_discard(device, page, error) : status;
}

/* Every page is created before any is mapped, so a lack of memory changes nothing. */
static tm_status
create_pages(const miss *self, tm_error *error)
{
    tm_device *device = self->device;
    tm_step *steps = device->steps.items, *end = steps + device->steps.count;
    tm_status status = self->arena->is_for_spills ? tm_spill_create_pages(device, error)
                                                  : check_free_memory(self, error);
    for (tm_step *step = steps; step < end && status == TM_OK; step++)
        if (step->page == NULL)
            status = tm_page_create(device, step->size_bytes, false, &step->page, error);
    return status;
}

/* The free block that holds an idle page. */
static tm_block *
find_source(const tm_page *page)
{
    return tm_blocks_seek(page->anchor != NULL ? page->anchor : page->home->range->first,
                          page->home->address);
}

/* Sets aside the free memory that the plan counts on: the window's, and the pages that will move.
 */
static bool
set_aside(miss *self)
{
    tm_device *device = self->device;
    tm_window *window = &self->window;
    if (!tm_blocks_reserve(device, 2 * device->steps.count + 4))
        return false;
    for (tm_block *block = window->first; block != NULL && block->address < window->end;
         block = block->after) {
        if (block->state != TM_FREE)
            continue;
        uintptr_t address = TM_MAX(block->address, window->address);
        block = tm_blocks_set_aside(device, block, address,
                                    TM_MIN(tm_block_end(block), window->end) - address);
        if (address == window->address)
            window->first = block;
    }
    tm_block *next = NULL; /* Pages are mostly taken in order of address. */
    for (size_t index = 0; index < device->steps.count; index++) {
        tm_step *step = &device->steps.items[index];
        if (step->page == NULL)
            continue;
        uintptr_t address = step->page->home->address;
        if (next == NULL || !tm_block_contains(next, address, step->size_bytes))
            next = find_source(step->page);
        step->source = tm_blocks_set_aside(device, next, address, step->size_bytes);
        next = step->source->after;
    }
    return true;
}

static void
put_back_window(tm_device *device, tm_window *window)
{
    for (tm_block *block = window->first; block != NULL && block->address < window->end;
         block = block->after) {
        if (block->state != TM_SET_ASIDE)
            continue;
        bool is_first = block == window->first;
        block = tm_blocks_put_back(device, block);
        if (is_first)
            window->first = block;
    }
}

/* Makes all of the plan's driver calls, while other threads go on allocating and freeing. Each page
 * gets an alias at its new address, which changes no block. *mapped_count is how many did. */
static tm_status
map_unlocked(miss *self, size_t *mapped_count, tm_error *error)
{
    tm_device *device = self->device;
    *mapped_count = 0;
    if (!set_aside(self))
        return tm_fail_no_memory(error);
    tm_range *range = self->window.first->range;
    int64_t moves = 0;
    device->is_mapping = true;
    tm_lock_release(&device->lock);
    tm_status status = create_pages(self, error);
    while (status == TM_OK && *mapped_count < device->steps.count) {
        tm_step *step = &device->steps.items[*mapped_count];
        if (step->alias == NULL && (status = tm_page_map(device, range, step, error)) == TM_OK)
            moves += step->source != NULL;
        *mapped_count += status == TM_OK;
    }
    tm_lock_acquire(&device->lock);
    device->is_mapping = false;
    device->stats.page_moves += moves;
    put_back_window(device, &self->window);
    return status;
}

static tm_status
place_page(tm_device *device, tm_step *step, tm_block **block, tm_error *error)
{
    tm_page *page = step->page;
    tm_mapping *old_home = page->home;
    *block = tm_blocks_seek(*block, step->address);
    tm_block *source = step->source != NULL ? tm_blocks_put_back(device, step->source)
                       : old_home != NULL   ? find_source(page)
                                            : NULL;
    step->source = NULL;
    tm_loop_cancel_return(device, page);
    tm_status status = tm_page_place(device, step, source, block, error);
    if (status == TM_OK && old_home != NULL)
        tm_loop_schedule_return(device, page, old_home);
    return status;
}

static tm_status
carry_out(miss *self, tm_block **hole, tm_error *error)
{
    tm_device *device = self->device;
    size_t count = device->steps.count;
    /* A backend without aliases maps each page as it is placed. Its calls are quick. */
    bool unlocks = self->window.missing_bytes > 0 && device->backend->remap == NULL;
    tm_status status = unlocks ? map_unlocked(self, &count, error) : create_pages(self, error);
    tm_status placing = unlocks ? TM_OK : status;
    *hole = self->window.first;
    for (size_t index = 0; index < count && placing == TM_OK; index++)
        placing = place_page(device, &device->steps.items[index], hole, error);
    if (status == TM_OK && placing == TM_OK)
        return TM_OK;
    abandon_plan(device);
    return placing != TM_OK ? placing : status;
}

static size_t
room_for(const tm_device *device, const tm_arena *arena)
{
    return tm_device_room(device) + (arena->is_for_spills ? tm_spill_room(device) : 0);
}

static tm_status
plan_and_carry_out(miss *self, tm_block **hole, tm_error *error)
{
    if (!plan_least_growth(self))
        return tm_fail_no_memory(error);
    return self->new_bytes <= room_for(self->device, self->arena) ? carry_out(self, hole, error)
                                                                  : TM_OUT_OF_MEMORY;
}

/* Finds the window again, after making the most of other streams' idle pages. */
static tm_status
prepare_to_borrow(miss *self, tm_error *error)
{
    tm_device *device = self->device;
    size_t reserved_bytes = tm_reserved_bytes(device);
    tm_status status = TM_OK;
    device->lending.pages_travel |= self->idle_pages.foreign_bytes > reserved_bytes / TRAVEL_SHARE;
    if (self->idle_pages.withheld_bytes > reserved_bytes / WORTH_ASKING_SHARE) {
        tm_lending_update(device, self->arena, self->idle_pages.oldest_withheld);
        status = find_window(self, error);
    }
    size_t lacking_bytes = self->window.missing_bytes;
    lacking_bytes -= TM_MIN(lacking_bytes, self->allowance_bytes + self->idle_pages.own_bytes);
    if (status != TM_OK || lacking_bytes == 0 || tm_lending_page_bytes(device) == 0)
        return status;
    size_t released_bytes = tm_release_small_foreign_pages(device, self->arena, lacking_bytes);
    self->allowance_bytes += released_bytes;
    return released_bytes != 0 ? find_window(self, error) : TM_OK;
}

tm_status
tm_grow(tm_device *device, tm_arena *arena, size_t size_bytes, tm_block **hole, uintptr_t *address,
        tm_error *error)
{
    TM_ASSERT(tm_lock_is_held(&device->lock));
    TM_ASSERT(device->is_open && !arena->is_plain);
    if (size_bytes > room_for(device, arena) + tm_reserved_bytes(device) + tm_spilled_bytes(device))
        return TM_OUT_OF_MEMORY;
    miss self = {.device = device, .arena = arena, .size_bytes = size_bytes};
    device->is_in_loop = false;
    if (!arena->is_for_spills) /* Its pages are released too soon for a loop to settle. */
        self.history = tm_loop_note_miss(device, arena, size_bytes);
    tm_block *gap;
    tm_status status =
        arena->ranges == NULL ? tm_arena_add_range(device, arena, size_bytes, &gap, error) : TM_OK;
    if (status == TM_OK)
        status = find_window(&self, error);
    if (status != TM_OK)
        return status;
    int64_t moves = device->stats.page_moves;
    self.allowance_bytes = allowance(&self);
    if (self.idle_pages.foreign_bytes != 0 && self.window.missing_bytes > self.allowance_bytes &&
        (status = prepare_to_borrow(&self, error)) != TM_OK)
        return status;
    if (never_settles(&self))
        self.allowance_bytes = tm_device_room(device);
    status = plan_and_carry_out(&self, hole, error);
    /* Other processes share the device, so it may have less free memory than we assumed. Try again,
     * with idle pages wherever possible. */
    if (status == TM_OUT_OF_MEMORY && self.allowance_bytes > 0) {
        self.allowance_bytes = 0;
        status = find_window(&self, error);
        if (status == TM_OK)
            status = plan_and_carry_out(&self, hole, error);
    }
    if (status != TM_OK) {
        device->needs_cleanup = true;
        return status;
    }
    if (self.window.missing_bytes > 0) {
        device->stats.num_device_alloc++;
        tm_slack_count_moves(device, (size_t)(device->stats.page_moves - moves));
        if (device->stats.page_moves != moves || self.was_blocked)
            tm_aliases_start_ageing(device, arena);
    }
    if (self.history != NULL)
        tm_miss_add_address(self.history, self.window.address);
    *address = self.window.address;
    return TM_OK;
}
