/* The GPU's itemised figure, against a driver and an NVML whose figures this test sets. */
#include "accounting/gpus.h"

#include "accounting/driver_seam.h"
#include "accounting/nvml.h"
#include "check.h"
#include "trace/recorder_state.h"

enum {
    EARLIER = 500 << 20,
    CONTEXT = 400 << 20,
};

tm_recorder_state tm_recorder;
static tm_gpu_moment seen = {.device = -1}, seen_highest;
static tm_job_history history;
static uint64_t nvml_bytes;

void
tm_recorder_lock(void)
{
}

void
tm_recorder_unlock(void)
{
}

uint64_t
tm_ledger_live_bytes(int device)
{
    return tm_recorder.live_bytes[device + 1];
}

tm_status
tm_driver_seam_attach(tm_error *error)
{
    (void)error;
    return TM_OK;
}

size_t
tm_driver_read(tm_gpu_moment *now, tm_gpu_moment *highest)
{
    *now = seen;
    if (highest != NULL)
        *highest = seen_highest;
    return 1;
}

void
tm_driver_name_gpu(size_t position, int device)
{
    CHECK(position == 0);
    seen.device = device;
}

uint64_t
tm_nvml_used_bytes(uint64_t known_bytes)
{
    (void)known_bytes;
    return nvml_bytes;
}

static void
set_reserved(int device, uint64_t bytes)
{
    tm_recorder.reserved_bytes[device + 1] = tm_recorder.live_bytes[device + 1] = bytes;
}

static void
start(void)
{
    CHECK(tm_gpus_watch_driver(NULL) == TM_OK);
    tm_gpus_start();
}

static void
test_one_gpu(void)
{
    set_reserved(0, EARLIER);
    start();

    /* Kernels load, and torch takes 3 GiB and gives one back. Then a second recording begins. */
    seen.owners[TM_OWNER_CONTEXT].bytes = CONTEXT;
    seen_highest = seen;
    seen_highest.owners[TM_OWNER_TORCH].bytes = 3 * TM_GIB;
    seen.owners[TM_OWNER_TORCH].bytes = 2 * TM_GIB;
    set_reserved(0, EARLIER + 2 * TM_GIB);
    nvml_bytes = CONTEXT + EARLIER + 2 * TM_GIB;
    start();
    uint64_t tensor_peaks[TM_DEVICE_SLOTS] = {0, EARLIER + 3 * TM_GIB};
    CHECK(tm_gpus_measure(&history, tensor_peaks, true));
    CHECK(history.gpu_peaks[0].tensor_bytes == EARLIER + 3 * TM_GIB);
    CHECK(history.gpu_peaks[0].unexplained_bytes == 0);

    /* Torch empties its cache before a request fails, and reports no new figure. */
    seen.owners[TM_OWNER_TORCH].bytes = TM_GIB;
    tm_gpus_note_failure(&history, 0, EARLIER + TM_GIB);
    CHECK(history.at_gpu_failure.owners[TM_OWNER_TORCH].bytes == EARLIER + TM_GIB);

    /* The next time, the earlier memory goes with the cache. */
    tm_gpus_note_failure(&history, 0, TM_GIB);
    CHECK(history.at_gpu_failure.owners[TM_OWNER_TORCH].bytes == TM_GIB);
}

static void
test_a_check_during_growth(void)
{
    set_reserved(0, EARLIER);
    start();

    /* The driver has given torch 1 GiB, which torch has yet to report. */
    seen.owners[TM_OWNER_TORCH].bytes = TM_GIB;
    nvml_bytes = CONTEXT + EARLIER + TM_GIB;
    uint64_t tensor_peaks[TM_DEVICE_SLOTS] = {0, EARLIER};
    tm_gpus_measure(&history, tensor_peaks, true);

    set_reserved(0, EARLIER + TM_GIB);
    tm_gpus_note_failure(&history, 0, EARLIER + TM_GIB);
    CHECK(history.at_gpu_failure.owners[TM_OWNER_TORCH].bytes == EARLIER + TM_GIB);
    CHECK(history.at_gpu_failure.unexplained_bytes == CONTEXT);
}

static void
test_the_second_of_two_gpus_grows_first(void)
{
    set_reserved(0, 8 * TM_GIB);
    set_reserved(1, 8 * TM_GIB);
    start();

    seen.owners[TM_OWNER_TORCH].bytes = TM_GIB;
    set_reserved(1, 9 * TM_GIB);
    uint64_t tensor_peaks[TM_DEVICE_SLOTS] = {0, 8 * TM_GIB, 9 * TM_GIB};
    tm_gpus_measure(&history, tensor_peaks, true);
    CHECK(history.gpu_peaks[0].device == 1);
    CHECK(history.gpu_peaks[0].tensor_bytes == 9 * TM_GIB);
    tm_gpus_note_failure(&history, 0, 8 * TM_GIB);
    CHECK(!history.has_gpu_failure); /* The first must not get the second's figures. */
}

/* The seam attaches once in a process, so each run takes one case. */
int
main(int count, char **arguments)
{
    CHECK(count == 2);
    if (strcmp(arguments[1], "one") == 0)
        test_one_gpu();
    else if (strcmp(arguments[1], "growing") == 0)
        test_a_check_during_growth();
    else
        test_the_second_of_two_gpus_grows_first();
    return 0;
}
