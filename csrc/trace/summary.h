/* The summary of a trace: the results of one pass over its events, which every later analysis
 * starts from. Its size does not grow with the trace's length. The pass can be resumed when a
 * recording has added events. */
#ifndef TM_TRACE_SUMMARY_H
#define TM_TRACE_SUMMARY_H

#include "trace/category_peak.h"
#include "trace/earlier.h"
#include "trace/failure.h"
#include "trace/playback.h"

/* For a whole-run window (see log_window.h), these figures include the dropped events. */
typedef struct {
    uint64_t start_bytes, peak_bytes, end_bytes, peak_reserved_bytes;
    uint64_t peak_event;       /* the number of the first event that reached the peak, or 0 */
    uint64_t allocation_count; /* made during the recording */
    /* The same figures, for only the events that the trace still holds. */
    uint64_t held_peak_bytes, held_peak_event, held_allocation_count;
    uint64_t largest_activation_bytes, held_peak_spilled_bytes;
} tm_device_summary;

typedef struct {
    tm_failure failure;
    uint64_t event_number, ticks;
    uint64_t age_ns;           /* how long before the trace's first event it was, or 0 */
    uint64_t allocation_count; /* allocations on its device before the failure */
} tm_played_failure;

/* What was alive on one device just after one event. For a moment among the dropped events,
 * `event_number` is that of the keyframe's detail event that describes it. */
typedef struct {
    int device;
    uint64_t event_number, ticks, age_ns;
    /* A block that was freed before the window has the index TM_NO_INDEX. */
    TM_VEC(tm_played_allocation) alive;
    tm_device_levels levels;
    bool is_allocation;
    tm_played_allocation cause; /* if the event is an allocation */
} tm_moment;

enum {
    TM_MODULE_OWNS_MEMORY = 1,
    TM_MODULE_RAN = 2
};

struct tm_summary {
    tm_device_summary devices[TM_DEVICE_SLOTS];
    uint64_t event_count, duration_ticks;
    uint64_t start_ns; /* on the monotonic clock */
    double ns_per_tick;
    uint64_t scope_count, allocation_count;
    uint64_t op_count;                  /* the scopes that are not module calls */
    TM_VEC(uint8_t) module_uses;        /* by module number: the symbols may include unused ones */
    bool has_phase[TM_PHASE_COUNT + 1]; /* by tm_phase_marked_by */
    uint64_t failure_count;
    TM_VEC(tm_played_failure) failures; /* only the most recent ones */
    TM_VEC(tm_earlier) earlier;         /* empty unless the log has dropped events */
    bool answers_for_whole_run;         /* the dropped events are summarized in full */
    tm_earlier_totals dropped;          /* zero unless answers_for_whole_run */
    TM_VEC(tm_moment) moments;          /* each device's peak, and a failure before the window */
    tm_map late_fates;                  /* see fates.h */
    /* A category for each stack. Owned, and NULL unless the caller sets it. An entry other than
     * TM_CATEGORY_OTHER overrides an inferred category, but never a tagged one. */
    uint8_t *category_by_stack;
};

/* On failure there is nothing to free. */
tm_status tm_summary_build(tm_summary *summary, const tm_trace *trace, tm_error *error);
void tm_summary_free(tm_summary *summary);

/* Like tm_summary_build, for a log that is still growing. *pass starts as NULL, and keeps its place
 * between calls, so that each reads only the new events. `trace` must be no older than the last
 * call's. */
typedef struct tm_summary_pass tm_summary_pass;
tm_status tm_summary_resume(tm_summary_pass **pass, tm_summary *summary, const tm_trace *trace,
                            tm_error *error);
void tm_summary_pass_free(tm_summary_pass *pass); /* accepts NULL */

/* What is alive on a device where the pass has got to, and the highest point since the last call.
 * On success, free `now->alive`. */
tm_status tm_summary_pass_take_state(tm_summary_pass *pass, int device, tm_moment *now,
                                     tm_category_sums *recent_peak, tm_error *error);

/* How many of the trace's chunks tm_summary_resume would read. `pass` may be NULL. */
size_t tm_summary_chunks_to_read(const tm_summary_pass *pass, const tm_trace *trace);

static inline void
tm_summary_categorize(const tm_summary *summary, tm_allocation *allocation)
{
    if (TM_UNLIKELY(summary->category_by_stack != NULL) && !allocation->is_tagged &&
        allocation->label == 0 &&
        summary->category_by_stack[allocation->stack] != TM_CATEGORY_OTHER)
        allocation->category = summary->category_by_stack[allocation->stack];
}

#endif
