/* torchmem._core.heap: a breadth-first walk of the Python heap that remembers who refers to whom.
 *
 * A vertex is an object, a block of tensor memory or a sample of the heap. Vertices are numbered as
 * they are found, so the table is also the queue and the walk needs no recursion. To enter a vertex
 * is to follow its references. Following each vertex's first referrer gives a shortest path from a
 * root, and one that avoids KIND_LATE types if that is possible. The graph owns a reference to each
 * object until close(), because the callbacks let other threads run. No Python code runs during a
 * tp_traverse.
 *
 * A bounded graph takes about 25 MiB at most. It follows only some references of a huge container,
 * so that one data set does not use up the whole budget, and stops when that budget is spent. */
#include "cpython/python.h"

#include "accounting/heap_samples.h"
#include "base/map.h"
#include "base/vec.h"
#include "cpython/all_objects.h"
#include "torch/autograd_seam.h"

/* What classify(type) answers. Mirrored in _leaks/torch_links.py. */
typedef enum {
    KIND_PLAIN,    /* tp_traverse finds all of its references */
    KIND_OPAQUE,   /* expand(object) gives those that tp_traverse misses */
    KIND_TENSOR,   /* opaque, unless it holds only data */
    KIND_DEFERRED, /* plain, but not entered before resume() */
    KIND_LATE,     /* a flag: entered only after everything else that is reachable */
} type_kind;

#define NONE UINT32_MAX

enum {
    VERTICES_BETWEEN_SIGNAL_CHECKS = 1 << 16,
    MOST_CHILDREN = 1 << 15,
    /* The budget is counted in references followed. The costs below are in the same unit. */
    BUDGET = 1 << 20,
    VERTEX_COST = 1,
    EXPANSION_COST = 4,
    HIDDEN_LINK_COST = 12,
    STOP_TRAVERSING = 1,
    MOST_WORDS_SCANNED = 64,
};

typedef struct {
    PyObject *object;   /* NULL for a block */
    uint32_t parent;    /* the first referrer */
    uint32_t referrers; /* the head of a list of the later ones */
} vertex;

typedef TM_VEC(vertex) vertex_table; /* paged */

typedef struct {
    uint32_t vertex, next;
} referrer;

typedef struct {
    PyObject_HEAD
    PyObject *classify, *expand; /* NULL once closed */
    vertex_table vertices;
    TM_VEC(referrer) referrers; /* paged */
    TM_VEC(uint32_t) deferred, late;
    tm_map by_object, by_address, kinds;
    uint32_t entered;        /* every vertex before this one has been taken from the queue */
    uint32_t current;        /* the vertex being entered */
    uint32_t first_linkable; /* references to earlier vertices are not recorded */
    bool has_resumed, is_entering_late;
    bool is_bounded, has_skipped_children, finds_samples;
    size_t spent, child_count; /* budget used; references followed from the current vertex */
} heap_graph;

static bool
is_exhausted(const heap_graph *self)
{
    return self->is_bounded && self->spent >= BUDGET;
}

/* Returns the vertex for the key, and records the current vertex as a referrer of it. The vertex is
 * created if the key is not in `index`, or if `index` is NULL. */
static uint32_t
reach(heap_graph *self, tm_map *index, uintptr_t key, PyObject *object)
{
    if (self->vertices.count >= NONE - 1 || self->referrers.count >= NONE - 1 ||
        !TM_PAGED_VEC_RESERVE(&self->vertices, self->vertices.count + 1) ||
        !TM_PAGED_VEC_RESERVE(&self->referrers, self->referrers.count + 1))
        goto no_memory;
    bool is_new = true;
    uint32_t unindexed;
    uint32_t *number = index != NULL ? tm_map_insert(index, key, &is_new) : &unindexed;
    if (number == NULL)
        goto no_memory;
    self->spent++;
    if (is_new) {
        self->spent += VERTEX_COST;
        *number = (uint32_t)self->vertices.count++;
        self->vertices.items[*number] = (vertex){Py_XNewRef(object), self->current, NONE};
    } else if (*number >= self->first_linkable && self->current != NONE) {
        vertex *target = &self->vertices.items[*number];
        self->referrers.items[self->referrers.count] = (referrer){self->current, target->referrers};
        target->referrers = (uint32_t)self->referrers.count++;
    }
    return *number;

no_memory:
    PyErr_NoMemory();
    return NONE;
}

