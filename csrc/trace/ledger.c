/* Updates the ledger on each allocation and free, and infers each allocation's category. */
#include "trace/recorder_state.h"

#include "base/clock.h"

static bool
is_kept(int device)
{
    if (device == TM_CPU)
        return tm_recorder.keeps_cpu;
    return device == TM_META ? tm_recorder.keeps_meta
                             : tm_recorder.keeps_cuda && device >= 0 && device < TM_META;
}

/* The category that a new allocation keeps, unless it is tagged later or is freed within the op or
 * phase that made it. */
static tm_category
initial_category(const tm_context *context)
{
    if (context->phase == TM_PHASE_OPTIMIZER)
        return TM_CATEGORY_OPTIMIZER_STATE;
    if (context->phase == TM_PHASE_BACKWARD && !context->is_recomputation)
        return TM_CATEGORY_GRADIENT;
    return context->in_model || context->is_recomputation ? TM_CATEGORY_ACTIVATION
                                                          : TM_CATEGORY_OTHER;
}

static bool
is_temporary_if_freed_now(const tm_allocation *allocation, const tm_thread *thread,
                          const tm_context *context)
{
    if (allocation->is_tagged || allocation->is_existing)
        return false;
    if (context->in_op && allocation->serial >= context->op_first_serial)
        return true;
    if (TM_UNLIKELY(tm_recorder.sources.infers_ops) &&
        tm_infer_is_freed_by_own_op_locked(thread, allocation))
        return true;
    return allocation->phase != TM_PHASE_FORWARD && allocation->phase == context->phase &&
           allocation->category != TM_CATEGORY_ACTIVATION;
}

/* Reading the clock is the most expensive part of an event. Inside an op, the time of the previous
 * event is close enough. */
static uint64_t
ticks_in(const tm_context *context)
{
    return context->in_op ? 0 : tm_ticks();
}

static int
pool_of(const tm_allocation *allocation)
{
    return allocation->size_bytes <= TM_SMALL_POOL_MAX_BYTES ? TM_POOL_SMALL : TM_POOL_LARGE;
}

static void
set_category(tm_allocation *allocation, tm_category category)
{
    uint8_t old_category = allocation->category;
    allocation->category = (uint8_t)category;
    for (tm_gauge *gauge = tm_recorder.gauges; gauge != NULL; gauge = gauge->next)
        if (TM_UNLIKELY(gauge->by_category != NULL) && tm_gauge_counts(gauge, allocation))
            tm_category_peak_move(&gauge->by_category[allocation->device + 1], allocation,
                                  old_category);
}

static inline void
account_for_cpu_allocation(const tm_allocation *allocation)
{
    tm_recorder.cpu_bytes_by_kind[allocation->kind] += allocation->size_bytes;
    for (tm_residency *each = tm_recorder.residencies; each != NULL; each = each->next)
        if (TM_UNLIKELY(tm_recorder.live_bytes[TM_CPU + 1] > each->peak_bytes))
            tm_residency_note_peak_locked(each);
    if (TM_UNLIKELY(allocation->kind != TM_KIND_ALLOCATED))
        return;
    tm_pool_stats_add(&tm_recorder.cpu_count, pool_of(allocation), 1);
    tm_pool_stats_add(&tm_recorder.cpu_bytes, pool_of(allocation), (int64_t)allocation->size_bytes);
    if (TM_UNLIKELY(tm_recorder.index.is_following))
        tm_block_index_note_locked(allocation);
}

static inline void
account_for_cpu_free(const tm_allocation *allocation)
{
    tm_recorder.cpu_bytes_by_kind[allocation->kind] -= allocation->size_bytes;
    if (TM_UNLIKELY(allocation->kind != TM_KIND_ALLOCATED))
        return;
    tm_pool_stats_subtract(&tm_recorder.cpu_count, pool_of(allocation), 1);
    tm_pool_stats_subtract(&tm_recorder.cpu_bytes, pool_of(allocation),
                           (int64_t)allocation->size_bytes);
    TM_ASSERT((uint64_t)tm_recorder.cpu_bytes.pools[TM_POOL_ALL].current ==
              tm_recorder.cpu_bytes_by_kind[TM_KIND_ALLOCATED]);
    if (TM_UNLIKELY(allocation->is_indexed))
        tm_block_index_remove_locked(allocation);
}

