/* torchmem._core.seams: switches the observing hooks on and off, one at a time. Python keeps a
 * count of each hook's users. */
#include "cpython/python.h"

#include "cpython/frames.h"
#include "torch/async_pool_seam.h"
#include "torch/cpu_failure.h"
#include "torch/memory_seam.h"
#include "torch/meta_seam.h"
#include "torch/node_seam.h"
#include "torch/op_seam.h"
#include "torch/stats_seam.h"
#include "torch/storage_seam.h"
#include "torch/workspace_seam.h"
#include "trace/ledger.h"

static tm_recorder_sources sources;
static bool observes_cpu, observes_cuda, observes_ops, observes_nodes;

static void
on_cpu_allocated(uintptr_t address, size_t size_bytes)
{
    tm_recorder_allocated(TM_CPU, address, size_bytes);
}

static void
on_cpu_freed(uintptr_t address)
{
    tm_recorder_freed(TM_CPU, address);
}

static tm_status
switch_cpu(bool on, tm_error *error)
{
    static const tm_cpu_observer observer = {on_cpu_allocated, on_cpu_freed, tm_cpu_failure_record};
    tm_status status = tm_cpu_seam_observe(on ? &observer : NULL, error);
    observes_cpu = on && status == TM_OK;
    tm_ledger_keep(observes_cpu, observes_cuda);
    return status;
}

static tm_status
switch_cuda(bool on, tm_error *error)
{
    static const tm_cuda_observer observer = {tm_recorder_changed, tm_recorder_used_on,
                                              tm_recorder_emptied_cache, tm_recorder_spilled};
    tm_status status = tm_cuda_seam_observe(on ? &observer : NULL, error);
    observes_cuda = on && status == TM_OK;
    tm_ledger_keep(observes_cpu, observes_cuda);
    return status;
}

static tm_status
switch_storages(bool on, tm_error *error)
{
    if (on)
        return tm_storage_seam_attach(error);
    tm_storage_seam_detach();
    return TM_OK;
}

static tm_status
switch_meta(bool on, tm_error *error)
{
    if (on)
        return tm_meta_seam_attach(error);
    tm_meta_seam_detach();
    return TM_OK;
}

static tm_status
switch_async_pool(bool on, tm_error *error)
{
    if (on)
        return tm_async_pool_seam_attach(error);
    tm_async_pool_seam_detach();
    return TM_OK;
}

static tm_status
switch_workspace(bool on, tm_error *error)
{
    if (on)
        return tm_workspace_seam_attach(error);
    tm_workspace_seam_detach();
    return TM_OK;
}

static tm_status
switch_ops(bool on, tm_error *error)
{
    tm_status status = on ? tm_op_seam_attach(&sources, error) : TM_OK;
    if (!on)
        tm_op_seam_detach();
    observes_ops = on && status == TM_OK;
    sources.infers_ops = observes_nodes && !observes_ops;
    tm_recorder_set_sources(sources);
    return status;
}

static tm_status
switch_nodes(bool on, tm_error *error)
{
    tm_status status = on ? tm_node_seam_attach(&sources, error) : TM_OK;
    if (!on)
        tm_node_seam_detach();
    observes_nodes = on && status == TM_OK;
    sources.infers_ops = observes_nodes && !observes_ops;
    tm_recorder_set_sources(sources);
    return status;
}

static tm_status
switch_scopes(bool on, tm_error *Py_UNUSED(error))
{
    tm_recorder_follow_scopes(on);
    return TM_OK;
}

static tm_status
switch_frames(bool on, tm_error *error)
{
    sources.innermost_frame = NULL;
    sources.current_instruction = NULL;
    sources.capture_stack = NULL;
    sources.capture_brief_stack = NULL;
    tm_status status = on ? tm_frames_attach(&sources, error) : TM_OK;
    tm_recorder_set_sources(sources);
    if (!on)
        tm_frames_detach();
    return status;
}

static void
sample_devices(void)
{
    tm_device_stats stats;
    for (int device = 0; device < tm_stats_seam_device_limit(); device++)
        if (tm_stats_seam_read(device, &stats))
            tm_recorder_sample(device, (uint64_t)stats.active_bytes.pools[TM_POOL_ALL].current,
                               (uint64_t)stats.reserved_bytes.pools[TM_POOL_ALL].current);
}

static tm_status
switch_sampling(bool on, tm_error *Py_UNUSED(error))
{
    tm_op_seam_set_after_op(on ? sample_devices : NULL);
    return TM_OK;
}

static PyObject *
switch_seam(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    static const struct {
        const char *name;
        tm_status (*set)(bool on, tm_error *error);
    } switches[] = {
        {"cpu", switch_cpu},
        {"cuda", switch_cuda},
        {"workspace", switch_workspace},
        {"ops", switch_ops},
        {"scopes", switch_scopes},
        {"frames", switch_frames},
        {"sampling", switch_sampling},
        {"async", switch_async_pool},
        {"storages", switch_storages},
        {"meta", switch_meta},
        {"nodes", switch_nodes},
    };
    const char *name;
    int on;
    if (!PyArg_ParseTuple(arguments, "sp", &name, &on))
        return NULL;
    if (!tm_process_symbols_init())
        return PyErr_NoMemory();
    tm_error error;
    for (size_t index = 0; index < TM_COUNT_OF(switches); index++)
        if (strcmp(switches[index].name, name) == 0)
            return tm_py_none_or_raise(switches[index].set(on, &error), &error);
    return PyErr_Format(PyExc_ValueError, "there is no seam named %s", name);
}

static PyObject *
rank_files(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *prefix;
    int rank;
    if (!PyArg_ParseTuple(arguments, "yi", &prefix, &rank))
        return NULL;
    if (!tm_frames_add_prefix(prefix, (tm_frame_rank)rank))
        return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *
workspace_sizes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    size_t sizes_bytes[2];
    tm_workspace_sizes(sizes_bytes);
    return Py_BuildValue("KK", sizes_bytes[0], sizes_bytes[1]);
}

/* A node's Python object starts with a smart pointer, whose first word is the node. */
static PyObject *
calibrate_nodes(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *node;
    unsigned long long sequence;
    if (!PyArg_ParseTuple(arguments, "OK", &node, &sequence))
        return NULL;
    tm_error error;
    return tm_py_none_or_raise(tm_node_seam_calibrate(*(const void **)(node + 1), sequence, &error),
                               &error);
}

static PyMethodDef functions[] = {
    {"calibrate_nodes", calibrate_nodes, METH_VARARGS, NULL},
    {"rank_files", rank_files, METH_VARARGS, NULL},
    {"switch", switch_seam, METH_VARARGS, NULL},
    {"workspace_sizes", workspace_sizes, METH_NOARGS, NULL},
    {0},
};

TM_MODULE_PART(seams, functions, NULL);