static int
visit(PyObject *object, void *graph)
{
    heap_graph *self = graph;
    /* Skip common types that hold no references. We cannot skip every object that the collector
     * ignores, because NumPy arrays are among them and do hold references. */
    if (object == NULL || object == Py_None || (PyType_Check(object) && !PyObject_IS_GC(object)))
        return 0;
    if ((PyUnicode_CheckExact(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
         PyBool_Check(object) || PyBytes_CheckExact(object) || PyCode_Check(object)) &&
        !(self->finds_samples && tm_heap_has((uintptr_t)object)))
        return 0;
    if (self->is_bounded && self->current != NONE && ++self->child_count > MOST_CHILDREN)
        self->has_skipped_children = true;
    if (is_exhausted(self) || self->child_count > MOST_CHILDREN)
        return STOP_TRAVERSING;
    /* An object with one reference cannot be reached twice, so it need not be indexed. Most objects
     * are like that, and the index is the main cost of the walk. */
    tm_map *index = Py_REFCNT(object) > 1 ? &self->by_object : NULL;
    return reach(self, index, (uintptr_t)object, object) == NONE ? -1 : 0;
}

static int
visit_block(heap_graph *self, uintptr_t address)
{
    return reach(self, &self->by_address, address, NULL) == NONE ? -1 : 0;
}

static int
visit_if_sampled(heap_graph *self, uintptr_t address)
{
    return tm_heap_has(address) ? visit_block(self, address) : 0;
}

/* Links an object to the samples that hold it, and to those that its fields point to, such as a
 * list's items or an array's data. The fields' types are unknown, so every word is tried. */
static int
visit_samples(heap_graph *self, PyObject *object)
{
    /* The collector's header comes before an object, and before that a managed dict's pointers. */
    size_t most_header_bytes = PyType_IS_GC(Py_TYPE(object)) ? 4 * sizeof(void *) : 0;
    if (!PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE))
        most_header_bytes /= 2;
    for (size_t header = 0; header <= most_header_bytes; header += 2 * sizeof(void *))
        if (visit_if_sampled(self, (uintptr_t)object - header) < 0)
            return -1;
    /* These allocate less than their types' sizes. */
    if (PyUnicode_Check(object) || PyType_Check(object) || Py_TYPE(object)->tp_itemsize != 0 ||
        strncmp(Py_TYPE(object)->tp_name, "datetime.", strlen("datetime.")) == 0)
        return 0;
    size_t word_count =
        TM_MIN((size_t)Py_TYPE(object)->tp_basicsize / sizeof(void *), MOST_WORDS_SCANNED);
    for (size_t word = sizeof(PyObject) / sizeof(void *); word < word_count; word++)
        if (visit_if_sampled(self, ((const uintptr_t *)object)[word]) < 0)
            return -1;
    return 0;
}

static int
kind_of(heap_graph *self, PyTypeObject *type)
{
    const int *cached = tm_map_find(&self->kinds, (uintptr_t)type);
    if (cached != NULL)
        return *cached;
    PyObject *answer = PyObject_CallOneArg(self->classify, (PyObject *)type);
    long kind = answer != NULL ? PyLong_AsLong(answer) : -1;
    Py_XDECREF(answer);
    if (PyErr_Occurred())
        return -1;
    int *slot = tm_map_insert(&self->kinds, (uintptr_t)type, NULL);
    if (slot == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    return *slot = (int)kind;
}

/* expand(number, object) gives a list of objects and a list of block addresses. */
static int
visit_expansion(heap_graph *self, PyObject *object)
{
    PyObject *answer = PyObject_CallFunction(self->expand, "IO", self->current, object);
    PyObject *objects, *addresses;
    int result = -1;
    if (answer == NULL ||
        !PyArg_ParseTuple(answer, "O!O!", &PyList_Type, &objects, &PyList_Type, &addresses))
        goto done;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(addresses); i++) {
        size_t address = PyLong_AsSize_t(PyList_GET_ITEM(addresses, i));
        if (PyErr_Occurred() || visit_block(self, address) < 0)
            goto done;
    }
    self->spent += EXPANSION_COST + HIDDEN_LINK_COST * (size_t)PyList_GET_SIZE(objects);
    result = PyList_Type.tp_traverse(objects, visit, self);
done:
    Py_XDECREF(answer);
    return result;
}