static void
account_for_allocation(const tm_allocation *allocation)
{
    int slot = allocation->device + 1;
    TM_ASSERT_RECORDER_LOCKED();
    TM_ASSERT(is_kept(allocation->device));
    tm_recorder.live_bytes[slot] += allocation->size_bytes;
    for (tm_gauge *gauge = tm_recorder.gauges; gauge != NULL; gauge = gauge->next)
        if (tm_gauge_counts(gauge, allocation)) {
            gauge->live_bytes[slot] += allocation->size_bytes;
            gauge->peak_bytes[slot] = TM_MAX(gauge->peak_bytes[slot], gauge->live_bytes[slot]);
            if (gauge->by_category != NULL)
                tm_category_peak_add(&gauge->by_category[slot], allocation,
                                     tm_recorder.last_serial);
            if (gauge->observe != NULL)
                gauge->observe(gauge, allocation, false);
        }
    if (allocation->device == TM_CPU)
        account_for_cpu_allocation(allocation);
}

static void
account_for_free(tm_allocation *allocation, const tm_thread *thread, const tm_context *context)
{
    int slot = allocation->device + 1;
    TM_ASSERT_RECORDER_LOCKED();
    TM_ASSERT(tm_recorder.live_bytes[slot] >= allocation->size_bytes);
    tm_recorder.live_bytes[slot] -= allocation->size_bytes;
    if (is_temporary_if_freed_now(allocation, thread, context))
        set_category(allocation, TM_CATEGORY_TEMPORARY);
    for (tm_gauge *gauge = tm_recorder.gauges; gauge != NULL; gauge = gauge->next)
        if (tm_gauge_counts(gauge, allocation)) {
            TM_ASSERT(gauge->live_bytes[slot] >= allocation->size_bytes);
            gauge->live_bytes[slot] -= allocation->size_bytes;
            if (gauge->observe != NULL)
                gauge->observe(gauge, allocation, true);
            if (gauge->by_category != NULL)
                tm_category_peak_remove(&gauge->by_category[slot], allocation);
        }
    if (allocation->device == TM_CPU)
        account_for_cpu_free(allocation);
    TM_FOR_EACH_LOG (log)
        tm_log_release(log, thread->number, ticks_in(context), allocation);
}

static void
note_untracked_allocation(void)
{
    tm_recorder.fault_count++;
    TM_FOR_EACH_LOG (log) {
        tm_log_seal(log);
        log->lost_events = true;
    }
}

void
tm_ledger_add_locked(int device, uint64_t address, uint64_t size_bytes, tm_memory_kind kind,
                     uint8_t dtype)
{
    tm_thread *thread = tm_recorder_thread_locked();
    const tm_context *context = tm_scopes_context_locked(thread);
    uint64_t key = tm_ledger_key(device, address);
    bool is_new;
    tm_allocation *allocation = tm_map_insert(&tm_recorder.ledger, key, &is_new);
    if (TM_UNLIKELY(allocation == NULL)) {
        note_untracked_allocation();
        return;
    }
    if (TM_UNLIKELY(!is_new)) {
        /* The previous block here was freed without our hook. That is no fault if it was borrowed,
         * since a lender can release memory that a storage still points to. */
        tm_recorder.fault_count += allocation->kind == TM_KIND_ALLOCATED;
        account_for_free(allocation, thread, context);
    }
    tm_context inferred;
    if (TM_UNLIKELY(tm_recorder.sources.infers_ops)) {
        inferred = tm_infer_context_locked(thread, context);
        context = &inferred;
    }
    *allocation = (tm_allocation){
        .serial = ++tm_recorder.last_serial,
        .address = address,
        .size_bytes = size_bytes,
        .stack = context == &inferred ? inferred.stack : tm_scopes_stack_locked(context),
        .module = context->module,
        .op = context->op,
        .thread = thread->number,
        .device = (int8_t)device,
        .dtype = dtype,
        .phase = context->phase,
        .category = thread->in_workspace ? TM_CATEGORY_WORKSPACE : initial_category(context),
        .is_tagged = thread->in_workspace,
        .kind = kind,
    };
    if (allocation->category == TM_CATEGORY_OTHER && context->in_op && thread->scopes.count != 0)
        (void)TM_VEC_PUSH(&thread->op_outputs, key);
    account_for_allocation(allocation);
    TM_FOR_EACH_LOG (log)
        tm_log_allocate(log, ticks_in(context), allocation);
}

