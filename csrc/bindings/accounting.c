/* torchmem._core.accounting: the sampler of the whole job, its children, and its saved history. */
#include "bindings/trace_object.h"

#include "accounting/exec_seam.h"
#include "accounting/gpus.h"
#include "accounting/reports.h"
#include "accounting/sampler.h"
#include "cpython/object_seam.h"

static PyObject *
start_sampler(PyObject *Py_UNUSED(module), PyObject *measures)
{
    tm_error error;
    tm_object_seam_count_arenas();
    return tm_py_none_or_raise(tm_sampler_start(measures == Py_True, &error), &error);
}

static PyObject *
freeze_sampler(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(tm_sampler_freeze());
}

static PyObject *
watch_driver(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_error error;
    if (!tm_process_symbols_init())
        return PyErr_NoMemory();
    return tm_py_none_or_raise(tm_gpus_watch_driver(&error), &error);
}

static PyObject *
note_gpu_failure(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int device;
    unsigned long long reserved_bytes;
    if (!PyArg_ParseTuple(arguments, "O&K", tm_py_to_device, &device, &reserved_bytes))
        return NULL;
    tm_sampler_note_gpu_failure(device, reserved_bytes);
    Py_RETURN_NONE;
}

static PyObject *
create_reports(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLong(tm_reports_create());
}

static PyObject *
join_reports(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int number, first;
    if (!PyArg_ParseTuple(arguments, "ii", &number, &first))
        return NULL;
    return PyBool_FromLong(tm_reports_join(number, first));
}

static PyObject *
publish(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *name, *bytes;
    unsigned long long urgency;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "yKy#", &name, &urgency, &bytes, &size))
        return NULL;
    tm_reports_publish(name, urgency, bytes, (size_t)size);
    return PyBool_FromLong(size <= TM_MOST_REPORT_BYTES);
}

static PyObject *
follow_children(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *python, *starter, *options;
    if (!PyArg_ParseTuple(arguments, "yyy", &python, &starter, &options))
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(tm_exec_seam_attach(python, starter, options, &error), &error);
}

static PyObject *
cover_new_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_exec_seam_refresh();
    Py_RETURN_NONE;
}

static PyObject *
point_row(const tm_job_history *history, const tm_job_point *point)
{
    PyObject *row = Py_BuildValue("[K]", point->time_ms);
    for (size_t part = 0; row != NULL && part < TM_PART_COUNT; part++)
        if (!tm_py_append_new(row, PyLong_FromUnsignedLongLong(point->parts[part])))
            Py_CLEAR(row);
    for (size_t group = 0; row != NULL && group < TM_MOST_GROUPS; group++)
        if (history->groups[group].name[0] != '\0' &&
            !tm_py_append_new(row, PyLong_FromUnsignedLongLong(point->groups[group])))
            Py_CLEAR(row);
    return row;
}

static PyObject *
point_rows(const tm_job_history *history)
{
    PyObject *rows = PyList_New(0);
    for (size_t index = 0; rows != NULL && index < history->point_count; index++)
        if (!tm_py_append_new(rows, point_row(history, &history->points[index])))
            Py_CLEAR(rows);
    return rows;
}

static PyObject *
group_rows(const tm_job_history *history)
{
    PyObject *rows = PyList_New(0);
    for (size_t index = 0; rows != NULL && index < TM_MOST_GROUPS; index++) {
        const tm_process_group *group = &history->groups[index];
        if (group->name[0] != '\0' &&
            !tm_py_append_new(
                rows, Py_BuildValue("NKKKKy#", tm_py_name(group->name), group->process_count,
                                    group->running_count, group->peak_bytes, group->copied_bytes,
                                    history->reports[index], (Py_ssize_t)group->report_size)))
            Py_CLEAR(rows);
    }
    return rows;
}

static PyObject *
gpu_row(const tm_gpu_moment *moment)
{
    PyObject *owners = PyList_New(0);
    for (const tm_gpu_owner *owner = moment->owners;
         owners != NULL && owner < moment->owners + TM_MOST_OWNERS; owner++)
        if (!tm_py_append_new(owners, Py_BuildValue("NK", tm_py_name(owner->name), owner->bytes)))
            Py_CLEAR(owners);
    return Py_BuildValue("iKKNN", moment->device, moment->tensor_bytes, moment->unexplained_bytes,
                         PyBool_FromLong(moment->is_confirmed), owners);
}

static PyObject *
gpu_rows(const tm_gpu_moment *moments, size_t count)
{
    PyObject *rows = PyList_New(0);
    for (size_t index = 0; rows != NULL && index < count; index++)
        if (!tm_py_append_new(rows, gpu_row(&moments[index])))
            Py_CLEAR(rows);
    return rows;
}

static PyObject *
history(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tm_trace_object *trace;
    if (!PyArg_ParseTuple(arguments, "O!", &tm_trace_type, &trace))
        return NULL;
    const tm_buffer *saved = &trace->trace->statuses[TM_STATUS_HOST];
    if (saved->count == 0)
        Py_RETURN_NONE;
    tm_job_history *job = malloc(sizeof *job);
    if (job == NULL)
        return PyErr_NoMemory();
    tm_error error;
    PyObject *result;
    if (tm_job_history_decode(job, saved->items, saved->count)) {
        result = Py_BuildValue("KKKNNNNNN", job->duration_ms, job->limit_bytes,
                               job->available_bytes, PyBool_FromLong(job->is_container_limit),
                               group_rows(job), point_row(job, &job->peak), point_rows(job),
                               gpu_rows(job->gpu_peaks, job->gpu_count),
                               gpu_rows(&job->at_gpu_failure, job->has_gpu_failure));
    } else {
        tm_error_set(&error, TM_BAD_FILE,
                     "the file is damaged: its record of the host makes no sense");
        result = tm_py_raise(&error);
    }
    free(job);
    return result;
}

static PyObject *
growth(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    tm_trace_object *trace;
    if (!PyArg_ParseTuple(arguments, "O!", &tm_trace_type, &trace))
        return NULL;
    const tm_buffer *saved = &trace->trace->statuses[TM_STATUS_GROWTH];
    return PyBytes_FromStringAndSize((const char *)saved->items, (Py_ssize_t)saved->count);
}

static PyMethodDef functions[] = {
    {"cover_new_libraries", cover_new_libraries, METH_NOARGS, NULL},
    {"create_reports", create_reports, METH_NOARGS, NULL},
    {"follow_children", follow_children, METH_VARARGS, NULL},
    {"growth", growth, METH_VARARGS, NULL},
    {"history", history, METH_VARARGS, NULL},
    {"join_reports", join_reports, METH_VARARGS, NULL},
    {"note_gpu_failure", note_gpu_failure, METH_VARARGS, NULL},
    {"publish", publish, METH_VARARGS, NULL},
    {"start_sampler", start_sampler, METH_O, NULL},
    {"freeze_sampler", freeze_sampler, METH_NOARGS, NULL},
    {"watch_driver", watch_driver, METH_NOARGS, NULL},
    {0},
};

TM_MODULE_PART(accounting, functions, NULL);
