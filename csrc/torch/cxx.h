/* Enough of libstdc++ to exchange its types with torch, and to throw and catch exceptions.
 *
 * A method takes its object first. Arguments with destructors arrive by pointer, and the caller
 * destroys them. A result with a destructor is built in memory that the caller provides, and
 * processors pass that address differently. So we call such a function through
 * tm_cxx_call_for_result. Our own take the address first, return it, and get a TM_RESULT_ENTRY.
 * Either way, the other arguments must fit in four integer registers. */
#ifndef TM_TORCH_CXX_H
#define TM_TORCH_CXX_H

#include <stdatomic.h>

#include "arch/arch.h"
#include "base/status.h"

/* Stores in the pointer at `slot` the symbol that torch itself would get. A preloaded library comes
 * first, since it may replace operator new or the CUDA runtime. */
tm_status tm_cxx_find(const char *name, void *slot, tm_error *error);

/* Must succeed before anything below is used. */
tm_status tm_cxx_load(tm_error *error);

/* Must also succeed before tm_cxx_throw_out_of_memory. Some CPU builds of torch lack that class. */
tm_status tm_cxx_load_out_of_memory(tm_error *error);

/* Zeroed memory that C++ may delete, or NULL for size 0. Throws std::bad_alloc. */
void *tm_cxx_new(size_t size_bytes);
void tm_cxx_delete(void *memory);

typedef struct {
    void *const *vtable;
} tm_cxx_object;

/* The virtual method in a slot, given its result and parameter types. */
#define TM_CXX_VIRTUAL(object, slot, result, ...) ((result (*)(__VA_ARGS__))(object)->vtable[slot])

void tm_cxx_call_for_result(void *function, void *result, ...);

/* A short string points into itself, so a string cannot be copied by assignment. */
typedef struct {
    char *bytes;
    size_t size;
    union {
        size_t capacity;
        char inline_bytes[16];
    };
} tm_cxx_string;

void tm_cxx_string_init(tm_cxx_string *string, const void *bytes, size_t size);
void tm_cxx_string_destroy(tm_cxx_string *string);

/* Zeroed memory is an empty one. */
typedef struct {
    void *begin, *end, *storage_end;
} tm_cxx_vector;

/* Returns the `count` zeroed items. */
void *tm_cxx_vector_init(tm_cxx_vector *vector, size_t count, size_t item_bytes);

static inline size_t
tm_cxx_vector_count(const tm_cxx_vector *vector, size_t item_bytes)
{
    return (size_t)((char *)vector->end - (char *)vector->begin) / item_bytes;
}

/* std::unordered_set<void *>, as far as reading it needs. */
typedef struct tm_cxx_set_node {
    struct tm_cxx_set_node *next;
    void *value;
} tm_cxx_set_node;

typedef struct {
    void *buckets;
    size_t bucket_count;
    tm_cxx_set_node *first;
    size_t count;
} tm_cxx_pointer_set;

typedef struct tm_cxx_control tm_cxx_control;

/* Zeroed memory is a null one. */
typedef struct {
    void *pointer;
    tm_cxx_control *control;
} tm_cxx_shared_ptr;

/* `dispose` gets `owned` when the last copy goes. Throws std::bad_alloc. */
tm_cxx_shared_ptr tm_cxx_shared_new(void *pointer, void (*dispose)(void *), void *owned);
tm_cxx_shared_ptr tm_cxx_shared_copy(tm_cxx_shared_ptr shared);
void tm_cxx_shared_release(tm_cxx_shared_ptr shared);

/* Zeroed memory is an empty one. `invoke` takes the function, then a pointer to each argument. */
typedef struct {
    void *storage[2];
    bool (*manage)(void *destination, const void *source, int operation);
    void *invoke;
} tm_cxx_function;

/* Two of the operations that `manage` is asked for. */
enum {
    TM_CXX_FUNCTION_CLONE = 2,
    TM_CXX_FUNCTION_DESTROY = 3
};

/* Leaves *source empty. */
tm_cxx_function tm_cxx_function_take(tm_cxx_function *source);
void tm_cxx_function_destroy(tm_cxx_function *function);

/* The vtable of a class with no base and no virtual method but its destructor, which is never
 * called. It lets typeid work on an object of ours. Call tm_cxx_class_init once for each
 * `storage`. */
typedef struct {
    const void *type_info[2];
    const void *vtable[4];
} tm_cxx_class;

void *const *tm_cxx_class_init(tm_cxx_class *storage, const char *mangled_name);

/* These arrive in Python as RuntimeError and torch.OutOfMemoryError. Call them with no lock
 * held. */
_Noreturn void tm_cxx_throw(const char *format, ...) TM_PRINTF(1);
_Noreturn void tm_cxx_throw_out_of_memory(const char *message);

static inline void
tm_cxx_throw_unless_ok(tm_status status, const tm_error *error)
{
    if (status != TM_OK)
        tm_cxx_throw("%s", error->message);
}

typedef struct _Unwind_Exception tm_cxx_exception;

/* Returns what the function threw, or NULL. Rethrow or discard it, on the same thread. */
tm_cxx_exception *tm_cxx_try(void (*function)(void *), void *argument);
_Noreturn void tm_cxx_rethrow(tm_cxx_exception *exception);
void tm_cxx_discard(tm_cxx_exception *exception);

#endif
