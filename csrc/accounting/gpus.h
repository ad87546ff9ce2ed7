/* Keeps each GPU's fullest moment in the history, from the driver seam, the ledger and NVML. */
#ifndef TM_ACCOUNTING_GPUS_H
#define TM_ACCOUNTING_GPUS_H

#include "accounting/history.h"
#include "base/status.h"

/* Attaches the driver seam. Call it with the GIL, once the ledger knows what torch has reserved. */
tm_status tm_gpus_watch_driver(tm_error *error);

/* Only the sampler calls the rest, under its lock. */
void tm_gpus_start(void);

/* `tensor_peak_bytes` has each device's peak since the last call, at its index plus 1. Returns
 * whether the history has changed. */
bool tm_gpus_measure(tm_job_history *history, const uint64_t *tensor_peak_bytes, bool is_last);

/* Keeps the device's present state as that of the latest failed request. Torch has just emptied its
 * cache without an event, so the caller says what it still reserves. */
void tm_gpus_note_failure(tm_job_history *history, int device, uint64_t reserved_bytes);

#endif
