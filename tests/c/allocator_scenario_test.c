/* One scenario for each behaviour of the allocator, apart from lending and spilling. */
#include <sys/wait.h>
#include <unistd.h>

#include "alloc/types.h"
#include "allocator_scenarios.h"

static uintptr_t
take_from_pool(tm_pool_id pool, size_t size_mib)
{
    tm_stream_filter filter = {.accepts = accept_all};
    CHECK(tm_allocator_begin_pool(fixture.allocator, 0, pool, filter, NULL) == TM_OK);
    uintptr_t address = take_mib(size_mib, 0);
    CHECK(tm_allocator_end_pool(fixture.allocator, 0, pool, NULL) == TM_OK);
    return address;
}

/* Leaves 64 MiB free in holes of 8, and 64 MiB live. */
static void
fragment(bool pins_the_holes)
{
    uintptr_t blocks[16];
    for (size_t index = 0; index < 16; index++)
        blocks[index] = take_mib(8, 0);
    for (size_t index = 0; index < 16; index += 2) {
        CHECK(!pins_the_holes ||
              tm_allocator_pin(fixture.allocator, blocks[index], NULL, NULL) == TM_OK);
        give(blocks[index]);
    }
}

static void
holes_are_joined_without_waiting(void)
{
    start(1024);
    fragment(false);
    take_mib(64, 0);
    CHECK(reserved_mib() == 128 && stats().page_moves > 0);
    CHECK(tm_simulated_inspect(fixture.driver).synchronizations == 0);
}

static void
pinned_pages_stay_until_the_cache_is_emptied(void)
{
    start(1024);
    fragment(true);
    take_mib(64, 0);
    CHECK(reserved_mib() == 192 && stats().page_moves == 0);
    empty_cache();
    CHECK(reserved_mib() == 128);
}

static void
moves_can_be_forbidden(void)
{
    start(128);
    tm_allocator_allow_moves(fixture.allocator, false);
    fragment(false);
    take_mib(64, 0);
    CHECK(stats().page_moves == 0 && stats().num_alloc_retries == 1);
}

static uint64_t
location_of(uintptr_t address)
{
    size_t run_bytes;
    return tm_simulated_locate(fixture.driver, address, &run_bytes);
}

static void
make_requests(size_t request_count)
{
    while (request_count-- > 0)
        give(take_mib(2, 0));
}

/* A stream that never allocates reads a freed block, with no record_stream. The block's own stream
 * allocates a few more blocks, and only then waits for the reader. The simulated driver reports a
 * violation if the address is unmapped while the read is queued. */
static void
an_unknown_reader_keeps_its_addresses(void)
{
    start(1024);
    uintptr_t hole = take_mib(40, 0);
    take_mib(2, 0);
    uintptr_t scratch = take_mib(2, 0);
    take_mib(2, 0);
    uint64_t location = location_of(hole);
    tm_stream_ref owner = user_stream(0);
    tm_simulated_touch(fixture.driver, user_stream(2), hole, 40 * TM_MIB);
    give(hole);
    for (size_t size_mib = 60; size_mib >= 10; size_mib -= 10) {
        take_mib(size_mib, 0);
        tm_simulated_finish(fixture.driver, &owner, UINT64_MAX);
    }
    CHECK(stats().page_moves > 0 && location_of(hole) == location);

    /* The wait is in the owner's queue now, so none of its later work finishes either. */
    give(scratch);
    make_requests(1000);
    CHECK(take_mib(40, 0) != hole);
    finish_all_work();
    CHECK(take_mib(40, 0) == hole && location_of(hole) != location);
}

/* A graph may write to a block after it is freed, as it does to cuBLAS's workspace. */
static void
pages_that_a_capture_saw_stay_where_they_are(void)
{
    start(1024);
    uintptr_t freed_inside = take_mib(32, 0);
    take_mib(2, 0);
    CHECK(tm_allocator_begin_capture(fixture.allocator, 0, NULL) == TM_OK);
    uintptr_t made_inside = take_mib(32, 0);
    give(freed_inside);
    tm_allocator_end_capture(fixture.allocator, 0);
    take_mib(40, 0);
    give(made_inside);
    uintptr_t later = take_mib(50, 0);
    take_mib(34, 0);
    CHECK(stats().page_moves == 0);
    give(later);
    take_mib(100, 0);
    CHECK(stats().page_moves > 0 && take_mib(32, 0) == freed_inside);
}

