/* torchmem._core.tensors: finds the storages of existing tensors, and seeds the ledger with
 * them. */
#include "cpython/tensors.h"

#include "cpython/all_objects.h"
#include "torch/meta_seam.h"
#include "trace/ledger.h"
#include "trace/recorder.h"

enum {
    DEEPEST_WRAPPING = 4
};

static PyTypeObject *tensor_type; /* immortal, as torch's types are */
static size_t impl_word; /* the offset, in words, of a Python tensor's TensorImpl pointer */

const tm_tensor_impl *
tm_py_tensor_impl(PyObject *object)
{
    if (tensor_type == NULL || !PyObject_TypeCheck(object, tensor_type))
        return NULL;
    return ((const tm_tensor_impl **)object)[impl_word];
}

typedef struct {
    tm_storage_visitor visit;
    void *context;
    bool (*read)(const tm_tensor_impl *, tm_storage_facts *);
    int depth;
} storage_walk;

/* tp_traverse yields a wrapper's attributes either directly, or inside its instance dict. */
static int
visit_held(PyObject *object, void *context)
{
    storage_walk inner = *(storage_walk *)context;
    const tm_tensor_impl *tensor = tm_py_tensor_impl(object);
    tm_storage_facts facts;
    if (inner.read(tensor, &facts))
        inner.visit(&facts, inner.context);
    else if ((tensor != NULL || PyDict_CheckExact(object)) && ++inner.depth <= DEEPEST_WRAPPING &&
             Py_TYPE(object)->tp_traverse != NULL)
        Py_TYPE(object)->tp_traverse(object, visit_held, &inner);
    return 0;
}

void
tm_py_visit_storages(PyObject *tensor, tm_storage_visitor visit, void *context)
{
    if (tm_py_tensor_impl(tensor) != NULL)
        visit_held(tensor, &(storage_walk){visit, context, tm_tensor_read, 0});
}

void
tm_py_visit_storages_even_meta(PyObject *tensor, tm_storage_visitor visit, void *context)
{
    if (tm_py_tensor_impl(tensor) != NULL)
        visit_held(tensor, &(storage_walk){visit, context, tm_tensor_read_even_meta, 0});
}

static PyObject *
find_instances(PyObject *Py_UNUSED(module), PyObject *types)
{
    return tm_py_find_instances(types);
}

static PyObject *
calibrate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyTypeObject *type;
    PyObject *tensor;
    unsigned long long impl, storage, address, size_bytes;
    if (!PyArg_ParseTuple(arguments, "O!OKKKK", &PyType_Type, &type, &tensor, &impl, &storage,
                          &address, &size_bytes))
        return NULL;
    size_t word = sizeof(PyObject) / sizeof(void *);
    size_t word_count = (size_t)Py_TYPE(tensor)->tp_basicsize / sizeof(void *);
    while (word < word_count && ((const uintptr_t *)tensor)[word] != impl)
        word++;
    tm_error error;
    const tm_tensor_impl *known = (const tm_tensor_impl *)impl;
    tm_status status = word < word_count && (uintptr_t)known->storage == storage
                           ? tm_tensor_seam_calibrate(known, address, size_bytes, &error)
                           : tm_fail(&error, TM_UNSUPPORTED, "tensors have an unknown layout");
    if (status == TM_OK) {
        impl_word = word;
        tensor_type = (PyTypeObject *)Py_NewRef(type);
    }
    return tm_py_none_or_raise(status, &error);
}

typedef TM_VEC(tm_storage_facts) storage_list;

static void
collect(const tm_storage_facts *storage, void *list)
{
    if (!TM_VEC_PUSH((storage_list *)list, *storage))
        PyErr_NoMemory();
}

/* Objects are made only after the walk, since making one may start the collector. */
static PyObject *
storages(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *tensor;
    int is_mkldnn;
    if (!PyArg_ParseTuple(arguments, "Op", &tensor, &is_mkldnn))
        return NULL;
    storage_list found = {0};
    tm_storage_facts facts;
    const tm_tensor_impl *impl = tm_py_tensor_impl(tensor);
    if (!is_mkldnn)
        tm_py_visit_storages(tensor, collect, &found);
    else if (impl != NULL && tm_mkldnn_tensor_read(impl, &facts))
        collect(&facts, &found);

    PyObject *list = PyErr_Occurred() ? NULL : PyList_New(0);
    for (size_t index = 0; list != NULL && index < found.count; index++) {
        facts = found.items[index];
        if (!tm_py_append_new(list,
                              Py_BuildValue("iKKN", facts.device, facts.address, facts.size_bytes,
                                            PyBool_FromLong(facts.is_observable))))
            Py_CLEAR(list);
    }
    TM_VEC_FREE(&found);
    return list;
}

