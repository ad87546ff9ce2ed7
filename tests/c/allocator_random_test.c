/* Seeded random use of the whole allocator against the model.
 *
 *   allocator_random_test sequences FIRST_SEED COUNT
 *   allocator_random_test failures FIRST_SEED COUNT    fails each driver call of a sequence in turn
 *
 * A last argument of `spill` lets requests use host memory. */
#include "allocator_model.h"

enum {
    MOST_LIVE = 60,
    POOLS = 3
};

typedef struct {
    model model;
    uint64_t random, last_tag;
    size_t largest_bytes, limit_bytes, spill_limit_bytes;
    bool has_peers;
    bool has_few_sizes;   /* so that misses recur, as in a loop, and pages move back */
    int pool_uses[POOLS]; /* pools, scopes and captures are on device 0 */
    int routed_pool;      /* or -1 */
    tm_stream routed_stream;
    bool is_capturing;
} run;

static struct {
    int64_t moves, out_of_memory, retries, restores, failures, spills, loans, returns;
} seen;

static bool spills;

static uint64_t
below(run *self, uint64_t limit)
{
    return random_below(&self->random, limit);
}

static tm_pool_id
pool_id(int pool)
{
    return (tm_pool_id){0, (uint64_t)pool + 1};
}

static bool
has_failed(const run *self)
{
    return tm_simulated_inspect(self->model.driver).failures > 0;
}

static void
expect_ok(const run *self, tm_status status)
{
    CHECK(status == TM_OK || has_failed(self));
}

static model_block *
pick_live(run *self, size_t *live_count)
{
    model_block *picked = NULL;
    size_t count = 0;
    for (size_t index = 0; index < self->model.blocks.count; index++)
        if (!self->model.blocks.items[index].is_freed && below(self, ++count) == 0)
            picked = &self->model.blocks.items[index];
    if (live_count != NULL)
        *live_count = count;
    return picked;
}

static void
touch(run *self, model_block *block, int user)
{
    /* During a capture, work on a private pool's block goes into the graph and does not run. */
    if (self->is_capturing && block->pool.second != 0)
        return;
    block->last_work[user] = tm_simulated_touch(self->model.driver, user_stream(user),
                                                block->address, block->size_bytes);
}

static void
check_failed_request(run *self, int device, size_t size_bytes, const tm_alloc_failure *failure)
{
    if (has_failed(self))
        return;
    const tm_oom_facts *facts = &failure->oom;
    CHECK(failure->error.status == TM_OUT_OF_MEMORY && facts->requested_bytes == size_bytes);
    seen.out_of_memory++;
    if (facts->is_capturing)
        return;
    tm_cache_info cache;
    tm_allocator_cache_info(self->model.allocator, device, &cache);
    CHECK(cache.releasable_bytes == 0 && facts->pending_bytes == 0);
    size_t room_bytes = facts->limit_bytes - TM_MIN(facts->limit_bytes, facts->reserved_bytes);
    CHECK(size_bytes + 2 * TM_MIB > TM_MIN(room_bytes, facts->free_bytes));
}

static void
allocate(run *self)
{
    int device = below(self, 4) == 0;
    tm_stream stream = below(self, 2) == 0 ? 0 : below(self, MODEL_STREAMS);
    size_t size_bytes = 1 + below(self, self->largest_bytes >> (below(self, 3) * below(self, 8)));
    if (self->has_few_sizes)
        size_bytes = self->largest_bytes >> below(self, 5);
    const tm_stat *reserved = &self->model.stats[device].reserved_bytes.pools[TM_POOL_ALL];
    int64_t old_bytes = reserved->current;
    tm_alloc_failure failure;
    uintptr_t address = tm_allocator_alloc(self->model.allocator, device, size_bytes, stream,
                                           ++self->last_tag, &failure);
    CHECK(device != 0 || reserved->current <= old_bytes ||
          (size_t)reserved->current <= self->limit_bytes);
    CHECK(self->model.spilled_bytes[device] <= self->spill_limit_bytes);
    if (address == 0) {
        check_failed_request(self, device, size_bytes, &failure);
        return;
    }
    model_block *block = model_find(&self->model, address);
    bool is_routed = device == 0 && self->routed_pool >= 0 && stream == self->routed_stream;
    CHECK(block != NULL && block->device == device && block->stream == stream);
    CHECK(block->tag == self->last_tag && block->requested_bytes == size_bytes);
    CHECK(block->size_bytes == (size_bytes + 511) / 512 * 512);
    CHECK(block->pool.second == (is_routed ? pool_id(self->routed_pool).second : 0));
    touch(self, block, owner_of(block));
}

