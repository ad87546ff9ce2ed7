/* torchmem._core.cuda_allocator: installs our allocator as torch's CUDA allocator. */
#include "cpython/python.h"

#include <stdatomic.h>

#include "backend/cuda/backend.h"
#include "torch/cuda/allocator.h"

enum {
    MAX_METHODS = 256
};

/* A converted Interface tuple. The strings are borrowed from the tuple. */
typedef struct {
    tm_cuda_interface interface;
    const char *methods[MAX_METHODS];
} interface_argument;

static int
convert_interface(PyObject *tuple, void *destination)
{
    interface_argument *out = destination;
    PyObject *signatures;
    int has_user_metadata, has_pool_stats, has_oom_rejections;
    if (!PyArg_ParseTuple(tuple, "O!ppp", &PyTuple_Type, &signatures, &has_user_metadata,
                          &has_pool_stats, &has_oom_rejections))
        return 0;
    Py_ssize_t count = PyTuple_GET_SIZE(signatures);
    if (count > MAX_METHODS) {
        PyErr_Format(PyExc_ValueError, "%zd methods are too many", count);
        return 0;
    }
    for (Py_ssize_t index = 0; index < count; index++)
        if ((out->methods[index] = PyUnicode_AsUTF8(PyTuple_GET_ITEM(signatures, index))) == NULL)
            return 0;
    out->interface = (tm_cuda_interface){out->methods, (size_t)count, has_user_metadata,
                                         has_pool_stats, has_oom_rejections};
    return 1;
}

static void
tell_sanitizer(uintptr_t address, bool is_allocated)
{
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback; /* A tensor may be freed while an exception unwinds. */
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *module = PyImport_ImportModule("torch.cuda._gpu_trace");
    const char *name = is_allocated ? "MemoryAllocationCallbacks" : "MemoryDeallocationCallbacks";
    PyObject *registry = module != NULL ? PyObject_GetAttrString(module, name) : NULL;
    PyObject *result = registry != NULL ? PyObject_CallMethod(registry, "fire_callbacks", "K",
                                                              (unsigned long long)address)
                                        : NULL;
    if (result == NULL)
        PyErr_WriteUnraisable(registry);
    Py_XDECREF(result);
    Py_XDECREF(registry);
    Py_XDECREF(module);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

static int
call_in_spills(const char *function)
{
    PyObject *module = PyImport_ImportModule("torchmem._allocator.spills");
    PyObject *result = module != NULL ? PyObject_CallMethod(module, function, NULL) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(result);
    if (result == NULL && PyErr_ExceptionMatches(PyExc_Exception)) /* An interrupt passes. */
        PyErr_WriteUnraisable(NULL);
    return PyErr_Occurred() != NULL ? -1 : 0;
}

static int
warn_of_spill(void *Py_UNUSED(unused))
{
    return call_in_spills("warn");
}

static void
tell_of_spill(void)
{
    if (Py_IsInitialized())
        tm_py_call_soon(warn_of_spill);
}

/* Python's queue of calls is short, and the main thread may not read it for a long time. */
static atomic_bool is_return_queued;

static int
consider_return(void *Py_UNUSED(unused))
{
    is_return_queued = false;
    return call_in_spills("bring_back");
}

static void
on_stranded(void)
{
    if (Py_IsInitialized() && !atomic_exchange(&is_return_queued, true) &&
        !tm_py_call_soon(consider_return))
        is_return_queued = false;
}

static PyObject *
check(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    interface_argument argument;
    if (!convert_interface(tuple, &argument))
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(tm_cuda_allocator_prepare(&argument.interface, &error), &error);
}

static PyObject *
install(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    interface_argument argument;
    int plain;
    if (!PyArg_ParseTuple(arguments, "O&p", convert_interface, &argument, &plain))
        return NULL;
    tm_error error;
    if (tm_cuda_allocator_prepare(&argument.interface, &error) != TM_OK)
        return tm_py_raise(&error);
    tm_cuda_allocator_install(
        &(tm_cuda_options){plain, tell_sanitizer, tell_of_spill, on_stranded});
    Py_RETURN_NONE;
}

static PyObject *
is_installed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyBool_FromLong(tm_cuda_allocator_is_installed());
}

static PyObject *
is_plain(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyBool_FromLong(tm_cuda_allocator_is_plain());
}

static bool
check_device(int device)
{
    if (device < 0 || device >= TM_MAX_DEVICES)
        PyErr_Format(PyExc_ValueError, "there is no CUDA device %d", device);
    return device >= 0 && device < TM_MAX_DEVICES;
}

