#include "torch/stats_seam.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "torch/cxx.h"
#include "torch/layouts.h"
#include "torch/linker.h"

#define PLUGGABLE "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"

enum {
    MOST_DEVICES = 128,
    RESULT_WORDS = 1024
};

static tm_cxx_object *const *current_allocator;
static void (*operator_delete)(void *);
static size_t method_index, map_bytes;
static atomic_int device_limit;
static _Atomic(const tm_cxx_object *) adopted[MOST_DEVICES];

size_t
tm_allocator_slot_of(const char *method)
{
    char name[256];
    snprintf(name, sizeof name, "_Z" PLUGGABLE "%s", method);
    void *const *table = tm_find_symbol("libtorch_cuda.so", "_ZTV" PLUGGABLE "E");
    void *function = tm_find_symbol("libtorch_cuda.so", name);
    for (size_t index = 0; table && function && index < TM_MOST_ALLOCATOR_METHODS; index++)
        if (table[2 + index] == function)
            return index;
    return 0;
}

tm_cxx_object *
tm_current_cuda_allocator(void)
{
    if (current_allocator == NULL)
        current_allocator =
            tm_find_symbol("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
    return current_allocator != NULL ? *current_allocator : NULL;
}

static bool
find_method(void)
{
    if (method_index == 0 && (operator_delete = tm_find_symbol("libc10.so", "_ZdlPv")) != NULL)
        method_index = tm_allocator_slot_of("14getDeviceStatsEa");
    return method_index != 0;
}

static void
unpack(const uint64_t *result, size_t gap_bytes, tm_device_stats *out)
{
    size_t head_bytes = offsetof(tm_device_stats, active_bytes);
    memcpy(out, result, head_bytes);
    memcpy(&out->active_bytes, (const char *)result + head_bytes + gap_bytes,
           sizeof *out - head_bytes);
}

static void
destroy(const uint64_t *result)
{
    if (map_bytes != 0)
        operator_delete((void *)result[offsetof(tm_device_stats, active_bytes) / sizeof *result]);
}

tm_status
tm_stats_seam_adopt(int device, const tm_device_stats *expected, tm_error *error)
{
    tm_status status = tm_seam_check_enabled("counters", error);
    if (status != TM_OK)
        return status;
    tm_cxx_object *allocator = tm_current_cuda_allocator();
    if (device < 0 || device >= MOST_DEVICES || allocator == NULL || !find_method())
        return tm_fail(error, TM_UNSUPPORTED, "the allocator's getDeviceStats cannot be found");

    uint64_t result[RESULT_WORDS] = {0};
    tm_cxx_call_for_result(allocator->vtable[method_index], result, allocator, (int8_t)device);
    for (size_t gap = 0; gap <= TM_DEVICE_STATS_MAP_BYTES; gap += TM_DEVICE_STATS_MAP_BYTES) {
        tm_device_stats stats;
        unpack(result, gap, &stats);
        if (memcmp(&stats, expected, sizeof stats) == 0) {
            map_bytes = gap;
            destroy(result);
            adopted[device] = allocator;
            device_limit = TM_MAX(device_limit, device + 1);
            return TM_OK;
        }
    }
    return tm_fail(error, TM_UNSUPPORTED, "the allocator's statistics have an unknown layout");
}

int
tm_stats_seam_device_limit(void)
{
    return device_limit;
}

bool
tm_stats_seam_read(int device, tm_device_stats *out)
{
    if (device < 0 || device >= MOST_DEVICES || adopted[device] == NULL)
        return false;
    tm_cxx_object *allocator = *current_allocator;
    if (allocator != adopted[device])
        return false;
    uint64_t result[RESULT_WORDS];
    tm_cxx_call_for_result(allocator->vtable[method_index], result, allocator, (int8_t)device);
    unpack(result, map_bytes, out);
    destroy(result);
    return true;
}