static void
allocate_or_free(run *self)
{
    size_t live_count;
    const model_block *block = pick_live(self, &live_count);
    if (below(self, MOST_LIVE) >= live_count) {
        allocate(self);
        return;
    }
    uintptr_t address = block->address;
    uint64_t waits = tm_simulated_inspect(self->model.driver).synchronizations;
    CHECK(!tm_allocator_free(self->model.allocator, address + 1));
    CHECK(tm_allocator_free(self->model.allocator, address));
    CHECK(!tm_allocator_free(self->model.allocator, address));
    CHECK(tm_simulated_inspect(self->model.driver).synchronizations == waits);
}

static void
use_on_a_stream(run *self)
{
    model_block *block = pick_live(self, NULL);
    if (block == NULL)
        return;
    int user = block->device * MODEL_STREAMS + (int)below(self, MODEL_STREAMS);
    if (below(self, 3) == 0) {
        block->last_secret_work[user] = tm_simulated_queue(self->model.driver, user_stream(user));
        return;
    }
    if (self->has_peers && block->device == 0 && below(self, 2) == 0)
        user += MODEL_STREAMS;
    CHECK(tm_allocator_record_stream(self->model.allocator, block->address, user_stream(user),
                                     NULL) == TM_OK);
    touch(self, block, user);
}

static bool
accepts(void *context, tm_stream stream)
{
    return stream == ((const run *)context)->routed_stream;
}

static void
set_capturing(run *self, bool is_capturing)
{
    if (is_capturing)
        CHECK(tm_allocator_begin_capture(self->model.allocator, 0, NULL) == TM_OK);
    else if (self->is_capturing)
        tm_allocator_end_capture(self->model.allocator, 0);
    self->is_capturing = is_capturing;
    tm_simulated_set_capturing(self->model.driver, 0, is_capturing);
}

static void
change_pools(run *self)
{
    tm_allocator *allocator = self->model.allocator;
    int pool = (int)below(self, POOLS);
    if (self->routed_pool >= 0) {
        set_capturing(self, false);
        CHECK(tm_allocator_end_pool(allocator, 0, pool_id(self->routed_pool), NULL) == TM_OK);
        self->routed_pool = -1;
    } else if (self->pool_uses[pool] > 0 && below(self, 3) != 0) {
        CHECK(tm_allocator_release_pool(allocator, 0, pool_id(pool), NULL) == TM_OK);
        CHECK(tm_allocator_pool_uses(allocator, 0, pool_id(pool)) == --self->pool_uses[pool]);
    } else {
        self->routed_pool = pool;
        self->routed_stream = below(self, MODEL_STREAMS);
        self->pool_uses[pool]++;
        tm_stream_filter filter = {.accepts = accepts, .context = self};
        CHECK(tm_allocator_begin_pool(allocator, 0, pool_id(pool), filter, NULL) == TM_OK);
        set_capturing(self, below(self, 2) == 0);
    }
}

/* Whatever happens in between, a pool that is in use keeps its pages and can be restored. */
static void
restore_a_pool(run *self)
{
    int pool = (int)below(self, POOLS);
    if (self->pool_uses[pool] == 0 || self->is_capturing)
        return;
    tm_allocator *allocator = self->model.allocator;
    tm_pool_id id = pool_id(pool);
    tm_layout saved = {0};
    CHECK(tm_allocator_layout(allocator, 0, &id, &saved, NULL) == TM_OK);
    size_t run_bytes;
    uint64_t locations = 0;
    for (size_t index = 0; index < saved.blocks.count; index++)
        locations +=
            tm_simulated_locate(self->model.driver, saved.blocks.items[index].address, &run_bytes);
    for (int step = 0; step < 20; step++)
        allocate_or_free(self);
    expect_ok(self, tm_allocator_empty_cache(allocator, NULL));
    tm_status status =
        tm_allocator_restore_pool(allocator, 0, id, saved.blocks.items, saved.blocks.count, NULL);
    expect_ok(self, status);
    for (size_t index = 0; index < saved.blocks.count; index++) {
        const tm_block_info *info = &saved.blocks.items[index];
        const model_block *block = model_find(&self->model, info->address);
        locations -= tm_simulated_locate(self->model.driver, info->address, &run_bytes);
        if (status == TM_OK && info->state == TM_BLOCK_ALLOCATED) {
            CHECK(block != NULL && block->tag == info->tag &&
                  block->size_bytes == info->size_bytes);
            seen.restores++;
        } else if (status == TM_OK) {
            CHECK(block == NULL);
        }
    }
    CHECK(locations == 0);
    tm_layout_free(&saved);
}

