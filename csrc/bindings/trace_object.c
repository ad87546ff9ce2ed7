/* torchmem._core.trace: loading and saving a trace, its symbols, and its moments. */
#include "bindings/trace_object.h"

#include "bindings/moment_object.h"
#include "torch/distributed_buffers.h"
#include "trace/tables.h"

/* A pass over this many chunks or fewer does not release the GIL. Threads that poll a live
 * recording then never find its pass in use, and can all resume it. */
#define MOST_CHUNKS_READ_WITH_GIL 16

PyObject *
tm_py_wrap_trace(tm_trace *trace, tm_summary_pass **pass, PyObject *log)
{
    tm_summary summary = {0};
    tm_error error;
    bool is_long = tm_summary_chunks_to_read(*pass, trace) > MOST_CHUNKS_READ_WITH_GIL;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    tm_status status = tm_summary_resume(pass, &summary, trace, &error);
    if (status == TM_OK)
        summary.category_by_stack = tm_categorize_distributed_stacks(&trace->symbols);
    if (is_long)
        PyEval_RestoreThread(thread);
    tm_trace_object *self = status == TM_OK ? PyObject_New(tm_trace_object, &tm_trace_type) : NULL;
    if (self == NULL) {
        tm_summary_free(&summary);
        tm_trace_free(trace);
        return status != TM_OK ? tm_py_raise(&error) : NULL;
    }
    self->trace = trace;
    self->summary = summary;
    self->log = Py_XNewRef(log);
    return (PyObject *)self;
}

static void
trace_dealloc(tm_trace_object *self)
{
    tm_summary_free(&self->summary);
    tm_trace_free(self->trace);
    Py_XDECREF(self->log);
    PyObject_Free(self);
}

PyObject *
tm_py_seconds(const tm_trace_object *trace, uint64_t ticks)
{
    return ticks == TM_NEVER
               ? Py_NewRef(Py_None)
               : PyFloat_FromDouble((double)ticks * trace->summary.ns_per_tick * 1e-9);
}

PyObject *
tm_py_seconds_or_age(const tm_trace_object *trace, uint64_t ticks, uint64_t age_ns)
{
    return age_ns != 0 ? PyFloat_FromDouble((double)age_ns * -1e-9) : tm_py_seconds(trace, ticks);
}

PyObject *
tm_py_optional_index(uint32_t index)
{
    return index == TM_NO_INDEX ? Py_NewRef(Py_None) : PyLong_FromUnsignedLong(index);
}

PyObject *
tm_py_allocation_row(const tm_trace_object *trace, const tm_played_allocation *played)
{
    const tm_symbols *symbols = &trace->trace->symbols;
    const tm_allocation *block = &played->allocation;
    return Py_BuildValue(
        "KKKKiNNIssININsi", played->index, block->serial, block->address, block->size_bytes,
        block->device, tm_py_optional_name(tm_symbols_name(symbols, block->op)),
        tm_py_optional_index(played->op_index), block->module, tm_phase_name(block->phase),
        tm_category_name(block->category), block->stack,
        tm_py_optional_name(tm_symbols_name(symbols, block->label)), block->thread,
        PyBool_FromLong(block->is_existing), tm_kind_name(block->kind), block->dtype);
}

static PyObject *
trace_facts(tm_trace_object *self, PyObject *Py_UNUSED(unused))
{
    static const char *const states[] = {[TM_FILE_READING] = "truncated",
                                         [TM_FILE_COMPLETE] = "complete",
                                         [TM_FILE_TRUNCATED] = "truncated",
                                         [TM_FILE_DAMAGED] = "damaged"};
    const tm_summary *summary = &self->summary;
    return Py_BuildValue("sKKKKN", states[self->trace->state], summary->event_count,
                         summary->scope_count, summary->op_count, summary->allocation_count,
                         tm_py_seconds(self, summary->duration_ticks));
}

static PyObject *
trace_dropped(tm_trace_object *self, PyObject *Py_UNUSED(unused))
{
    const tm_earlier_totals *dropped = &self->summary.dropped;
    return self->summary.answers_for_whole_run
               ? Py_BuildValue("KK", dropped->op_count, dropped->allocation_count)
               : Py_NewRef(Py_None);
}

static PyObject *
trace_has_backward(tm_trace_object *self, PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(self->summary.has_phase[TM_PHASE_BACKWARD]);
}

static PyObject *
trace_has_name(tm_trace_object *self, PyObject *argument)
{
    const tm_symbols *symbols = &self->trace->symbols;
    const char *name = PyUnicode_AsUTF8(argument);
    bool is_found = false;
    for (uint32_t each = 0; name != NULL && each < tm_symbols_count(symbols).names; each++)
        is_found |= strcmp(tm_symbols_name(symbols, each), name) == 0;
    return name != NULL ? PyBool_FromLong(is_found) : NULL;
}