void
tm_ledger_remove_locked(tm_allocation *allocation)
{
    tm_thread *thread = tm_recorder_thread_locked();
    account_for_free(allocation, thread, tm_scopes_context_locked(thread));
    tm_map_remove(&tm_recorder.ledger, allocation);
}

static void
freed_locked(int device, uint64_t address)
{
    uint64_t key = tm_ledger_key(device, address);
    if (TM_UNLIKELY(tm_recorder.is_seeding) &&
        tm_map_insert(&tm_recorder.freed_while_seeding, key, NULL) == NULL)
        tm_recorder.fault_count++;
    tm_allocation *allocation = tm_map_find(&tm_recorder.ledger, key);
    if (allocation != NULL)
        tm_ledger_remove_locked(allocation);
}

static void
set_reserved_locked(int device, uint64_t reserved_bytes)
{
    TM_ASSERT_RECORDER_LOCKED();
    if (tm_recorder.reserved_bytes[device + 1] == reserved_bytes)
        return;
    tm_recorder.reserved_bytes[device + 1] = reserved_bytes;
    TM_FOR_EACH_LOG (log)
        tm_log_level(log, TM_EVENT_RESERVED, device, reserved_bytes);
}

void
tm_recorder_allocated(int device, uint64_t address, uint64_t size_bytes)
{
    tm_lock_acquire(&tm_recorder.lock);
    if (is_kept(device))
        tm_ledger_add_locked(device, address, size_bytes, TM_KIND_ALLOCATED, 0);
    tm_lock_release(&tm_recorder.lock);
}

void
tm_recorder_freed(int device, uint64_t address)
{
    tm_lock_acquire(&tm_recorder.lock);
    if (is_kept(device))
        freed_locked(device, address);
    tm_lock_release(&tm_recorder.lock);
}

void
tm_recorder_freed_on_any_gpu(uint64_t address)
{
    tm_recorder_lock();
    for (int device = 0; tm_recorder.keeps_cuda && device < TM_META; device++)
        if (tm_recorder.live_bytes[device + 1] != 0 || tm_recorder.is_seeding)
            freed_locked(device, address);
    tm_recorder_unlock();
}

static void
log_detail_locked(uint32_t kind, const uint8_t *bytes, size_t size)
{
    TM_FOR_EACH_LOG (log)
        tm_log_detail(log, log->thread, kind, bytes, size);
}

static void
allocated_on_gpu_locked(int device, uint64_t address, uint64_t size_bytes,
                        const tm_request *request)
{
    uint8_t bytes[TM_REQUEST_MAX_BYTES];
    size_t size = tm_request_encode(request, size_bytes, bytes);
    if (size != 0)
        log_detail_locked(TM_DETAIL_REQUEST, bytes, size);
    tm_ledger_add_locked(device, address, size_bytes, TM_KIND_ALLOCATED, 0);
}

static void
log_pair_locked(uint32_t kind, uint64_t first, uint64_t second)
{
    uint8_t bytes[2 * TM_VARINT_MAX_BYTES];
    uint8_t *end = tm_write_varint(tm_write_varint(bytes, first), second);
    log_detail_locked(kind, bytes, (size_t)(end - bytes));
}

void
tm_recorder_spilled(int device, uint64_t spilled_bytes)
{
    tm_recorder_lock();
    log_pair_locked(TM_DETAIL_SPILLED, (uint64_t)device + 1, spilled_bytes);
    tm_recorder_unlock();
}

void
tm_recorder_used_on(int device, uint64_t address, uint64_t stream)
{
    tm_recorder_lock();
    const tm_allocation *allocation = tm_ledger_find_locked(device, address);
    if (allocation != NULL)
        log_pair_locked(TM_DETAIL_USE, allocation->serial, stream);
    tm_recorder_unlock();
}

