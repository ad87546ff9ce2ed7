/* What spills to the host, and when it comes back. */
#include "allocator_scenarios.h"

static size_t
host_mib(void)
{
    return tm_simulated_inspect(fixture.driver).host_used_bytes / TM_MIB;
}

static void
start_spilling(size_t total_mib, size_t spill_mib)
{
    start(total_mib);
    CHECK(tm_allocator_set_spill_limit(fixture.allocator, 0, spill_mib * TM_MIB, NULL) == TM_OK);
}

static void
make_many_small_requests(void)
{
    for (int request = 0; request < 600; request++)
        give(take_mib(2, 0));
}

static void
only_the_overflow_spills_and_it_comes_back(void)
{
    start_spilling(100, 30);
    give(take_mib(20, 1)); /* Another stream's idle memory is used first. */
    uintptr_t resident = take_mib(60, 0), spike = take_mib(60, 0);
    CHECK(reserved_mib() == 100 && host_mib() == 20 && stats().num_spills == 1);
    CHECK(try_bytes(12 * TM_MIB, 0) == 0 && failure.oom.spilled_bytes == 20 * TM_MIB);
    CHECK(tm_allocator_pin(fixture.allocator, spike, NULL, NULL) == TM_UNSUPPORTED);
    CHECK(tm_allocator_pin(fixture.allocator, resident, NULL, NULL) == TM_OK);

    /* What is made after the spike gets the device's pages, although host pages are idle. */
    give(spike);
    uintptr_t state = take_mib(30, 0);
    CHECK(host_mib() == 20 && tm_allocator_pin(fixture.allocator, state, NULL, NULL) == TM_OK);
    make_many_small_requests();
    CHECK(host_mib() == 0 && stats().spilled_bytes.peak == 20 * (int64_t)TM_MIB);
    uint64_t calls = tm_simulated_inspect(fixture.driver).calls;
    make_many_small_requests();
    CHECK(tm_simulated_inspect(fixture.driver).calls == calls);
}

static void
host_pages_stay_while_every_step_spills(void)
{
    start_spilling(100, 30);
    take_mib(60, 0);
    for (int step = 0; step < 4; step++) {
        give(take_mib(60, 0));
        make_many_small_requests();
        CHECK(host_mib() == (step == 0 ? 0 : 20));
    }
    make_many_small_requests();
    make_many_small_requests();
    CHECK(host_mib() == 0);
}

static void
what_outlives_a_spike_comes_back_when_there_is_room(void)
{
    start_spilling(100, 30);
    uintptr_t spike = take_mib(100, 0), state = take_mib(20, 0), shared = take_mib(4, 0);
    CHECK(tm_allocator_record_stream(fixture.allocator, shared, user_stream(1), NULL) == TM_OK);
    CHECK(tm_allocator_bring_back(fixture.allocator, NULL) == TM_OK && host_mib() == 24);
    give(spike);
    CHECK(tm_allocator_bring_back(fixture.allocator, NULL) == TM_OK);
    CHECK(host_mib() == 4 && reserved_mib() == 100);
    give(state); /* The model checks here that its contents are the same. */
}

static void
nothing_comes_back_under_a_peer(void)
{
    start_spilling(100, 30);
    uintptr_t spike = take_mib(100, 0);
    take_mib(20, 0);
    give(spike);
    CHECK(tm_allocator_enable_peer(fixture.allocator, 0, 1, TM_PEER_REQUIRED, NULL) == TM_OK);
    CHECK(tm_allocator_bring_back(fixture.allocator, NULL) == TM_OK && host_mib() == 20);
}

static void
a_spike_leaves_the_driver_a_margin(void)
{
    start_spilling(1024, 100);
    take_mib(1000, 0);
    take_mib(50, 0);
    take_mib(4, 0);
    CHECK(reserved_mib() == 1016 && host_mib() == 38);
    take_mib(62, 0);
    take_mib(8, 0);
    CHECK(reserved_mib() == 1024 && host_mib() == 100);
}

static void
what_others_hold_on_to_never_spills(void)
{
    start_spilling(100, 100);
    take_mib(100, 0);
    CHECK(tm_allocator_begin_capture(fixture.allocator, 0, NULL) == TM_OK);
    CHECK(try_bytes(TM_MIB, 0) == 0);
    tm_allocator_end_capture(fixture.allocator, 0);
    tm_stream_filter filter = {.accepts = accept_all};
    CHECK(tm_allocator_begin_pool(fixture.allocator, 0, POOL, filter, NULL) == TM_OK);
    CHECK(try_bytes(TM_MIB, 0) == 0);
    CHECK(tm_allocator_end_pool(fixture.allocator, 0, POOL, NULL) == TM_OK);
    tm_allocator_allow_moves(fixture.allocator, false);
    CHECK(try_bytes(TM_MIB, 0) == 0 && host_mib() == 0);
    tm_allocator_allow_moves(fixture.allocator, true);
    CHECK(try_bytes(TM_MIB, 0) != 0 && host_mib() == 2);
}

static void
a_spilled_block_that_a_capture_saw_stays_mapped(void)
{
    start_spilling(100, 100);
    uintptr_t resident = take_mib(100, 0), spilled = take_mib(10, 0);
    CHECK(tm_allocator_begin_capture(fixture.allocator, 0, NULL) == TM_OK);
    tm_allocator_end_capture(fixture.allocator, 0);
    give(spilled);
    give(resident);
    make_many_small_requests();
    CHECK(host_mib() == 10);
    empty_cache();
    CHECK(host_mib() == 0);
}

int
main(void)
{
    void (*const scenarios[])(void) = {
        only_the_overflow_spills_and_it_comes_back,
        host_pages_stay_while_every_step_spills,
        what_outlives_a_spike_comes_back_when_there_is_room,
        nothing_comes_back_under_a_peer,
        a_spike_leaves_the_driver_a_margin,
        what_others_hold_on_to_never_spills,
        a_spilled_block_that_a_capture_saw_stays_mapped,
    };
    return run_scenarios(scenarios, TM_COUNT_OF(scenarios));
}
