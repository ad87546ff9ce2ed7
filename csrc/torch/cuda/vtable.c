/* Builds our vtable. Torch's headers say which method is in each slot. We check that against the
 * library's symbols for every method that it exports, which is most of them. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

#include "torch/cuda/internal.h"
#include "torch/linker.h"
#include "torch/stats_seam.h"

#define PLUGGABLE "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"

enum {
    VTABLE_PREFIX_SLOTS = 2 /* the offset to the object's top, and its type */
};

/* Torch's versions of these are right for any allocator. */
static const tm_method kept_methods[] = {
    {"bool is_simple_data_ptr(const DataPtr&)", NULL, NULL, true},
    {"void copy_data(void*, const void*, size_t)", NULL, NULL, true},
    /* It calls the CUDAStream overload. */
    {"void recordStream(const DataPtr&, Stream)", NULL, NULL, true},
    {"pair<size_t, size_t> getMemoryInfo(DeviceIndex)", NULL, NULL, true},
    {0},
};

static const tm_method *const tables[] = {
    tm_lifecycle_methods,  tm_block_methods,    tm_stats_methods,
    tm_history_methods,    tm_snapshot_methods, tm_pool_methods,
    tm_checkpoint_methods, tm_sharing_methods,  kept_methods,
};

typedef struct {
    const char *start;
    int length;
} method_name;

static method_name
name_of(const char *signature)
{
    const char *end = strchrnul(signature, '('), *start = end;
    while (start > signature && start[-1] != ' ')
        start--;
    return (method_name){start, (int)(end - start)};
}

static bool
have_same_name(const char *first_signature, const char *second_signature)
{
    method_name first = name_of(first_signature), second = name_of(second_signature);
    return first.length == second.length && memcmp(first.start, second.start, first.length) == 0;
}

/* 0 if absent. */
static size_t
find_slot(const tm_cuda_interface *interface, const char *signature)
{
    for (size_t slot = 0; slot < interface->method_count; slot++)
        if (strcmp(interface->methods[slot], signature) == 0)
            return slot;
    return 0;
}

static bool
declares_alternative(const tm_cuda_interface *interface, const tm_method *table,
                     const char *signature)
{
    for (const tm_method *row = table; row->signature != NULL; row++)
        if (have_same_name(row->signature, signature) && find_slot(interface, row->signature) != 0)
            return true;
    return false;
}

/* The symbol that starts at the address, or NULL. */
static const ElfW(Sym) * symbol_at(void *address, const char **name)
{
    Dl_info info;
    const ElfW(Sym) *symbol = NULL;
    if (dladdr1(address, &info, (void **)&symbol, RTLD_DL_SYMENT) == 0 || info.dli_saddr != address)
        return NULL;
    *name = info.dli_sname;
    return symbol;
}

static bool
library_agrees(const tm_cuda_interface *interface, void **vtable_symbol)
{
    const char *mangled;
    const ElfW(Sym) *symbol = symbol_at((void *)vtable_symbol, &mangled);
    if (symbol == NULL ||
        symbol->st_size != (VTABLE_PREFIX_SLOTS + interface->method_count) * sizeof(void *))
        return false;
    for (size_t slot = 0; slot < interface->method_count; slot++) {
        void *method = vtable_symbol[VTABLE_PREFIX_SLOTS + slot];
        if (interface->methods[slot][0] == '~' || symbol_at(method, &mangled) == NULL)
            continue;
        method_name name = name_of(interface->methods[slot]);
        char expected[128];
        snprintf(expected, sizeof expected, "%d%.*s", name.length, name.length, name.start);
        if (strstr(mangled, PLUGGABLE) != NULL && strstr(mangled, expected) == NULL)
            return false;
    }
    return true;
}

/* CUDAPluggableAllocator's vtable symbol, or NULL if it does not match the headers. */
static void **
pluggable_vtable(const tm_cuda_interface *interface)
{
    void **symbol = (void **)tm_find_symbol("libtorch_cuda.so", "_ZTVN" PLUGGABLE "E");
    return symbol != NULL && library_agrees(interface, symbol) ? symbol : NULL;
}

size_t
tm_vtable_slot(const tm_cuda_interface *interface, const char *signature)
{
    return pluggable_vtable(interface) != NULL ? find_slot(interface, signature) : 0;
}

static bool
is_known(const char *signature)
{
    for (size_t index = 0; index < TM_COUNT_OF(tables); index++)
        for (const tm_method *row = tables[index]; row->signature != NULL; row++)
            if (strcmp(row->signature, signature) == 0)
                return true;
    return signature[0] == '~';
}

static tm_status
fill_slots(void **vtable, const tm_cuda_interface *interface, const tm_method *table,
           tm_error *error)
{
    for (const tm_method *row = table; row->signature != NULL; row++) {
        size_t slot = find_slot(interface, row->signature);
        if (slot != 0) {
            if (row->replacement != NULL)
                vtable[slot] = row->replacement;
            if (row->slot != NULL)
                *row->slot = slot;
        } else if (!row->is_optional && !declares_alternative(interface, table, row->signature)) {
            return tm_fail(error, TM_UNSUPPORTED, "this torch's CUDAAllocator has no `%s`",
                           row->signature);
        }
    }
    return TM_OK;
}

void **
tm_vtable_copy(void *const *vtable, size_t slot_count, tm_error *error)
{
    size_t size_bytes = (VTABLE_PREFIX_SLOTS + slot_count) * sizeof(void *);
    /* It may be copied in turn by code that does not know its length. */
    size_t capacity = VTABLE_PREFIX_SLOTS + TM_MAX(slot_count, TM_MOST_ALLOCATOR_METHODS);
    void **copy = (void **)calloc(capacity, sizeof *copy);
    if (copy == NULL) {
        tm_fail_no_memory(error);
        return NULL;
    }
    memcpy((void *)copy, (const void *)(vtable - VTABLE_PREFIX_SLOTS), size_bytes);
    return copy + VTABLE_PREFIX_SLOTS;
}

void **
tm_vtable_build(const tm_cuda_interface *interface, tm_error *error)
{
    void **symbol = pluggable_vtable(interface);
    if (symbol == NULL) {
        tm_error_set(error, TM_UNSUPPORTED,
                     "the CUDAPluggableAllocator in libtorch_cuda.so is not the one that torch's "
                     "headers declare");
        return NULL;
    }
    /* Refuse any unknown method. Even one that does nothing by default may be how torch tells an
     * allocator something that it must act on. */
    for (size_t slot = 0; slot < interface->method_count; slot++) {
        if (!is_known(interface->methods[slot])) {
            tm_error_set(error, TM_UNSUPPORTED, "torchmem does not know CUDAAllocator's `%s`",
                         interface->methods[slot]);
            return NULL;
        }
    }
    void **vtable = tm_vtable_copy(symbol + VTABLE_PREFIX_SLOTS, interface->method_count, error);
    for (size_t index = 0; vtable != NULL && index < TM_COUNT_OF(tables); index++) {
        if (fill_slots(vtable, interface, tables[index], error) != TM_OK) {
            free((void *)(vtable - VTABLE_PREFIX_SLOTS));
            return NULL;
        }
    }
    return vtable;
}
