/* Threads allocate, free each other's blocks, inspect and empty the cache, all at once: on
 * simulated devices, and on the host, where each block's bytes are checked while pages move. */
#include <pthread.h>
#include <stdatomic.h>

#include "allocator_model.h"
#include "backend/host.h"

enum {
    THREADS = 4,
    SLOTS = 32,
    STRIDE_BYTES = 256 * 1024
};

static tm_allocator *allocator;
static tm_simulated *driver; /* NULL on the host */
static _Atomic(uintptr_t) slots[SLOTS];

static void
check_and_free(uintptr_t address)
{
    tm_block_info block;
    CHECK(tm_allocator_find(allocator, address, &block, NULL));
    for (size_t offset = 0; driver == NULL && offset + 8 <= block.size_bytes;
         offset += STRIDE_BYTES)
        CHECK(*(const uint64_t *)(address + offset) == block.tag);
    CHECK(tm_allocator_free(allocator, address));
}

static uintptr_t
allocate_and_use(uint64_t *random)
{
    size_t size_bytes = 8 + random_below(random, 12 * TM_MIB >> random_below(random, 8));
    uint64_t tag = random_next(random);
    tm_stream_ref own = user_stream(driver != NULL ? (int)random_below(random, MODEL_USERS) : 0);
    tm_alloc_failure failure;
    uintptr_t address =
        tm_allocator_alloc(allocator, own.device, size_bytes, own.stream, tag, &failure);
    CHECK(address != 0);
    if (driver == NULL) {
        for (size_t offset = 0; offset + 8 <= (size_bytes + 511) / 512 * 512;
             offset += STRIDE_BYTES)
            *(uint64_t *)(address + offset) = tag;
        return address;
    }
    tm_stream_ref other = {own.device, random_below(random, MODEL_STREAMS)};
    CHECK(tm_allocator_record_stream(allocator, address, other, NULL) == TM_OK);
    tm_simulated_touch(driver, own, address, size_bytes);
    uint64_t number = tm_simulated_touch(driver, other, address, size_bytes);
    tm_simulated_finish(driver, NULL, number - TM_MIN(number, 20));
    return address;
}

static void *
work(void *seed)
{
    uint64_t random = (uintptr_t)seed;
    for (int step = 1; step <= 600; step++) {
        uintptr_t address = allocate_and_use(&random);
        address = atomic_exchange(&slots[random_below(&random, SLOTS)], address);
        if (address != 0)
            check_and_free(address);
        if (step % 50 == 0)
            check_structure(allocator);
        if (step % 250 == 0)
            CHECK(tm_allocator_empty_cache(allocator, NULL) == TM_OK);
    }
    return NULL;
}

static void
stress(tm_backend *backend)
{
    allocator = tm_allocator_new(backend, &(tm_allocator_options){.max_idle_bytes = 32 * TM_MIB});
    if (driver != NULL)
        list_streams(allocator);
    pthread_t threads[THREADS];
    for (uintptr_t index = 0; index < THREADS; index++)
        CHECK(pthread_create(&threads[index], NULL, work, (void *)index) == 0);
    for (size_t index = 0; index < THREADS; index++)
        CHECK(pthread_join(threads[index], NULL) == 0);
    for (size_t index = 0; index < SLOTS; index++)
        check_and_free(atomic_exchange(&slots[index], 0));
    CHECK(tm_allocator_empty_cache(allocator, NULL) == TM_OK);
    tm_allocator_stats stats;
    tm_allocator_get_stats(allocator, 0, &stats);
    CHECK(stats.page_moves > 0 && stats.torch.reserved_bytes.pools[TM_POOL_ALL].current == 0);
    tm_allocator_delete(allocator);
}

static tm_backend real_backend;

static void *
use_the_cache(void *unused)
{
    tm_alloc_failure failure;
    tm_allocator_stats stats;
    for (tm_stream stream = 0; stream < 2; stream++) {
        uintptr_t address = tm_allocator_alloc(allocator, 0, 4 * TM_MIB, stream, 0, &failure);
        CHECK(tm_allocator_record_stream(allocator, address, user_stream(2), NULL) == TM_OK);
        CHECK(tm_allocator_free(allocator, address));
    }
    tm_allocator_get_stats(allocator, 0, &stats);
    return unused;
}

/* It would hang if the other thread had to wait for this call. */
static tm_status
map_after_another_thread(tm_backend *backend, int device, uintptr_t address, size_t size_bytes,
                         tm_page_handle page, tm_error *error)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, use_the_cache, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    return real_backend.map(backend, device, address, size_bytes, page, error);
}

static void
the_cache_serves_others_during_a_miss(tm_backend *backend)
{
    allocator = tm_allocator_new(backend, &(tm_allocator_options){0});
    tm_alloc_failure failure;
    uintptr_t hole = tm_allocator_alloc(allocator, 0, 40 * TM_MIB, 0, 0, &failure);
    CHECK(tm_allocator_alloc(allocator, 0, 2 * TM_MIB, 0, 0, &failure) != 0);
    CHECK(
        tm_allocator_free(allocator, tm_allocator_alloc(allocator, 0, 8 * TM_MIB, 1, 0, &failure)));
    CHECK(tm_allocator_free(allocator, hole));
    /* The small requests take a few of the hole's pages, while the other thread uses the rest. */
    real_backend = *backend;
    backend->map = map_after_another_thread;
    for (int count = 0; count < 5; count++)
        CHECK(tm_allocator_alloc(allocator, 0, TM_MIB, 0, 0, &failure) != 0);
    backend->map = real_backend.map;
    tm_allocator_stats stats;
    tm_allocator_get_stats(allocator, 0, &stats);
    CHECK(stats.page_moves == 3);
    check_structure(allocator);
    tm_allocator_delete(allocator);
}

int
main(void)
{
    stress(tm_host_backend());
    driver = tm_simulated_new(
        &(tm_simulated_options){MODEL_DEVICES, 4 * TM_GIB, .granule_bytes = 2 * TM_MIB});
    stress(tm_simulated_backend(driver));
    the_cache_serves_others_during_a_miss(tm_simulated_backend(driver));
    check_driver(driver);
    CHECK(tm_simulated_inspect(driver).objects == 0);
    tm_simulated_delete(driver);
    return 0;
}
