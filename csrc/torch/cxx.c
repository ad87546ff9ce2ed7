#include "torch/cxx.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#include "torch/linker.h"

enum {
    /* An object's vtable pointer points past two slots: the offset-to-top and the type_info. */
    VTABLE_PREFIX_SLOTS = 2,
    /* Several times the size of any release's c10::Error. */
    ERROR_OBJECT_BYTES = 1024,
};

typedef struct {
    const char *function, *file;
    uint32_t line;
} source_location;

static struct {
    void *(*allocate)(size_t);
    void (*deallocate)(void *);
    void *(*allocate_exception)(size_t);
    void (*throw_exception)(void *, void *type, void *destructor);
    void *(*begin_catch)(void *);
    void (*end_catch)(void);
    void **class_type_vtable;
    void (*fail)(const char *function, const char *file, uint32_t line, const char *message);
    void (*construct_error)(void *, source_location, tm_cxx_string *);
    void **out_of_memory_vtable;
} runtime;

tm_status
tm_cxx_find(const char *name, void *slot, tm_error *error)
{
    void *symbol = dlsym(RTLD_DEFAULT, name);
    if (symbol == NULL)
        symbol = tm_find_symbol("libtorch_python.so", name);
    if (symbol == NULL)
        return tm_fail(error, TM_UNSUPPORTED, "this torch lacks %s", name);
    memcpy(slot, (void *)&symbol, sizeof symbol);
    return TM_OK;
}

tm_status
tm_cxx_load(tm_error *error)
{
    static const struct {
        const char *name;
        void *slot;
    } symbols[] = {
        {"_Znwm", &runtime.allocate},
        {"_ZdlPv", &runtime.deallocate},
        {"__cxa_allocate_exception", &runtime.allocate_exception},
        {"__cxa_throw", &runtime.throw_exception},
        {"__cxa_begin_catch", &runtime.begin_catch},
        {"__cxa_end_catch", &runtime.end_catch},
        {"_ZTVN10__cxxabiv117__class_type_infoE", &runtime.class_type_vtable},
        {"_ZN3c106detail14torchCheckFailEPKcS2_jS2_", &runtime.fail},
        /* This name also proves that torch's strings are libstdc++'s, in the C++11 layout. */
        {"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
         &runtime.construct_error},
    };
    tm_status status = TM_OK;
    for (size_t index = 0; status == TM_OK && index < TM_COUNT_OF(symbols); index++)
        status = tm_cxx_find(symbols[index].name, symbols[index].slot, error);
    return status;
}

tm_status
tm_cxx_load_out_of_memory(tm_error *error)
{
    return tm_cxx_find("_ZTVN3c1016OutOfMemoryErrorE", (void *)&runtime.out_of_memory_vtable,
                       error);
}

void *
tm_cxx_new(size_t size_bytes)
{
    return size_bytes != 0 ? memset(runtime.allocate(size_bytes), 0, size_bytes) : NULL;
}

void
tm_cxx_delete(void *memory)
{
    runtime.deallocate(memory);
}

void
tm_cxx_string_init(tm_cxx_string *string, const void *bytes, size_t size)
{
    if (size < sizeof string->inline_bytes) {
        string->bytes = string->inline_bytes;
    } else {
        string->bytes = runtime.allocate(size + 1);
        string->capacity = size;
    }
    memcpy(string->bytes, bytes, size);
    string->bytes[size] = '\0';
    string->size = size;
}

void
tm_cxx_string_destroy(tm_cxx_string *string)
{
    if (string->bytes != string->inline_bytes)
        runtime.deallocate(string->bytes);
}

void *
tm_cxx_vector_init(tm_cxx_vector *vector, size_t count, size_t item_bytes)
{
    char *items = tm_cxx_new(count * item_bytes);
    char *end = items != NULL ? items + count * item_bytes : NULL;
    *vector = (tm_cxx_vector){items, end, end};
    return items;
}

/* std::_Sp_counted_base. All the strong references together count as one weak reference. */
typedef struct {
    void *destructors[2];
    void (*dispose)(tm_cxx_control *);
    void (*destroy)(tm_cxx_control *);
    void *(*get_deleter)(tm_cxx_control *, const void *type);
} control_vtable;

struct tm_cxx_control {
    const control_vtable *vtable;
    atomic_int use_count, weak_count;
};

typedef struct {
    tm_cxx_control base;
    void (*dispose)(void *);
    void *owned;
} own_control;

static void
dispose_own(tm_cxx_control *control)
{
    own_control *own = (own_control *)control;
    own->dispose(own->owned);
}

static void
destroy_own(tm_cxx_control *control)
{
    tm_cxx_delete(control);
}

