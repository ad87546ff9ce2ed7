/* The thread that measures the whole job, and keeps its history in each attached log.
 *
 * It never takes the GIL. Its lock comes before the recorder's, and is held across a fork, so that
 * a child inherits none of its open files. A child has no sampler until it starts its own. Callers
 * serialise starting and stopping. */
#ifndef TM_ACCOUNTING_SAMPLER_H
#define TM_ACCOUNTING_SAMPLER_H

#include <sys/types.h>

#include "base/status.h"
#include "trace/log.h"

/* Starts the thread if it is not running. Unless `measures`, it only calls the clock's listener.
 * A thread that measures goes on doing so until it is stopped. */
tm_status tm_sampler_start(bool measures, tm_error *error);
void tm_sampler_stop(void);

/* Takes a last measurement, and keeps the history as it is for a log that is attached later.
 * Returns whether any child has reported. */
bool tm_sampler_freeze(void);

/* Sets a function that the thread calls four times a second, or NULL. It must not block. */
void tm_sampler_set_clock_listener(void (*listener)(void));

/* The log gets the history within a second of each change. Detaching it gives it a last, exact
 * measurement, and stops the thread if no log is left. An unknown log is ignored. */
tm_status tm_sampler_attach(tm_log *log, tm_error *error);
void tm_sampler_detach(tm_log *log);

void tm_sampler_note_gpu_failure(int device, uint64_t reserved_bytes);

/* See tm_tree_forks. It returns 0 at once if a measurement is under way. */
size_t tm_sampler_forks(pid_t *out, size_t most);

#endif
