#include "trace/summary.h"

#include "trace/fates.h"

enum {
    KEPT_FAILURES = 64,
    FAILURE_SLOT = TM_DEVICE_SLOTS, /* of `followed`, after each device's peak */
};

/* Tracks which blocks were live at a moment, such as a peak. They are the blocks with serial
 * numbers up to `serial` that either are still live, or were freed after the moment. `moment.alive`
 * collects the freed ones. */
typedef struct {
    tm_moment moment;
    uint64_t serial, allocation_count;
} followed_moment;

struct tm_summary_pass {
    tm_summary summary; /* with no moments */
    tm_playback playback;
    size_t dropped_count; /* of the list that is being read */
    followed_moment followed[TM_DEVICE_SLOTS + 1];
    followed_moment *described; /* the moment of the latest TM_DETAIL_EARLIER_MOMENT */
    tm_category_peak *recent;   /* by device slot; NULL until a state is first taken */
};

static void
note_if_activation(tm_device_summary *device, const tm_allocation *block)
{
    if (block->category == TM_CATEGORY_ACTIVATION)
        device->largest_activation_bytes =
            TM_MAX(device->largest_activation_bytes, block->size_bytes);
}

static void
note_allocation(tm_summary_pass *pass, const tm_event *event)
{
    const tm_allocation *allocation = &event->allocation->allocation;
    tm_device_summary *device = &pass->summary.devices[event->device + 1];
    if (allocation->is_existing) {
        device->start_bytes += allocation->size_bytes;
    } else {
        device->allocation_count++;
        device->held_allocation_count++;
    }
    pass->summary.module_uses.items[allocation->module] |= TM_MODULE_OWNS_MEMORY;
    note_if_activation(device, allocation);

    const tm_device_levels *levels = &pass->playback.devices[event->device + 1];
    if (TM_LIKELY(levels->live_bytes <= device->held_peak_bytes))
        return;
    device->held_peak_bytes = levels->live_bytes;
    device->held_peak_event = event->number;
    if (levels->live_bytes <= device->peak_bytes)
        return;
    device->peak_bytes = levels->live_bytes;
    device->peak_event = event->number;
    followed_moment *peak = &pass->followed[event->device + 1];
    peak->serial = pass->playback.serial;
    peak->moment = (tm_moment){
        .device = event->device,
        .event_number = event->number,
        .ticks = event->ticks,
        .alive = {peak->moment.alive.items, 0, peak->moment.alive.capacity},
        .levels = *levels,
        .is_allocation = !allocation->is_existing,
        .cause = *event->allocation,
    };
}

static bool
was_alive_at(const followed_moment *followed, const tm_allocation *allocation)
{
    return allocation->serial <= followed->serial && followed->moment.event_number != 0 &&
           allocation->device == followed->moment.device;
}

/* The functions that return a bool return false when memory runs out. */
static bool
note_free_in(followed_moment *followed, const tm_played_allocation *played)
{
    return TM_LIKELY(!was_alive_at(followed, &played->allocation)) ||
           TM_VEC_PUSH(&followed->moment.alive, *played);
}

static bool
note_free_or_tag(tm_summary_pass *pass, const tm_event *event)
{
    note_if_activation(&pass->summary.devices[event->device + 1], &event->allocation->allocation);
    if (event->type == TM_EVENT_TAG)
        pass->summary.module_uses.items[event->allocation->allocation.module] |=
            TM_MODULE_OWNS_MEMORY;
    else if (!note_free_in(&pass->followed[event->device + 1], event->allocation) ||
             !note_free_in(&pass->followed[FAILURE_SLOT], event->allocation))
        return false;
    return tm_fates_note_if_late(&pass->summary.late_fates, &pass->playback, event);
}

static bool
keep_failure(tm_summary *summary, tm_played_failure played)
{
    summary->module_uses.items[played.failure.origin.module] |= TM_MODULE_RAN;
    if (summary->failures.count == KEPT_FAILURES)
        memmove(summary->failures.items, summary->failures.items + 1,
                --summary->failures.count * sizeof played);
    return TM_VEC_PUSH(&summary->failures, played);
}

