/* torchmem._core.calls: sees module calls and optimizer steps by replacing the C entry point of the
 * Python functions that run them.
 *
 * Torch's own hooks would change the program: Dynamo traces and guards on them, they switch off
 * fused paths, scripted modules refuse them, and a model that has them cannot be pickled. An entry
 * point is invisible from Python, and adds no frame. */
#include "cpython/models.h"

#include <stdatomic.h>

#include "accounting/sampler.h"
#include "cpython/values.h"
#include "torch/linker.h"
#include "trace/recorder.h"
#include "trace/symbols.h"

static TM_VEC(PyObject *) hooked; /* owned */
static PyObject *step_listener;

/* We hook two nested functions on the path of a module call, because either can be bypassed. The
 * outer hook stores its module here, so that the inner hook does not report the same call again. */
static _Thread_local PyObject *entering;

enum {
    MOST_CALLABLE_LAYERS = 8
};

static PyObject *greenlet_name, *call_name, *partial_type; /* kept for good */
static bool follows_greenlets;

/* Identifies the running greenlet by the first chunk of its frame stack, which lives as long as the
 * greenlet does. NULL if the greenlet has run no Python code yet. This reads only the current
 * thread's state, so it does not need the GIL. */
static const void *
current_greenlet(void)
{
    const PyThreadState *thread = PyGILState_GetThisThreadState();
    const _PyStackChunk *chunk = thread != NULL ? thread->datastack_chunk : NULL;
    while (chunk != NULL && chunk->previous != NULL)
        chunk = chunk->previous;
    return chunk;
}

/* Telling greenlets apart slows every event, so it starts only once greenlet has been imported. */
static bool
has_greenlets(void)
{
    if (!follows_greenlets && PyDict_GetItem(PyImport_GetModuleDict(), greenlet_name) != NULL) {
        follows_greenlets = true;
        tm_recorder_follow_tasks(current_greenlet);
    }
    return follows_greenlets;
}

static void
set_entry_point(PyObject *function, vectorcallfunc entry_point)
{
#if PY_VERSION_HEX >= 0x030C0000
    PyFunction_SetVectorcall((PyFunctionObject *)function, entry_point);
#else
    ((PyFunctionObject *)function)->vectorcall = entry_point;
#endif
}

/* The entry point of ordinary Python functions. We hook only functions that have it. */
static vectorcallfunc plain_entry_point;

/* Calls the step listener and returns `result`. The listener is skipped inside a compiled region,
 * where Dynamo would try to compile it. */
