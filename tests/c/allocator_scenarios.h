/* The fixture of the allocator's scenarios. The reference model also checks each scenario. */
#ifndef TESTS_ALLOCATOR_SCENARIOS_H
#define TESTS_ALLOCATOR_SCENARIOS_H

#include "allocator_model.h"

static const tm_pool_id POOL = {0, 1};
static model fixture;

static inline void
start(size_t total_mib)
{
    tm_simulated_options device = {MODEL_DEVICES, total_mib * TM_MIB, .granule_bytes = 2 * TM_MIB,
                                   .host_bytes = TM_GIB};
    model_start(&fixture, &device, &(tm_allocator_options){0});
}

static tm_alloc_failure failure;

static inline uintptr_t
try_bytes(size_t size_bytes, tm_stream stream)
{
    uintptr_t address = tm_allocator_alloc(fixture.allocator, 0, size_bytes, stream, 0, &failure);
    if (address != 0) {
        model_block *block = model_find(&fixture, address);
        block->last_work[stream] =
            tm_simulated_touch(fixture.driver, user_stream((int)stream), address, size_bytes);
    }
    return address;
}

static inline uintptr_t
take_mib(size_t size_mib, tm_stream stream)
{
    uintptr_t address = try_bytes(size_mib * TM_MIB, stream);
    CHECK(address != 0);
    return address;
}

static inline void
give(uintptr_t address)
{
    CHECK(tm_allocator_free(fixture.allocator, address));
}

static inline tm_allocator_stats
stats(void)
{
    tm_allocator_stats out;
    tm_allocator_get_stats(fixture.allocator, 0, &out);
    return out;
}

static inline size_t
reserved_mib(void)
{
    return (size_t)stats().torch.reserved_bytes.pools[TM_POOL_ALL].current / TM_MIB;
}

static inline void
finish_all_work(void)
{
    tm_simulated_finish(fixture.driver, NULL, UINT64_MAX);
}

static inline void
empty_cache(void)
{
    CHECK(tm_allocator_empty_cache(fixture.allocator, NULL) == TM_OK);
}

static inline bool
accept_all(void *context, tm_stream stream)
{
    (void)context, (void)stream;
    return true;
}

static inline int
run_scenarios(void (*const *scenarios)(void), size_t count)
{
    for (size_t index = 0; index < count; index++) {
        scenarios[index]();
        model_finish(&fixture);
    }
    return 0;
}

#endif
