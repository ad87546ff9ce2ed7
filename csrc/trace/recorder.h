/* The one place that hooks report to. It keeps the ledger and each thread's open scopes, works out
 * what every allocation is charged to, and writes events to every log that is recording.
 *
 * One lock orders all events, which makes a peak across threads exact. In the lock order it comes
 * after any allocator's lock and before the symbols' lock. Its holder never takes the GIL, makes a
 * Python object or calls an allocator. Every function here takes it, and may be called from any
 * thread. */
#ifndef TM_TRACE_RECORDER_H
#define TM_TRACE_RECORDER_H

#include "trace/log.h"
#include "trace/requests.h"

void tm_recorder_lock(void);
void tm_recorder_unlock(void);

/* What capture_brief_stack returns while a module is being imported. */
#define TM_IMPORT_STACK UINT32_MAX

/* Callbacks into Python and torch, which the recorder calls under its lock. Any may be NULL. */
typedef struct {
    /* Identifies this thread's innermost frame, for as long as that frame runs; NULL if none. */
    const void *(*innermost_frame)(void);
    /* Whether one of this thread's frames inside `outer_frame` runs that Python function. */
    bool (*is_running)(const void *function, const void *outer_frame);
    /* Returns the stack `base`, extended by this thread's frames that are inside `outer_frame`, or
     * by all of its frames if that is NULL. */
    uint32_t (*capture_stack)(uint32_t base, const void *outer_frame);
    /* Returns a stack of at most four frames that is charged to the same line as the whole one.
     * It waits for no lock, so it can run inside malloc. */
    uint32_t (*capture_brief_stack)(void);
    /* The sequence number that this thread's next autograd node will get. */
    uint64_t (*next_sequence)(void);
    /* Torch's id for this thread, as autograd nodes have it. */
    uint64_t (*sequence_thread)(void);
    /* Identifies the Python instruction that this thread is running. */
    uint64_t (*current_instruction)(void);
    /* Whether this thread is working for an op that another thread runs. */
    bool (*is_op_worker)(void);
    /* No hook reports ops, so they are inferred from allocations: see inference.c. It needs
     * `next_sequence` and `sequence_thread`. */
    bool infers_ops;
} tm_recorder_sources;

void tm_recorder_set_sources(tm_recorder_sources sources);

/* ---- Scopes. ---- */

/* Scopes are ignored while this is off. Turning it off forgets the open ones. */
void tm_recorder_follow_scopes(bool follow);

typedef struct {
    const void *key; /* pairs the end with the beginning */
    tm_scope_kind kind;
    uint32_t name, overload;
    uint32_t module; /* for TM_SCOPE_MODULE; 0 charges the call to the module around it */
    /* Autograd's sequence number and thread id. A node has those of the op that made it. */
    int64_t sequence;
    uint64_t sequence_thread;
    bool replaces_op_hook; /* It is ignored unless ops are inferred. */
} tm_scope_request;

void tm_recorder_begin(const tm_scope_request *request);

/* Scopes may end out of order, and on another thread. An unknown key is ignored. */
void tm_recorder_end(const void *key);

/* Whether `key` is open on this thread, as an op that is not inside another op. */
bool tm_recorder_is_outermost_op(const void *key);

/* Greenlets share a thread, and may switch in the middle of a call. With this callback set, each
 * greenlet that has a call open gets its own scopes and counts as a thread. `current_task`
 * identifies the running greenlet, or returns NULL if it cannot, and runs under the lock. Pass NULL
 * to turn this off. */
void tm_recorder_follow_tasks(const void *(*current_task)(void));

/* Whether a module call is open on this thread. */
bool tm_recorder_is_in_module_call(void);

/* The module that this thread's allocations are charged to, or 0. */
uint32_t tm_recorder_current_module(void);

/* The function that an optimizer's step was given, and the frame that called the step. */
typedef struct {
    const void *function, *outer_frame;
} tm_closure;

/* Code that this thread runs in the closure is not the optimizer's. Pass a NULL function for none,
 * and a NULL frame for the innermost. Returns the old setting. */
tm_closure tm_recorder_set_closure(tm_closure closure);

/* While set, what this thread allocates is a library's workspace. Returns the old setting. */
bool tm_recorder_set_in_workspace(bool in_workspace);

/* ---- Memory. A free of an unknown address is ignored. ---- */

void tm_recorder_allocated(int device, uint64_t address, uint64_t size_bytes);
void tm_recorder_freed(int device, uint64_t address);
void tm_recorder_freed_on_any_gpu(uint64_t address);

/* An allocation or a free, from an allocator that also reports its totals after the change. */
void tm_recorder_changed(int device, uint64_t address, int64_t change_bytes,
                         uint64_t allocated_bytes, uint64_t reserved_bytes,
                         const tm_request *request);
void tm_recorder_used_on(int device, uint64_t address, uint64_t stream);
void tm_recorder_emptied_cache(void);
void tm_recorder_spilled(int device, uint64_t spilled_bytes);

void tm_recorder_sample(int device, uint64_t active_bytes, uint64_t reserved_bytes);

/* Describes the first tensor over a block, and is ignored for later ones unless the first was
 * plain bytes. */
void tm_recorder_note_tensor(int device, uint64_t address, uint8_t dtype);

/* Replaces a block's dtype, for a tensor that is more telling than the first. */
void tm_recorder_set_dtype(int device, uint64_t address, uint8_t dtype);

/* Sets the category, module and label of the block at `address`. An unknown address is ignored. */
void tm_recorder_tag(int device, uint64_t address, tm_category category, uint32_t module,
                     uint32_t label);

/* ---- Logs. ---- */

/* Writes the live blocks and open scopes to the log, and then every new event. The caller still
 * owns the log. */
void tm_recorder_add_log(tm_log *log);
void tm_recorder_remove_log(tm_log *log);

#endif