static void
a_flush_leaves_a_capturing_peer_alone(void)
{
    start(1024);
    tm_stream_ref peer = user_stream(MODEL_STREAMS);
    uintptr_t freed = take_mib(10, 0), live = take_mib(10, 0);
    CHECK(tm_allocator_record_stream(fixture.allocator, freed, peer, NULL) == TM_OK);
    CHECK(tm_allocator_record_stream(fixture.allocator, live, peer, NULL) == TM_OK);
    uint64_t work = tm_simulated_queue(fixture.driver, peer);
    give(freed);
    tm_simulated_set_capturing(fixture.driver, 1, true);
    empty_cache();
    tm_simulated_set_capturing(fixture.driver, 1, false);
    CHECK(reserved_mib() == 10 && tm_simulated_is_done(fixture.driver, peer, work));
}

static uintptr_t
falling_addresses(void *context, int device, size_t size_bytes, tm_stream stream)
{
    (void)device, (void)size_bytes, (void)stream;
    return *(uintptr_t *)context -= TM_GIB;
}

static void
forget_addresses(void *context, int device, uintptr_t address, size_t size_bytes, tm_stream stream)
{
    (void)context, (void)device, (void)address, (void)size_bytes, (void)stream;
}

/* Ranks get different addresses from the driver, and must still choose the same buffer. */
static void
equal_blocks_are_chosen_by_age_and_not_by_address(void)
{
    start(1024);
    tm_allocator *allocator =
        tm_allocator_new(tm_simulated_backend(fixture.driver), &(tm_allocator_options){0});
    uintptr_t next = 100 * TM_GIB, blocks[3];
    tm_pool_source source = {falling_addresses, forget_addresses, &next};
    CHECK(tm_allocator_retain_pool(allocator, 0, POOL, &source, NULL) == TM_OK);
    CHECK(tm_allocator_begin_pool(allocator, 0, POOL, (tm_stream_filter){.accepts = accept_all},
                                  NULL) == TM_OK);
    for (size_t index = 0; index < TM_COUNT_OF(blocks); index++)
        blocks[index] = tm_allocator_alloc(allocator, 0, 20 * TM_MIB, 0, 0, &failure);
    for (size_t index = 0; index < TM_COUNT_OF(blocks); index++)
        CHECK(tm_allocator_free(allocator, blocks[(index + 1) % TM_COUNT_OF(blocks)]));
    for (size_t index = 0; index < TM_COUNT_OF(blocks); index++)
        CHECK(tm_allocator_alloc(allocator, 0, 20 * TM_MIB, 0, 0, &failure) == blocks[index]);
    tm_allocator_delete(allocator);
}

static void
a_peer_that_nobody_asked_for_never_fails_a_request(void)
{
    start(1024);
    take_mib(2, 0);
    CHECK(tm_allocator_enable_peer(fixture.allocator, 0, 1, TM_PEER_IF_POSSIBLE, NULL) == TM_OK);
    tm_simulated_touch(fixture.driver, user_stream(MODEL_STREAMS), take_mib(2, 0), 2 * TM_MIB);
    tm_simulated_fail(fixture.driver, 2, 1, false); /* the grant, after a create and a map */
    take_mib(2, 0);
    CHECK(tm_simulated_inspect(fixture.driver).failures == 1 && stats().num_alloc_retries == 0);
    finish_all_work();
}

static void
a_failed_try_leaves_no_trace(void)
{
    start(64);
    give(take_mib(40, 1));
    CHECK(tm_allocator_try_alloc(fixture.allocator, 0, 40 * TM_MIB, 0, 0, &failure) == 0);
    CHECK(failure.error.status == TM_OUT_OF_MEMORY && fixture.out_of_memory_events == 0);
    CHECK(stats().num_ooms == 0 && stats().num_alloc_retries == 0 && reserved_mib() == 40);
}

