/* Learns what torch's own CUDA allocator leaves out of its reports: the size that was asked for,
 * the stream and the pool, and calls of record_stream and empty_cache. It gives the allocator a
 * vtable with our wrappers. memory_seam.c is its only user. */
#ifndef TM_TORCH_REQUEST_SEAM_H
#define TM_TORCH_REQUEST_SEAM_H

#include "torch/memory_seam.h"

/* A method that this torch lacks is skipped, so neither of these can fail. Both need the GIL. */
void tm_request_seam_attach(void);
void tm_request_seam_detach(void);

/* Describes the allocation that this thread is reporting. */
tm_request tm_request_seam_take(int device, size_t size_bytes);

#endif