static int
check_pushed(bool is_pushed)
{
    if (!is_pushed)
        PyErr_NoMemory();
    return is_pushed ? 0 : -1;
}

static int
enter(heap_graph *self, uint32_t number)
{
    PyObject *object = self->vertices.items[number].object;
    if (object == NULL || is_exhausted(self))
        return 0;
    self->current = number;
    self->child_count = 0;
    int kind = kind_of(self, Py_TYPE(object));
    if (kind < 0)
        return -1;
    if (kind == KIND_DEFERRED && !self->has_resumed)
        return check_pushed(TM_VEC_PUSH(&self->deferred, number));
    if (kind & KIND_LATE && !self->is_entering_late)
        return check_pushed(TM_VEC_PUSH(&self->late, number));
    kind &= ~KIND_LATE;
    if (self->finds_samples && visit_samples(self, object) < 0)
        return -1;
    uintptr_t address;
    if (kind == KIND_TENSOR && tm_tensor_holds_only_data(object, &address)) {
        if (visit_block(self, address) < 0)
            return -1;
    } else if ((kind == KIND_TENSOR || kind == KIND_OPAQUE) && visit_expansion(self, object) < 0)
        return -1;
    if (kind == KIND_TENSOR) {
        /* Some versions of torch hide a tensor's __dict__ from the collector while C++ shares the
         * tensor. */
        PyObject **dict = _PyObject_GetDictPtr(object);
        if (dict != NULL && *dict != NULL &&
            reach(self, &self->by_object, (uintptr_t)*dict, *dict) == NONE)
            return -1;
    }
    traverseproc traverse = Py_TYPE(object)->tp_traverse;
    return traverse != NULL && PyObject_IS_GC(object) && traverse(object, visit, self) < 0 ? -1 : 0;
}

static int
enter_queued(heap_graph *self)
{
    while (self->entered < self->vertices.count) {
        if (self->entered % VERTICES_BETWEEN_SIGNAL_CHECKS == 0 && PyErr_CheckSignals() < 0)
            return -1;
        if (enter(self, self->entered++) != 0)
            return -1;
    }
    return 0;
}

static PyObject *
drain(heap_graph *self)
{
    int result = enter_queued(self);
    self->is_entering_late = true;
    for (size_t i = 0; result == 0 && i < self->late.count; i++)
        result = enter(self, self->late.items[i]);
    if (result == 0)
        result = enter_queued(self);
    self->is_entering_late = false;
    self->late.count = 0;
    return result == 0 ? Py_NewRef(Py_None) : NULL;
}

static bool
check_open(const heap_graph *self)
{
    if (self->expand == NULL)
        PyErr_SetString(PyExc_ValueError, "the heap graph is closed");
    return self->expand != NULL;
}

/* NONE, with an exception set, unless the argument is the number of a vertex. */
static uint32_t
vertex_number(const heap_graph *self, PyObject *argument)
{
    size_t number = PyLong_AsSize_t(argument);
    if (number < self->vertices.count)
        return (uint32_t)number;
    if (!PyErr_Occurred())
        PyErr_SetString(PyExc_IndexError, "no such vertex");
    return NONE;
}

static PyObject *
number_or_none(const uint32_t *number)
{
    return number != NULL && *number != NONE ? PyLong_FromSize_t(*number) : Py_NewRef(Py_None);
}