static void
a_recorded_block_awaits_its_stream(void)
{
    start(1024);
    uintptr_t block = take_mib(10, 0);
    CHECK(tm_allocator_record_stream(fixture.allocator, block + 5, user_stream(1), NULL) == TM_OK);
    CHECK(tm_allocator_record_stream(fixture.allocator, 4096, user_stream(1), NULL) == TM_OK);
    tm_simulated_queue(fixture.driver, user_stream(1));
    give(block);
    CHECK(take_mib(10, 0) != block && stats().torch.active.pools[TM_POOL_ALL].current == 2);
    finish_all_work();
    CHECK(take_mib(10, 0) == block);
}

static void
a_pool_keeps_its_memory_while_it_is_used(void)
{
    start(1024);
    uintptr_t kept = take_from_pool(POOL, 4);
    give(take_from_pool(POOL, 40));
    finish_all_work();
    take_mib(40, 0);
    empty_cache();
    CHECK(reserved_mib() == 84 && tm_allocator_pool_uses(fixture.allocator, 0, POOL) == 2);
    for (int use = 0; use < 2; use++)
        CHECK(tm_allocator_release_pool(fixture.allocator, 0, POOL, NULL) == TM_OK);
    CHECK(tm_allocator_release_pool(fixture.allocator, 0, POOL, NULL) == TM_INVALID_ARGUMENT);
    give(take_mib(10, 0));
    CHECK(tm_allocator_empty_pool(fixture.allocator, 0, POOL, NULL) == TM_OK &&
          reserved_mib() == 54);
    empty_cache();
    CHECK(reserved_mib() == 44);
    give(kept);
    empty_cache();
    CHECK(tm_allocator_pool_uses(fixture.allocator, 0, POOL) == -1);
}

static void
a_pool_may_serve_as_a_last_resort(void)
{
    start(64);
    uintptr_t block = take_from_pool(POOL, 40);
    give(block);
    CHECK(try_bytes(30 * TM_MIB, 0) == 0 && failure.oom.private_reserved_bytes == 40 * TM_MIB);
    CHECK(tm_allocator_set_pool_option(fixture.allocator, 0, POOL, TM_POOL_USE_ON_OOM, true,
                                       NULL) == TM_OK);
    CHECK(take_mib(30, 0) == block);
}

static uintptr_t
source_alloc(void *context, int device, size_t size_bytes, tm_stream stream)
{
    (void)stream;
    tm_backend *backend = tm_simulated_backend(fixture.driver);
    uintptr_t address = 0;
    *(int *)context += backend->plain_alloc(backend, device, size_bytes, &address, NULL) == TM_OK;
    return address;
}

static void
source_free(void *context, int device, uintptr_t address, size_t size_bytes, tm_stream stream)
{
    (void)stream;
    tm_backend *backend = tm_simulated_backend(fixture.driver);
    *(int *)context -= backend->plain_free(backend, device, address, size_bytes, NULL) == TM_OK;
}

static void
a_pool_may_have_its_own_source_and_never_split(void)
{
    static int segment_count;
    start(1024);
    tm_pool_source source = {source_alloc, source_free, &segment_count};
    CHECK(tm_allocator_retain_pool(fixture.allocator, 0, POOL, &source, NULL) == TM_OK);
    take_from_pool(POOL, 3);
    take_from_pool(POOL, 3);
    CHECK(segment_count == 1 &&
          stats().torch.inactive_split_bytes.pools[TM_POOL_ALL].current == 14 * TM_MIB);
    CHECK(tm_allocator_set_pool_option(fixture.allocator, 0, POOL, TM_POOL_NO_SPLIT, true, NULL) ==
          TM_OK);
    CHECK(model_find(&fixture, take_from_pool(POOL, 3))->size_bytes == 4 * TM_MIB);
    CHECK(segment_count == 2 && stats().driver_calls == 0);
}

static uintptr_t
alloc_elsewhere(void *context, int device, size_t size_bytes, tm_stream stream)
{
    return source_alloc(context, device + 1, size_bytes, stream);
}