static void
note_earlier_moment(tm_summary_pass *pass, const tm_earlier_moment *earlier, uint64_t event_number)
{
    followed_moment *followed =
        &pass->followed[earlier->is_peak ? earlier->device + 1 : FAILURE_SLOT];
    TM_VEC_FREE(&followed->moment.alive);
    *followed = (followed_moment){
        .serial = earlier->serial,
        .allocation_count = earlier->allocation_count,
        .moment = {.device = earlier->device,
                   .event_number = event_number,
                   .age_ns = TM_MAX(earlier->age_ns, 1),
                   .levels = {earlier->live_bytes, earlier->reserved_bytes, 0},
                   .is_allocation = earlier->has_cause,
                   .cause = {earlier->cause, TM_NO_INDEX, TM_NO_INDEX, TM_NO_INDEX}},
    };
    pass->described = followed;
    pass->summary.module_uses.items[earlier->cause.module] |= TM_MODULE_RAN;
    if (!earlier->is_peak)
        return;
    tm_device_summary *device = &pass->summary.devices[earlier->device + 1];
    device->start_bytes = earlier->start_bytes;
    device->peak_bytes = earlier->live_bytes;
    device->peak_event = event_number;
    device->peak_reserved_bytes = earlier->peak_reserved_bytes;
    device->allocation_count = earlier->allocation_count;
}

/* Adds a block or a failure to the moment in `pass->described`. */
static bool
note_part_of_earlier_moment(tm_summary_pass *pass, uint64_t kind, tm_cursor *cursor)
{
    tm_moment *moment = &pass->described->moment;
    if (kind == TM_DETAIL_EARLIER_FAILURE) {
        tm_failure failure = tm_failure_decode(cursor, &pass->playback.limits);
        cursor->failed |= pass->described != &pass->followed[FAILURE_SLOT];
        pass->summary.failure_count = TM_MAX(pass->summary.dropped.failure_count, 1);
        return keep_failure(&pass->summary,
                            (tm_played_failure){failure, moment->event_number, 0, moment->age_ns,
                                                pass->described->allocation_count});
    }
    tm_allocation block = tm_earlier_block_decode(cursor, &pass->playback.limits);
    block.device = (int8_t)moment->device;
    pass->summary.module_uses.items[block.module] |= TM_MODULE_OWNS_MEMORY;
    return TM_VEC_PUSH(&moment->alive,
                       (tm_played_allocation){block, TM_NO_INDEX, TM_NO_INDEX, TM_NO_INDEX});
}

static bool
note_detail(tm_summary_pass *pass, const tm_event *event)
{
    tm_summary *summary = &pass->summary;
    const tm_symbol_counts *limits = &pass->playback.limits;
    tm_cursor cursor = event->detail;
    bool fits = true;
    if (event->value == TM_DETAIL_FAILURE) {
        tm_failure failure = tm_failure_decode(&cursor, limits);
        summary->failure_count++;
        fits = keep_failure(
            summary, (tm_played_failure){failure, event->number, event->ticks, 0,
                                         summary->devices[failure.device + 1].allocation_count});
    } else if (event->value == TM_DETAIL_SPILLED) {
        tm_device_summary *device = &summary->devices[tm_get_below(&cursor, TM_DEVICE_SLOTS)];
        uint64_t bytes = tm_get_below(&cursor, TM_MOST_LIVE_BYTES);
        device->held_peak_spilled_bytes = TM_MAX(device->held_peak_spilled_bytes, bytes);
    } else if (event->value == TM_DETAIL_EARLIER) {
        tm_earlier earlier = tm_earlier_decode(&cursor, limits);
        summary->module_uses.items[earlier.origin.module] |= TM_MODULE_RAN;
        cursor.failed |= summary->earlier.count == TM_DEVICE_SLOTS;
        fits = TM_VEC_PUSH(&summary->earlier, earlier);
    } else if (event->value == TM_DETAIL_EARLIER_TOTALS) {
        summary->dropped = tm_earlier_totals_decode(&cursor);
        summary->answers_for_whole_run = true;
    } else if (event->value == TM_DETAIL_EARLIER_MOMENT) {
        tm_earlier_moment moment = tm_earlier_moment_decode(&cursor, limits);
        cursor.failed |=
            moment.is_peak && moment.live_bytes < summary->devices[moment.device + 1].peak_bytes;
        note_earlier_moment(pass, &moment, event->number);
    } else if (event->value == TM_DETAIL_EARLIER_BLOCK ||
               event->value == TM_DETAIL_EARLIER_FAILURE) {
        cursor.failed |= pass->described == NULL;
        fits = cursor.failed || note_part_of_earlier_moment(pass, event->value, &cursor);
    }
    if (cursor.failed)
        tm_error_set(&pass->playback.failure, TM_BAD_FILE,
                     "the file is damaged: event %llu makes no sense",
                     (unsigned long long)event->number);
    return fits;
}

