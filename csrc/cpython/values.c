/* torchmem._core.values: the recording side of record(tensors=True). */
#include "cpython/values.h"

#include "base/map.h"
#include "cpython/model_tags.h"
#include "cpython/optimizer_state.h"
#include "cpython/tensors.h"
#include "torch/value_layouts.h"
#include "torch/value_seam.h"
#include "trace/details.h"

static bool is_on;

/* A list whose length is known only once its items are written. */
typedef struct {
    tm_buffer items;
    size_t count;
} open_list;

static void
close_list(tm_buffer *out, open_list *list)
{
    tm_put_counted(out, TM_VALUE_LIST, list->count);
    tm_put_bytes(out, list->items.items, list->items.count);
    out->failed |= list->items.failed;
    TM_VEC_FREE(&list->items);
}

static tm_buffer *
add_row(open_list *list, size_t field_count)
{
    list->count++;
    tm_put_counted(&list->items, TM_VALUE_LIST, field_count);
    return &list->items;
}

static void
put_name(tm_buffer *out, PyObject *name)
{
    Py_ssize_t size = 0;
    const char *text = PyUnicode_Check(name) ? PyUnicode_AsUTF8AndSize(name, &size) : NULL;
    if (text == NULL)
        PyErr_Clear();
    tm_put_text(out, text, text != NULL ? (size_t)size : 0);
}

static void
put_with_gradient(tm_buffer *out, const tm_tensor_impl *parameter)
{
    tm_value_seam_put_tensor(out, parameter);
    tm_value_seam_put_tensor(out, tm_tensor_gradient(parameter));
}

static void
add_parameter(open_list *rows, PyObject *name, PyObject *parameter)
{
    const tm_tensor_impl *tensor = tm_py_tensor_impl(parameter);
    if (tensor == NULL)
        return;
    tm_buffer *row = add_row(rows, 3);
    put_name(row, name);
    put_with_gradient(row, tensor);
}

static void
list_module(open_list *rows, PyObject *module)
{
    PyObject *members = tm_py_own_attribute(module, tm_model_names.parameters), *name, *parameter;
    if (members != NULL && PyDict_Check(members)) {
        for (Py_ssize_t position = 0; PyDict_Next(members, &position, &name, &parameter);)
            add_parameter(rows, name, parameter);
        return;
    }
    /* A scripted module keeps its parameters in C++. */
    PyObject *native = members != NULL ? tm_py_own_attribute(members, tm_model_names.native) : NULL;
    PyObject *pairs = native != NULL ? PyObject_CallMethod(native, "items", NULL) : NULL;
    for (Py_ssize_t at = 0; pairs && PyList_Check(pairs) && at < PyList_GET_SIZE(pairs); at++)
        if (PyArg_ParseTuple(PyList_GET_ITEM(pairs, at), "OO", &name, &parameter))
            add_parameter(rows, name, parameter);
    Py_XDECREF(pairs);
    PyErr_Clear();
}

static void
add_state(PyObject *tensor, const char *name, size_t name_size, void *rows)
{
    tm_buffer *row = add_row(rows, 2);
    tm_put_text(row, name, name_size);
    tm_value_seam_put_tensor(row, tm_py_tensor_impl(tensor));
}

/* Looking a parameter up in the optimizer's dict would run Tensor.__hash__, which is Python. */
static bool
index_states(PyObject *optimizer, tm_map *states)
{
    PyObject *all = tm_py_own_attribute(optimizer, tm_model_names.state), *parameter, *state;
    for (Py_ssize_t position = 0;
         all && PyDict_Check(all) && PyDict_Next(all, &position, &parameter, &state);) {
        PyObject **slot = tm_map_insert(states, (uintptr_t)parameter, NULL);
        if (slot == NULL)
            return false;
        *slot = state;
    }
    return true;
}