static void
free_elsewhere(void *context, int device, uintptr_t address, size_t size_bytes, tm_stream stream)
{
    source_free(context, device + 1, address, size_bytes, stream);
}

/* Models managed memory, or a source that unmaps its segments while the model is not in use. */
static void
a_source_need_not_take_from_the_device(void)
{
    static int segment_count;
    start(64);
    tm_pool_source source = {alloc_elsewhere, free_elsewhere, &segment_count};
    CHECK(tm_allocator_retain_pool(fixture.allocator, 0, POOL, &source, NULL) == TM_OK);
    take_mib(40, 0);
    tm_stream_filter filter = {.accepts = accept_all};
    CHECK(tm_allocator_begin_pool(fixture.allocator, 0, POOL, filter, NULL) == TM_OK);
    CHECK(tm_allocator_alloc(fixture.allocator, 0, 40 * TM_MIB, 0, 0, &failure) != 0);
    CHECK(tm_allocator_set_limit(fixture.allocator, 0, 90 * TM_MIB, NULL) == TM_OK);
    CHECK(tm_allocator_alloc(fixture.allocator, 0, 20 * TM_MIB, 0, 0, &failure) == 0);
    CHECK(tm_allocator_end_pool(fixture.allocator, 0, POOL, NULL) == TM_OK);
    CHECK(try_bytes(20 * TM_MIB, 0) == 0);
    CHECK(tm_allocator_set_limit(fixture.allocator, 0, TM_NO_LIMIT, NULL) == TM_OK);
    take_mib(24, 0);
    CHECK(reserved_mib() == 104 && try_bytes(2 * TM_MIB, 0) == 0);
}

static void
a_pool_has_one_scope_at_a_time(void)
{
    start(1024);
    tm_stream_filter filter = {.accepts = accept_all};
    CHECK(tm_allocator_begin_pool(fixture.allocator, 0, POOL, filter, NULL) == TM_OK);
    CHECK(tm_allocator_begin_pool(fixture.allocator, 0, POOL, filter, NULL) == TM_INVALID_STATE);
    CHECK(tm_allocator_pool_uses(fixture.allocator, 0, POOL) == 1);
    CHECK(tm_allocator_end_pool(fixture.allocator, 0, POOL, NULL) == TM_OK);
    CHECK(model_find(&fixture, take_mib(2, 0))->pool.second == 0);
}

static void
a_capture_leaves_aliases_mapped(void)
{
    start(1024);
    fragment(false);
    take_mib(64, 0);
    make_requests(300);
    finish_all_work();
    /* This miss polls the fence, so the aliases in the holes may now be unmapped. */
    take_mib(8, 0);
    CHECK(tm_allocator_begin_capture(fixture.allocator, 0, NULL) == TM_OK);
    tm_simulated_set_capturing(fixture.driver, 0, true);
    take_mib(8, 0);
    tm_simulated_set_capturing(fixture.driver, 0, false);
    tm_allocator_end_capture(fixture.allocator, 0);
}

static void
a_bad_checkpoint_changes_nothing(void)
{
    start(1024);
    uintptr_t address = take_from_pool(POOL, 4), foreign = take_mib(4, 0);
    tm_block_info bad[][2] = {
        {{address, .size_bytes = 8 * TM_MIB}, {.state = TM_BLOCK_INACTIVE}},
        {{foreign, .size_bytes = 512}, {.state = TM_BLOCK_INACTIVE}},
        {{address + 1, .size_bytes = 512}, {.state = TM_BLOCK_INACTIVE}},
        {{address, .size_bytes = 1024}, {address + 512, .size_bytes = 512}},
    };
    for (size_t index = 0; index < TM_COUNT_OF(bad); index++)
        CHECK(tm_allocator_restore_pool(fixture.allocator, 0, POOL, bad[index], 2, NULL) ==
              TM_INVALID_ARGUMENT);
    CHECK(stats().torch.allocation.pools[TM_POOL_ALL].freed == 0);
}

