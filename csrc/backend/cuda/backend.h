/* The backend for NVIDIA devices. A tm_stream is a CUstream, and a tm_page_handle is a
 * CUmemGenericAllocationHandle. */
#ifndef TM_BACKEND_CUDA_BACKEND_H
#define TM_BACKEND_CUDA_BACKEND_H

#include "backend/backend.h"

/* Returns the process's one CUDA backend. The driver is not loaded until a device is opened. */
tm_backend *tm_cuda_backend(void);

/* Fails if the driver has no host pages. It starts the driver, which rules out a later fork. */
tm_status tm_cuda_backend_try_host_page(tm_error *error);

/* These two need a device to have been opened. Neither creates a context. Any thread. */
bool tm_cuda_backend_has_context(int device);
bool tm_cuda_backend_can_access(int accessor, int owner);

/* False only if the stream is known not to be capturing. Any thread. */
bool tm_cuda_backend_may_be_capturing(int device, tm_stream stream);

#endif
