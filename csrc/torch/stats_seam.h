/* Reads the CUDA allocator's statistics through its C++ interface, whichever allocator it is. */
#ifndef TM_TORCH_STATS_SEAM_H
#define TM_TORCH_STATS_SEAM_H

#include "base/stats.h"
#include "base/status.h"
#include "torch/cxx.h"

#define TM_MOST_ALLOCATOR_METHODS 96

/* NULL if torch has no CUDA. */
tm_cxx_object *tm_current_cuda_allocator(void);

/* The vtable slot of the CUDA allocators' method whose mangled name ends like this, or 0. Only the
 * pluggable allocator exports its vtable, but a slot is the same in every allocator. */
size_t tm_allocator_slot_of(const char *method);

/* Enables tm_stats_seam_read for one device, if some known struct layout reproduces `expected`. The
 * caller must have just got `expected` from torch, which also proves that the call does not throw.
 * Its requested bytes must not be 0, or every layout would match. Needs the GIL. */
tm_status tm_stats_seam_adopt(int device, const tm_device_stats *expected, tm_error *error);

/* One more than the highest device adopted. */
int tm_stats_seam_device_limit(void);

/* False until the device is adopted. Takes the allocator's lock. */
bool tm_stats_seam_read(int device, tm_device_stats *out);

#endif