static PyObject *
notify_step_listener(const char *kind, PyObject *const *arguments, Py_ssize_t count,
                     PyObject *result)
{
    if (step_listener == NULL || result == NULL ||
        _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
        return result;
    PyObject *listener = Py_NewRef(step_listener);
    PyThreadState_EnterTracing(PyThreadState_Get()); /* Debuggers and profilers do not see it. */
    PyObject *values = PyTuple_New(count);
    for (Py_ssize_t index = 0; values != NULL && index < count; index++)
        PyTuple_SET_ITEM(values, index, Py_NewRef(arguments[index]));
    PyObject *answer = PyObject_CallFunction(listener, "sN", kind, values);
    PyThreadState_LeaveTracing(PyThreadState_Get());
    /* The listener catches its own errors, unless there was no stack or memory left to call it. Any
     * other exception came from one of the program's signal handlers, and must propagate. */
    if (answer == NULL &&
        (PyErr_ExceptionMatches(PyExc_RecursionError) || PyErr_ExceptionMatches(PyExc_MemoryError)))
        PyErr_Clear();
    else if (answer == NULL)
        Py_CLEAR(result);
    Py_XDECREF(answer);
    Py_DECREF(listener);
    return result;
}

/* A scope's key is a counter, since greenlets share a C stack and so a stack address would not be
 * unique. It is odd, so it never equals one of torch's keys, which are aligned pointers. */
static const void *
new_key(void)
{
    static uintptr_t last_key = 1;
    return (const void *)(last_key += 2);
}

static PyObject *
call_module(PyObject *function, PyObject *const *arguments, size_t flags, PyObject *keywords,
            bool is_outer_function)
{
    PyObject *module = PyVectorcall_NARGS(flags) > 0 ? arguments[0] : NULL;
    /* If a greenlet starts with this call, it has no frame yet to identify it by, so the inner hook
     * reports the call instead. */
    if (module == NULL || (!is_outer_function && entering == module) ||
        (has_greenlets() && current_greenlet() == NULL)) {
        entering = NULL;
        return plain_entry_point(function, arguments, flags, keywords);
    }
    bool is_outermost = !tm_recorder_is_in_module_call();
    tm_scope_request request = {.key = new_key(),
                                .kind = TM_SCOPE_MODULE,
                                .module = tm_models_note_call(module, is_outermost),
                                .sequence = -1};
    tm_recorder_begin(&request);
    tm_describe_module(module);
    entering = is_outer_function ? module : NULL;
    PyObject *result = plain_entry_point(function, arguments, flags, keywords);
    entering = NULL;
    tm_recorder_end(request.key);
    Py_ssize_t count =
        PyVectorcall_NARGS(flags) + (keywords != NULL ? PyTuple_GET_SIZE(keywords) : 0);
    return is_outermost ? notify_step_listener("module", arguments, count, result) : result;
}

static PyObject *
on_outer_module_call(PyObject *function, PyObject *const *arguments, size_t flags,
                     PyObject *keywords)
{
    return call_module(function, arguments, flags, keywords, true);
}

static PyObject *
on_inner_module_call(PyObject *function, PyObject *const *arguments, size_t flags,
                     PyObject *keywords)
{
    return call_module(function, arguments, flags, keywords, false);
}

/* The Python function that calling `callable` enters first, as a borrowed reference, or NULL. This
 * runs none of the program's code. */
static PyObject *
function_behind(PyObject *callable)
{
    for (int layers = 0; callable != NULL && layers < MOST_CALLABLE_LAYERS; layers++) {
        if (PyFunction_Check(callable))
            return callable;
        if (PyMethod_Check(callable)) {
            callable = PyMethod_GET_FUNCTION(callable);
        } else if (Py_IS_TYPE(callable, (PyTypeObject *)partial_type)) {
            callable = PyObject_GetAttrString(callable, "func");
            Py_XDECREF(callable); /* The partial keeps it alive. */
            PyErr_Clear();
        } else {
            callable = _PyType_Lookup(Py_TYPE(callable), call_name);
        }
    }
    return NULL;
}

static PyObject *
closure_of_step(PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    for (Py_ssize_t index = 0; keywords != NULL && index < PyTuple_GET_SIZE(keywords); index++)
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(keywords, index), "closure") == 0)
            return function_behind(arguments[count + index]);
    return count > 1 ? function_behind(arguments[1]) : NULL;
}

static PyObject *
on_optimizer_step(PyObject *function, PyObject *const *arguments, size_t flags, PyObject *keywords)
{
    if (PyVectorcall_NARGS(flags) == 0)
        return plain_entry_point(function, arguments, flags, keywords);
    char name[128];
    snprintf(name, sizeof name, "Optimizer.step#%s.step", Py_TYPE(arguments[0])->tp_name);
    tm_scope_request request = {.key = new_key(),
                                .kind = TM_SCOPE_OPTIMIZER,
                                .name = tm_process_name(name),
                                .sequence = -1,
                                .replaces_op_hook = true};
    tm_recorder_begin(&request);
    tm_closure outer = tm_recorder_set_closure(
        (tm_closure){.function = closure_of_step(arguments, PyVectorcall_NARGS(flags), keywords)});
    PyObject *result = plain_entry_point(function, arguments, flags, keywords);
    tm_recorder_set_closure(outer);
    tm_recorder_end(request.key);
    if (result == NULL)
        return result;
    tm_models_tag_optimizer(arguments[0]);
    tm_describe_optimizer(arguments[0]);
    return notify_step_listener("optimizer", arguments, 1, result);
}