static PyObject *
graph_fence(heap_graph *self, PyObject *object)
{
    if (!check_open(self))
        return NULL;
    if (self->first_linkable != self->vertices.count)
        return PyErr_Format(PyExc_ValueError, "fences come before the first walk");
    self->current = NONE;
    uint32_t number = reach(self, &self->by_object, (uintptr_t)object, object);
    self->first_linkable = self->entered = (uint32_t)self->vertices.count;
    return number != NONE ? PyLong_FromSize_t(number) : NULL;
}

static PyObject *
graph_walk(heap_graph *self, PyObject *numbers)
{
    if (!PyTuple_Check(numbers))
        return PyErr_Format(PyExc_TypeError, "expected a tuple of vertex numbers");
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); i++) {
        uint32_t number = vertex_number(self, PyTuple_GET_ITEM(numbers, i));
        if (number == NONE || enter(self, number) != 0)
            return NULL;
    }
    return drain(self);
}

static PyObject *
graph_resume(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    self->has_resumed = true;
    for (size_t i = 0; i < self->deferred.count; i++)
        if (enter(self, self->deferred.items[i]) != 0)
            return NULL;
    self->deferred.count = 0;
    return drain(self);
}

/* Skips a tuple that has only one owner besides the list of all objects. tuple() may still be
 * filling it, and would fail if we held a reference. If it is finished, the walk reaches it through
 * its owner. */
static int
visit_unless_unfinished(PyObject *object, void *graph)
{
    return PyTuple_CheckExact(object) && Py_REFCNT(object) == 2 ? 0 : visit(object, graph);
}

static PyObject *
graph_walk_rest(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    if (!check_open(self))
        return NULL;
    if (is_exhausted(self) || self->has_skipped_children)
        /* After a partial walk, a skipped object would look like one with no named holder. */
        Py_RETURN_NONE;
    for (uint32_t number = 0; number < self->vertices.count; number++) {
        PyObject *object = self->vertices.items[number].object;
        uint32_t *slot = tm_map_insert(&self->by_object, (uintptr_t)object, NULL);
        if (slot == NULL)
            return PyErr_NoMemory();
        *slot = number;
    }
    self->first_linkable = (uint32_t)self->vertices.count;
    self->current = NONE;
    self->child_count = 0;
    PyObject *objects = tm_py_all_objects();
    int result =
        objects != NULL ? PyList_Type.tp_traverse(objects, visit_unless_unfinished, self) : -1;
    Py_XDECREF(objects);
    return result >= 0 ? drain(self) : NULL;
}

static PyObject *
graph_object(heap_graph *self, PyObject *argument)
{
    uint32_t number = vertex_number(self, argument);
    if (number == NONE)
        return NULL;
    PyObject *object = self->vertices.items[number].object;
    return Py_NewRef(object != NULL ? object : Py_None);
}

static PyObject *
graph_parent(heap_graph *self, PyObject *argument)
{
    uint32_t number = vertex_number(self, argument);
    return number != NONE ? number_or_none(&self->vertices.items[number].parent) : NULL;
}

static PyObject *
graph_referrers(heap_graph *self, PyObject *argument)
{
    uint32_t number = vertex_number(self, argument);
    PyObject *list = number != NONE ? PyList_New(0) : NULL;
    if (list == NULL)
        return NULL;
    vertex target = self->vertices.items[number];
    bool ok = true;
    for (uint32_t at = target.referrers; ok && at != NONE; at = self->referrers.items[at].next)
        ok = tm_py_append_new(list, PyLong_FromSize_t(self->referrers.items[at].vertex));
    if (ok && target.parent != NONE)
        ok = tm_py_append_new(list, PyLong_FromSize_t(target.parent));
    if (!ok || PyList_Reverse(list) < 0)
        Py_CLEAR(list);
    return list;
}

static PyObject *
graph_find_block(heap_graph *self, PyObject *argument)
{
    size_t address = PyLong_AsSize_t(argument);
    return PyErr_Occurred() ? NULL : number_or_none(tm_map_find(&self->by_address, address));
}

