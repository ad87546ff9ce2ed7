/* Each thread's open scopes, and the module, phase, op and stack that they imply. */
#include "trace/recorder_state.h"

#include <sys/mman.h>

#include "base/clock.h"
#include "trace/symbols.h"

/* Where each recent autograd node was made, by sequence number. It is a ring of fixed size, so a
 * node is forgotten once ORIGIN_COUNT later nodes exist. */
typedef struct {
    uint64_t key;
    uint32_t stack, module;
} node_origin;

enum {
    ORIGIN_COUNT = 1 << 18,
    /* An in-place op on a view makes several nodes, but we see only its first sequence number. */
    MOST_NODES_OF_AN_OP = 4,
};

static node_origin *origins;
static const tm_context no_context;

static node_origin *
origin_slot(uint64_t thread, int64_t sequence, uint64_t *key)
{
    *key = thread << 44 ^ ((uint64_t)sequence + 1);
    return &origins[((uint64_t)sequence + thread * 0x9E3779B1u) % ORIGIN_COUNT];
}

static const node_origin *
find_origin(const tm_scope_request *node)
{
    for (int64_t back = 0; origins != NULL && back < MOST_NODES_OF_AN_OP; back++) {
        if (node->sequence < back)
            break;
        uint64_t key;
        const node_origin *origin = origin_slot(node->sequence_thread, node->sequence - back, &key);
        if (origin->key == key)
            return origin;
    }
    return NULL;
}

/* Skips record_function scopes. They may outlive their parents, so their context may be stale. */
static tm_open_scope *
innermost_scope(const tm_thread *thread)
{
    for (size_t depth = thread->scopes.count; depth > 0; depth--)
        if (TM_LIKELY(thread->scopes.items[depth - 1].scope.kind != TM_SCOPE_USER))
            return &thread->scopes.items[depth - 1];
    return NULL;
}

static const void *
innermost_frame(void)
{
    return tm_recorder.sources.innermost_frame != NULL ? tm_recorder.sources.innermost_frame()
                                                       : NULL;
}

static bool
is_in_closure(const tm_thread *thread)
{
    return thread->closure.function != NULL && tm_recorder.sources.is_running != NULL &&
           tm_recorder.sources.is_running(thread->closure.function, thread->closure.outer_frame);
}

tm_closure
tm_recorder_set_closure(tm_closure closure)
{
    tm_recorder_lock();
    tm_thread *thread = tm_recorder_thread_locked();
    tm_closure previous = thread->closure;
    if (closure.outer_frame == NULL)
        closure.outer_frame = innermost_frame();
    if (thread->number != 0)
        thread->closure = closure;
    tm_recorder_unlock();
    return previous;
}

const tm_context *
tm_scopes_context_locked(const tm_thread *thread)
{
    TM_ASSERT_RECORDER_LOCKED();
    const tm_open_scope *open = innermost_scope(thread);
    if (open != NULL && TM_UNLIKELY(open->scope.kind == TM_SCOPE_OPTIMIZER) &&
        is_in_closure(thread))
        return &no_context;
    if (open == NULL && tm_recorder.last_in_op != thread && tm_recorder.last_in_op != NULL &&
        tm_recorder.sources.is_op_worker != NULL && tm_recorder.sources.is_op_worker())
        open = innermost_scope(tm_recorder.last_in_op);
    return open != NULL ? &open->context : &no_context;
}

static uint32_t
with_backward_marker(uint32_t stack)
{
    tm_symbols *symbols = tm_process_symbols_acquire();
    uint32_t name = tm_symbols_add_name(symbols, "<backward>", strlen("<backward>"));
    stack = tm_symbols_add_call(symbols, stack, (tm_frame){name, name, 0, TM_RANK_BACKWARD_MARKER});
    tm_process_symbols_release();
    return stack;
}

static bool
runs_no_new_python(const tm_context *context, const void *frame)
{
    return context->is_native && (frame == context->frame || frame == NULL);
}

static uint32_t
stack_at(const tm_context *context, const void *frame)
{
    if (runs_no_new_python(context, frame))
        return context->stack;
    if (frame == NULL)
        return context->node_stack;
    if (context->node_stack == 0)
        return tm_recorder.sources.capture_stack(0, NULL);
    uint32_t base =
        context->is_recomputation ? context->node_stack : with_backward_marker(context->node_stack);
    return tm_recorder.sources.capture_stack(base, context->node_frame);
}

uint32_t
tm_scopes_stack_locked(const tm_context *context)
{
    TM_ASSERT_RECORDER_LOCKED();
    return stack_at(context, innermost_frame());
}

bool
tm_scopes_runs_python_locked(const tm_context *context)
{
    return !runs_no_new_python(context, innermost_frame());
}

