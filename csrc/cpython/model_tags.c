#include "cpython/model_tags.h"

#include "cpython/optimizer_state.h"
#include "cpython/tensors.h"
#include "torch/meta_seam.h"
#include "trace/claims.h"
#include "trace/module_views.h"
#include "trace/recorder.h"

tm_attribute_names tm_model_names;

bool
tm_model_tags_init(void)
{
    return tm_model_names.grad != NULL ||
           ((tm_model_names.parameters = PyUnicode_InternFromString("_parameters")) &&
            (tm_model_names.buffers = PyUnicode_InternFromString("_buffers")) &&
            (tm_model_names.native = PyUnicode_InternFromString("_c")) &&
            (tm_model_names.param_groups = PyUnicode_InternFromString("param_groups")) &&
            (tm_model_names.params = PyUnicode_InternFromString("params")) &&
            (tm_model_names.state = PyUnicode_InternFromString("state")) &&
            (tm_model_names.grad = PyUnicode_InternFromString("grad")));
}

PyObject *
tm_py_own_attribute(PyObject *object, PyObject *name)
{
    PyObject *attributes = PyObject_GenericGetDict(object, NULL);
    PyObject *value = attributes != NULL ? PyDict_GetItemWithError(attributes, name) : NULL;
    Py_XDECREF(attributes);
    if (value == NULL)
        PyErr_Clear();
    return value;
}

uint32_t
tm_py_dotted_name(uint32_t prefix, PyObject *key)
{
    Py_ssize_t size = 0;
    const char *text = PyUnicode_Check(key) ? PyUnicode_AsUTF8AndSize(key, &size) : NULL;
    if (text == NULL) {
        PyErr_Clear();
        return prefix;
    }
    return tm_dotted_name(prefix, text, (size_t)size);
}

/* The label is PREFIX.KEY, and is made only if some block needs it: most are tagged already. */
typedef struct {
    tm_category category;
    uint32_t module, prefix;
    PyObject *key;
    const char *text; /* takes the place of a key that is NULL */
    size_t text_size;
    uint32_t old_owner;
    tm_map *claimed; /* If set, a block changes owner unless its address is in here already. */
    tm_allocation last_seen;
} tag_request;

static bool
takes_over(const tag_request *tag, const tm_allocation *block)
{
    if (tag->module == 0 || tag->module == block->module)
        return false;
    if (tag->old_owner == TM_ANY_MODULE_NOT_PASSED)
        return !tm_module_is_viewed(block->module);
    return block->module == 0 || block->module == tag->old_owner || tag->claimed != NULL;
}

/* A storage over borrowed memory may start inside a block that another storage added. */
static bool
find_block_of(const tm_storage_facts *storage, tm_allocation *block)
{
    return tm_ledger_find(storage->device, storage->address, block) ||
           (!storage->is_observable && tm_claims_find_block(storage->address, block));
}

/* Several tensors may share a block: tied weights, or views of a flat buffer. The first tag wins,
 * except that a parameter replaces any other category, and a tag with a module replaces one
 * without. */
static void
tag_storage(const tm_storage_facts *storage, void *context)
{
    tag_request *tag = context;
    tm_allocation *block = &tag->last_seen;
    if (!find_block_of(storage, block) || block->category == TM_CATEGORY_WORKSPACE)
        return;
    bool is_first = true;
    if (tag->claimed != NULL)
        tm_map_insert(tag->claimed, block->address, &is_first);
    bool outranks = block->category == tag->category ? is_first && takes_over(tag, block)
                                                     : tag->category == TM_CATEGORY_PARAMETER;
    if (block->is_tagged && !outranks)
        return;
    if (tag->module != 0 || tag->category != TM_CATEGORY_GRADIENT)
        block->module = tag->module;
    block->label = tag->key != NULL ? tm_py_dotted_name(tag->prefix, tag->key)
                                    : tm_dotted_name(tag->prefix, tag->text, tag->text_size);
    tm_recorder_tag(storage->device, block->address, tag->category, block->module, block->label);
    /* A loader may read a weight as bytes, and then view them as another type. */
    if (storage->dtype != block->dtype && storage->dtype != 0)
        tm_recorder_set_dtype(storage->device, block->address, storage->dtype);
}

static void
tag_parameter(PyObject *parameter, tag_request tag)
{
    tag.category = TM_CATEGORY_PARAMETER;
    tm_py_visit_storages_even_meta(parameter, tag_storage, &tag);
    tm_storage_facts gradient;
    if (tm_tensor_read_even_meta(tm_tensor_gradient(tm_py_tensor_impl(parameter)), &gradient)) {
        tag = (tag_request){.category = TM_CATEGORY_GRADIENT,
                            .module = tag.module,
                            .prefix = tag.last_seen.label,
                            .key = tag.last_seen.label != 0 ? tm_model_names.grad : Py_None,
                            .old_owner = tag.old_owner};
        tag_storage(&gradient, &tag);
    }
}

