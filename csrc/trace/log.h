/* Encodes the events of one recording. They collect in a buffer, and sealing turns the buffer into
 * a chunk. A log starts with its opening: the blocks that are already live, and the scopes that are
 * already open. The recorder's lock guards every field and every call. */
#ifndef TM_TRACE_LOG_H
#define TM_TRACE_LOG_H

#include "trace/chunk_list.h"
#include "trace/own_symbols.h"

enum {
    TM_LOG_CHUNK_BYTES = 64 * 1024,
    TM_LOG_LONGEST_EVENT_BYTES = 160, /* with the thread and clock events that may surround it */
    /* The overhead of one chunk, in memory or in a file. It matters because a program with few
     * events makes many tiny chunks. */
    TM_LOG_CHUNK_OVERHEAD_BYTES = 64,
};

/* A status is an attachment that is rewritten as the job runs. Memory holds only its latest
 * version, and a reader of the file keeps only the last one. */
typedef enum {
    TM_STATUS_HOST,   /* accounting/history.h */
    TM_STATUS_GROWTH, /* the verdict, as JSON */
    TM_STATUS_LATEST, /* the latest measurement of the host: see accounting/sampler.c */
    TM_STATUS_COUNT
} tm_status_kind;

static const uint32_t tm_status_chunk_types[TM_STATUS_COUNT] = {TM_CHUNK_TYPE('H', 'O', 'S', 'T'),
                                                                TM_CHUNK_TYPE('G', 'R', 'O', 'W'),
                                                                TM_CHUNK_TYPE('N', 'O', 'W', ' ')};

typedef struct {
    tm_buffer bytes;
    uint64_t version; /* 0 until it is first set */
} tm_log_status;

typedef struct tm_log_file tm_log_file;
typedef struct tm_log_window tm_log_window;

typedef struct tm_log {
    struct tm_log *next;
    uint8_t *at;           /* in `buffer`; there is always room for one more event */
    uint8_t *newest_flags; /* of the newest allocation, or NULL if they have left `buffer` */
    /* The last value written of each. The next is written as a difference from it. */
    uint64_t ticks, serial, address;
    uint32_t thread;
    bool lost_events;  /* memory or the backlog ran out, and nothing after that point is kept */
    bool is_recording; /* its opening is written, and it receives new events */
    bool is_orphan;    /* this is a forked child, and the recording is its parent's */
    bool is_keyframe;  /* it has no later clock events, and borrows another log's symbols */
    bool has_tensor_details;
    uint64_t op_count, allocation_count; /* including those in the opening */
    uint64_t opening_allocation_count;
    tm_own_symbols *symbols; /* maps the process's symbol numbers to those that the log writes */
    tm_chunk_list *events;
    tm_attachments attachments;
    tm_log_status statuses[TM_STATUS_COUNT];
    /* The size of the chunks that the file has not received yet, and its limit, or 0 for none. A
     * user who records to a file expects constant memory use, even if the disk fails or stalls. */
    uint64_t backlog_bytes, most_backlog_bytes;
    tm_log_window *window; /* owned, or NULL for a log that keeps every event in memory */
    tm_log_file *file;     /* or NULL */
    uint8_t buffer[TM_LOG_CHUNK_BYTES];
} tm_log;

/* The two constructors return NULL when memory runs out. */
tm_log *tm_log_new(void);
tm_log *tm_log_new_keyframe(const tm_log *log);
void tm_log_free(tm_log *log);

static inline bool
tm_log_is_backlogged(const tm_log *log)
{
    return log->most_backlog_bytes != 0 && log->backlog_bytes > log->most_backlog_bytes;
}

/* Turns the buffered events into a chunk. */
void tm_log_seal(tm_log *log);

/* Like tm_log_seal, for when the free of allocation `serial` has been logged but the ledger still
 * lists it. A keyframe made now must leave that allocation out. */
void tm_log_seal_after_free(tm_log *log, uint64_t serial);

/* Seals the events so far, and adds a copy of the bytes as an attachment. */
void tm_log_attach(tm_log *log, uint32_t type, const void *bytes, size_t size);

/* Replaces a status with a copy of the bytes. If memory has run out, the old version stays. */
void tm_log_set_status(tm_log *log, tm_status_kind kind, const void *bytes, size_t size);

void tm_log_start(tm_log *log, uint64_t last_serial);
void tm_log_existing(tm_log *log, const tm_allocation *allocation);
void tm_log_tag(tm_log *log, const tm_allocation *allocation);
void tm_log_late_dtype(tm_log *log, const tm_allocation *allocation);
void tm_log_level(tm_log *log, tm_event_type type, int device, uint64_t bytes);
void tm_log_detail(tm_log *log, uint32_t thread, uint32_t kind, const void *bytes, size_t size);

/* Sets the thread that later events belong to, and the address that the next one is relative to. */
void tm_log_rebase(tm_log *log, uint32_t thread, uint64_t address);

/* These are in log_window.c. They are called before the event is written. */
void tm_log_window_note_allocation(tm_log_window *window, const tm_allocation *allocation);
void tm_log_window_note_free(tm_log_window *window, const tm_allocation *allocation);
void tm_log_window_note_reserved(tm_log_window *window, int device, uint64_t bytes);

