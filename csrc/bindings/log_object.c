/* torchmem._core.log: a log, from its start to the trace that it becomes. */
#include "bindings/following.h"

#include "accounting/sampler.h"
#include "cpython/models.h"
#include "cpython/object_seam.h"
#include "trace/details.h"
#include "trace/log_file.h"
#include "trace/log_sigterm.h"
#include "trace/log_window.h"
#include "trace/recorder.h"

#define FIRST_FLUSH_TIMEOUT_NS 250000000u
#define MOST_STANDBY_WINDOW_BYTES (16 * TM_MIB)

typedef struct {
    PyObject_HEAD
    tm_log *log;
    tm_summary_pass *pass; /* the summary's pass, where the last trace() left it; or NULL */
    bool bounds_symbols;   /* it limits the process's symbol table while it records */
    bool is_sampled;       /* it is attached to the sampler of the whole job */
    enum {
        NEW,
        RECORDING,
        STOPPING,
        STOPPED
    } state;
} log_object;

static PyObject *
wrong_state(void)
{
    return PyErr_Format(PyExc_RuntimeError, "the recording is not in a state that allows this");
}

static PyObject *
log_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments), PyObject *Py_UNUSED(keywords))
{
    log_object *self = (log_object *)PyType_GenericAlloc(type, 0);
    if (self != NULL && (!tm_process_symbols_init() || (self->log = tm_log_new()) == NULL)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void
count_bounding_log(const log_object *self, int change)
{
    tm_process_symbols_acquire()->bounding_log_count += self->bounds_symbols ? change : 0;
    tm_process_symbols_release();
}

static tm_status
stop(log_object *self, bool program_failed, tm_error *error)
{
    tm_status status = TM_OK;
    if (self->state == RECORDING)
        count_bounding_log(self, -1);
    self->state = STOPPING;
    tm_log_unguard(self->log);
    tm_details_stop(self->log);
    if (self->is_sampled)
        tm_sampler_detach(self->log);
    tm_recorder_remove_log(self->log);
    if (self->log->file != NULL) {
        Py_BEGIN_ALLOW_THREADS
        status = tm_log_file_finish(self->log->file, program_failed, error);
        Py_END_ALLOW_THREADS
    }
    self->state = STOPPED;
    return status;
}

static void
log_dealloc(log_object *self)
{
    if (self->log != NULL && self->state != STOPPED)
        stop(self, true, NULL);
    tm_summary_pass_free(self->pass);
    if (self->log != NULL) { /* Traces keep this object alive, so none is using the log now. */
        tm_log_file_free(self->log->file);
        tm_log_free(self->log);
    }
    PyObject_Free(self);
}

static PyObject *
log_stream_to(log_object *self, PyObject *arguments)
{
    PyObject *path;
    unsigned long long most_backlog_bytes;
    int announces_failure;
    /* A bounded log is all in memory, so its file can begin at any time. */
    bool is_bounded = self->log->window != NULL && self->state == RECORDING;
    if ((self->state != NEW && !is_bounded) || self->log->file != NULL)
        return wrong_state();
    if (!PyArg_ParseTuple(arguments, "O&Kp", PyUnicode_FSConverter, &path, &most_backlog_bytes,
                          &announces_failure))
        return NULL;
    tm_error error;
    tm_status status = TM_OK;
    if (self->log->window == NULL) {
        self->log->most_backlog_bytes = most_backlog_bytes;
        if (!tm_log_window_open(self->log, TM_MIN(most_backlog_bytes, MOST_STANDBY_WINDOW_BYTES),
                                TM_WINDOW_STANDBY))
            status = tm_fail_no_memory(&error);
    }
    if (status == TM_OK)
        status = tm_log_file_open(self->log, PyBytes_AS_STRING(path), announces_failure, &error);
    Py_DECREF(path);
    return tm_py_none_or_raise(status, &error);
}

static PyObject *
log_keep_last(log_object *self, PyObject *arguments)
{
    unsigned long long most_bytes;
    int answers_for_whole_run = false;
    if (!PyArg_ParseTuple(arguments, "K|p", &most_bytes, &answers_for_whole_run))
        return NULL;
    if (self->state != NEW || self->log->file != NULL || self->log->window != NULL)
        return wrong_state();
    tm_window_kind kind = answers_for_whole_run ? TM_WINDOW_WHOLE_RUN : TM_WINDOW_FLIGHT_RECORDER;
    return tm_log_window_open(self->log, most_bytes, kind) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *
log_attach_on_sigterm(log_object *self, PyObject *arguments)
{
    uint32_t type;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&y#", tm_py_to_attachment_type, &type, &bytes, &size))
        return NULL;
    if (self->state != RECORDING)
        return wrong_state();
    tm_log_guard_against_sigterm(self->log, type, bytes, (size_t)size);
    Py_RETURN_NONE;
}

static PyObject *
log_start(log_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->state != NEW)
        return wrong_state();
    count_bounding_log(self, 1);
    tm_recorder_add_log(self->log);
    self->state = RECORDING;
    if (self->log->file != NULL) { /* From here on, a kill leaves a file that can be loaded. */
        tm_recorder_lock();
        tm_log_seal(self->log);
        tm_recorder_unlock();
        tm_log_file_flush(self->log->file, FIRST_FLUSH_TIMEOUT_NS);
    }
    Py_RETURN_NONE;
}

static PyObject *
log_attach(log_object *self, PyObject *arguments)
{
    uint32_t type;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&y#", tm_py_to_attachment_type, &type, &bytes, &size))
        return NULL;
    if (self->state > RECORDING)
        return wrong_state();
    if ((size_t)size > TM_CHUNK_MAX_BYTES)
        return PyErr_Format(PyExc_ValueError, "an attachment of %zd bytes is too large", size);
    tm_recorder_lock();
    tm_log_attach(self->log, type, bytes, (size_t)size);
    tm_recorder_unlock();
    Py_RETURN_NONE;
}

static PyObject *
log_sample_host(log_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->state != RECORDING || self->is_sampled)
        return wrong_state();
    tm_error error;
    tm_object_seam_count_arenas();
    self->is_sampled = true;
    return tm_py_none_or_raise(tm_sampler_attach(self->log, &error), &error);
}

static PyObject *
log_set_growth(log_object *self, PyObject *arguments)
{
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "y#", &bytes, &size))
        return NULL;
    tm_recorder_lock();
    if (self->log->is_recording && (size_t)size <= TM_CHUNK_MAX_BYTES)
        tm_log_set_status(self->log, TM_STATUS_GROWTH, bytes, (size_t)size);
    tm_recorder_unlock();
    Py_RETURN_NONE;
}