static void
note_clock(tm_summary *summary, const tm_event *event)
{
    if (summary->start_ns == 0)
        summary->start_ns = event->value;
    else if (event->value > summary->start_ns && event->ticks != 0)
        summary->ns_per_tick = (double)(event->value - summary->start_ns) / (double)event->ticks;
}

static TM_NOINLINE void
note_recent(tm_summary_pass *pass, const tm_event *event)
{
    if (event->type < TM_EVENT_EXISTING || event->type > TM_EVENT_TAG)
        return;
    tm_category_peak *recent = &pass->recent[event->device + 1];
    const tm_allocation *block = &event->allocation->allocation;
    if (event->type < TM_EVENT_FREE)
        tm_category_peak_add(recent, block, pass->playback.serial);
    else
        tm_category_peak_move(recent, block, event->old_category);
    if (event->type == TM_EVENT_FREE)
        tm_category_peak_remove(recent, block);
}

static void
read_new_events(tm_summary_pass *pass)
{
    tm_summary *summary = &pass->summary;
    tm_playback *playback = &pass->playback;
    bool fits = true;
    while (fits && summary->module_uses.count < playback->limits.modules)
        fits = TM_VEC_PUSH(&summary->module_uses, 0);
    for (const tm_event *event; fits && (event = tm_playback_next(playback)) != NULL;) {
        if (TM_UNLIKELY(pass->recent != NULL))
            note_recent(pass, event);
        if (event->type == TM_EVENT_BEGIN) {
            summary->module_uses.items[event->scope->scope.module] |= TM_MODULE_RAN;
            summary->has_phase[tm_phase_marked_by(&event->scope->scope)] = true;
            summary->op_count += event->scope->scope.kind != TM_SCOPE_MODULE;
        } else if (event->type == TM_EVENT_ALLOCATE || event->type == TM_EVENT_EXISTING) {
            note_allocation(pass, event);
        } else if (event->type == TM_EVENT_FREE || event->type == TM_EVENT_TAG) {
            fits = note_free_or_tag(pass, event);
        } else if (event->type == TM_EVENT_RESERVED) {
            uint64_t *peak = &summary->devices[event->device + 1].peak_reserved_bytes;
            *peak = TM_MAX(*peak, event->value);
        } else if (event->type == TM_EVENT_CLOCK) {
            note_clock(summary, event);
        } else if (event->type == TM_EVENT_DETAIL) {
            fits = note_detail(pass, event);
        }
    }
    if (!fits)
        tm_playback_fail_no_memory(playback);
    for (int slot = 0; slot < TM_DEVICE_SLOTS; slot++)
        summary->devices[slot].end_bytes = playback->devices[slot].live_bytes;
    summary->event_count = playback->event.number;
    summary->duration_ticks = playback->event.ticks;
    summary->scope_count = playback->scope_count;
    summary->allocation_count = playback->allocation_count;
}

static tm_status
add_moment(tm_summary *summary, const followed_moment *followed, const tm_map *alive_now,
           tm_error *error)
{
    if (!TM_VEC_PUSH(&summary->moments, followed->moment))
        return tm_fail_no_memory(error);
    tm_moment *moment = &summary->moments.items[summary->moments.count - 1];
    if (!TM_VEC_COPY(&moment->alive, &followed->moment.alive))
        return tm_fail_no_memory(error);
    size_t cursor = 0;
    for (const tm_played_allocation *each; (each = tm_map_next(alive_now, &cursor, NULL)) != NULL;)
        if (was_alive_at(followed, &each->allocation) && !TM_VEC_PUSH(&moment->alive, *each))
            return tm_fail_no_memory(error);

    uint64_t sum_bytes = 0;
    for (size_t index = 0; index < moment->alive.count && sum_bytes < TM_MOST_LIVE_BYTES; index++)
        sum_bytes += moment->alive.items[index].allocation.size_bytes;
    return sum_bytes == moment->levels.live_bytes
               ? TM_OK
               : tm_fail(error, TM_BAD_FILE, "the file is damaged: its blocks do not add up");
}

