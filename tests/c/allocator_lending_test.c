/* When pages move between streams, and when they must not. */
#include "allocator_scenarios.h"

static void
pages_leave_an_unlisted_stream_only_through_the_driver(void)
{
    start(250);
    give(take_mib(100, 1));
    finish_all_work();
    give(take_mib(100, 0));
    CHECK(reserved_mib() == 200 && tm_simulated_inspect(fixture.driver).synchronizations == 0);
    take_mib(100, 2);
    CHECK(reserved_mib() == 100 && stats().num_alloc_retries == 1 && stats().page_moves == 0);
}

static void
start_lending(void)
{
    start(1024);
    fixture.lends = true;
    list_streams(fixture.allocator);
}

/* Leaves 100 MiB idle on stream 1, which has moved on to its next request. */
static void
leave_idle_memory(void)
{
    uintptr_t block = take_mib(100, 1);
    give(block);
    take_mib(1, 1);
}

static void
a_page_is_lent_once_every_stream_has_finished(void)
{
    start_lending();
    tm_stream_ref owner = user_stream(1), reader = user_stream(2);
    tm_simulated_queue(fixture.driver, reader);
    leave_idle_memory();
    take_mib(10, 0);
    tm_simulated_finish(fixture.driver, &owner, UINT64_MAX);
    take_mib(10, 0);
    CHECK(reserved_mib() == 120);
    tm_simulated_finish(fixture.driver, &reader, UINT64_MAX);
    take_mib(90, 0);
    CHECK(reserved_mib() == 120 && tm_simulated_inspect(fixture.driver).synchronizations == 0);
}

static void
a_busy_stream_lends_what_it_has_finished_with(void)
{
    start_lending();
    take_mib(2, 0);
    leave_idle_memory();
    for (int request = 0; request < 20; request++)
        give(take_mib(1, 1));
    finish_all_work();
    uintptr_t in_use = take_mib(40, 1);
    give(in_use);
    take_mib(100, 0);
    CHECK(reserved_mib() >= 142 && reserved_mib() <= 144);
}

static void
a_kernel_may_follow_its_blocks_free(void)
{
    start_lending();
    give(take_mib(100, 1));
    finish_all_work();
    take_mib(50, 0);
    CHECK(reserved_mib() == 150);
}

static void
small_pages_are_exchanged_instead_of_lent(void)
{
    start_lending();
    uintptr_t weights[200];
    for (size_t index = 0; index < TM_COUNT_OF(weights); index++)
        weights[index] = take_mib(2, 1);
    for (size_t index = 0; index < TM_COUNT_OF(weights); index++)
        give(weights[index]);
    take_mib(1, 1);
    finish_all_work();
    uintptr_t block = take_mib(300, 0);
    size_t page_bytes;
    tm_simulated_locate(fixture.driver, block, &page_bytes);
    CHECK(page_bytes >= 10 * TM_MIB && stats().page_moves <= 1 && reserved_mib() == 400);
    CHECK(tm_simulated_inspect(fixture.driver).synchronizations == 0);
}

static void
a_loop_over_streams_goes_on_sharing(void)
{
    start_lending();
    int64_t moves = 0;
    for (int step = 0; step < 90; step++) {
        tm_stream stream = (tm_stream)step % MODEL_STREAMS;
        give(take_mib(200, stream));
        give(take_mib(1, stream));
        finish_all_work();
        moves = step == 60 ? stats().page_moves : moves;
    }
    CHECK(reserved_mib() < 220 && stats().page_moves == moves);
}

static void
nothing_is_lent_beside_an_unlisted_stream(void)
{
    start_lending();
    tm_stream_ref external = {0, 99};
    CHECK(tm_allocator_record_stream(fixture.allocator, take_mib(2, 0), external, NULL) == TM_OK);
    leave_idle_memory();
    finish_all_work();
    take_mib(50, 0);
    CHECK(reserved_mib() == 152);
}

static void
an_unlisted_stream_is_remembered_after_a_flush(void)
{
    start_lending();
    tm_allocator_set_hook(fixture.allocator, NULL, NULL, 0); /* The model has no such stream. */
    give(tm_allocator_alloc(fixture.allocator, 0, TM_MIB, 99, 0, &failure));
    empty_cache();
    tm_allocator_reset_peaks(fixture.allocator, 0);
    tm_allocator_reset_accumulated(fixture.allocator, 0);
    tm_allocator_set_hook(fixture.allocator, model_follow, &fixture, TM_ALLOC_EVERY_EVENT);
    leave_idle_memory();
    finish_all_work();
    take_mib(50, 0);
    CHECK(reserved_mib() == 150);
}

int
main(void)
{
    void (*const scenarios[])(void) = {
        pages_leave_an_unlisted_stream_only_through_the_driver,
        a_page_is_lent_once_every_stream_has_finished,
        a_busy_stream_lends_what_it_has_finished_with,
        a_kernel_may_follow_its_blocks_free,
        small_pages_are_exchanged_instead_of_lent,
        a_loop_over_streams_goes_on_sharing,
        nothing_is_lent_beside_an_unlisted_stream,
        an_unlisted_stream_is_remembered_after_a_flush,
    };
    return run_scenarios(scenarios, TM_COUNT_OF(scenarios));
}