static void
tag_member(PyObject *key, PyObject *tensor, tag_request tag)
{
    tag.key = key;
    if (tag.category == TM_CATEGORY_PARAMETER)
        tag_parameter(tensor, tag);
    else
        tm_py_visit_storages_even_meta(tensor, tag_storage, &tag);
}

static size_t
tag_members(PyObject *members, tag_request tag)
{
    PyObject *key, *tensor;
    if (members != NULL && PyDict_Check(members)) {
        for (Py_ssize_t position = 0; PyDict_Next(members, &position, &key, &tensor);)
            tag_member(key, tensor, tag);
        return (size_t)PyDict_GET_SIZE(members);
    }
    /* A scripted module keeps its tensors in C++, behind a wrapper whose own methods are Python. */
    PyObject *native = members != NULL ? tm_py_own_attribute(members, tm_model_names.native) : NULL;
    PyObject *pairs = native != NULL ? PyObject_CallMethod(native, "items", NULL) : NULL;
    for (Py_ssize_t index = 0; pairs && PyList_Check(pairs) && index < PyList_GET_SIZE(pairs);
         index++)
        if (PyArg_ParseTuple(PyList_GET_ITEM(pairs, index), "OO", &key, &tensor))
            tag_member(key, tensor, tag);
    size_t count = pairs != NULL && PyList_Check(pairs) ? (size_t)PyList_GET_SIZE(pairs) : 0;
    Py_XDECREF(pairs);
    PyErr_Clear();
    return count;
}

size_t
tm_tag_module(PyObject *module, uint32_t number, uint32_t path, uint32_t old_owner)
{
    tag_request tag = {.category = TM_CATEGORY_PARAMETER,
                       .module = number,
                       .prefix = path,
                       .old_owner = old_owner};
    size_t count = tag_members(tm_py_own_attribute(module, tm_model_names.parameters), tag);
    tag.category = TM_CATEGORY_BUFFER;
    return count + tag_members(tm_py_own_attribute(module, tm_model_names.buffers), tag);
}

static void
find_block(const tm_storage_facts *storage, void *block)
{
    find_block_of(storage, block);
}

static tm_allocation
block_of(PyObject *tensor)
{
    tm_allocation block = {0};
    tm_py_visit_storages_even_meta(tensor, find_block, &block);
    return block;
}

static void
tag_state(PyObject *tensor, const char *name, size_t name_size, void *context)
{
    tag_request tag = *(tag_request *)context;
    tag.text = name;
    tag.text_size = name_size;
    tm_py_visit_storages_even_meta(tensor, tag_storage, &tag);
}

void
tm_tag_optimizer(PyObject *optimizer)
{
    PyObject *groups = tm_py_own_attribute(optimizer, tm_model_names.param_groups);
    for (Py_ssize_t at = 0; groups && PyList_Check(groups) && at < PyList_GET_SIZE(groups); at++) {
        PyObject *group = PyList_GET_ITEM(groups, at);
        PyObject *list = PyDict_Check(group) ? PyDict_GetItem(group, tm_model_names.params) : NULL;
        for (Py_ssize_t index = 0; list && PyList_Check(list) && index < PyList_GET_SIZE(list);
             index++) {
            PyObject *parameter = PyList_GET_ITEM(list, index);
            tm_allocation known = block_of(parameter);
            tag_parameter(parameter, (tag_request){.module = known.is_tagged ? known.module : 0,
                                                   .key = Py_None});
        }
    }
    PyObject *states = tm_py_own_attribute(optimizer, tm_model_names.state), *parameter, *state;
    tm_map claimed = TM_MAP_OF(bool); /* State follows its parameter when a module is renamed. */
    tag_request tag = {.category = TM_CATEGORY_OPTIMIZER_STATE, .claimed = &claimed};
    tm_state_walk walk = {tag_state, &tag, TM_MAP_OF(bool)};
    for (Py_ssize_t position = 0;
         states && PyDict_Check(states) && PyDict_Next(states, &position, &parameter, &state);) {
        tm_allocation owner = block_of(parameter);
        tag.module = owner.module;
        tag.prefix = owner.label;
        tm_walk_state(&walk, state);
    }
    tm_map_free(&walk.seen);
    tm_map_free(&claimed);
}