static tm_status
copy_summary(const tm_summary_pass *pass, tm_summary *summary, tm_error *error)
{
    const tm_summary *source = &pass->summary;
    *summary = *source;
    summary->late_fates = (tm_map)TM_MAP_OF(tm_fate);
    /* Every copy is tried, so that none is left sharing its items with the source. */
    bool fits = TM_VEC_COPY(&summary->module_uses, &source->module_uses);
    fits &= TM_VEC_COPY(&summary->failures, &source->failures);
    fits &= TM_VEC_COPY(&summary->earlier, &source->earlier);
    fits = fits && tm_map_reserve(&summary->late_fates, source->late_fates.count);
    size_t cursor = 0;
    uint64_t index;
    for (const tm_fate *fate; fits && (fate = tm_map_next(&source->late_fates, &cursor, &index));)
        *(tm_fate *)tm_map_insert(&summary->late_fates, index, NULL) = *fate;

    tm_status status = fits ? TM_OK : tm_fail_no_memory(error);
    for (size_t slot = 0; status == TM_OK && slot < TM_COUNT_OF(pass->followed); slot++)
        if (pass->followed[slot].moment.event_number != 0)
            status = add_moment(summary, &pass->followed[slot], &pass->playback.alive, error);
    if (status != TM_OK)
        tm_summary_free(summary);
    return status;
}

static bool
can_resume(const tm_summary_pass *pass, const tm_trace *trace)
{
    return pass != NULL && pass->playback.failure.status == TM_OK &&
           pass->dropped_count == trace->events->dropped_count;
}

size_t
tm_summary_chunks_to_read(const tm_summary_pass *pass, const tm_trace *trace)
{
    return trace->chunk_count - (can_resume(pass, trace) ? pass->playback.chunks.index : 0);
}

tm_status
tm_summary_resume(tm_summary_pass **pass, tm_summary *summary, const tm_trace *trace,
                  tm_error *error)
{
    if (can_resume(*pass, trace)) {
        tm_playback_resume(&(*pass)->playback, trace);
    } else {
        tm_summary_pass_free(*pass);
        if ((*pass = calloc(1, sizeof **pass)) == NULL)
            return tm_fail_no_memory(error);
        (*pass)->summary.late_fates = (tm_map)TM_MAP_OF(tm_fate);
        (*pass)->dropped_count = trace->events->dropped_count;
        tm_playback_open(&(*pass)->playback, trace, NULL);
    }
    read_new_events(*pass);
    const tm_error *failure = &(*pass)->playback.failure;
    if (failure->status == TM_OK)
        return copy_summary(*pass, summary, error);
    if (error != NULL)
        *error = *failure;
    return failure->status;
}

tm_status
tm_summary_pass_take_state(tm_summary_pass *pass, int device, tm_moment *now,
                           tm_category_sums *recent_peak, tm_error *error)
{
    const tm_playback *playback = &pass->playback;
    bool is_first = pass->recent == NULL, fits = true;
    if (is_first && (pass->recent = calloc(TM_DEVICE_SLOTS, sizeof *pass->recent)) == NULL)
        return tm_fail_no_memory(error);
    *now = (tm_moment){.device = device, .levels = playback->devices[device + 1]};
    size_t cursor = 0;
    for (const tm_played_allocation *each; (each = tm_map_next(&playback->alive, &cursor, NULL));) {
        const tm_allocation *block = &each->allocation;
        if (is_first)
            tm_category_peak_add(&pass->recent[block->device + 1], block, playback->serial);
        fits = fits && (block->device != device || TM_VEC_PUSH(&now->alive, *each));
    }
    *recent_peak = pass->recent[device + 1].peak;
    tm_category_peak_reset(&pass->recent[device + 1], playback->serial);
    if (!fits)
        TM_VEC_FREE(&now->alive);
    return fits ? TM_OK : tm_fail_no_memory(error);
}

void
tm_summary_pass_free(tm_summary_pass *pass)
{
    if (pass == NULL)
        return;
    tm_summary_free(&pass->summary);
    tm_playback_close(&pass->playback, NULL);
    for (size_t slot = 0; slot < TM_COUNT_OF(pass->followed); slot++)
        TM_VEC_FREE(&pass->followed[slot].moment.alive);
    free(pass->recent);
    free(pass);
}

tm_status
tm_summary_build(tm_summary *summary, const tm_trace *trace, tm_error *error)
{
    tm_summary_pass *pass = NULL;
    tm_status status = tm_summary_resume(&pass, summary, trace, error);
    tm_summary_pass_free(pass);
    return status;
}

void
tm_summary_free(tm_summary *summary)
{
    free(summary->category_by_stack);
    summary->category_by_stack = NULL;
    for (size_t index = 0; index < summary->moments.count; index++)
        TM_VEC_FREE(&summary->moments.items[index].alive);
    TM_VEC_FREE(&summary->moments);
    TM_VEC_FREE(&summary->module_uses);
    TM_VEC_FREE(&summary->failures);
    TM_VEC_FREE(&summary->earlier);
    tm_map_free(&summary->late_fates);
}
