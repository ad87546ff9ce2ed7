#include "accounting/gpus.h"

#include "accounting/driver_seam.h"
#include "accounting/nvml.h"
#include "accounting/pace.h"
#include "trace/recorder_state.h"

enum {
    NVML_INTERVAL_MS = 250,
    LONGEST_NVML_INTERVAL_MS = 5000,
};

/* NVML's latest word on each GPU. */
static struct {
    tm_pace pace;
    uint64_t known_bytes[TM_MOST_GPUS], unexplained_bytes[TM_MOST_GPUS];
    uint64_t unseen_bytes[TM_MOST_GPUS]; /* as in gpu_levels, at that time */
    bool is_confirmed[TM_MOST_GPUS];
} checked;

/* What torch had reserved before the seam was attached. The seam sees neither that memory nor its
 * release. */
static _Atomic(uint64_t) earlier_bytes[TM_MOST_GPUS];

typedef struct {
    tm_gpu_moment now[TM_MOST_GPUS], highest[TM_MOST_GPUS];
    uint64_t unseen_bytes[TM_MOST_GPUS]; /* what seems to be left of earlier_bytes */
    size_t count;
} gpu_levels;

static bool
is_named(const gpu_levels *gpus, int device)
{
    for (size_t position = 0; position < gpus->count; position++)
        if (gpus->now[position].device == device)
            return true;
    return false;
}

/* The driver's handles do not say which of torch's devices they are, but what torch has reserved
 * on each does, with or without the memory from before the seam. */
static void
name_gpus(gpu_levels *gpus, const uint64_t *reserved_bytes)
{
    int used_count = 0;
    for (int device = 0; device < TM_MOST_GPUS; device++)
        used_count += reserved_bytes[device] != 0;
    bool is_only_choice = gpus->count == 1 && used_count == 1;
    for (int device = 0; device < TM_MOST_GPUS; device++) {
        int64_t wanted = (int64_t)reserved_bytes[device], nearest = INT64_MAX;
        size_t best = gpus->count;
        for (size_t position = 0; wanted != 0 && position < gpus->count; position++) {
            int64_t has = (int64_t)gpus->now[position].owners[TM_OWNER_TORCH].bytes;
            int64_t with_earlier = has + (int64_t)earlier_bytes[device];
            int64_t distance = TM_MIN(llabs(has - wanted), llabs(with_earlier - wanted));
            bool fits = is_only_choice || distance < has / 4;
            if (fits && gpus->now[position].device < 0 && distance < nearest) {
                nearest = distance;
                best = position;
            }
        }
        if (best != gpus->count && !is_named(gpus, device))
            tm_driver_name_gpu(best, gpus->now[best].device = device);
    }
}

static void
read_reserved(uint64_t *reserved_bytes)
{
    tm_recorder_lock();
    for (int device = 0; device < TM_MOST_GPUS; device++)
        reserved_bytes[device] =
            TM_MAX(tm_recorder.reserved_bytes[device + 1], tm_recorder.live_bytes[device + 1]);
    tm_recorder_unlock();
}

static void
itemise(gpu_levels *gpus, const uint64_t *reserved_bytes, bool wants_highest)
{
    gpus->count = tm_driver_read(gpus->now, wants_highest ? gpus->highest : NULL);
    name_gpus(gpus, reserved_bytes);
    bool is_blind = gpus->count == 0; /* The seam is off, or does not understand this driver. */
    for (int device = 0; is_blind && device < TM_MOST_GPUS; device++)
        if (reserved_bytes[device] != 0)
            gpus->now[gpus->count++] = (tm_gpu_moment){.device = device};
    for (size_t position = 0; position < gpus->count; position++) {
        tm_gpu_moment *now = &gpus->now[position];
        uint64_t *torch_bytes = &now->owners[TM_OWNER_TORCH].bytes;
        gpus->unseen_bytes[position] = 0;
        if (now->device >= 0 && reserved_bytes[now->device] > *torch_bytes) {
            /* Torch's figure lags after a release, so we take no more of it than we can lack. */
            uint64_t added_bytes = reserved_bytes[now->device] - *torch_bytes;
            gpus->unseen_bytes[position] =
                TM_MIN(added_bytes, (uint64_t)earlier_bytes[now->device]);
            if (!is_blind)
                added_bytes = gpus->unseen_bytes[position];
            *torch_bytes += added_bytes;
            gpus->highest[position].owners[TM_OWNER_TORCH].bytes += added_bytes;
        }
        if (is_blind || tm_gpu_moment_total(now) >= tm_gpu_moment_total(&gpus->highest[position]))
            gpus->highest[position] = *now;
        gpus->highest[position].device = now->device;
    }
}

static void
read_levels(gpu_levels *gpus, bool wants_highest)
{
    uint64_t reserved_bytes[TM_MOST_GPUS];
    read_reserved(reserved_bytes);
    itemise(gpus, reserved_bytes, wants_highest);
}

