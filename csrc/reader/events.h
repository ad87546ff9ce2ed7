/* The events that an analysis sees, whether they come from a trace or from torch's history. */
#ifndef TM_READER_EVENTS_H
#define TM_READER_EVENTS_H

#include "probe/snapshot.h"
#include "trace/summary.h"

/* Either a trace, or a history with the snapshot that it led to. The other pair is NULL. */
typedef struct {
    const tm_trace *trace;
    /* This may be NULL for a faster read. There are then no times and no TM_READ_FAILURE events,
     * and a block's labels are those that were known when it was allocated. */
    const tm_summary *summary;
    const tm_history *history;
    const tm_snapshot *end;
} tm_event_source;

/* Which table a stack's number refers to. */
typedef enum {
    TM_STACK_OF_EVENTS, /* the trace's symbols, or the history's stacks */
    TM_STACK_OF_SNAPSHOT,
} tm_stack_table;

typedef struct {
    uint64_t key;        /* No two blocks that are alive together have the same one. */
    uint64_t size_bytes; /* A history has the size as requested, and a trace has it rounded. */
    uint64_t stream;     /* This and the pool are 0 in a trace: see trace/requests.h. */
    uint64_t pool[2];
    uint32_t stack;
    uint8_t stack_table;
    bool is_pending; /* Its owner has freed it, but another stream may still be using it. */
} tm_read_block;

typedef enum {
    TM_READ_EXISTING, /* The block was allocated before the first event. It may be pending. */
    TM_READ_ALLOCATE,
    TM_READ_FREE,     /* The owner frees the block. If it is pending, TM_READ_RECLAIM may follow. */
    TM_READ_RECLAIM,  /* A pending block's memory can be used again. */
    TM_READ_RESERVED, /* The allocator now holds `bytes`. */
    TM_READ_FAILURE,  /* A request for `bytes` was refused. Only the latest ones are given. */
    TM_READ_CONTEXT,  /* Anything else in a trace, such as an op's start: see `recorded`. */
} tm_read_kind;

typedef struct {
    tm_read_kind kind;
    /* The event's place in its source, from 1, with every device's events counted. It is 0 for the
     * events that describe the state before a history's first. */
    uint64_t number;
    int64_t time_ns; /* since the source's first event */
    tm_read_block block;
    int64_t bytes; /* Reserved bytes may be negative in a history that lacks some of its events. */
    const tm_event *recorded; /* the trace's own event, with labels and scopes; NULL in a history */
} tm_read_event;

#endif