static PyObject *
log_module_number(log_object *self, PyObject *argument)
{
    size_t module_count = tm_symbols_count(tm_process_symbols_acquire()).modules, module;
    tm_process_symbols_release();
    if (!tm_py_index_below(argument, module_count, &module))
        return NULL;
    tm_recorder_lock();
    uint32_t number = tm_own_symbol(self->log->symbols, TM_SYMBOL_MODULE, (uint32_t)module);
    tm_recorder_unlock();
    return PyLong_FromUnsignedLong(number);
}

static PyObject *
log_bound_symbols(log_object *self, PyObject *Py_UNUSED(unused))
{
    if (self->state != NEW)
        return wrong_state();
    self->bounds_symbols = true;
    Py_RETURN_NONE;
}

/* A name never moves, so it can be read after the lock is released. */
static PyObject *
log_frames(log_object *self, PyObject *Py_UNUSED(unused))
{
    tm_named_frames frames = {0};
    bool fits = true;
    tm_recorder_lock();
    const tm_symbols *symbols = &self->log->symbols->table;
    for (uint32_t frame = 1; fits && frame < tm_symbols_count(symbols).frames; frame++)
        fits = TM_VEC_PUSH(&frames, tm_name_frame(symbols, frame));
    tm_recorder_unlock();
    if (!fits)
        PyErr_NoMemory();
    return tm_py_frames(&frames);
}

