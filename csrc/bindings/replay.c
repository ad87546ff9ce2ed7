/* torchmem._core.replay: runs recorded allocations through the allocator on a simulated device. */
#include "bindings/reader.h"

#include "replay/sources.h"

#define SIGNAL_CHECKS_PER_TURN 32

typedef struct {
    PyObject ob_base;
    tm_replay *replay;
    tm_replay_text text;
    int device;
    unsigned signal_checks;
} replay_object;

static bool
has_no_signal(void *context)
{
    /* Release the GIL now and then, so that other threads can run, such as the one that shows
     * progress. None of them uses this replay. Do it rarely, because getting the GIL back can take
     * milliseconds. */
    replay_object *self = context;
    if (++self->signal_checks % SIGNAL_CHECKS_PER_TURN == 0)
        PyEval_RestoreThread(PyEval_SaveThread());
    return PyErr_CheckSignals() == 0;
}

static PyObject *
replay_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    int device;
    PyObject *limit;
    unsigned long long spill_bytes = 0;
    if (!PyArg_ParseTuple(arguments, "iO|K", &device, &limit, &spill_bytes))
        return NULL;
    size_t limit_bytes = limit == Py_None ? SIZE_MAX : PyLong_AsSize_t(limit);
    replay_object *self = PyErr_Occurred() ? NULL : (replay_object *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->device = device;
    self->replay = tm_replay_new(&(tm_replay_options){.limit_bytes = limit_bytes,
                                                      .spill_bytes = spill_bytes,
                                                      .is_cpu = device < 0,
                                                      .should_go_on = has_no_signal,
                                                      .context = self});
    if (self->replay != NULL)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void
replay_dealloc(PyObject *self)
{
    tm_replay_delete(((replay_object *)self)->replay);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
feed_text(replay_object *self, PyObject *argument)
{
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(argument, &bytes, &size) < 0)
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(
        tm_replay_feed_text(self->replay, &self->text, bytes, (size_t)size, &error), &error);
}

static PyObject *
feed(replay_object *self, PyObject *arguments)
{
    tm_event_source source;
    unsigned long long last_event = UINT64_MAX;
    if (!PyArg_ParseTuple(arguments, "O&|K", tm_py_to_event_source, &source, &last_event))
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(
        tm_replay_feed(self->replay, &source, self->device, last_event, &error), &error);
}

static PyObject *
feed_request(replay_object *self, PyObject *argument)
{
    size_t size_bytes = PyLong_AsSize_t(argument);
    if (PyErr_Occurred())
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(tm_replay_one_more(self->replay, size_bytes, &error), &error);
}

static PyObject *
result(replay_object *self, PyObject *Py_UNUSED(unused))
{
    tm_replay_result found = tm_replay_get_result(self->replay);
    return Py_BuildValue("{sksksksksksksksksksksk}", "pools", found.pools, "peak_spilled",
                         found.peak_spilled_bytes, "events", found.events, "streams", found.streams,
                         "peak_requested", found.peak_requested_bytes, "peak_reserved",
                         found.peak_reserved_bytes, "page_moves", found.page_moves, "driver_calls",
                         found.driver_calls, "last_driver_event", found.last_driver_event,
                         "failed_requests", found.failed_requests, "recorded_peak_reserved",
                         found.recorded_peak_reserved_bytes);
}

static PyMethodDef methods[] = {
    {"feed_text", TM_PY_FUNCTION(feed_text), METH_O, NULL},
    {"feed", TM_PY_FUNCTION(feed), METH_VARARGS, NULL},
    {"feed_request", TM_PY_FUNCTION(feed_request), METH_O, NULL},
    {"result", TM_PY_FUNCTION(result), METH_NOARGS, NULL},
    {0},
};

static PyTypeObject replay_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "torchmem._core.replay.Replay",
    .tp_basicsize = sizeof(replay_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = replay_new,
    .tp_dealloc = replay_dealloc,
    .tp_methods = methods,
};

static PyTypeObject *const types[] = {&replay_type, NULL};

TM_MODULE_PART(replay, NULL, types);
