/* The recorder's state, shared by the files that make up the recorder. Its lock guards all of it,
 * other threads' entries included. */
#ifndef TM_TRACE_RECORDER_STATE_H
#define TM_TRACE_RECORDER_STATE_H

#include "base/lock.h"
#include "base/map.h"
#include "trace/block_index.h"
#include "trace/ledger.h"
#include "trace/recorder.h"
#include "trace/residency.h"

/* What an allocation made now would be charged to. Each scope starts from its parent's. */
typedef struct {
    uint32_t stack, module, op;
    uint8_t phase;
    bool in_op, in_module;
    bool in_model;         /* in a module, or in a custom autograd function */
    bool is_recomputation; /* forward code that runs again inside backward */
    bool in_python_kernel; /* in an op that was called by Python code inside another op */
    bool is_native;        /* the innermost scope is C++ code, called from the Python `frame` */
    const void *frame;
    uint64_t op_first_serial; /* allocations from here on were made inside the outermost op */
    /* In backward: the node's forward stack, and the frame that was innermost when it began. */
    uint32_t node_stack;
    const void *node_frame;
} tm_context;

typedef struct {
    const void *key;
    tm_scope scope;
    tm_context context;
} tm_open_scope;

/* A meta storage that counts only if it outlives its op: see meta_blocks.h. */
typedef struct {
    uint64_t address, size_bytes;
    uint8_t dtype;
} tm_meta_candidate;

typedef struct tm_thread {
    struct tm_thread *next;
    /* A thread that runs greenlets has several entries. Each points to the thread's first entry. */
    struct tm_thread *first;
    const void *task; /* the greenlet that used this entry last */
    uint32_t number;
    bool in_workspace;
    tm_closure closure;
    TM_VEC(tm_open_scope) scopes;
    TM_VEC(uint64_t) op_outputs; /* ledger keys that become activations if the op joins a graph */
    TM_VEC(tm_meta_candidate) meta_candidates;
    uint32_t last_node_stack, last_node_module;
    /* Where ops are inferred: the instruction that allocated last, which counts as one op. */
    struct {
        uint64_t instruction, first_serial;
        uint32_t stack;
        bool made_node;
    } op;
    uint64_t placed_sequence; /* Nodes before this one have their origins. */
    bool is_placing;          /* False if nodes may have been made while ops were not inferred. */
} tm_thread;

typedef struct {
    tm_lock lock;
    tm_log *logs;
    tm_recorder_sources sources;
    const void *(*current_task)(void); /* NULL unless greenlets are told apart */
    bool follows_scopes;
    tm_thread *threads;
    tm_thread *last_in_op; /* the last thread to enter an op; worker threads are charged to it */

    bool keeps_cpu, keeps_cuda, keeps_meta, is_seeding, cuda_is_complete;
    tm_map ledger;              /* tm_ledger_key -> tm_allocation */
    tm_map freed_while_seeding; /* a set of ledger keys */
    uint64_t last_serial, fault_count;
    uint64_t live_bytes[TM_DEVICE_SLOTS], reserved_bytes[TM_DEVICE_SLOTS];
    uint64_t cpu_bytes_by_kind[TM_KIND_COUNT];
    tm_pool_stats cpu_count, cpu_bytes; /* without borrowed memory */
    tm_gauge *gauges;
    tm_residency *residencies;
    tm_block_index index;
} tm_recorder_state;

extern tm_recorder_state tm_recorder __attribute__((visibility("hidden")));
extern _Thread_local tm_thread *tm_this_thread __attribute__((visibility("hidden")));

#define TM_FOR_EACH_LOG(log)                                                                       \
    for (tm_log *log = tm_recorder.logs; (log) != NULL; (log) = (log)->next) /* NOLINT */

/* The device goes in the top byte, which user-space addresses do not use. */
static inline uint64_t
tm_ledger_key(int device, uint64_t address)
{
    return address ^ (uint64_t)(device + 1) << 56;
}

