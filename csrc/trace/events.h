/* The terms and types that recording, trace files and analyses share.
 *
 *   allocation  One block, from its allocation to its free. Its serial number is never reused.
 *   scope       Something that begins and ends on a thread: an op, an autograd node, a module call.
 *   ledger      The allocations that are alive now.
 *   log         The events of one recording, as they are written. A trace is a log being read.
 *   device      A CUDA index, TM_CPU or TM_META.
 *   dtype       Torch's number for a tensor's type plus 1, or 0 if it is not known.
 *   borrowed    CPU memory that tensors use but torch's allocator did not provide.
 *
 * The numbers in these enums are part of the file format: add to them, never renumber. */
#ifndef TM_TRACE_EVENTS_H
#define TM_TRACE_EVENTS_H

#include "base/container.h"

#define TM_CPU (-1)
#define TM_META 127         /* Its blocks take no memory. Only logs see them. */
#define TM_DEVICE_SLOTS 129 /* arrays by device are indexed by device + 1 */

/* A reader refuses a trace with more live bytes than this on one device, so that every sum of sizes
 * fits an int64_t. */
#define TM_MOST_LIVE_BYTES ((uint64_t)1 << 60)

#define TM_TRACE_VERSION 2
#define TM_CHUNK_SYMBOLS TM_CHUNK_TYPE('S', 'Y', 'M', 'S')
#define TM_CHUNK_EVENTS TM_CHUNK_TYPE('E', 'V', 'T', 'S')

typedef enum {
    TM_PHASE_FORWARD,
    TM_PHASE_BACKWARD,
    TM_PHASE_OPTIMIZER,
    TM_PHASE_COUNT
} tm_phase;

typedef enum {
    TM_CATEGORY_OTHER,
    TM_CATEGORY_PARAMETER,
    TM_CATEGORY_BUFFER,
    TM_CATEGORY_GRADIENT,
    TM_CATEGORY_OPTIMIZER_STATE,
    TM_CATEGORY_ACTIVATION,
    TM_CATEGORY_TEMPORARY,
    TM_CATEGORY_WORKSPACE,
    TM_CATEGORY_COUNT,
} tm_category;

/* Where a block's memory came from. Every kind but the first is borrowed. */
typedef enum {
    TM_KIND_ALLOCATED,
    TM_KIND_MAPPED, /* a file, or an object of Python's mmap module */
    TM_KIND_NUMPY,
    TM_KIND_SHARED, /* torch's shared memory, as the batches of DataLoader workers are in */
    TM_KIND_PINNED,
    TM_KIND_EXTERNAL, /* a buffer, DLPack, or an extension's from_blob */
    TM_KIND_COUNT,
} tm_memory_kind;

/* A block's flags in a log are its dtype, kind, category and phase, from the highest bits down. */
enum {
    TM_FLAGS_CATEGORY_SHIFT = 2,
    TM_FLAGS_KIND_SHIFT = 5,
    TM_FLAGS_DTYPE_SHIFT = 8,
    TM_DTYPE_BYTES = 1,  /* uint8, which torch also uses for memory that has no type */
    TM_DTYPE_COUNT = 64, /* so that the flags fit a varint of two bytes */
};

_Static_assert(TM_CATEGORY_COUNT == 1 << (TM_FLAGS_KIND_SHIFT - TM_FLAGS_CATEGORY_SHIFT),
               "a reader takes every value of the category's bits for a category");

typedef enum {
    TM_SCOPE_OP,       /* a call through the dispatcher */
    TM_SCOPE_FUNCTION, /* a custom autograd function, TorchScript, or a compiled region */
    TM_SCOPE_USER,     /* record_function */
    TM_SCOPE_ENGINE,   /* the autograd engine's work around one node: hooks and gradient sums */
    TM_SCOPE_NODE,     /* an autograd node */
    TM_SCOPE_MODULE,
    TM_SCOPE_OPTIMIZER,
    TM_SCOPE_KIND_COUNT,
} tm_scope_kind;

/* Names, stacks and modules are numbers in a tm_symbols. */
typedef struct {
    int64_t sequence; /* autograd's, or -1 */
    uint32_t name, overload, stack, module;
    uint8_t kind, phase;
    bool is_outermost; /* an op in no other op, or a forward module call in no other module */
} tm_scope;