static inline uint8_t *
tm_log_write_symbol(tm_log *log, uint8_t *at, tm_symbol_kind kind, uint32_t process_number)
{
    return tm_write_varint(at, tm_own_symbol(log->symbols, kind, process_number));
}

static inline bool
tm_log_is_full(const tm_log *log)
{
    return TM_UNLIKELY(log->at > log->buffer + TM_LOG_CHUNK_BYTES - TM_LOG_LONGEST_EVENT_BYTES);
}

/* The rest are the hot path. `ticks` may be 0 for "no later than the event before". */

static inline uint8_t *
tm_log_open_event(tm_log *log, tm_event_type type, uint32_t thread, uint64_t ticks)
{
    /* Only the clock event that ends a chunk may be written to a full buffer. */
    TM_ASSERT(type == TM_EVENT_CLOCK || !tm_log_is_full(log));
    uint8_t *at = log->at;
    if (TM_UNLIKELY(thread != log->thread)) {
        *at++ = TM_EVENT_THREAD;
        at = tm_write_varint(at, log->thread = thread);
    }
    *at++ = (uint8_t)type;
    uint64_t elapsed = ticks > log->ticks ? ticks - log->ticks : 0;
    log->ticks += elapsed;
    return tm_write_varint(at, elapsed);
}

static inline void
tm_log_close_event(tm_log *log, uint8_t *at)
{
    TM_ASSERT(at >= log->at && at <= log->at + TM_LOG_LONGEST_EVENT_BYTES);
    log->at = at;
    if (tm_log_is_full(log))
        tm_log_seal(log);
}

static inline void
tm_log_begin(tm_log *log, uint32_t thread, uint64_t ticks, const tm_scope *scope)
{
    log->op_count += scope->kind != TM_SCOPE_MODULE;
    uint8_t *at = tm_log_open_event(log, TM_EVENT_BEGIN, thread, ticks);
    *at++ = (uint8_t)(scope->kind << 3 | scope->phase << 1 | scope->is_outermost);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_NAME, scope->name);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_NAME, scope->overload);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_STACK, scope->stack);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_MODULE, scope->module);
    tm_log_close_event(log, tm_write_varint(at, (uint64_t)scope->sequence + 1));
}

/* `depth` counts the scopes that began later on the thread and are still open. */
static inline void
tm_log_end(tm_log *log, uint32_t thread, uint64_t ticks, size_t depth)
{
    uint8_t *at = tm_log_open_event(log, TM_EVENT_END, thread, ticks);
    tm_log_close_event(log, tm_write_varint(at, depth));
}

/* Always takes two bytes, so that the flags can be written again with a dtype. */
static inline uint8_t *
tm_log_write_flags(uint8_t *at, const tm_allocation *allocation)
{
    unsigned flags =
        (unsigned)(allocation->dtype << TM_FLAGS_DTYPE_SHIFT |
                   allocation->kind << TM_FLAGS_KIND_SHIFT |
                   allocation->category << TM_FLAGS_CATEGORY_SHIFT | allocation->phase);
    *at++ = (uint8_t)(flags | 0x80);
    *at++ = (uint8_t)(flags >> 7);
    return at;
}

static inline uint8_t *
tm_log_write_allocation(tm_log *log, uint8_t *at, const tm_allocation *allocation)
{
    log->allocation_count++;
    at = tm_log_write_flags(at, allocation);
    at = tm_write_varint(at, (uint64_t)(allocation->device + 1));
    at = tm_write_varint(at, tm_zigzag((int64_t)(allocation->address - log->address)));
    log->address = allocation->address;
    at = tm_write_varint(at, allocation->size_bytes);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_STACK, allocation->stack);
    at = tm_log_write_symbol(log, at, TM_SYMBOL_MODULE, allocation->module);
    return tm_log_write_symbol(log, at, TM_SYMBOL_NAME, allocation->op);
}

static inline void
tm_log_allocate(tm_log *log, uint64_t ticks, const tm_allocation *allocation)
{
    TM_ASSERT(allocation->serial > log->serial);
    if (log->window != NULL)
        tm_log_window_note_allocation(log->window, allocation);
    uint8_t *at = tm_log_open_event(log, TM_EVENT_ALLOCATE, allocation->thread, ticks);
    at = tm_write_varint(at, allocation->serial - log->serial);
    log->serial = allocation->serial;
    log->newest_flags = at;
    tm_log_close_event(log, tm_log_write_allocation(log, at, allocation));
}

/* A tensor is nearly always made right after its block, whose event can then still be changed. */
static inline void
tm_log_dtype(tm_log *log, const tm_allocation *allocation)
{
    if (TM_LIKELY(allocation->serial == log->serial && log->newest_flags != NULL))
        tm_log_write_flags(log->newest_flags, allocation);
    else
        tm_log_late_dtype(log, allocation);
}

static inline void
tm_log_release(tm_log *log, uint32_t thread, uint64_t ticks, const tm_allocation *allocation)
{
    TM_ASSERT(allocation->serial <= log->serial);
    if (log->window != NULL)
        tm_log_window_note_free(log->window, allocation);
    uint8_t *at = tm_log_open_event(log, TM_EVENT_FREE, thread, ticks);
    at = tm_write_varint(at, log->serial - allocation->serial);
    *at++ = allocation->category;
    log->at = at;
    if (tm_log_is_full(log))
        tm_log_seal_after_free(log, allocation->serial);
}

#endif
