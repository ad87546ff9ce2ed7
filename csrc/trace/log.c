#include "trace/log.h"

#include "base/clock.h"
#include "trace/log_file.h"
#include "trace/log_window.h"
#include "trace/recorder_state.h"

static tm_log *
new_log(tm_own_symbols *borrowed_symbols)
{
    tm_log *log = malloc(sizeof *log);
    if (log == NULL)
        return NULL;
    memset(log, 0, offsetof(tm_log, buffer));
    log->at = log->buffer;
    log->is_keyframe = borrowed_symbols != NULL;
    log->symbols = log->is_keyframe ? borrowed_symbols : tm_own_symbols_new(log);
    log->events = tm_chunk_list_new();
    if (log->symbols != NULL && log->events != NULL)
        return log;
    tm_log_free(log);
    return NULL;
}

tm_log *
tm_log_new(void)
{
    return new_log(NULL);
}

tm_log *
tm_log_new_keyframe(const tm_log *log)
{
    return new_log(log->symbols);
}

void
tm_log_free(tm_log *log)
{
    if (!log->is_keyframe)
        tm_own_symbols_free(log->symbols);
    tm_chunk_list_release(log->events);
    tm_attachments_free(&log->attachments);
    for (int kind = 0; kind < TM_STATUS_COUNT; kind++)
        TM_VEC_FREE(&log->statuses[kind].bytes);
    tm_log_window_free(log->window);
    free(log);
}

static void
wake_writer(const tm_log *log)
{
    if (log->file != NULL)
        tm_log_file_wake(log->file);
}

static void
write_clock(tm_log *log)
{
    uint8_t *at = tm_log_open_event(log, TM_EVENT_CLOCK, log->thread, tm_ticks());
    log->at = tm_write_varint(at, tm_monotonic_ns());
}

static void
move_buffer_to_chunk(tm_log *log, const void *tail, size_t tail_size)
{
    size_t head_size = (size_t)(log->at - log->buffer);
    TM_ASSERT_RECORDER_LOCKED();
    TM_ASSERT(head_size <= TM_LOG_CHUNK_BYTES);
    log->at = log->buffer;
    log->newest_flags = NULL;
    if (log->lost_events ||
        !tm_chunk_list_add(log->events, log->buffer, head_size, tail, tail_size)) {
        log->lost_events = true;
        return;
    }
    log->backlog_bytes += head_size + tail_size + TM_LOG_CHUNK_OVERHEAD_BYTES;
    /* A backlogged log normally falls back to its window and drops old events. Tensor ids cannot be
     * followed across such a gap, so a log with tensor details stops keeping new events instead. */
    log->lost_events = log->has_tensor_details && tm_log_is_backlogged(log);
    wake_writer(log);
}

/* The buffer must be empty. */
static void
count_against_window(tm_log *log, size_t size, uint64_t freed_serial)
{
    if (log->window != NULL && tm_log_window_add(log, size)) {
        write_clock(log); /* The keyframe's time is now, so the next event's must count from now. */
        move_buffer_to_chunk(log, "", 0);
        tm_log_window_turn(log, freed_serial);
    }
}

static void
seal_with_tail(tm_log *log, const void *tail, size_t tail_size, uint64_t freed_serial)
{
    size_t size = (size_t)(log->at - log->buffer) + tail_size;
    move_buffer_to_chunk(log, tail, tail_size);
    count_against_window(log, size, freed_serial);
}

void
tm_log_seal_after_free(tm_log *log, uint64_t serial)
{
    if (log->at == log->buffer)
        return;
    /* The event that filled the buffer may have left no room for the clock. */
    if (!log->is_keyframe &&
        log->at <= log->buffer + TM_LOG_CHUNK_BYTES - 1 - 2 * TM_VARINT_MAX_BYTES)
        write_clock(log);
    seal_with_tail(log, "", 0, serial);
}

void
tm_log_seal(tm_log *log)
{
    tm_log_seal_after_free(log, 0);
}

void
tm_log_attach(tm_log *log, uint32_t type, const void *bytes, size_t size)
{
    tm_log_seal(log);
    TM_ASSERT_RECORDER_LOCKED();
    log->lost_events |= !tm_attachments_add(&log->attachments, type, bytes, size);
    wake_writer(log);
}