static void *
get_no_deleter(tm_cxx_control *control, const void *type)
{
    (void)control, (void)type;
    return NULL;
}

tm_cxx_shared_ptr
tm_cxx_shared_new(void *pointer, void (*dispose)(void *), void *owned)
{
    static const control_vtable vtable = {{NULL, NULL}, dispose_own, destroy_own, get_no_deleter};
    own_control *control = tm_cxx_new(sizeof *control);
    *control = (own_control){{&vtable, 1, 1}, dispose, owned};
    return (tm_cxx_shared_ptr){pointer, &control->base};
}

tm_cxx_shared_ptr
tm_cxx_shared_copy(tm_cxx_shared_ptr shared)
{
    if (shared.control != NULL)
        shared.control->use_count++;
    return shared;
}

void
tm_cxx_shared_release(tm_cxx_shared_ptr shared)
{
    tm_cxx_control *control = shared.control;
    if (control == NULL || --control->use_count != 0)
        return;
    control->vtable->dispose(control);
    if (--control->weak_count == 0)
        control->vtable->destroy(control);
}

tm_cxx_function
tm_cxx_function_take(tm_cxx_function *source)
{
    tm_cxx_function taken = *source;
    *source = (tm_cxx_function){0};
    return taken;
}

void
tm_cxx_function_destroy(tm_cxx_function *function)
{
    if (function->manage != NULL)
        function->manage(function, function, TM_CXX_FUNCTION_DESTROY);
}

void *const *
tm_cxx_class_init(tm_cxx_class *storage, const char *mangled_name)
{
    *storage = (tm_cxx_class){
        .type_info = {runtime.class_type_vtable + VTABLE_PREFIX_SLOTS, mangled_name},
        .vtable = {NULL, storage->type_info},
    };
    return (void *const *)storage->vtable + VTABLE_PREFIX_SLOTS;
}

void
tm_cxx_throw(const char *format, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    runtime.fail("torchmem", __FILE__, __LINE__, message);
    __builtin_unreachable();
}

void
tm_cxx_throw_out_of_memory(const char *message)
{
    tm_cxx_string text;
    tm_cxx_string_init(&text, message, strlen(message));
    void ***thrown = runtime.allocate_exception(ERROR_OBJECT_BYTES);
    runtime.construct_error(thrown, (source_location){"torchmem", __FILE__, __LINE__}, &text);
    tm_cxx_string_destroy(&text);
    /* OutOfMemoryError adds no field to c10::Error, so only the vtable needs to change. */
    void **vtable = runtime.out_of_memory_vtable + VTABLE_PREFIX_SLOTS;
    *thrown = vtable;
    runtime.throw_exception(thrown, vtable[-1], vtable[0]);
    __builtin_unreachable();
}

#define DEFINE_IN_ASSEMBLY(name, code)                                                             \
    __asm__(".pushsection .text; .p2align 4\n"                                                     \
            ".globl " name "; .hidden " name "; .type " name ", %function\n" name                  \
            ": .cfi_startproc\n" code ".cfi_endproc; .size " name ", . - " name "\n"               \
            ".popsection")

DEFINE_IN_ASSEMBLY("tm_cxx_call_for_result", TM_CXX_CALL_FOR_RESULT_CODE);

/* C has no catch clause. This frame's personality routine, which the unwinder consults, claims
 * every exception and resumes at tm_cxx_try_landing with it as the result. The code 0x1b stores the
 * routine's address in 4 relative bytes. */
DEFINE_IN_ASSEMBLY("tm_cxx_try", ".cfi_personality 0x1b, tm_cxx_try_personality\n" TM_CXX_TRY_CODE);

extern const char tm_cxx_try_landing[] __attribute__((visibility("hidden")));

__attribute__((used, visibility("hidden"))) _Unwind_Reason_Code
tm_cxx_try_personality(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                       tm_cxx_exception *exception, struct _Unwind_Context *frame)
{
    (void)version, (void)kind;
    if (actions & _UA_FORCE_UNWIND) /* The thread is exiting, which nothing may stop. */
        return _URC_CONTINUE_UNWIND;
    if (actions & _UA_SEARCH_PHASE)
        return _URC_HANDLER_FOUND;
    _Unwind_SetGR(frame, __builtin_eh_return_data_regno(0), (_Unwind_Word)exception);
    _Unwind_SetIP(frame, (_Unwind_Ptr)tm_cxx_try_landing);
    return _URC_INSTALL_CONTEXT;
}

void
tm_cxx_rethrow(tm_cxx_exception *exception)
{
    _Unwind_RaiseException(exception);
    abort(); /* Nothing catches it, and C++ would terminate. */
}

void
tm_cxx_discard(tm_cxx_exception *exception)
{
    runtime.begin_catch(exception);
    runtime.end_catch();
}
