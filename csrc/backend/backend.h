/* The interface through which the allocator gets memory. The allocator knows nothing else about a
 * device.
 *
 * The allocator calls it on any thread. A device's calls on memory never overlap each other, but
 * calls on events and streams may overlap anything. The backend does whatever its driver needs
 * first, such as setting a context and relaxing the capture mode. A call that fails has changed
 * nothing. Lack of memory or of addresses is TM_OUT_OF_MEMORY; anything else is TM_DRIVER_ERROR.
 * `error` may be NULL. */
#ifndef TM_BACKEND_BACKEND_H
#define TM_BACKEND_BACKEND_H

#include "base/status.h"

#define TM_MAX_DEVICES 64

typedef uint64_t tm_stream;
typedef uint64_t tm_backend_event; /* never 0 */
typedef uint64_t tm_page_handle;   /* physical memory, mapped and released only as a whole */

/* A stream with the device that it runs on. */
typedef struct {
    int device;
    tm_stream stream;
} tm_stream_ref;

typedef struct {
    size_t total_bytes;
    /* Pages and ranges are aligned multiples of this power of two. 0: only plain memory works. */
    size_t granule_bytes;
} tm_device_facts;

typedef struct tm_backend tm_backend;

/* Embed it as the first member of the backend's own state. */
struct tm_backend {
    /* Called on a device's first use, and again after a failure. */
    tm_status (*open)(tm_backend *self, int device, tm_device_facts *out, tm_error *error);
    tm_status (*free_bytes)(tm_backend *self, int device, size_t *out, tm_error *error);

    /* Plain allocations, like cudaMalloc's. The allocator frees one only when no work uses it. */
    tm_status (*plain_alloc)(tm_backend *self, int device, size_t size_bytes, uintptr_t *out,
                             tm_error *error);
    tm_status (*plain_free)(tm_backend *self, int device, uintptr_t address, size_t size_bytes,
                            tm_error *error);

    /* Virtual memory. Pages differ in size, and one page may be mapped at several addresses. */
    tm_status (*reserve)(tm_backend *self, int device, size_t size_bytes, uintptr_t *out,
                         tm_error *error);
    tm_status (*unreserve)(tm_backend *self, int device, uintptr_t address, size_t size_bytes,
                           tm_error *error);
    tm_status (*create)(tm_backend *self, int device, size_t size_bytes, tm_page_handle *out,
                        tm_error *error);
    /* A page of host memory that the device can use like any other. NULL if there are none. */
    tm_status (*create_on_host)(tm_backend *self, int device, size_t size_bytes,
                                tm_page_handle *out, tm_error *error);
    /* Copies between two whole mappings, and waits until that is done. Goes with create_on_host. */
    tm_status (*copy)(tm_backend *self, int device, uintptr_t to, uintptr_t from, size_t size_bytes,
                      tm_error *error);
    tm_status (*release)(tm_backend *self, int device, tm_page_handle page, size_t size_bytes,
                         tm_error *error);
    tm_status (*map)(tm_backend *self, int device, uintptr_t address, size_t size_bytes,
                     tm_page_handle page, tm_error *error);
    /* Lets each device whose bit is set in `accessors` use a run of whole mappings. */
    tm_status (*grant)(tm_backend *self, int device, uintptr_t address, size_t size_bytes,
                       uint64_t accessors, tm_error *error);
    /* Unmaps one whole mapping. No queued work may still use it. */
    tm_status (*unmap)(tm_backend *self, int device, uintptr_t address, size_t size_bytes,
                       tm_error *error);
    /* Moves a mapping from one address to another. Set only by a backend that cannot map a page at
     * two addresses, and otherwise NULL. */
    tm_status (*remap)(tm_backend *self, int device, uintptr_t from, uintptr_t to,
                       size_t size_bytes, tm_error *error);
    /* Whether the process now has a limit on its address space. NULL if the backend's addresses
     * never count against such a limit. */
    bool (*has_address_limit)(tm_backend *self);

    /* Events and waits. All are NULL if the backend has no queued work. An event may be recorded
     * many times. Here `device` is the stream's device, which after record_stream may differ from
     * the device whose lock is held. */
    tm_status (*event_create)(tm_backend *self, int device, tm_backend_event *out, tm_error *error);
    void (*event_destroy)(tm_backend *self, int device, tm_backend_event event);
    tm_status (*event_record)(tm_backend *self, int device, tm_backend_event event,
                              tm_stream stream, tm_error *error);
    tm_status (*event_query)(tm_backend *self, int device, tm_backend_event event, bool *is_done,
                             tm_error *error);
    /* Legal while that device captures, since the event was recorded outside the capture. */
    tm_status (*event_wait)(tm_backend *self, int device, tm_backend_event event, tm_error *error);
    /* Whether the stream is known to have no unfinished work. Never called during a capture. */
    bool (*stream_is_idle)(tm_backend *self, int device, tm_stream stream);
    /* Waits for every stream of the device. Never called during a capture. */
    tm_status (*synchronize)(tm_backend *self, int device, tm_error *error);
};

#endif