void
tm_scopes_place_node_locked(uint64_t sequence_thread, int64_t sequence, uint32_t stack,
                            uint32_t module)
{
    if (origins == NULL)
        return;
    uint64_t key;
    node_origin *slot = origin_slot(sequence_thread, sequence, &key);
    *slot = (node_origin){key, stack, module};
}

static void
enter_op(tm_thread *thread, const tm_scope_request *request, tm_open_scope *open)
{
    tm_context *context = &open->context;
    const void *frame = innermost_frame();
    bool has_sequence = request->sequence >= 0;
    if (context->phase == TM_PHASE_BACKWARD && has_sequence && !runs_no_new_python(context, frame))
        context->is_recomputation = true;
    context->in_python_kernel |= context->in_op && frame != context->frame && frame != NULL;
    context->stack = stack_at(context, frame);
    context->frame = frame;
    context->is_native = request->kind == TM_SCOPE_OP;

    if (!context->in_op) {
        context->op = request->name;
        if (request->kind == TM_SCOPE_OP) {
            context->in_op = open->scope.is_outermost = true;
            context->op_first_serial = tm_recorder.last_serial + 1;
            thread->op_outputs.count = 0;
            tm_recorder.last_in_op = thread;
        } else if (has_sequence) {
            context->in_model = true;
        }
    }
    /* An op that makes no node has the same sequence number as the next op that does make one, so
     * the last write to a slot is the right one. */
    if (has_sequence)
        tm_scopes_place_node_locked(request->sequence_thread, request->sequence, context->stack,
                                    context->module);
}

static void
enter_backward(tm_thread *thread, const tm_scope_request *request, tm_open_scope *open)
{
    /* AccumulateGrad has no sequence number, and an engine scope begins before its node's number is
     * known. Both take the origin of the previous node, whose output they process. */
    if (request->kind == TM_SCOPE_NODE && request->sequence >= 0) {
        const node_origin *origin = find_origin(request);
        thread->last_node_stack = origin != NULL ? origin->stack : 0;
        thread->last_node_module = origin != NULL ? origin->module : 0;
    }
    const void *frame = innermost_frame();
    uint32_t stack = thread->last_node_stack;
    open->context = (tm_context){
        .stack = stack != 0 ? stack : stack_at(&no_context, frame),
        .module = thread->last_node_module,
        .op = request->name,
        .phase = TM_PHASE_BACKWARD,
        .is_native = true,
        .frame = frame,
        .node_stack = stack,
        .node_frame = frame,
    };
    tm_open_scope *parent = innermost_scope(thread);
    if (request->kind == TM_SCOPE_NODE && parent != NULL && parent->scope.kind == TM_SCOPE_ENGINE)
        parent->context = open->context;
}

static void
enter_module(const tm_scope_request *request, tm_open_scope *open)
{
    tm_context *context = &open->context;
    if (context->phase == TM_PHASE_BACKWARD)
        context->is_recomputation = true;
    else
        context->phase = TM_PHASE_FORWARD; /* An optimizer may call the model itself. */
    open->scope.is_outermost = !context->in_module && context->phase == TM_PHASE_FORWARD;
    if (request->module != 0)
        context->module = request->module;
    if (!context->in_op)
        context->op = 0;
    context->in_module = context->in_model = true;
    context->is_native = false;
    context->stack = 0;
}

static void
begin_locked(const tm_scope_request *request)
{
    tm_thread *thread = tm_recorder_thread_locked();
    if (thread->number == 0 || !TM_VEC_RESERVE(&thread->scopes, thread->scopes.count + 1))
        return;
    if (TM_UNLIKELY(tm_recorder.sources.infers_ops))
        tm_infer_place_nodes_locked(thread);
    tm_open_scope *open = &thread->scopes.items[thread->scopes.count];
    open->key = request->key;
    open->context = *tm_scopes_context_locked(thread);
    open->scope = (tm_scope){
        .sequence = TM_MAX(request->sequence, -1),
        .name = request->name,
        .overload = request->overload,
        .kind = (uint8_t)request->kind,
    };
    if (request->kind == TM_SCOPE_OP || request->kind == TM_SCOPE_FUNCTION) {
        enter_op(thread, request, open);
    } else if (request->kind == TM_SCOPE_ENGINE || request->kind == TM_SCOPE_NODE) {
        enter_backward(thread, request, open);
    } else if (request->kind == TM_SCOPE_MODULE) {
        enter_module(request, open);
    } else {
        if (request->kind == TM_SCOPE_OPTIMIZER)
            open->context = (tm_context){.phase = TM_PHASE_OPTIMIZER};
        open->context.stack = tm_scopes_stack_locked(&open->context);
    }
    open->scope.stack = open->context.stack;
    open->scope.module = open->context.module;
    open->scope.phase = open->context.phase;
    TM_ASSERT(open->scope.kind < TM_SCOPE_KIND_COUNT && open->scope.phase < TM_PHASE_COUNT);
    thread->scopes.count++;
    TM_FOR_EACH_LOG (log)
        tm_log_begin(log, thread->number, tm_ticks(), &open->scope);
}