static void
list_optimizer(open_list *rows, PyObject *optimizer)
{
    tm_map states = TM_MAP_OF(PyObject *);
    open_list held;
    tm_state_walk walk = {add_state, &held, TM_MAP_OF(bool)};
    rows->items.failed = !index_states(optimizer, &states);
    PyObject *groups = tm_py_own_attribute(optimizer, tm_model_names.param_groups);
    for (Py_ssize_t at = 0; groups && PyList_Check(groups) && at < PyList_GET_SIZE(groups); at++) {
        PyObject *group = PyList_GET_ITEM(groups, at);
        PyObject *list = PyDict_Check(group) ? PyDict_GetItem(group, tm_model_names.params) : NULL;
        for (Py_ssize_t index = 0; list && PyList_Check(list) && index < PyList_GET_SIZE(list);
             index++) {
            PyObject *parameter = PyList_GET_ITEM(list, index);
            if (tm_py_tensor_impl(parameter) == NULL)
                continue;
            PyObject **state = tm_map_find(&states, (uintptr_t)parameter);
            tm_buffer *row = add_row(rows, 3);
            put_with_gradient(row, tm_py_tensor_impl(parameter));
            held = (open_list){0};
            if (state != NULL)
                tm_walk_state(&walk, *state);
            close_list(row, &held);
        }
    }
    tm_map_free(&states);
    tm_map_free(&walk.seen);
}

/* The collector is off meanwhile, since a finalizer could free objects that we have borrowed. */
static void
describe(tm_detail_kind kind, PyObject *subject, void (*list)(open_list *, PyObject *))
{
    int was_collecting = PyGC_Disable();
    open_list rows = {0};
    list(&rows, subject);
    tm_buffer detail = {0};
    tm_put_counted(&detail, TM_VALUE_LIST, 2);
    tm_put_counted(&detail, TM_VALUE_UINT, (uintptr_t)subject);
    close_list(&detail, &rows);
    tm_details_write(kind, &detail);
    TM_VEC_FREE(&detail);
    if (was_collecting)
        PyGC_Enable();
}

void
tm_describe_module(PyObject *module)
{
    if (is_on)
        describe(TM_DETAIL_MODULE, module, list_module);
}

void
tm_describe_optimizer(PyObject *optimizer)
{
    if (is_on)
        describe(TM_DETAIL_OPTIMIZER, optimizer, list_optimizer);
}

static PyObject *
calibrate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *tensor;
    int64_t sizes[2];
    uint64_t keys;
    tm_dispatch_masks masks;
    if (!PyArg_ParseTuple(arguments, "O(LL)K(KKKKK)", &tensor, &sizes[0], &sizes[1], &keys,
                          &masks.sparse, &masks.compressed, &masks.mkldnn, &masks.nested,
                          &masks.python))
        return NULL;
    if (tm_py_tensor_impl(tensor) == NULL)
        return PyErr_Format(PyExc_TypeError, "expected a tensor");
    tm_error error;
    return tm_py_none_or_raise(
        tm_value_seam_calibrate(tm_py_tensor_impl(tensor), sizes, keys, masks, &error), &error);
}

static PyObject *
trust(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_value_seam_trust();
    Py_RETURN_NONE;
}

static PyObject *
switch_seam(PyObject *Py_UNUSED(module), PyObject *on)
{
    if (!tm_model_tags_init())
        return NULL;
    tm_error error;
    tm_status status = Py_IsTrue(on) ? tm_value_seam_attach(&error) : TM_OK;
    is_on = Py_IsTrue(on) && status == TM_OK;
    if (!is_on)
        tm_value_seam_detach();
    return tm_py_none_or_raise(status, &error);
}

static PyObject *
dtype_number(PyObject *Py_UNUSED(module), PyObject *dtype)
{
    if (strcmp(Py_TYPE(dtype)->tp_name, "torch.dtype") != 0)
        return PyErr_Format(PyExc_TypeError, "expected a torch.dtype");
    return PyLong_FromLong(((const tm_dtype_object *)(dtype + 1))->scalar_type);
}

static PyMethodDef functions[] = {
    {"calibrate", calibrate, METH_VARARGS, NULL},
    {"dtype_number", dtype_number, METH_O, NULL},
    {"switch", switch_seam, METH_O, NULL},
    {"trust", trust, METH_NOARGS, NULL},
    {0},
};

TM_MODULE_PART(values, functions, NULL);
