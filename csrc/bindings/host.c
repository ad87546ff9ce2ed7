/* torchmem._core.host: the memory of the machine and of this process. */
#include "cpython/python.h"

#include "os/host.h"

static PyObject *
usable_memory(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *root = TM_HOST_ROOT;
    if (!PyArg_ParseTuple(arguments, "|s", &root))
        return NULL;
    tm_host_memory memory = tm_host_usable_memory(root);
    return Py_BuildValue("kk", memory.available_bytes, memory.total_bytes);
}

static PyObject *
resident_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_process_memory memory;
    if (!tm_host_process_memory(&memory))
        Py_RETURN_NONE;
    return Py_BuildValue("kk", memory.resident_bytes, memory.peak_resident_bytes);
}

static PyObject *
process_age(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    double seconds;
    return tm_host_process_age(&seconds) ? PyFloat_FromDouble(seconds) : Py_NewRef(Py_None);
}

static PyObject *found_names; /* The GIL guards it. */

static void
add_name(pid_t thread)
{
    tm_process_identity identity;
    if (found_names != NULL && tm_host_identify(thread, &identity) &&
        !tm_py_append_new(found_names, PyBytes_FromString(identity.name)))
        Py_CLEAR(found_names);
}

static PyObject *
thread_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    found_names = PyList_New(0);
    tm_host_visit_own_threads(add_name);
    return found_names;
}

static PyMethodDef functions[] = {
    {"process_age", process_age, METH_NOARGS, NULL},
    {"resident_bytes", resident_bytes, METH_NOARGS, NULL},
    {"thread_names", thread_names, METH_NOARGS, NULL},
    {"usable_memory", usable_memory, METH_VARARGS, NULL},
    {0},
};

TM_MODULE_PART(host, functions, NULL);