void
tm_recorder_begin(const tm_scope_request *request)
{
    tm_lock_acquire(&tm_recorder.lock);
    if (TM_LIKELY(tm_recorder.follows_scopes) &&
        (!request->replaces_op_hook || tm_recorder.sources.infers_ops))
        begin_locked(request);
    tm_lock_release(&tm_recorder.lock);
}

static void
close_scope(tm_thread *thread, size_t index)
{
    TM_ASSERT_RECORDER_LOCKED();
    TM_ASSERT(index < thread->scopes.count);
    size_t depth = --thread->scopes.count - index;
    if (TM_UNLIKELY(depth != 0))
        memmove(&thread->scopes.items[index], &thread->scopes.items[index + 1],
                depth * sizeof(tm_open_scope));
    TM_FOR_EACH_LOG (log)
        tm_log_end(log, thread->number, tm_ticks(), depth);
}

void
tm_scopes_close_all_locked(tm_thread *thread)
{
    while (thread->scopes.count != 0)
        close_scope(thread, thread->scopes.count - 1);
}

static tm_open_scope *
find_scope(const tm_thread *thread, const void *key)
{
    for (size_t depth = thread->scopes.count; depth > 0; depth--)
        if (TM_LIKELY(thread->scopes.items[depth - 1].key == key))
            return &thread->scopes.items[depth - 1];
    return NULL;
}

static bool
is_outermost_op(const tm_open_scope *open)
{
    return open->scope.kind == TM_SCOPE_OP && open->scope.is_outermost;
}

bool
tm_recorder_is_outermost_op(const void *key)
{
    tm_recorder_lock();
    const tm_open_scope *open = find_scope(tm_recorder_thread_locked(), key);
    bool is_outermost = open != NULL && is_outermost_op(open);
    tm_recorder_unlock();
    return is_outermost;
}

static void
end_locked(const void *key)
{
    tm_thread *thread = tm_recorder_thread_locked();
    tm_open_scope *open = find_scope(thread, key);
    if (TM_UNLIKELY(tm_recorder.sources.infers_ops) && open != NULL)
        tm_infer_place_nodes_locked(thread);
    for (tm_thread *other = tm_recorder.threads; open == NULL && other != NULL; other = other->next)
        open = find_scope(thread = other, key);
    if (open == NULL)
        return;

    if (TM_UNLIKELY(thread->meta_candidates.count != 0) && !open->context.in_python_kernel)
        tm_meta_blocks_accept_locked(thread);
    if (is_outermost_op(open) && thread->op_outputs.count != 0 && open->scope.sequence >= 0 &&
        tm_recorder.sources.next_sequence != NULL &&
        tm_recorder.sources.next_sequence() > (uint64_t)open->scope.sequence)
        tm_ledger_promote_outputs_locked(thread);
    close_scope(thread, (size_t)(open - thread->scopes.items));
}

void
tm_recorder_end(const void *key)
{
    tm_lock_acquire(&tm_recorder.lock);
    if (tm_recorder.follows_scopes)
        end_locked(key);
    tm_lock_release(&tm_recorder.lock);
}

bool
tm_scopes_is_in_call_locked(const tm_thread *thread)
{
    return innermost_scope(thread) != NULL;
}

bool
tm_recorder_is_in_module_call(void)
{
    bool is_inside = false;
    tm_recorder_lock();
    const tm_thread *thread = tm_recorder_thread_locked();
    for (size_t index = 0; !is_inside && index < thread->scopes.count; index++)
        is_inside = thread->scopes.items[index].scope.kind == TM_SCOPE_MODULE;
    tm_recorder_unlock();
    return is_inside;
}

uint32_t
tm_recorder_current_module(void)
{
    tm_recorder_lock();
    const tm_context *context = tm_scopes_context_locked(tm_recorder_thread_locked());
    uint32_t module = context->in_module ? context->module : 0;
    tm_recorder_unlock();
    return module;
}

void
tm_recorder_follow_scopes(bool follow)
{
    const size_t origins_bytes = ORIGIN_COUNT * sizeof(node_origin);
    tm_recorder_lock();
    if (follow && origins == NULL) {
        /* We use mmap, so that a short recording pays only for the pages that it touches. */
        void *pages =
            mmap(NULL, origins_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        origins = pages != MAP_FAILED ? pages : NULL;
    } else if (!follow) {
        if (origins != NULL)
            munmap(origins, origins_bytes);
        origins = NULL;
        for (tm_thread *thread = tm_recorder.threads; thread != NULL; thread = thread->next) {
            tm_scopes_close_all_locked(thread);
            thread->last_node_stack = thread->last_node_module = 0;
        }
    }
    tm_recorder.follows_scopes = follow;
    tm_recorder_unlock();
}