void
tm_recorder_emptied_cache(void)
{
    tm_recorder_lock();
    log_detail_locked(TM_DETAIL_EMPTYING, (const uint8_t *)"", 0);
    tm_recorder_unlock();
}

void
tm_recorder_changed(int device, uint64_t address, int64_t change_bytes, uint64_t allocated_bytes,
                    uint64_t reserved_bytes, const tm_request *request)
{
    tm_lock_acquire(&tm_recorder.lock);
    if (is_kept(device)) {
        set_reserved_locked(device, reserved_bytes);
        if (change_bytes > 0)
            allocated_on_gpu_locked(device, address, (uint64_t)change_bytes, request);
        else if (change_bytes < 0)
            freed_locked(device, address);
        if (tm_recorder.cuda_is_complete && tm_recorder.live_bytes[device + 1] != allocated_bytes)
            tm_recorder.fault_count++;
    }
    tm_lock_release(&tm_recorder.lock);
}

void
tm_recorder_sample(int device, uint64_t active_bytes, uint64_t reserved_bytes)
{
    tm_recorder_lock();
    if (is_kept(device)) {
        set_reserved_locked(device, reserved_bytes);
        TM_FOR_EACH_LOG (log)
            tm_log_level(log, TM_EVENT_ACTIVE, device, active_bytes);
    }
    tm_recorder_unlock();
}

void
tm_recorder_note_tensor(int device, uint64_t address, uint8_t dtype)
{
    tm_lock_acquire(&tm_recorder.lock);
    tm_allocation *allocation = tm_ledger_find_locked(device, address);
    if (allocation != NULL && allocation->dtype <= TM_DTYPE_BYTES && allocation->dtype != dtype) {
        allocation->dtype = dtype;
        TM_FOR_EACH_LOG (log)
            tm_log_dtype(log, allocation);
    }
    tm_lock_release(&tm_recorder.lock);
}

void
tm_recorder_set_dtype(int device, uint64_t address, uint8_t dtype)
{
    tm_recorder_lock();
    tm_allocation *allocation = tm_ledger_find_locked(device, address);
    if (allocation != NULL && allocation->dtype != dtype) {
        allocation->dtype = dtype;
        TM_FOR_EACH_LOG (log)
            tm_log_late_dtype(log, allocation);
    }
    tm_recorder_unlock();
}

void
tm_recorder_tag(int device, uint64_t address, tm_category category, uint32_t module, uint32_t label)
{
    tm_recorder_lock();
    tm_allocation *allocation = tm_map_find(&tm_recorder.ledger, tm_ledger_key(device, address));
    if (allocation != NULL) {
        allocation->is_tagged = true;
        set_category(allocation, category);
        allocation->module = module;
        allocation->label = label;
        TM_FOR_EACH_LOG (log)
            tm_log_tag(log, allocation);
    }
    tm_recorder_unlock();
}

tm_allocation
tm_ledger_imagine(void)
{
    tm_recorder_lock();
    const tm_context *context = tm_scopes_context_locked(tm_recorder_thread_locked());
    tm_allocation allocation = {
        .stack = context->is_native ? context->stack : tm_scopes_stack_locked(context),
        .module = context->module,
        .op = context->op,
        .phase = context->phase,
    };
    tm_recorder_unlock();
    return allocation;
}

void
tm_ledger_forget_tags(void)
{
    tm_recorder_lock();
    size_t cursor = 0;
    for (tm_allocation *alive; (alive = tm_map_next(&tm_recorder.ledger, &cursor, NULL)) != NULL;)
        if (alive->category != TM_CATEGORY_WORKSPACE)
            alive->is_tagged = false;
    tm_recorder_unlock();
}

void
tm_ledger_promote_outputs_locked(const tm_thread *thread)
{
    TM_ASSERT_RECORDER_LOCKED();
    for (size_t index = 0; index < thread->op_outputs.count; index++) {
        tm_allocation *output = tm_map_find(&tm_recorder.ledger, thread->op_outputs.items[index]);
        if (output == NULL || output->category != TM_CATEGORY_OTHER ||
            output->thread != thread->number)
            continue;
        set_category(output, TM_CATEGORY_ACTIVATION);
        TM_FOR_EACH_LOG (log)
            tm_log_tag(log, output);
    }
}