static void
seed_if_on_cpu(const tm_storage_facts *storage, tm_category category)
{
    if (storage->device == TM_CPU && storage->is_observable)
        tm_ledger_seed(TM_CPU, storage->address, storage->size_bytes, category);
}

/* Returns whether the tensor has dense memory of its own. */
static PyObject *
seed_tensor(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    const tm_tensor_impl *impl = tm_py_tensor_impl(tensor);
    tm_storage_facts facts;
    if (tm_tensor_read(tm_tensor_gradient(impl), &facts))
        seed_if_on_cpu(&facts, TM_CATEGORY_GRADIENT);
    bool is_dense = tm_tensor_read(impl, &facts);
    if (is_dense)
        seed_if_on_cpu(&facts, TM_CATEGORY_OTHER);
    return PyBool_FromLong(is_dense);
}

/* The gradient if it is sparse or otherwise has no storage, or else None. The check and the read
 * happen without releasing the GIL, so that no other thread can free the gradient in between. */
static PyObject *
opaque_gradient(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    const tm_tensor_impl *gradient = tm_tensor_gradient(tm_py_tensor_impl(tensor));
    if (gradient == NULL || gradient->storage != NULL)
        Py_RETURN_NONE;
    /* Torch's own descriptor, which a subclass cannot override. */
    PyObject *getter = PyDict_GetItemString(tensor_type->tp_dict, "grad");
    if (getter == NULL || Py_TYPE(getter)->tp_descr_get == NULL)
        Py_RETURN_NONE;
    return Py_TYPE(getter)->tp_descr_get(getter, tensor, NULL);
}

static PyObject *
seed_storage(PyObject *Py_UNUSED(module), PyObject *impl_address)
{
    const tm_storage_impl *storage = PyLong_AsVoidPtr(impl_address);
    tm_storage_facts facts;
    if (tensor_type != NULL && tm_storage_read(storage, &facts))
        seed_if_on_cpu(&facts, TM_CATEGORY_OTHER);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *
seed_meta(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    const tm_tensor_impl *impl = tm_py_tensor_impl(tensor);
    tm_meta_seam_seed(tm_tensor_gradient(impl), TM_CATEGORY_GRADIENT);
    tm_meta_seam_seed(impl, TM_CATEGORY_OTHER);
    Py_RETURN_NONE;
}

static void
note_dtype(const tm_tensor_impl *tensor)
{
    tm_storage_facts facts;
    if (tm_tensor_read_even_meta(tensor, &facts) && facts.dtype != 0)
        tm_recorder_note_tensor(facts.device, facts.address, facts.dtype);
}

/* Gives the seeded blocks of these tensors and of their gradients their dtypes. */
static PyObject *
note_dtypes(PyObject *Py_UNUSED(module), PyObject *list)
{
    for (Py_ssize_t index = 0; PyList_Check(list) && index < PyList_GET_SIZE(list); index++) {
        const tm_tensor_impl *impl = tm_py_tensor_impl(PyList_GET_ITEM(list, index));
        note_dtype(impl);
        note_dtype(tm_tensor_gradient(impl));
    }
    Py_RETURN_NONE;
}

/* The tensors of the list whose storages are on the meta device. */
static PyObject *
on_meta(PyObject *Py_UNUSED(module), PyObject *list)
{
    PyObject *found = PyList_New(0);
    for (Py_ssize_t index = 0; found && PyList_Check(list) && index < PyList_GET_SIZE(list);
         index++) {
        const tm_tensor_impl *impl = tm_py_tensor_impl(PyList_GET_ITEM(list, index));
        if (impl != NULL && impl->storage != NULL &&
            impl->storage->device.type == TM_TORCH_DEVICE_META &&
            PyList_Append(found, PyList_GET_ITEM(list, index)) < 0)
            Py_CLEAR(found);
    }
    return found;
}

static PyObject *
frozen_problem(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    tm_error error;
    if (tm_py_try_frozen_objects(&error) == TM_OK)
        Py_RETURN_NONE;
    return tm_py_text(error.message, strlen(error.message));
}

static PyMethodDef functions[] = {
    {"frozen_problem", frozen_problem, METH_NOARGS, NULL},
    {"calibrate", calibrate, METH_VARARGS, NULL},
    {"find_instances", find_instances, METH_O, NULL},
    {"note_dtypes", note_dtypes, METH_O, NULL},
    {"on_meta", on_meta, METH_O, NULL},
    {"seed_meta", seed_meta, METH_O, NULL},
    {"seed_storage", seed_storage, METH_O, NULL},
    {"seed_tensor", seed_tensor, METH_O, NULL},
    {"storages", storages, METH_VARARGS, NULL},
    {"opaque_gradient", opaque_gradient, METH_O, NULL},
    {0},
};

TM_MODULE_PART(tensors, functions, NULL);