static PyObject *
log_stop(log_object *self, PyObject *arguments)
{
    int program_failed = false;
    if (!PyArg_ParseTuple(arguments, "|p", &program_failed))
        return NULL;
    if (self->state > RECORDING)
        Py_RETURN_NONE;
    tm_error error;
    if (stop(self, program_failed, &error) != TM_OK)
        return tm_py_raise(&error);
    const char *path = self->log->file != NULL ? tm_log_file_other_path(self->log->file) : NULL;
    return path != NULL ? PyUnicode_DecodeFSDefault(path) : Py_NewRef(Py_None);
}

/* This runs no Python code and waits for no other caller, so a signal handler or a finalizer may
 * call it. If another thread is using the summary's pass, this one starts a new pass. */
static PyObject *
read_log(log_object *self, PyObject *(*wrap)(tm_trace *, tm_summary_pass **, PyObject *))
{
    if (self->state == NEW)
        return wrong_state();
    tm_trace *trace;
    tm_error error;
    if (tm_trace_of_log(self->log, &trace, &error) != TM_OK)
        return tm_py_raise(&error);
    tm_summary_pass *pass = self->pass;
    self->pass = NULL;
    PyObject *result = wrap(trace, &pass, (PyObject *)self);
    if (self->pass == NULL && self->state == RECORDING)
        self->pass = pass;
    else
        tm_summary_pass_free(pass);
    return result;
}

static PyObject *
log_trace(log_object *self, PyObject *Py_UNUSED(unused))
{
    return read_log(self, tm_py_wrap_trace);
}

static PyObject *
log_live(log_object *self, PyObject *Py_UNUSED(unused))
{
    return read_log(self, tm_py_wrap_live);
}

static PyObject *
log_add_subject(log_object *self, PyObject *subject)
{
    if (self->state != NEW)
        return wrong_state();
    return PyLong_FromUnsignedLong(tm_models_add(subject, self->log));
}

static PyObject *
log_want_values(log_object *self, PyObject *is_wanted)
{
    if (self->state != RECORDING)
        Py_RETURN_NONE;
    if (is_wanted != Py_True)
        tm_details_stop(self->log);
    else if (!tm_details_want(self->log))
        return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyTypeObject log_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchmem._core.log.Log",
    .tp_basicsize = sizeof(log_object),
    .tp_new = log_new,
    .tp_dealloc = (destructor)log_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"add_subject", TM_PY_FUNCTION(log_add_subject), METH_O, NULL},
            {"attach", TM_PY_FUNCTION(log_attach), METH_VARARGS, NULL},
            {"attach_on_sigterm", TM_PY_FUNCTION(log_attach_on_sigterm), METH_VARARGS, NULL},
            {"frames", TM_PY_FUNCTION(log_frames), METH_NOARGS, NULL},
            {"keep_last", TM_PY_FUNCTION(log_keep_last), METH_VARARGS, NULL},
            {"bound_symbols", TM_PY_FUNCTION(log_bound_symbols), METH_NOARGS, NULL},
            {"live", TM_PY_FUNCTION(log_live), METH_NOARGS, NULL},
            {"module_number", TM_PY_FUNCTION(log_module_number), METH_O, NULL},
            {"sample_host", TM_PY_FUNCTION(log_sample_host), METH_NOARGS, NULL},
            {"set_growth", TM_PY_FUNCTION(log_set_growth), METH_VARARGS, NULL},
            {"start", TM_PY_FUNCTION(log_start), METH_NOARGS, NULL},
            {"stop", TM_PY_FUNCTION(log_stop), METH_VARARGS, NULL},
            {"stream_to", TM_PY_FUNCTION(log_stream_to), METH_VARARGS, NULL},
            {"trace", TM_PY_FUNCTION(log_trace), METH_NOARGS, NULL},
            {"want_values", TM_PY_FUNCTION(log_want_values), METH_O, NULL},
            {0},
        },
};

static PyTypeObject *const types[] = {&log_type, NULL};

TM_MODULE_PART(log, NULL, types);