/* Removing an entry shifts later ones back, so the loop must visit the same slot again. */
void
tm_ledger_forget_devices_not_kept_locked(void)
{
    size_t cursor = 0;
    for (tm_allocation *alive; (alive = tm_map_next(&tm_recorder.ledger, &cursor, NULL)) != NULL;)
        if (!is_kept(alive->device)) {
            tm_map_remove(&tm_recorder.ledger, alive);
            cursor--;
        }
}

void
tm_ledger_keep(bool cpu, bool cuda)
{
    tm_recorder_lock();
    bool stops = (tm_recorder.keeps_cpu && !cpu) || (tm_recorder.keeps_cuda && !cuda);
    tm_recorder.keeps_cpu = cpu;
    tm_recorder.keeps_cuda = cuda;
    tm_recorder.cuda_is_complete &= cuda;
    if (!cpu && !cuda)
        tm_map_free(&tm_recorder.ledger);
    else if (stops)
        tm_ledger_forget_devices_not_kept_locked();
    if (!cpu) {
        tm_recorder.cpu_count = tm_recorder.cpu_bytes = (tm_pool_stats){0};
        memset(tm_recorder.cpu_bytes_by_kind, 0, sizeof tm_recorder.cpu_bytes_by_kind);
        tm_block_index_clear_locked();
    }
    for (int slot = 0; slot < TM_DEVICE_SLOTS; slot++)
        if (!is_kept(slot - 1)) {
            tm_recorder.live_bytes[slot] = tm_recorder.reserved_bytes[slot] = 0;
            for (tm_gauge *gauge = tm_recorder.gauges; gauge != NULL; gauge = gauge->next) {
                gauge->live_bytes[slot] = 0;
                if (gauge->by_category != NULL)
                    gauge->by_category[slot] = (tm_category_peak){0};
            }
        }
    tm_recorder_unlock();
}

void
tm_ledger_begin_seeding(void)
{
    tm_recorder_lock();
    tm_recorder.is_seeding = true;
    tm_recorder_unlock();
}

void
tm_ledger_add_existing_locked(int device, uint64_t address, uint64_t size_bytes,
                              tm_memory_kind kind, tm_category category)
{
    TM_ASSERT(tm_recorder.logs == NULL);
    bool is_new;
    tm_allocation *allocation =
        tm_map_insert(&tm_recorder.ledger, tm_ledger_key(device, address), &is_new);
    if (allocation == NULL) {
        note_untracked_allocation();
    } else if (is_new) {
        *allocation = (tm_allocation){
            .serial = ++tm_recorder.last_serial,
            .address = address,
            .size_bytes = size_bytes,
            .device = (int8_t)device,
            .category = (uint8_t)category,
            .is_existing = true,
            .is_tagged = category != TM_CATEGORY_OTHER,
            .kind = kind,
        };
        account_for_allocation(allocation);
    }
}

void
tm_ledger_seed(int device, uint64_t address, uint64_t size_bytes, tm_category category)
{
    tm_recorder_lock();
    if (tm_recorder.is_seeding && tm_recorder.logs == NULL && is_kept(device) &&
        tm_map_find(&tm_recorder.freed_while_seeding, tm_ledger_key(device, address)) == NULL)
        tm_ledger_add_existing_locked(device, address, size_bytes, TM_KIND_ALLOCATED, category);
    tm_recorder_unlock();
}

void
tm_ledger_seed_held(uint64_t address, uint64_t size_bytes, tm_category category)
{
    tm_recorder_lock();
    if (tm_recorder.logs == NULL && is_kept(TM_CPU))
        tm_ledger_add_existing_locked(TM_CPU, address, size_bytes, TM_KIND_ALLOCATED, category);
    tm_recorder_unlock();
}

void
tm_ledger_end_seeding(bool cuda_is_complete)
{
    tm_recorder_lock();
    tm_recorder.is_seeding = false;
    tm_recorder.cuda_is_complete |= cuda_is_complete && tm_recorder.keeps_cuda;
    tm_map_free(&tm_recorder.freed_while_seeding);
    tm_recorder_unlock();
}