/* The phase that this scope marks from its beginning to its end, or TM_PHASE_COUNT for none. */
static inline int
tm_phase_marked_by(const tm_scope *scope)
{
    if (scope->kind == TM_SCOPE_ENGINE || scope->kind == TM_SCOPE_NODE)
        return TM_PHASE_BACKWARD;
    if (scope->kind == TM_SCOPE_OPTIMIZER)
        return TM_PHASE_OPTIMIZER;
    return scope->kind == TM_SCOPE_MODULE && scope->is_outermost ? TM_PHASE_FORWARD
                                                                 : TM_PHASE_COUNT;
}

typedef struct {
    uint64_t serial, address, size_bytes;
    uint32_t stack, module;
    uint32_t op;    /* the name of the outermost op, or of the node or function, that made it */
    uint32_t label; /* for a tensor of a module or an optimizer, its name: "fc.weight" */
    uint32_t thread;
    int8_t device;
    uint8_t dtype, category;
    unsigned phase : 2;
    bool is_existing : 1; /* it was made before the observation began */
    bool is_tagged : 1;   /* its category was set explicitly, not inferred from its lifetime */
    bool is_indexed : 1;  /* only in the ledger: see block_index.h */
    unsigned kind : 3;
} tm_allocation;

_Static_assert(sizeof(tm_allocation) == 48, "every allocation and free copies or reads one");

/* An event is this byte and then varints. docs/file-formats.md lists the fields. */
typedef enum {
    TM_EVENT_START,  /* the first event: where serials and ticks count from */
    TM_EVENT_CLOCK,  /* ties ticks to nanoseconds */
    TM_EVENT_THREAD, /* the events that follow belong to this thread */
    TM_EVENT_BEGIN,
    TM_EVENT_END,
    TM_EVENT_EXISTING,
    TM_EVENT_ALLOCATE,
    TM_EVENT_FREE,
    TM_EVENT_TAG,      /* an allocation's category, module and label became known */
    TM_EVENT_RESERVED, /* a device's reserved bytes changed */
    TM_EVENT_ACTIVE,   /* a sample of a device's active bytes */
    TM_EVENT_DETAIL,   /* a kind and opaque bytes; readers skip kinds that they do not know */
    TM_EVENT_REBASE,   /* the address that the next allocation's is relative to */
    TM_EVENT_DTYPE,    /* an allocation's dtype became known */
    TM_EVENT_TYPE_COUNT,
} tm_event_type;

/* Kinds of TM_EVENT_DETAIL. Kinds below TM_DETAIL_FAILURE describe tensors, and are in values.h. */
enum {
    TM_DETAIL_FAILURE = 64, /* failure.h */
    TM_DETAIL_EARLIER,      /* this and the next four: earlier.h */
    TM_DETAIL_EARLIER_TOTALS,
    TM_DETAIL_EARLIER_MOMENT,
    TM_DETAIL_EARLIER_BLOCK,
    TM_DETAIL_EARLIER_FAILURE,
    TM_DETAIL_REQUEST,  /* requests.h; it describes the next allocation */
    TM_DETAIL_USE,      /* a block's serial, and the stream that was given to record_stream */
    TM_DETAIL_EMPTYING, /* empty_cache() was called */
    TM_DETAIL_SPILLED,  /* a device, and the bytes of host pages that it now has */
};

/* A chunk of a log or a trace that holds neither events nor symbols. */
typedef struct {
    uint32_t type, size;
    uint8_t *bytes; /* owned */
} tm_attachment;

typedef TM_VEC(tm_attachment) tm_attachments;

/* Adds a copy of the bytes. False when memory runs out. */
static inline bool
tm_attachments_add(tm_attachments *attachments, uint32_t type, const void *bytes, size_t size)
{
    tm_attachment added = {type, (uint32_t)size, tm_vec_copy_items(bytes, size)};
    if ((added.bytes != NULL || size == 0) && TM_VEC_PUSH(attachments, added))
        return true;
    free(added.bytes);
    return false;
}

static inline void
tm_attachments_free(tm_attachments *attachments)
{
    for (size_t index = 0; index < attachments->count; index++)
        free(attachments->items[index].bytes);
    TM_VEC_FREE(attachments);
}

#endif
