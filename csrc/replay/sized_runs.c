#include "replay/sized_runs.h"

#include "trace/requests.h"

typedef struct {
    uint64_t site, requested_bytes;
    tm_kernel kernel;
    uint32_t index; /* in the run that is being read */
} block_note;

typedef struct {
    tm_playback playback;
    tm_map notes;      /* by serial, for the device's live blocks */
    tm_sized_run *run; /* NULL between runs */
    tm_request_reader requests;
} run_reader;

/* The functions that return a bool return false when memory runs out. */
static bool
add_block(run_reader *reader, const tm_played_allocation *played, block_note *note, uint32_t born)
{
    note->index = (uint32_t)reader->run->blocks.count;
    tm_sited_block block = {
        .site = tm_mix(note->site, born == 0),
        .serial = played->allocation.serial,
        .requested_bytes = note->requested_bytes,
        .kernel = note->kernel,
        .born = born,
        .died = TM_AFTER_STEP,
        .played = *played,
    };
    return TM_VEC_PUSH(&reader->run->blocks, block);
}

static bool
begin_run(run_reader *reader, tm_sized_run *run)
{
    reader->run = run;
    run->position_count = 1;
    size_t cursor = 0;
    uint64_t serial;
    for (block_note *note; (note = tm_map_next(&reader->notes, &cursor, &serial)) != NULL;)
        if (!add_block(reader, tm_map_find(&reader->playback.alive, serial), note, 0))
            return false;
    return true;
}

static void
end_run(run_reader *reader)
{
    tm_sized_run *run = reader->run;
    for (size_t index = 0; index < run->blocks.count; index++) {
        tm_sited_block *block = &run->blocks.items[index];
        const tm_played_allocation *alive = tm_map_find(&reader->playback.alive, block->serial);
        if (alive != NULL) /* Its category may have been learned since. */
            block->played = *alive;
    }
    reader->run = NULL;
}

static tm_kernel
kernel_of(const tm_symbols *symbols, const tm_played_scopes *scopes)
{
    for (size_t index = scopes->count; index-- > 0 && scopes->items[index].in_op;) {
        const char *name = tm_symbols_name(symbols, scopes->items[index].scope.name);
        if (strstr(name, "_slow_conv2d") != NULL)
            return TM_KERNEL_UNFOLDED;
        if (strstr(name, "flash_attention") != NULL || strstr(name, "efficient_attention") != NULL)
            return TM_KERNEL_TILED;
        if (strstr(name, "conv") != NULL || strstr(name, "dnn_") != NULL)
            return TM_KERNEL_CHOSEN;
    }
    return TM_KERNEL_PLAIN;
}

static bool
read_allocation(run_reader *reader, const tm_event *event)
{
    const tm_played_allocation *played = event->allocation;
    const tm_allocation *block = &played->allocation;
    block_note *note = tm_map_insert(&reader->notes, block->serial, NULL);
    if (note == NULL)
        return false;
    note->site = tm_mix(tm_mix(tm_mix(block->stack, block->module), block->op), block->phase);
    note->kernel = kernel_of(&reader->playback.trace->symbols, event->open_scopes);
    note->requested_bytes = tm_request_take(&reader->requests, block->size_bytes).requested_bytes;
    return reader->run == NULL || add_block(reader, played, note, reader->run->position_count++);
}

static void
read_free(run_reader *reader, const tm_event *event)
{
    block_note *note = tm_map_find(&reader->notes, event->allocation->allocation.serial);
    if (note == NULL)
        return;
    if (reader->run != NULL) {
        const tm_played_scopes *scopes = event->open_scopes;
        const tm_played_scope *scope = scopes->count ? &scopes->items[scopes->count - 1] : NULL;
        tm_sited_block *block = &reader->run->blocks.items[note->index];
        block->died = reader->run->position_count++;
        block->played = *event->allocation;
        block->is_scratch =
            scope != NULL && scope->in_op && scope->op_index == event->allocation->op_index;
        if (block->is_scratch)
            block->site = tm_mix(block->site, 1);
    }
    tm_map_remove(&reader->notes, note);
}

tm_status
tm_sized_runs_read(const tm_trace *trace, int device, tm_sized_run *runs, size_t count,
                   tm_error *error)
{
    run_reader reader = {.notes = TM_MAP_OF(block_note)};
    tm_playback_open(&reader.playback, trace, NULL);
    size_t next = 0;
    bool fits = true;
    for (const tm_event *event; fits && (event = tm_playback_next(&reader.playback)) != NULL;) {
        bool is_allocation = event->type == TM_EVENT_ALLOCATE || event->type == TM_EVENT_EXISTING;
        uint64_t serial = event->type == TM_EVENT_ALLOCATE ? reader.playback.serial : 0;
        if (reader.run != NULL && serial >= reader.run->end_serial)
            end_run(&reader);
        if (reader.run == NULL && next < count && serial >= runs[next].first_serial)
            fits = begin_run(&reader, &runs[next++]);
        if (is_allocation && event->device == device)
            fits = fits && read_allocation(&reader, event);
        else if (is_allocation)
            reader.requests = (tm_request_reader){0};
        else if (event->type == TM_EVENT_FREE)
            read_free(&reader, event);
        else if (event->type == TM_EVENT_DETAIL && event->value == TM_DETAIL_REQUEST)
            tm_request_note(&reader.requests, event->detail);
    }
    if (!fits)
        tm_playback_fail_no_memory(&reader.playback);
    else if (reader.run != NULL)
        end_run(&reader);
    tm_map_free(&reader.notes);
    return tm_playback_close(&reader.playback, error);
}