static void
ignore_segment(void *context, const tm_segment_info *segment)
{
    (void)context, (void)segment;
}

static void
ignore_block(void *context, const tm_block_info *block)
{
    (void)context, (void)block;
}

static void
add_releasable(void *context, uintptr_t address, size_t size_bytes)
{
    (void)address;
    *(size_t *)context += size_bytes;
}

static void
empty_cache(run *self)
{
    size_t forecast_bytes = 0;
    tm_allocator_visitor visitor = {NULL, ignore_segment, ignore_block, add_releasable,
                                    .context = &forecast_bytes};
    CHECK(tm_allocator_walk(self->model.allocator, 0, NULL, &visitor, NULL) == TM_OK);
    tm_cache_info cache;
    tm_allocator_cache_info(self->model.allocator, 0, &cache);
    const tm_device_stats *stats = &self->model.stats[0];
    int64_t old_bytes = stats->reserved_bytes.pools[TM_POOL_ALL].current;
    bool was_pending =
        stats->active.pools[TM_POOL_ALL].current > stats->allocation.pools[TM_POOL_ALL].current;
    tm_status status = tm_allocator_empty_cache(self->model.allocator, NULL);
    expect_ok(self, status);
    size_t released_bytes = (size_t)(old_bytes - stats->reserved_bytes.pools[TM_POOL_ALL].current);
    if (self->is_capturing)
        CHECK(released_bytes == 0);
    else if (status == TM_OK)
        CHECK(released_bytes == forecast_bytes &&
              (was_pending || released_bytes == cache.releasable_bytes));
}

static void
pin_a_block(run *self)
{
    const model_block *block = pick_live(self, NULL);
    if (block == NULL)
        return;
    tm_page_list pages = {0};
    uintptr_t inside = block->address + below(self, block->size_bytes);
    tm_status status = tm_allocator_pin(self->model.allocator, inside, &pages, NULL);
    if (status == TM_UNSUPPORTED && self->model.spilled_bytes[block->device] > 0)
        return;
    CHECK(status == TM_OK);
    const tm_page_info *last = &pages.items[pages.count - 1];
    CHECK(pages.items[0].address <= block->address &&
          last->address + last->size_bytes >= block->address + block->size_bytes);
    tm_block_info info;
    tm_segment_info segment;
    CHECK(tm_allocator_find(self->model.allocator, inside, &info, &segment));
    CHECK(info.address == block->address && inside - segment.address < segment.size_bytes);
    TM_VEC_FREE(&pages);
}

static void
bring_back(run *self)
{
    size_t old_bytes = self->model.spilled_bytes[0];
    tm_simulated_set_taken_bytes(self->model.driver, 0, 0);
    expect_ok(self, tm_allocator_bring_back(self->model.allocator, NULL));
    tm_simulated_set_taken_bytes(self->model.driver, 0, 14 * self->largest_bytes);
    seen.returns += self->model.spilled_bytes[0] < old_bytes;
}

static void
change_settings(run *self)
{
    size_t total_bytes = 16 * self->largest_bytes;
    switch (below(self, 4)) {
    case 0:
        self->limit_bytes = below(self, 2) == 0 ? TM_NO_LIMIT : below(self, total_bytes);
        CHECK(tm_allocator_set_limit(self->model.allocator, 0, self->limit_bytes, NULL) == TM_OK);
        break;
    case 1:
        tm_simulated_set_taken_bytes(self->model.driver, 0, below(self, total_bytes));
        break;
    case 2:
        self->has_peers |=
            tm_allocator_enable_peer(self->model.allocator, 0, 1, TM_PEER_REQUIRED, NULL) == TM_OK;
        break;
    default:
        tm_allocator_reset_peaks(self->model.allocator, 0);
        tm_device_stats_reset_peaks(&self->model.stats[0]);
    }
}

