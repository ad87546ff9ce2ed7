/* Tags the tensors that one module or optimizer holds. The rules in models.h apply here too: hold
 * the GIL, and pause the collector. */
#ifndef TM_CPYTHON_MODEL_TAGS_H
#define TM_CPYTHON_MODEL_TAGS_H

#include "cpython/python.h"

typedef struct {
    PyObject *parameters, *buffers, *native, *param_groups, *params, *state, *grad;
} tm_attribute_names;

/* Interned strings, valid once tm_model_tags_init has succeeded. */
extern tm_attribute_names tm_model_names;
bool tm_model_tags_init(void);

/* A borrowed entry of the object's instance dict, or NULL. */
PyObject *tm_py_own_attribute(PyObject *object, PyObject *name);

/* The name "PREFIX.KEY", or just "KEY" if the prefix is empty. */
uint32_t tm_py_dotted_name(uint32_t prefix, PyObject *key);

/* An `old_owner` that matches every module outside the models passed to a running recording. */
#define TM_ANY_MODULE_NOT_PASSED UINT32_MAX

/* Tags the module's own parameters, gradients and buffers, and returns the number of parameters and
 * buffers. A block that already belongs to a module keeps it, unless that module is `old_owner`. */
size_t tm_tag_module(PyObject *module, uint32_t number, uint32_t path, uint32_t old_owner);

void tm_tag_optimizer(PyObject *optimizer);

#endif