static void
check_against_nvml(const gpu_levels *gpus)
{
    static gpu_levels after;
    for (size_t position = 0; position < gpus->count; position++) {
        uint64_t known_bytes = tm_gpu_moment_total(&gpus->now[position]);
        uint64_t used_bytes = tm_nvml_used_bytes(known_bytes);
        read_levels(&after, false);
        if (tm_gpu_moment_total(&after.now[position]) != known_bytes)
            continue; /* The two figures describe different moments. */
        checked.known_bytes[position] = known_bytes;
        checked.unseen_bytes[position] = gpus->unseen_bytes[position];
        checked.is_confirmed[position] = used_bytes != 0;
        checked.unexplained_bytes[position] = used_bytes - TM_MIN(used_bytes, known_bytes);
    }
}

static bool
has_changed(const gpu_levels *gpus)
{
    for (size_t position = 0; position < gpus->count; position++)
        if (tm_gpu_moment_total(&gpus->now[position]) != checked.known_bytes[position])
            return true;
    return false;
}

static void
complete(tm_gpu_moment *moment, const gpu_levels *gpus, size_t position, uint64_t tensor_bytes)
{
    /* While torch grows, the seam sees the new memory before torch reports it, which hides as much
     * of the earlier memory. A check made then calls it unexplained, and we must not count it twice
     * once it shows again. */
    uint64_t unseen_bytes = gpus->unseen_bytes[position];
    uint64_t missed_bytes = unseen_bytes - TM_MIN(unseen_bytes, checked.unseen_bytes[position]);
    uint64_t unexplained_bytes = checked.unexplained_bytes[position];
    moment->unexplained_bytes = unexplained_bytes - TM_MIN(unexplained_bytes, missed_bytes);
    moment->tensor_bytes = TM_MIN(tensor_bytes, moment->owners[TM_OWNER_TORCH].bytes);
    moment->is_confirmed = checked.is_confirmed[position];
}

tm_status
tm_gpus_watch_driver(tm_error *error)
{
    static bool is_watching;
    tm_status status = tm_driver_seam_attach(error);
    if (status != TM_OK || is_watching)
        return status;
    is_watching = true;
    uint64_t reserved_bytes[TM_MOST_GPUS];
    read_reserved(reserved_bytes);
    for (int device = 0; device < TM_MOST_GPUS; device++)
        earlier_bytes[device] = reserved_bytes[device];
    return TM_OK;
}

void
tm_gpus_start(void)
{
    memset(&checked, 0, sizeof checked);
}

bool
tm_gpus_measure(tm_job_history *history, const uint64_t *tensor_peak_bytes, bool is_last)
{
    static gpu_levels gpus;
    read_levels(&gpus, true);
    uint64_t interval_ms = has_changed(&gpus) ? NVML_INTERVAL_MS : LONGEST_NVML_INTERVAL_MS;
    if (gpus.count != 0 && (is_last || tm_pace_allows(&checked.pace, interval_ms))) {
        tm_pace_begin(&checked.pace);
        check_against_nvml(&gpus);
        tm_pace_end(&checked.pace, TM_PACE_LOWEST / 10);
    }
    bool is_new = false;
    history->gpu_count = TM_MAX(history->gpu_count, gpus.count);
    for (size_t position = 0; position < gpus.count; position++) {
        tm_gpu_moment *moment = &gpus.highest[position], *peak = &history->gpu_peaks[position];
        complete(moment, &gpus, position,
                 moment->device >= 0 ? tensor_peak_bytes[moment->device + 1] : 0);
        uint64_t total_bytes = tm_gpu_moment_total(moment), peak_bytes = tm_gpu_moment_total(peak);
        if (total_bytes == peak_bytes)
            moment->tensor_bytes = TM_MAX(moment->tensor_bytes, peak->tensor_bytes);
        if (total_bytes >= peak_bytes) {
            is_new |= total_bytes > peak_bytes || moment->tensor_bytes > peak->tensor_bytes ||
                      moment->is_confirmed != peak->is_confirmed;
            *peak = *moment;
        }
        peak->device = TM_MAX(peak->device, moment->device);
        peak->is_confirmed |= moment->is_confirmed;
    }
    return is_new;
}

void
tm_gpus_note_failure(tm_job_history *history, int device, uint64_t reserved_bytes)
{
    static gpu_levels gpus;
    uint64_t all_reserved_bytes[TM_MOST_GPUS];
    read_reserved(all_reserved_bytes);
    if (device >= 0 && device < TM_MOST_GPUS)
        all_reserved_bytes[device] = reserved_bytes;
    itemise(&gpus, all_reserved_bytes, false);
    for (size_t position = 0; position < gpus.count; position++) {
        bool is_only_choice = gpus.count == 1 && gpus.now[position].device < 0;
        if (gpus.now[position].device != device && !is_only_choice)
            continue;
        history->at_gpu_failure = gpus.now[position];
        history->at_gpu_failure.device = device;
        complete(&history->at_gpu_failure, &gpus, position, tm_ledger_live_bytes(device));
        history->has_gpu_failure = true;
    }
}