void
tm_log_set_status(tm_log *log, tm_status_kind kind, const void *bytes, size_t size)
{
    TM_ASSERT_RECORDER_LOCKED();
    tm_log_status *status = &log->statuses[kind];
    if (size == 0 || !TM_VEC_RESERVE(&status->bytes, size))
        return;
    memcpy(status->bytes.items, bytes, size);
    status->bytes.count = size;
    status->version++;
    if (log->file != NULL) { /* Each version takes room in the file until the file is rewritten. */
        tm_log_seal(log);
        count_against_window(log, size, 0);
        wake_writer(log);
    }
}

void
tm_log_start(tm_log *log, uint64_t last_serial)
{
    log->ticks = tm_ticks();
    log->serial = last_serial;
    log->address = 0;
    log->thread = 0;
    uint8_t *at = tm_log_open_event(log, TM_EVENT_START, 0, 0);
    log->at = tm_write_varint(at, last_serial);
    write_clock(log);
}

static uint8_t *
write_label(tm_log *log, uint8_t *at, const tm_allocation *allocation)
{
    return tm_write_varint(at, tm_own_label(log->symbols, allocation->module, allocation->label));
}

void
tm_log_existing(tm_log *log, const tm_allocation *allocation)
{
    TM_ASSERT(!log->is_recording && allocation->serial <= log->serial);
    log->opening_allocation_count++;
    uint8_t *at = tm_log_open_event(log, TM_EVENT_EXISTING, log->thread, 0);
    at = tm_write_varint(at, log->serial - allocation->serial);
    at = tm_log_write_allocation(log, at, allocation);
    tm_log_close_event(log, write_label(log, at, allocation));
}

void
tm_log_tag(tm_log *log, const tm_allocation *allocation)
{
    TM_ASSERT(allocation->serial <= log->serial);
    uint8_t *at = tm_log_open_event(log, TM_EVENT_TAG, log->thread, 0);
    at = tm_write_varint(at, log->serial - allocation->serial);
    *at++ = allocation->category;
    at = tm_log_write_symbol(log, at, TM_SYMBOL_MODULE, allocation->module);
    tm_log_close_event(log, write_label(log, at, allocation));
}

void
tm_log_late_dtype(tm_log *log, const tm_allocation *allocation)
{
    uint8_t *at = log->at;
    *at++ = TM_EVENT_DTYPE;
    at = tm_write_varint(at, log->serial - allocation->serial);
    *at++ = allocation->dtype;
    tm_log_close_event(log, at);
}

void
tm_log_level(tm_log *log, tm_event_type type, int device, uint64_t bytes)
{
    if (log->window != NULL && type == TM_EVENT_RESERVED)
        tm_log_window_note_reserved(log->window, device, bytes);
    uint8_t *at = tm_log_open_event(log, type, log->thread, 0);
    at = tm_write_varint(at, (uint64_t)device + 1);
    tm_log_close_event(log, tm_write_varint(at, bytes));
}

void
tm_log_rebase(tm_log *log, uint32_t thread, uint64_t address)
{
    TM_ASSERT(!tm_log_is_full(log));
    uint8_t *at = log->at;
    *at++ = TM_EVENT_THREAD;
    at = tm_write_varint(at, log->thread = thread);
    *at++ = TM_EVENT_REBASE;
    tm_log_close_event(log, tm_write_varint(at, log->address = address));
}

void
tm_log_detail(tm_log *log, uint32_t thread, uint32_t kind, const void *bytes, size_t size)
{
    log->has_tensor_details |= kind < TM_DETAIL_FAILURE;
    uint8_t *at = tm_log_open_event(log, TM_EVENT_DETAIL, thread, 0);
    log->at = tm_write_varint(tm_write_varint(at, kind), size);
    if (size > (size_t)(log->buffer + TM_LOG_CHUNK_BYTES - log->at)) {
        seal_with_tail(log, bytes, size, 0); /* An event never spans two chunks. */
    } else {
        memcpy(log->at, bytes, size);
        log->at += size;
        tm_log_close_event(log, log->at);
    }
}
