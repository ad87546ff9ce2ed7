/* Simulated devices, which only keep records and have no real memory. Replays and tests use them.
 *
 * They model streams, queued work and captures, and can inject failures. A "violation" is any call
 * that the CUDA driver forbids, or that would cause a fault or a race on a real device. Such a call
 * fails, and the report keeps the first violation. All functions are thread-safe. */
#ifndef TM_BACKEND_SIMULATED_H
#define TM_BACKEND_SIMULATED_H

#include "backend/backend.h"

typedef struct tm_simulated tm_simulated;

typedef struct {
    int device_count;
    size_t total_bytes;   /* of each device */
    size_t granule_bytes; /* 0 for a driver with no virtual memory */
    size_t host_bytes;    /* for host pages, which all the devices share */
} tm_simulated_options;

/* NULL when memory runs out. */
tm_simulated *tm_simulated_new(const tm_simulated_options *options);
void tm_simulated_delete(tm_simulated *self);
tm_backend *tm_simulated_backend(tm_simulated *self);

/* Queues work that touches nothing, and returns its number. Numbers rise across all streams. */
uint64_t tm_simulated_queue(tm_simulated *self, tm_stream_ref stream);

/* Queues work on a span. It is a violation if the stream's device cannot reach all of it, or if it
 * is unmapped or freed before the work is done. */
uint64_t tm_simulated_touch(tm_simulated *self, tm_stream_ref stream, uintptr_t address,
                            size_t size_bytes);

/* Finishes the work up to this number: one stream's, or every stream's if `stream` is NULL. */
void tm_simulated_finish(tm_simulated *self, const tm_stream_ref *stream, uint64_t number);
bool tm_simulated_is_done(tm_simulated *self, tm_stream_ref stream, uint64_t number);

/* Returns a number for the physical memory behind an address, or 0 if there is none. Locations are
 * unique across devices, and only a copy reuses one. *run_bytes is how many bytes from the address
 * on are physically contiguous. */
uint64_t tm_simulated_locate(tm_simulated *self, uintptr_t address, size_t *run_bytes);

/* While a device is capturing, recording or polling its events and synchronising it are violations.
 * So is unmapping an address that work has used, for which the driver may wait. */
void tm_simulated_set_capturing(tm_simulated *self, int device, bool is_capturing);

/* Sets how much of the device's memory other processes are using. */
void tm_simulated_set_taken_bytes(tm_simulated *self, int device, size_t size_bytes);

/* After `skip` more backend calls, the next `count` fail. Only calls that acquire memory or
 * addresses fail with TM_OUT_OF_MEMORY, and only if `as_out_of_memory`. */
void tm_simulated_fail(tm_simulated *self, uint64_t skip, uint64_t count, bool as_out_of_memory);

typedef struct {
    uint64_t calls, failures, synchronizations;
    size_t used_bytes, most_used_bytes; /* physical, on all devices */
    size_t host_used_bytes;
    size_t objects;        /* reservations, pages, mappings, allocations and events */
    const char *violation; /* the first, or NULL */
} tm_simulated_report;

tm_simulated_report tm_simulated_inspect(tm_simulated *self);

#endif
