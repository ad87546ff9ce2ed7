/* Runs a job's allocations through our allocator on a simulated device, to see what it would
 * reserve. Memory use depends on the number of live blocks, not on the length of the input. */
#ifndef TM_REPLAY_REPLAY_H
#define TM_REPLAY_REPLAY_H

#include "base/status.h"

/* Input that exceeds these limits is refused with TM_BAD_FILE. */
#define TM_REPLAY_MAX_BYTES ((size_t)1 << 40) /* alive at once */
#define TM_REPLAY_MAX_LIVE ((size_t)1 << 21)
#define TM_REPLAY_MAX_STREAMS 256
#define TM_REPLAY_MAX_POOLS 1024

typedef struct tm_replay tm_replay;

typedef struct {
    uint64_t first, second; /* both 0 for the default pool */
} tm_replay_pool;

typedef struct {
    size_t limit_bytes; /* or SIZE_MAX */
    size_t spill_bytes;
    bool is_cpu;
    /* Called now and then, unless NULL. False ends the replay with TM_INTERRUPTED. */
    bool (*should_go_on)(void *context);
    void *context;
} tm_replay_options;

typedef struct {
    uint64_t events, allocations, streams, pools;
    uint64_t peak_requested_bytes, peak_reserved_bytes, peak_spilled_bytes;
    uint64_t page_moves, driver_calls;
    uint64_t last_driver_event; /* the number, from 1, of the last event that needed the driver */
    uint64_t failed_requests;   /* refused because of the limit; their frees are skipped */
    uint64_t recorded_peak_reserved_bytes; /* by the allocator that ran the job; 0 if unknown */
} tm_replay_result;

/* NULL when memory runs out. */
tm_replay *tm_replay_new(const tm_replay_options *options);
void tm_replay_delete(tm_replay *self);

/* `key` names the block until it is freed. Allocating a key that is alive frees it first. */
tm_status tm_replay_alloc(tm_replay *self, uint64_t key, uint64_t size_bytes, uint64_t stream,
                          tm_replay_pool pool, tm_error *error);
/* False if the key is not alive. */
bool tm_replay_free(tm_replay *self, uint64_t key);
/* Does nothing if the key is not alive. */
tm_status tm_replay_record_stream(tm_replay *self, uint64_t key, uint64_t stream, tm_error *error);
/* Takes effect before the next request. */
void tm_replay_empty_cache(tm_replay *self);
/* A request on the stream that was used last, such as the one on which a job ran out of memory. */
tm_status tm_replay_one_more(tm_replay *self, uint64_t size_bytes, tm_error *error);
/* Notes what the recorded allocator now holds. If it gave memory back, as empty_cache() does, ours
 * does so before the next request. */
void tm_replay_note_reserved(tm_replay *self, uint64_t reserved_bytes);

tm_replay_result tm_replay_get_result(const tm_replay *self);

/* The text form: `a BYTES STREAM` allocates, with ids counting from 0, and `f ID` frees. Blank
 * lines and those that start with # are skipped. Start from zeroed memory. */
enum {
    TM_REPLAY_MAX_LINE_BYTES = 256
};

typedef struct {
    uint64_t line_count, next_id;
    size_t partial_size;
    bool follows_return; /* the last byte was CR, so an LF now does not end another line */
    char partial[TM_REPLAY_MAX_LINE_BYTES];
} tm_replay_text;

/* Takes the text in pieces of any size; an empty piece ends it. */
tm_status tm_replay_feed_text(tm_replay *self, tm_replay_text *text, const char *bytes, size_t size,
                              tm_error *error);

#endif
