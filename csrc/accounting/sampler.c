#include "accounting/sampler.h"

#include <errno.h>
#include <stdio.h>

#include "accounting/gpus.h"
#include "accounting/host_parts.h"
#include "accounting/pace.h"
#include "base/lock.h"
#include "torch/linker.h"
#include "trace/ledger.h"
#include "trace/log_file.h"
#include "trace/recorder.h"

enum {
    INTERVAL_MS = 25,
    LONE_INTERVAL_MS = 100, /* The kernel remembers one process's peak, but not a tree's. */
    CLOCK_INTERVAL_MS = 250,
    SAVE_INTERVAL_MS = 250,
    LATEST_INTERVAL_MS = 500,
    LATEST_CHANGE_DIVISOR = 100, /* An idle job must add nothing to its file. */
    SAVED_BYTES_A_MS = 16, /* limits how fast a file grows while the job's peak keeps rising */
};

static struct {
    pthread_mutex_t lock;
    pthread_t thread;
    tm_wakeup stop;
    bool is_running, measures, is_frozen, has_unsaved_news, has_gauge;
    void (*clock_listener)(void);
    TM_VEC(tm_log *) logs;
    tm_gauge gauge;
    uint64_t start_ns;
    tm_pace saves, clock, latest_saves;
    tm_job_point latest, saved_latest;
    tm_buffer encoded;
    tm_job_history history;
} sampler = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void
measure_locked(bool is_last)
{
    if (sampler.is_frozen)
        return;
    tm_job_point point = {.time_ms = (tm_monotonic_ns() - sampler.start_ns) / TM_NS_PER_MS};
    tm_own_memory own;
    bool is_readable = tm_tree_measure(&point, is_last, &own);
    uint64_t tensor_peak_bytes[TM_DEVICE_SLOTS];
    tm_ledger_read_gauge(&sampler.gauge, true, tensor_peak_bytes);
    if (is_readable) {
        tm_parts_split(&own, tensor_peak_bytes[TM_CPU + 1], point.parts);
        sampler.latest = point;
        sampler.has_unsaved_news |= tm_job_history_add(&sampler.history, &point);
    }
    sampler.has_unsaved_news |= tm_gpus_measure(&sampler.history, tensor_peak_bytes, is_last);
    sampler.has_unsaved_news |= tm_tree_take_news();
}

static void
save_locked(void)
{
    tm_host_memory usable = tm_host_usable_memory(TM_HOST_ROOT);
    sampler.history.limit_bytes = usable.total_bytes;
    sampler.history.available_bytes = usable.available_bytes;
    sampler.history.is_container_limit =
        usable.total_bytes < tm_host_machine_memory(TM_HOST_ROOT).total_bytes;
    sampler.encoded.count = 0;
    sampler.encoded.failed = false;
    tm_job_history_encode(&sampler.history, &sampler.encoded);
    tm_recorder_lock();
    for (size_t index = 0; !sampler.encoded.failed && index < sampler.logs.count; index++)
        tm_log_set_status(sampler.logs.items[index], TM_STATUS_HOST, sampler.encoded.items,
                          sampler.encoded.count);
    tm_recorder_unlock();
    sampler.has_unsaved_news = false;
    tm_pace_begin(&sampler.saves);
}

static uint64_t
own_bytes_of(const tm_job_point *point)
{
    uint64_t total_bytes = 0;
    for (size_t part = 0; part < TM_COUNT_OF(point->parts); part++)
        total_bytes += point->parts[part];
    return total_bytes;
}

static bool
differs(uint64_t new_bytes, uint64_t old_bytes)
{
    return TM_MAX(new_bytes, old_bytes) - TM_MIN(new_bytes, old_bytes) >
           old_bytes / LATEST_CHANGE_DIVISOR;
}

/* The history keeps the highest point of ever longer stretches, so it cannot say what is true now.
 * This status has an entry for this process, whose name is empty, and one for each running group.
 */
static void
save_latest_locked(void)
{
    const tm_job_point *now = &sampler.latest, *before = &sampler.saved_latest;
    bool has_news = differs(own_bytes_of(now), own_bytes_of(before));
    char text[(TM_NAME_BYTES + 24) * (TM_MOST_GROUPS + 1)];
    int size = snprintf(text, sizeof text, "%llu ", (unsigned long long)own_bytes_of(now)) + 1;
    for (size_t group = 0; group < TM_MOST_GROUPS; group++) {
        has_news |= differs(now->groups[group], before->groups[group]);
        if (now->groups[group] != 0)
            size += snprintf(text + size, sizeof text - (size_t)size, "%llu %s",
                             (unsigned long long)now->groups[group],
                             sampler.history.groups[group].name) +
                    1;
    }
    tm_pace_begin(&sampler.latest_saves);
    if (!has_news)
        return;
    sampler.saved_latest = *now;
    tm_recorder_lock();
    for (size_t index = 0; index < sampler.logs.count; index++)
        tm_log_set_status(sampler.logs.items[index], TM_STATUS_LATEST, text, (size_t)size);
    tm_recorder_unlock();
}