static void
step(run *self)
{
    uint64_t roll = below(self, 1000);
    tm_stream_ref stream = user_stream((int)below(self, MODEL_USERS));
    if (spills && roll < 20)
        bring_back(self);
    else if (roll < 800)
        allocate_or_free(self);
    else if (roll < 890)
        use_on_a_stream(self);
    else if (roll < 960)
        tm_simulated_finish(self->model.driver, &stream,
                            tm_simulated_queue(self->model.driver, stream) - below(self, 2));
    else if (roll < 980)
        change_pools(self);
    else if (roll < 983)
        restore_a_pool(self);
    else if (roll < 986)
        empty_cache(self);
    else if (roll < 990)
        pin_a_block(self);
    else
        change_settings(self);
}

/* Returns the number of driver calls. */
static uint64_t
run_sequence(uint64_t seed, int steps, uint64_t first_failure, uint64_t failure_count)
{
    run self = {.random = seed, .routed_pool = -1, .limit_bytes = TM_NO_LIMIT};
    self.largest_bytes = (size_t)8 * TM_MIB
                         << (failure_count > 0 || steps < 1000 ? 0 : seed % 3 * 3);
    self.has_few_sizes = seed % 4 == 3;
    tm_simulated_options device = {
        .device_count = MODEL_DEVICES,
        .total_bytes = 16 * self.largest_bytes,
        .granule_bytes = seed % 7 == 6   ? 0
                         : seed % 7 == 5 ? 64 * TM_KIB << seed % 3 * 2
                                         : 2 * TM_MIB,
        .host_bytes = 4 * self.largest_bytes,
    };
    model_start(&self.model, &device, &(tm_allocator_options){0});
    if ((self.model.lends = seed % 5 != 4))
        list_streams(self.model.allocator);
    self.spill_limit_bytes = spills ? 3 * self.largest_bytes : 0;
    for (int index = 0; spills && index < MODEL_DEVICES; index++)
        tm_allocator_set_spill_limit(self.model.allocator, index, self.spill_limit_bytes, NULL);
    if (spills) /* Even a short sequence then fills the device. */
        tm_simulated_set_taken_bytes(self.model.driver, 0, 14 * self.largest_bytes);
    tm_simulated_fail(self.model.driver, first_failure, failure_count,
                      first_failure % 3 == seed % 3);
    for (int index = 0; index < steps; index++) {
        uint64_t failures = tm_simulated_inspect(self.model.driver).failures;
        step(&self);
        if (index % 64 == 0 || tm_simulated_inspect(self.model.driver).failures != failures)
            model_check(&self.model);
    }
    set_capturing(&self, false);
    tm_allocator_stats stats;
    tm_allocator_get_stats(self.model.allocator, 0, &stats);
    tm_simulated_report report = tm_simulated_inspect(self.model.driver);
    seen.spills += stats.num_spills;
    seen.loans += self.model.loans;
    seen.moves += stats.page_moves;
    seen.retries += stats.num_alloc_retries;
    seen.failures += (int64_t)report.failures;
    model_finish(&self.model);
    return report.calls;
}

int
main(int argc, char **argv)
{
    CHECK(argc == 4 || argc == 5);
    spills = argc == 5;
    uint64_t first = strtoull(argv[2], NULL, 10), count = strtoull(argv[3], NULL, 10);
    for (uint64_t seed = first; seed < first + count; seed++) {
        fprintf(stderr, "seed %llu\n", (unsigned long long)seed);
        if (strcmp(argv[1], "sequences") == 0) {
            run_sequence(seed, 3000, 0, 0);
            continue;
        }
        /* With two failures in a row, the call that undoes the first failure fails too. */
        for (uint64_t call = run_sequence(seed, 250, 0, 0); call-- > 0;)
            for (uint64_t failure_count = 1; failure_count <= 2; failure_count++)
                run_sequence(seed, 250, call, failure_count);
    }
    printf("{\"moves\": %ld, \"out_of_memory\": %ld, \"retries\": %ld, \"restores\": %ld, "
           "\"failures\": %ld, \"spills\": %ld, \"loans\": %ld, \"returns\": %ld}\n",
           seen.moves, seen.out_of_memory, seen.retries, seen.restores, seen.failures, seen.spills,
           seen.loans, seen.returns);
    return 0;
}