static void
the_fraction_caps_growth(void)
{
    start(1000);
    CHECK(tm_allocator_set_fraction(fixture.allocator, 0, 1.5, NULL) == TM_INVALID_ARGUMENT);
    CHECK(tm_allocator_set_fraction(fixture.allocator, 0, 0.25, NULL) == TM_OK);
    take_mib(200, 0);
    CHECK(try_bytes(51 * TM_MIB, 0) == 0 && failure.error.status == TM_OUT_OF_MEMORY);
    CHECK(failure.oom.limit_bytes == 250 * TM_MIB && failure.oom.allocated_bytes == 200 * TM_MIB);
    CHECK(failure.oom.free_bytes == 800 * TM_MIB && fixture.out_of_memory_events == 1);
    take_mib(50, 0);
    CHECK(tm_allocator_set_fraction(fixture.allocator, 0, 1, NULL) == TM_OK);
    take_mib(750, 0);
}

static void
absurd_requests_are_refused(void)
{
    start(64);
    take_mib(1, 0);
    CHECK(try_bytes(0, 0) == 0 && failure.error.status == TM_INVALID_ARGUMENT);
    CHECK(try_bytes(SIZE_MAX, 0) == 0 && failure.error.status == TM_OUT_OF_MEMORY);
    CHECK(try_bytes((size_t)1 << 45, 0) == 0 && stats().num_ooms == 2);
    CHECK(tm_allocator_alloc(fixture.allocator, -1, 1, 0, 0, &failure) == 0);
    CHECK(tm_allocator_alloc(fixture.allocator, MODEL_DEVICES, 1, 0, 0, &failure) == 0);
    CHECK(!tm_allocator_free(fixture.allocator, 0) && reserved_mib() == 2);
}

static void
a_full_shared_device_is_left_as_it_was(void)
{
    start(1024);
    tm_simulated_set_taken_bytes(fixture.driver, 0, 900 * TM_MIB);
    CHECK(try_bytes(500 * TM_MIB, 0) == 0 && tm_simulated_inspect(fixture.driver).used_bytes == 0);
    CHECK(stats().torch.reserved_bytes.pools[TM_POOL_ALL].peak == 0);
    CHECK(tm_simulated_inspect(fixture.driver).most_used_bytes == 0);
    take_mib(124, 0);
}

/* One iteration of a loop. Sizes and lifetimes are random, but the same in every iteration. */
static void
run_turn(uint64_t seed, size_t least_bytes)
{
    uintptr_t live[24] = {0};
    for (int step = 0; step < 120; step++) {
        uintptr_t *slot = &live[random_below(&seed, TM_COUNT_OF(live))];
        if (*slot != 0)
            give(*slot);
        *slot =
            try_bytes(least_bytes + random_below(&seed, 64 * TM_MIB >> random_below(&seed, 8)), 0);
    }
    for (size_t index = 0; index < TM_COUNT_OF(live); index++)
        tm_allocator_free(fixture.allocator, live[index]);
    finish_all_work();
}

static void
a_loop_comes_to_need_no_driver(void)
{
    for (uint64_t seed = 0; seed < 12; seed++) {
        if (seed > 0)
            model_finish(&fixture);
        start(4096);
        int64_t calls = 0;
        for (int turn = 0; turn < 8; turn++) {
            if (turn == 4)
                calls = stats().driver_calls;
            bool keeps_losses = seed % 2 == 1;
            run_turn(seed, keeps_losses ? TM_MIB + 1 : 1);
            if (keeps_losses)
                try_bytes(4, 0);
            model_check(&fixture);
        }
        tm_allocator_stats end = stats();
        CHECK(end.driver_calls == calls && end.page_moves > 0);
    }
}

static void
check_is_cut_off(uintptr_t block)
{
    uint64_t calls = tm_simulated_inspect(fixture.driver).calls;
    give(block);
    CHECK(tm_allocator_alloc(fixture.allocator, 0, 50 * TM_MIB, 0, 0, &failure) == 0);
    CHECK(failure.error.status == TM_INVALID_STATE);
    empty_cache();
    CHECK(tm_simulated_inspect(fixture.driver).calls == calls);
}