/* Returns how long to sleep, in milliseconds. */
static uint64_t
work_locked(void)
{
    if (sampler.clock_listener != NULL && tm_pace_allows(&sampler.clock, CLOCK_INTERVAL_MS)) {
        tm_pace_begin(&sampler.clock);
        sampler.clock_listener();
    }
    if (!sampler.measures)
        return CLOCK_INTERVAL_MS;
    measure_locked(false);
    uint64_t save_interval_ms = TM_MAX(SAVE_INTERVAL_MS, sampler.encoded.count / SAVED_BYTES_A_MS);
    if (sampler.has_unsaved_news && sampler.logs.count != 0 &&
        tm_pace_allows(&sampler.saves, save_interval_ms))
        save_locked();
    if (sampler.logs.count != 0 && tm_pace_allows(&sampler.latest_saves, LATEST_INTERVAL_MS))
        save_latest_locked();
    size_t process_count = 1;
    for (size_t group = 0; group < TM_MOST_GROUPS; group++)
        process_count += sampler.history.groups[group].running_count;
    if (process_count == 1 && sampler.history.duration_ms > 1000)
        return LONE_INTERVAL_MS;
    return INTERVAL_MS + 8 * process_count; /* Reading a process's counters takes about 40 us. */
}

static void *
sample_until_stopped(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&sampler.lock);
        uint64_t pause_ns = work_locked() * TM_NS_PER_MS;
        pthread_mutex_unlock(&sampler.lock);
        if (tm_wakeup_await(&sampler.stop, pause_ns))
            return unused;
    }
}

static void
lock(void)
{
    pthread_mutex_lock(&sampler.lock);
}

static void
unlock(void)
{
    pthread_mutex_unlock(&sampler.lock);
}

static void
after_fork_in_child(void)
{
    sampler.is_running = sampler.measures = false;
    sampler.logs.count = 0;
    unlock();
}

static void
register_fork_handlers(void)
{
    pthread_atfork(lock, unlock, after_fork_in_child);
}

static void
start_measuring_locked(void)
{
    tm_job_history_clear(&sampler.history);
    tm_tree_start(&sampler.history);
    tm_parts_start();
    tm_gpus_start();
    if (sampler.has_gauge) /* It is a forked child's copy. */
        tm_ledger_remove_gauge(&sampler.gauge);
    tm_ledger_add_gauge(&sampler.gauge, false);
    sampler.start_ns = tm_monotonic_ns();
    sampler.measures = sampler.has_gauge = true;
    sampler.is_frozen = false;
}

tm_status
tm_sampler_start(bool measures, tm_error *error)
{
    tm_status status = tm_seam_check_enabled("host", error);
    if (status != TM_OK)
        return status;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handlers);
    lock();
    if (measures && !sampler.measures)
        start_measuring_locked();
    if (!sampler.is_running) {
        sampler.stop.is_sent = 0;
        errno =
            tm_start_deaf_thread(&sampler.thread, "torchmem-sample", sample_until_stopped, NULL);
        sampler.is_running = errno == 0;
        status = sampler.is_running ? TM_OK : tm_fail_errno(error, "");
    }
    unlock();
    return status;
}

void
tm_sampler_stop(void)
{
    lock();
    bool was_running = sampler.is_running;
    if (sampler.has_gauge)
        tm_ledger_remove_gauge(&sampler.gauge);
    sampler.is_running = sampler.measures = sampler.has_gauge = false;
    sampler.clock_listener = NULL;
    unlock();
    if (was_running) {
        tm_wakeup_send(&sampler.stop);
        pthread_join(sampler.thread, NULL);
    }
}

bool
tm_sampler_freeze(void)
{
    lock();
    bool has_children = false;
    if (sampler.measures)
        measure_locked(true);
    for (size_t group = 0; sampler.measures && group < TM_MOST_GROUPS; group++)
        has_children |= sampler.history.groups[group].report_size != 0;
    sampler.is_frozen = true;
    unlock();
    return has_children;
}

void
tm_sampler_set_clock_listener(void (*listener)(void))
{
    lock();
    sampler.clock_listener = listener;
    unlock();
}

tm_status
tm_sampler_attach(tm_log *log, tm_error *error)
{
    tm_status status = tm_sampler_start(true, error);
    lock();
    if (status == TM_OK && !TM_VEC_PUSH(&sampler.logs, log))
        status = tm_fail_no_memory(error);
    sampler.saved_latest = (tm_job_point){0};
    sampler.has_unsaved_news = true;
    unlock();
    return status;
}

void
tm_sampler_detach(tm_log *log)
{
    lock();
    bool was_last = false;
    for (size_t index = 0; index < sampler.logs.count; index++) {
        if (sampler.logs.items[index] != log)
            continue;
        if (sampler.measures) {
            measure_locked(true);
            save_locked();
        }
        sampler.logs.items[index] = sampler.logs.items[--sampler.logs.count];
        was_last = sampler.logs.count == 0;
    }
    unlock();
    if (was_last)
        tm_sampler_stop();
}

void
tm_sampler_note_gpu_failure(int device, uint64_t reserved_bytes)
{
    lock();
    if (sampler.measures)
        tm_gpus_note_failure(&sampler.history, device, reserved_bytes);
    sampler.has_unsaved_news = true;
    unlock();
}

size_t
tm_sampler_forks(pid_t *out, size_t most)
{
    if (pthread_mutex_trylock(&sampler.lock) != 0)
        return 0;
    size_t count = sampler.measures ? tm_tree_forks(out, most) : 0;
    unlock();
    return count;
}