/* Skips anything that is not a plain function, or that we or another tool have hooked already. */
static bool
hook(PyObject *function, vectorcallfunc entry_point)
{
    if (!PyFunction_Check(function) || PyVectorcall_Function(function) != plain_entry_point ||
        !TM_VEC_PUSH(&hooked, function))
        return false;
    set_entry_point(Py_NewRef(function), entry_point);
    return true;
}

static PyObject *
detach(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_models_stop();
    tm_recorder_follow_tasks(NULL);
    follows_greenlets = false;
    while (hooked.count > 0) {
        PyObject *function = hooked.items[--hooked.count];
        set_entry_point(function, plain_entry_point);
        Py_DECREF(function);
    }
    Py_RETURN_NONE;
}

static PyObject *
attach(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyTypeObject *module_type, *optimizer_type;
    PyObject *partial, *plain, *outer, *inner;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!OO", &PyType_Type, &module_type, &PyType_Type,
                          &optimizer_type, &PyType_Type, &partial, &PyFunction_Type, &plain, &outer,
                          &inner))
        return NULL;
    tm_error error;
    if (tm_seam_check_enabled("modules", &error) != TM_OK)
        return tm_py_raise(&error);
    plain_entry_point = PyVectorcall_Function(plain);
    if (greenlet_name == NULL && (greenlet_name = PyUnicode_InternFromString("greenlet")) == NULL)
        return NULL;
    if (call_name == NULL && (call_name = PyUnicode_InternFromString("__call__")) == NULL)
        return NULL;
    Py_XSETREF(partial_type, Py_NewRef(partial));
    if (!tm_models_start(module_type, optimizer_type))
        return NULL;
    has_greenlets();
    hook(outer, on_outer_module_call);
    hook(inner, on_inner_module_call);
    Py_RETURN_NONE;
}

static PyObject *
hook_step(PyObject *Py_UNUSED(module), PyObject *function)
{
    hook(function, on_optimizer_step);
    Py_RETURN_NONE;
}

static PyObject *
add(PyObject *Py_UNUSED(module), PyObject *subject)
{
    tm_models_add(subject, NULL);
    Py_RETURN_NONE;
}

static PyObject *
search_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_models_search_heap();
    Py_RETURN_NONE;
}

static PyObject *
set_step_listener(PyObject *Py_UNUSED(module), PyObject *listener)
{
    PyObject *previous = step_listener != NULL ? step_listener : Py_NewRef(Py_None);
    step_listener = listener != Py_None ? Py_NewRef(listener) : NULL;
    return previous;
}

static atomic_bool is_tick_pending;

static int
notify_of_tick(void *Py_UNUSED(unused))
{
    is_tick_pending = false;
    PyObject *result = notify_step_listener("clock", NULL, 0, Py_NewRef(Py_None));
    Py_XDECREF(result);
    return result != NULL ? 0 : -1;
}

static void
request_tick(void)
{
    if (!atomic_exchange(&is_tick_pending, true) && !tm_py_call_soon(notify_of_tick))
        is_tick_pending = false;
}

/* A program that calls no module and no optimizer is measured by the clock instead. */
static PyObject *
set_clock(PyObject *Py_UNUSED(module), PyObject *on)
{
    is_tick_pending = false;
    tm_sampler_set_clock_listener(on == Py_True ? request_tick : NULL);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"add", add, METH_O, NULL},
    {"attach", attach, METH_VARARGS, NULL},
    {"detach", detach, METH_NOARGS, NULL},
    {"hook_step", hook_step, METH_O, NULL},
    {"search_heap", search_heap, METH_NOARGS, NULL},
    {"set_clock", set_clock, METH_O, NULL},
    {"set_step_listener", set_step_listener, METH_O, NULL},
    {0},
};

TM_MODULE_PART(calls, functions, NULL);