static PyObject *
trace_devices(tm_trace_object *self, PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    for (int slot = 0; list != NULL && slot < TM_DEVICE_SLOTS; slot++) {
        const tm_device_summary *device = &self->summary.devices[slot];
        if (device->peak_bytes != 0 &&
            !tm_py_append_new(list, Py_BuildValue("iKKKKKKKK", slot - 1, device->start_bytes,
                                                  device->peak_bytes, device->end_bytes,
                                                  device->peak_reserved_bytes, device->peak_event,
                                                  device->allocation_count,
                                                  device->largest_activation_bytes,
                                                  device->held_peak_spilled_bytes)))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *
trace_modules(tm_trace_object *self, PyObject *Py_UNUSED(unused))
{
    const tm_symbols *symbols = &self->trace->symbols;
    PyObject *list = PyList_New(0);
    for (uint32_t number = 1; list != NULL && number < tm_symbols_count(symbols).modules;
         number++) {
        const tm_module_name *name = tm_symbols_module(symbols, number);
        uint8_t uses = self->summary.module_uses.items[number];
        if (uses != 0 &&
            !tm_py_append_new(
                list,
                Py_BuildValue("INNNINN", number, tm_py_name(tm_symbols_name(symbols, name->path)),
                              tm_py_name(tm_symbols_name(symbols, name->type)),
                              tm_py_name(tm_symbols_name(symbols, name->root_type)),
                              name->root_number, PyBool_FromLong(name->root_was_passed),
                              PyBool_FromLong(uses & TM_MODULE_RAN))))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *
trace_frames(tm_trace_object *self, PyObject *arguments)
{
    unsigned int stack;
    int only_charged;
    if (!PyArg_ParseTuple(arguments, "Ip", &stack, &only_charged))
        return NULL;
    tm_named_frames named = {0};
    if (!tm_name_stack(&self->trace->symbols, stack,
                       only_charged ? TM_FORWARD_LINE : TM_WHOLE_STACK, &named))
        PyErr_NoMemory();
    return tm_py_frames(&named);
}

static PyObject *
trace_library_frame(tm_trace_object *self, PyObject *argument)
{
    const tm_symbols *symbols = &self->trace->symbols;
    size_t stack;
    if (!tm_py_index_below(argument, tm_symbols_count(symbols).stacks, &stack))
        return NULL;
    uint32_t frame = tm_symbols_library_frame(symbols, (uint32_t)stack);
    return frame != 0 ? tm_py_frame(tm_name_frame(symbols, frame)) : Py_NewRef(Py_None);
}

static PyObject *
trace_attachments(tm_trace_object *self, PyObject *arguments)
{
    uint32_t type;
    if (!PyArg_ParseTuple(arguments, "O&", tm_py_to_attachment_type, &type))
        return NULL;
    PyObject *list = PyList_New(0);
    for (size_t index = 0; list != NULL && index < self->trace->attachments.count; index++) {
        const tm_attachment *chunk = &self->trace->attachments.items[index];
        if (chunk->type == type &&
            !tm_py_append_new(list, PyBytes_FromStringAndSize((char *)chunk->bytes, chunk->size)))
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *
trace_save(tm_trace_object *self, PyObject *arguments)
{
    PyObject *path;
    tm_attachment extra = {0};
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&O&y#", PyUnicode_FSConverter, &path,
                          tm_py_to_attachment_type, &extra.type, &extra.bytes, &size))
        return NULL;
    extra.size = (uint32_t)size;
    tm_error error;
    tm_status status;
    Py_BEGIN_ALLOW_THREADS
    status = tm_trace_save(self->trace, PyBytes_AS_STRING(path), &extra, &error);
    Py_END_ALLOW_THREADS
    Py_DECREF(path);
    return tm_py_none_or_raise(status, &error);
}

static PyObject *
trace_moment(tm_trace_object *self, PyObject *arguments)
{
    int device;
    unsigned long long event_number;
    if (!PyArg_ParseTuple(arguments, "O&K", tm_py_to_device, &device, &event_number))
        return NULL;
    tm_moment moment;
    tm_error error;
    tm_status status;
    Py_BEGIN_ALLOW_THREADS
    status = tm_moment_at(&moment, self->trace, &self->summary, device, event_number, &error);
    Py_END_ALLOW_THREADS
    return status == TM_OK ? tm_py_wrap_moment(self, &moment) : tm_py_raise(&error);
}

PyTypeObject tm_trace_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchmem._core.trace.Trace",
    .tp_basicsize = sizeof(tm_trace_object),
    .tp_dealloc = (destructor)trace_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"attachments", TM_PY_FUNCTION(trace_attachments), METH_VARARGS, NULL},
            {"has_backward", TM_PY_FUNCTION(trace_has_backward), METH_NOARGS, NULL},
            {"has_name", TM_PY_FUNCTION(trace_has_name), METH_O, NULL},
            {"devices", TM_PY_FUNCTION(trace_devices), METH_NOARGS, NULL},
            {"dropped", TM_PY_FUNCTION(trace_dropped), METH_NOARGS, NULL},
            {"facts", TM_PY_FUNCTION(trace_facts), METH_NOARGS, NULL},
            {"frames", TM_PY_FUNCTION(trace_frames), METH_VARARGS, NULL},
            {"library_frame", TM_PY_FUNCTION(trace_library_frame), METH_O, NULL},
            {"modules", TM_PY_FUNCTION(trace_modules), METH_NOARGS, NULL},
            {"moment", TM_PY_FUNCTION(trace_moment), METH_VARARGS, NULL},
            {"save", TM_PY_FUNCTION(trace_save), METH_VARARGS, NULL},
            {0},
        },
};

static PyObject *
load(PyObject *Py_UNUSED(module), PyObject *argument)
{
    PyObject *path;
    if (!PyUnicode_FSConverter(argument, &path))
        return NULL;
    tm_trace *trace;
    tm_error error;
    tm_status status;
    Py_BEGIN_ALLOW_THREADS
    status = tm_trace_load(PyBytes_AS_STRING(path), &trace, &error);
    Py_END_ALLOW_THREADS
    Py_DECREF(path);
    if (status != TM_OK)
        return tm_py_raise(&error);
    tm_summary_pass *pass = NULL;
    PyObject *result = tm_py_wrap_trace(trace, &pass, NULL);
    tm_summary_pass_free(pass);
    return result;
}

static PyMethodDef functions[] = {{"load", load, METH_O, NULL}, {0}};
static PyTypeObject *const types[] = {&tm_trace_type, &tm_moment_type, NULL};

TM_MODULE_PART(trace, functions, types);