static void
a_forked_child_leaves_the_driver_alone(void)
{
    start(1024);
    uintptr_t block = take_mib(10, 0);
    CHECK(tm_allocator_record_stream(fixture.allocator, block, user_stream(1), NULL) == TM_OK);
    pid_t child = fork();
    if (child == 0) {
        check_is_cut_off(block);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

/* This test and the next show that the checks themselves can fail. */
static void
the_simulated_driver_rejects_misuse(void)
{
    for (int misuse = 0; misuse < 5; misuse++) {
        tm_simulated *driver =
            tm_simulated_new(&(tm_simulated_options){1, TM_GIB, .granule_bytes = 2 * TM_MIB});
        tm_backend *backend = tm_simulated_backend(driver);
        uintptr_t address;
        tm_page_handle page;
        CHECK(backend->reserve(backend, 0, 8 * TM_MIB, &address, NULL) == TM_OK);
        CHECK(backend->create(backend, 0, 4 * TM_MIB, &page, NULL) == TM_OK);
        CHECK(backend->map(backend, 0, address, 4 * TM_MIB, page, NULL) == TM_OK);
        CHECK(backend->grant(backend, 0, address, 4 * TM_MIB, 1, NULL) == TM_OK);
        tm_simulated_touch(driver, user_stream(0), address, 1);
        check_driver(driver);
        if (misuse == 0)
            backend->unmap(backend, 0, address, 4 * TM_MIB, NULL);
        else if (misuse == 1)
            backend->map(backend, 0, address + 2 * TM_MIB, 4 * TM_MIB, page, NULL);
        else if (misuse == 2)
            backend->map(backend, 0, address + 4 * TM_MIB, 2 * TM_MIB, page, NULL);
        else if (misuse == 3)
            backend->unreserve(backend, 0, address, 8 * TM_MIB, NULL);
        else
            tm_simulated_touch(driver, user_stream(MODEL_STREAMS), address, 1);
        CHECK(tm_simulated_inspect(driver).violation != NULL);
        tm_simulated_delete(driver);
    }
}

static void
the_validator_notices_damage(void)
{
    start(1024);
    fragment(false);
    tm_block *block = fixture.allocator->devices[0].default_pool.arenas->ranges->first->after;
    size_t *fields[] = {&block->size_bytes, &block->requested_bytes, &block->arena->reserved_bytes,
                        &block->arena->bins.used_words, &block->range->granules[0]->size_bytes};
    for (size_t index = 0; index < TM_COUNT_OF(fields); index++) {
        *fields[index] ^= 512;
        CHECK(tm_allocator_validate(fixture.allocator, NULL) == TM_INVALID_STATE);
        *fields[index] ^= 512;
    }
}

int
main(void)
{
    void (*const scenarios[])(void) = {
        holes_are_joined_without_waiting,
        pinned_pages_stay_until_the_cache_is_emptied,
        moves_can_be_forbidden,
        an_unknown_reader_keeps_its_addresses,
        pages_that_a_capture_saw_stay_where_they_are,
        a_flush_leaves_a_capturing_peer_alone,
        equal_blocks_are_chosen_by_age_and_not_by_address,
        a_peer_that_nobody_asked_for_never_fails_a_request,
        a_failed_try_leaves_no_trace,
        a_recorded_block_awaits_its_stream,
        a_pool_keeps_its_memory_while_it_is_used,
        a_pool_may_serve_as_a_last_resort,
        a_pool_may_have_its_own_source_and_never_split,
        a_source_need_not_take_from_the_device,
        a_pool_has_one_scope_at_a_time,
        a_capture_leaves_aliases_mapped,
        a_bad_checkpoint_changes_nothing,
        the_fraction_caps_growth,
        absurd_requests_are_refused,
        a_full_shared_device_is_left_as_it_was,
        a_loop_comes_to_need_no_driver,
        a_forked_child_leaves_the_driver_alone,
        the_validator_notices_damage,
    };
    the_simulated_driver_rejects_misuse();
    return run_scenarios(scenarios, TM_COUNT_OF(scenarios));
}