static PyObject *
graph_addresses(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    PyObject *list = PyList_New(0);
    size_t cursor = 0;
    uint64_t address;
    while (list != NULL && tm_map_next(&self->by_address, &cursor, &address) != NULL)
        if (!tm_py_append_new(list, PyLong_FromUnsignedLongLong(address)))
            Py_CLEAR(list);
    return list;
}

static PyObject *
graph_size(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    return PyLong_FromSize_t(self->vertices.count);
}

static PyObject *
graph_is_exhausted(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(is_exhausted(self));
}

static PyObject *
graph_has_skipped_children(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    return PyBool_FromLong(self->has_skipped_children);
}

static PyObject *
graph_close(heap_graph *self, PyObject *Py_UNUSED(ignored))
{
    /* Releasing an object can run any code, which must find the graph already empty. */
    vertex_table vertices = self->vertices;
    self->vertices = (vertex_table){0};
    TM_PAGED_VEC_FREE(&self->referrers);
    TM_VEC_FREE(&self->deferred);
    TM_VEC_FREE(&self->late);
    tm_map_free(&self->by_object);
    tm_map_free(&self->by_address);
    tm_map_free(&self->kinds);
    Py_CLEAR(self->expand);
    Py_CLEAR(self->classify);
    /* Referrers go first, so that a chain that only we still hold is freed link by link. */
    for (size_t i = 0; i < vertices.count; i++)
        Py_XDECREF(vertices.items[i].object);
    TM_PAGED_VEC_FREE(&vertices);
    Py_RETURN_NONE;
}

static PyObject *
graph_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *classify, *expand;
    int is_bounded = 0, finds_samples = 0;
    if (!PyArg_ParseTuple(arguments, "OO|pp", &classify, &expand, &is_bounded, &finds_samples) ||
        !tm_py_require_gil())
        return NULL;
    heap_graph *self = (heap_graph *)type->tp_alloc(type, 0);
    if (self == NULL)
        return NULL;
    self->is_bounded = is_bounded;
    self->finds_samples = finds_samples;
    self->classify = Py_NewRef(classify);
    self->expand = Py_NewRef(expand);
    self->by_object = self->by_address = (tm_map)TM_PAGED_MAP_OF(uint32_t);
    self->kinds = (tm_map)TM_MAP_OF(int);
    return (PyObject *)self;
}

static void
graph_dealloc(PyObject *self)
{
    Py_DECREF(graph_close((heap_graph *)self, NULL));
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef graph_methods[] = {
    {"fence", TM_PY_FUNCTION(graph_fence), METH_O, NULL},
    {"walk", TM_PY_FUNCTION(graph_walk), METH_O, NULL},
    {"resume", TM_PY_FUNCTION(graph_resume), METH_NOARGS, NULL},
    {"walk_rest", TM_PY_FUNCTION(graph_walk_rest), METH_NOARGS, NULL},
    {"object", TM_PY_FUNCTION(graph_object), METH_O, NULL},
    {"parent", TM_PY_FUNCTION(graph_parent), METH_O, NULL},
    {"referrers", TM_PY_FUNCTION(graph_referrers), METH_O, NULL},
    {"find_block", TM_PY_FUNCTION(graph_find_block), METH_O, NULL},
    {"addresses", TM_PY_FUNCTION(graph_addresses), METH_NOARGS, NULL},
    {"size", TM_PY_FUNCTION(graph_size), METH_NOARGS, NULL},
    {"is_exhausted", TM_PY_FUNCTION(graph_is_exhausted), METH_NOARGS, NULL},
    {"has_skipped_children", TM_PY_FUNCTION(graph_has_skipped_children), METH_NOARGS, NULL},
    {"close", TM_PY_FUNCTION(graph_close), METH_NOARGS, NULL},
    {0},
};

static PyTypeObject graph_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "torchmem._core.heap.Graph",
    .tp_basicsize = sizeof(heap_graph),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = graph_new,
    .tp_dealloc = graph_dealloc,
    .tp_methods = graph_methods,
};

static PyTypeObject *const types[] = {&graph_type, NULL};

TM_MODULE_PART(heap, NULL, types);