static inline bool
tm_gauge_counts(const tm_gauge *gauge, const tm_allocation *allocation)
{
    if (allocation->device == TM_META ||
        (gauge->ignores_borrowed && allocation->kind != TM_KIND_ALLOCATED))
        return false;
    return gauge->since_serial == 0 ||
           (allocation->serial >= gauge->since_serial && !allocation->is_existing &&
            allocation->category != TM_CATEGORY_WORKSPACE);
}

/* The rest need the lock. */

#define TM_ASSERT_RECORDER_LOCKED() TM_ASSERT(tm_lock_is_held(&tm_recorder.lock))

/* The result is valid until the ledger changes. */
static inline tm_allocation *
tm_ledger_find_locked(int device, uint64_t address)
{
    return tm_map_find(&tm_recorder.ledger, tm_ledger_key(device, address));
}

/* The first needs that no log is recording, and does nothing if the address has a block. */
void tm_ledger_add_existing_locked(int device, uint64_t address, uint64_t size_bytes,
                                   tm_memory_kind kind, tm_category category);
void tm_ledger_add_locked(int device, uint64_t address, uint64_t size_bytes, tm_memory_kind kind,
                          uint8_t dtype);
void tm_ledger_remove_locked(tm_allocation *allocation);

void tm_ledger_forget_devices_not_kept_locked(void);

/* Enters the thread's candidates in the ledger. */
void tm_meta_blocks_accept_locked(tm_thread *thread);

/* Appends the blocks of one borrowed kind. False when memory runs out. */
bool tm_claims_copy_blocks_locked(tm_memory_kind kind, tm_allocations *out);

/* Never NULL: when memory runs out, threads share an entry that holds no scopes. */
tm_thread *tm_recorder_add_thread_locked(void);

/* Makes the running greenlet's entry this thread's, and returns it. */
tm_thread *tm_recorder_switch_task_locked(void);

static inline tm_thread *
tm_recorder_thread_locked(void)
{
    TM_ASSERT_RECORDER_LOCKED();
    if (TM_UNLIKELY(tm_recorder.current_task != NULL))
        return tm_recorder_switch_task_locked();
    tm_thread *thread = tm_this_thread;
    return TM_LIKELY(thread != NULL) ? thread : tm_recorder_add_thread_locked();
}

/* Writes a log's opening: the live blocks, except `left_out_serial`, and the open scopes. */
void tm_recorder_write_opening_locked(tm_log *log, uint64_t last_serial, uint64_t left_out_serial);

/* The context of the thread's innermost scope. Its `stack` is from when that scope began. */
const tm_context *tm_scopes_context_locked(const tm_thread *thread);

/* The stack that an allocation made now in that context is charged to. */
uint32_t tm_scopes_stack_locked(const tm_context *context);

/* Whether a module, op, node or optimizer step is running. A record_function block does not
 * count. */
bool tm_scopes_is_in_call_locked(const tm_thread *thread);

/* Whether Python code is running that the innermost scope, if it is C++, has called. */
bool tm_scopes_runs_python_locked(const tm_context *context);

/* Notes where an autograd node was made. */
void tm_scopes_place_node_locked(uint64_t sequence_thread, int64_t sequence, uint32_t stack,
                                 uint32_t module);

/* These three are in inference.c. The first gives the context of an allocation that is being made,
 * with its stack. */
tm_context tm_infer_context_locked(tm_thread *thread, const tm_context *scope);
bool tm_infer_is_freed_by_own_op_locked(const tm_thread *thread, const tm_allocation *allocation);
/* Charges the nodes that no allocation has followed to the innermost scope. */
void tm_infer_place_nodes_locked(tm_thread *thread);

void tm_scopes_close_all_locked(tm_thread *thread);

/* Marks the outputs of the op that just ended as activations, since it joined an autograd graph. */
void tm_ledger_promote_outputs_locked(const tm_thread *thread);

#endif