static PyObject *
set_size(void (*set)(int device, size_t size_bytes), PyObject *arguments)
{
    int device;
    unsigned long long limit_bytes;
    if (!PyArg_ParseTuple(arguments, "iK", &device, &limit_bytes) || !check_device(device))
        return NULL;
    set(device, limit_bytes);
    Py_RETURN_NONE;
}

static PyObject *
limit(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int device;
    if (!PyArg_ParseTuple(arguments, "i", &device) || !check_device(device))
        return NULL;
    size_t limit_bytes = TM_NO_LIMIT;
    double fraction;
    if (tm_cuda_allocator() != NULL)
        tm_allocator_get_limits(tm_cuda_allocator(), device, &limit_bytes, &fraction);
    return PyLong_FromSize_t(limit_bytes);
}

static PyObject *
set_limit(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return set_size(tm_cuda_allocator_set_limit, arguments);
}

static PyObject *
set_spill_limit(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    return set_size(tm_cuda_allocator_set_spill_limit, arguments);
}

static PyObject *
try_host_page(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    tm_error error;
    return Py_BuildValue("z",
                         tm_cuda_backend_try_host_page(&error) != TM_OK ? error.message : NULL);
}

static PyObject *
bring_back(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    tm_cuda_allocator_bring_back();
    Py_RETURN_NONE;
}

static PyObject *
accept_shared(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    interface_argument argument;
    if (!convert_interface(tuple, &argument))
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(tm_cuda_accept_shared(&argument.interface, &error), &error);
}

static PyObject *
use_count_slot(PyObject *Py_UNUSED(module), PyObject *tuple)
{
    interface_argument argument;
    return convert_interface(tuple, &argument)
               ? PyLong_FromSize_t(tm_cuda_use_count_slot(&argument.interface))
               : NULL;
}

static PyObject *
pool_uses(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    size_t slot;
    int device;
    tm_pool_id pool;
    if (!PyArg_ParseTuple(arguments, "kikk", &slot, &device, &pool.first, &pool.second))
        return NULL;
    return PyLong_FromLong(tm_cuda_pool_uses(slot, device, pool));
}

static PyObject *
is_own_handle(PyObject *Py_UNUSED(module), PyObject *handle)
{
    return PyBool_FromLong(
        PyBytes_Check(handle) &&
        tm_cuda_is_own_handle(PyBytes_AS_STRING(handle), (size_t)PyBytes_GET_SIZE(handle)));
}

static PyObject *
activity(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    int device;
    if (!PyArg_ParseTuple(arguments, "i", &device) || !check_device(device))
        return NULL;
    tm_allocator_stats stats = {0};
    if (tm_cuda_allocator() != NULL)
        tm_allocator_get_stats(tm_cuda_allocator(), device, &stats);
    return Py_BuildValue("{slslslslsl}", "page_moves", stats.page_moves, "driver_calls",
                         stats.driver_calls, "num_spills", stats.num_spills,
                         "spilled_bytes.all.current", stats.spilled_bytes.current,
                         "spilled_bytes.all.peak", stats.spilled_bytes.peak);
}

static PyObject *
validate(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    tm_allocator *allocator = tm_cuda_allocator();
    tm_error error;
    return tm_py_none_or_raise(allocator != NULL ? tm_allocator_validate(allocator, &error) : TM_OK,
                               &error);
}

static PyMethodDef functions[] = {
    {"check", check, METH_O, NULL},
    {"install", install, METH_VARARGS, NULL},
    {"is_installed", is_installed, METH_NOARGS, NULL},
    {"is_plain", is_plain, METH_NOARGS, NULL},
    {"limit", limit, METH_VARARGS, NULL},
    {"set_limit", set_limit, METH_VARARGS, NULL},
    {"set_spill_limit", set_spill_limit, METH_VARARGS, NULL},
    {"try_host_page", try_host_page, METH_NOARGS, NULL},
    {"bring_back", bring_back, METH_NOARGS, NULL},
    {"accept_shared", accept_shared, METH_O, NULL},
    {"use_count_slot", use_count_slot, METH_O, NULL},
    {"pool_uses", pool_uses, METH_VARARGS, NULL},
    {"is_own_handle", is_own_handle, METH_O, NULL},
    {"activity", activity, METH_VARARGS, NULL},
    {"validate", validate, METH_NOARGS, NULL},
    {0},
};

TM_MODULE_PART(cuda_allocator, functions, NULL);
