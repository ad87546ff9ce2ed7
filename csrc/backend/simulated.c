/* The simulated devices' memory, and their failures. */
#include <string.h>

#include "backend/simulated_state.h"

#define FIRST_ADDRESS ((uintptr_t)1 << 40)
#define LAST_ADDRESS ((uintptr_t)1 << 62)
#define PLAIN_ALIGNMENT_BYTES (2 * TM_MIB)

/* A page. Its handle is its first location. A copy takes the location of its source. */
typedef struct {
    uint64_t location;
    size_t size_bytes, mapping_count;
    int device;
    bool is_on_host;
    bool is_released; /* as in CUDA, its memory lasts until its last mapping goes */
} page_record;

tm_status
tm_simulated_violate(tm_simulated *self, const char *rule, tm_error *error)
{
    if (self->report.violation == NULL)
        self->report.violation = rule;
    return tm_fail(error, TM_DRIVER_ERROR, "the simulated driver forbids %s", rule);
}

tm_status
tm_simulated_enter(tm_simulated *self, int device, bool acquires, tm_error *error)
{
    tm_lock_acquire(&self->lock);
    self->report.calls++;
    if (device < 0 || device >= self->options.device_count)
        return tm_fail(error, TM_DRIVER_ERROR, "there is no simulated device %d", device);
    if (self->calls_to_skip > 0) {
        self->calls_to_skip--;
    } else if (self->calls_to_fail > 0) {
        self->calls_to_fail--;
        self->report.failures++;
        tm_status status =
            acquires && self->fails_as_out_of_memory ? TM_OUT_OF_MEMORY : TM_DRIVER_ERROR;
        return tm_fail(error, status, "an injected failure");
    }
    return TM_OK;
}

tm_status
tm_simulated_leave(tm_simulated *self, tm_status status)
{
    tm_lock_release(&self->lock);
    return status;
}

/* The index of the first span that ends after the address. */
static size_t
search(const tm_simulated_spans *spans, uintptr_t address)
{
    size_t low = 0, high = spans->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (spans->items[middle].address + spans->items[middle].size_bytes <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static bool
overlaps(const tm_simulated_spans *spans, uintptr_t address, size_t size_bytes)
{
    size_t index = search(spans, address);
    return index < spans->count && spans->items[index].address < address + size_bytes;
}

tm_simulated_span *
tm_simulated_span_at(const tm_simulated_spans *spans, uintptr_t address)
{
    return overlaps(spans, address, 1) ? &spans->items[search(spans, address)] : NULL;
}

static tm_simulated_span *
exact_span(const tm_simulated_spans *spans, int device, uintptr_t address, size_t size_bytes)
{
    tm_simulated_span *span = tm_simulated_span_at(spans, address);
    bool matches = span != NULL && span->address == address && span->size_bytes == size_bytes &&
                   span->device == device;
    return matches ? span : NULL;
}

static bool
insert_span(tm_simulated_spans *spans, tm_simulated_span span)
{
    if (!TM_VEC_RESERVE(spans, spans->count + 1))
        return false;
    size_t index = search(spans, span.address);
    memmove(spans->items + index + 1, spans->items + index, (spans->count++ - index) * sizeof span);
    spans->items[index] = span;
    return true;
}

static void
remove_span(tm_simulated_spans *spans, tm_simulated_span *span)
{
    TM_VEC_FREE(&span->users);
    memmove(span, span + 1, (size_t)(spans->items + --spans->count - span) * sizeof *span);
}

static bool
is_in_use(const tm_simulated *self, const tm_simulated_span *span)
{
    for (size_t index = 0; index < span->users.count; index++)
        if (!tm_simulated_is_done_locked(self, span->users.items[index]))
            return true;
    return false;
}

static bool
is_granular(const tm_simulated *self, size_t value)
{
    return self->options.granule_bytes != 0 && value != 0 &&
           value % self->options.granule_bytes == 0;
}

static size_t
available_bytes(const tm_simulated *self, int device)
{
    size_t total_bytes = self->options.total_bytes;
    return total_bytes - TM_MIN(total_bytes, self->used_bytes[device] + self->taken_bytes[device]);
}

static void
take_memory(tm_simulated *self, int device, size_t size_bytes)
{
    self->used_bytes[device] += size_bytes;
    self->report.used_bytes += size_bytes;
    self->report.most_used_bytes = TM_MAX(self->report.most_used_bytes, self->report.used_bytes);
    self->next_location += size_bytes;
}

static void
return_memory(tm_simulated *self, int device, size_t size_bytes)
{
    self->used_bytes[device] -= size_bytes;
    self->report.used_bytes -= size_bytes;
}

/* Addresses are never reused, so that a stale one is always caught. */
static tm_status
add_fresh_span(tm_simulated *self, tm_simulated_spans *spans, tm_simulated_span span,
               uintptr_t *out, tm_error *error)
{
    size_t alignment = TM_MAX(self->options.granule_bytes, PLAIN_ALIGNMENT_BYTES);
    span.address = (self->next_address + alignment - 1) / alignment * alignment;
    if (span.address >= LAST_ADDRESS || span.size_bytes > LAST_ADDRESS - span.address)
        return tm_fail(error, TM_OUT_OF_MEMORY, "the simulated device has no addresses left");
    if (!insert_span(spans, span))
        return tm_fail_no_memory(error);
    self->next_address = span.address + span.size_bytes;
    *out = span.address;
    return TM_OK;
}

static tm_status
open_device(tm_backend *backend, int device, tm_device_facts *out, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status == TM_OK)
        *out = (tm_device_facts){self->options.total_bytes, self->options.granule_bytes};
    return tm_simulated_leave(self, status);
}

static tm_status
free_bytes(tm_backend *backend, int device, size_t *out, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status == TM_OK)
        *out = available_bytes(self, device);
    return tm_simulated_leave(self, status);
}

static tm_status
plain_alloc(tm_backend *backend, int device, size_t size_bytes, uintptr_t *out, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, true, error);
    if (status == TM_OK && size_bytes > available_bytes(self, device))
        status = tm_fail(error, TM_OUT_OF_MEMORY, "the simulated device is full");
    tm_simulated_span span = {.size_bytes = size_bytes,
                              .device = device,
                              .location = self->next_location,
                              .accessors = ~(uint64_t)0};
    if (status == TM_OK)
        status = add_fresh_span(self, &self->backed, span, out, error);
    if (status == TM_OK)
        take_memory(self, device, size_bytes);
    return tm_simulated_leave(self, status);
}

static tm_status
plain_free(tm_backend *backend, int device, uintptr_t address, size_t size_bytes, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    tm_simulated_span *span = exact_span(&self->backed, device, address, size_bytes);
    if (span == NULL || span->page != 0) {
        status = tm_simulated_violate(self, "freeing what is not an allocation", error);
    } else if (is_in_use(self, span)) {
        status = tm_simulated_violate(self, "freeing memory that queued work uses", error);
    } else {
        remove_span(&self->backed, span);
        return_memory(self, device, size_bytes);
    }
    return tm_simulated_leave(self, status);
}

static tm_status
reserve(tm_backend *backend, int device, size_t size_bytes, uintptr_t *out, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, true, error);
    if (status == TM_OK && !is_granular(self, size_bytes))
        status = tm_simulated_violate(self, "reserving part of a granule", error);
    if (status == TM_OK)
        status = add_fresh_span(self, &self->reservations,
                                (tm_simulated_span){.size_bytes = size_bytes, .device = device},
                                out, error);
    return tm_simulated_leave(self, status);
}

static tm_status
unreserve(tm_backend *backend, int device, uintptr_t address, size_t size_bytes, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    tm_simulated_span *span = exact_span(&self->reservations, device, address, size_bytes);
    if (span == NULL || overlaps(&self->backed, address, size_bytes))
        status = tm_simulated_violate(self, "freeing what is not an empty reservation", error);
    else
        remove_span(&self->reservations, span);
    return tm_simulated_leave(self, status);
}

static tm_status
create_page(tm_simulated *self, int device, size_t size_bytes, bool is_on_host, tm_page_handle *out,
            tm_error *error)
{
    tm_status status = tm_simulated_enter(self, device, true, error);
    if (status == TM_OK && !is_granular(self, size_bytes))
        status = tm_simulated_violate(self, "creating part of a granule", error);
    size_t host_room_bytes = self->options.host_bytes - self->report.host_used_bytes;
    if (status == TM_OK &&
        size_bytes > (is_on_host ? host_room_bytes : available_bytes(self, device)))
        status = tm_fail(error, TM_OUT_OF_MEMORY, "the simulated memory is full");
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    page_record *page = tm_map_insert(&self->pages, self->next_location, NULL);
    if (page == NULL)
        return tm_simulated_leave(self, tm_fail_no_memory(error));
    *page = (page_record){.location = self->next_location,
                          .size_bytes = size_bytes,
                          .device = device,
                          .is_on_host = is_on_host};
    *out = self->next_location;
    if (is_on_host) {
        self->report.host_used_bytes += size_bytes;
        self->next_location += size_bytes;
    } else {
        take_memory(self, device, size_bytes);
    }
    return tm_simulated_leave(self, TM_OK);
}

static tm_status
create(tm_backend *backend, int device, size_t size_bytes, tm_page_handle *out, tm_error *error)
{
    return create_page((tm_simulated *)backend, device, size_bytes, false, out, error);
}

static tm_status
create_on_host(tm_backend *backend, int device, size_t size_bytes, tm_page_handle *out,
               tm_error *error)
{
    return create_page((tm_simulated *)backend, device, size_bytes, true, out, error);
}

static page_record *
find_page(const tm_simulated *self, int device, tm_page_handle handle, size_t size_bytes)
{
    page_record *page = tm_map_find(&self->pages, handle);
    bool matches = page != NULL && !page->is_released && page->device == device &&
                   page->size_bytes == size_bytes;
    return matches ? page : NULL;
}

static void
drop_if_unused(tm_simulated *self, page_record *page)
{
    if (!page->is_released || page->mapping_count > 0)
        return;
    if (page->is_on_host)
        self->report.host_used_bytes -= page->size_bytes;
    else
        return_memory(self, page->device, page->size_bytes);
    tm_map_remove(&self->pages, page);
}

static tm_status
release(tm_backend *backend, int device, tm_page_handle handle, size_t size_bytes, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    page_record *page = find_page(self, device, handle, size_bytes);
    if (page == NULL)
        return tm_simulated_leave(self, tm_simulated_violate(self, "releasing no page", error));
    page->is_released = true;
    drop_if_unused(self, page);
    return tm_simulated_leave(self, TM_OK);
}

static tm_status
map(tm_backend *backend, int device, uintptr_t address, size_t size_bytes, tm_page_handle handle,
    tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, true, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    page_record *page = find_page(self, device, handle, size_bytes);
    const tm_simulated_span *reservation = tm_simulated_span_at(&self->reservations, address);
    tm_simulated_span span = {address, size_bytes, device, .page = handle,
                              .location = page != NULL ? page->location : 0};
    if (page == NULL)
        status = tm_simulated_violate(self, "mapping what is not a whole page", error);
    else if (!is_granular(self, address) || reservation == NULL ||
             address + size_bytes > reservation->address + reservation->size_bytes)
        status = tm_simulated_violate(self, "mapping outside a reservation's granules", error);
    else if (overlaps(&self->backed, address, size_bytes))
        status = tm_simulated_violate(self, "mapping over a mapping", error);
    else if (!insert_span(&self->backed, span))
        status = tm_fail_no_memory(error);
    else
        page->mapping_count++;
    return tm_simulated_leave(self, status);
}

static tm_status
grant(tm_backend *backend, int device, uintptr_t address, size_t size_bytes, uint64_t accessors,
      tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, true, error);
    for (uintptr_t end = address + size_bytes; status == TM_OK && address < end;) {
        tm_simulated_span *span = tm_simulated_span_at(&self->backed, address);
        if (span == NULL || span->page == 0 || span->address != address ||
            address + span->size_bytes > end) {
            status = tm_simulated_violate(self, "granting what is not whole mappings", error);
        } else {
            span->accessors |= accessors;
            address += span->size_bytes;
        }
    }
    return tm_simulated_leave(self, status);
}

static tm_status
unmap(tm_backend *backend, int device, uintptr_t address, size_t size_bytes, tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    tm_simulated_span *span = exact_span(&self->backed, device, address, size_bytes);
    page_record *page = span != NULL ? tm_map_find(&self->pages, span->page) : NULL;
    if (page == NULL) {
        status = tm_simulated_violate(self, "unmapping what is not a whole mapping", error);
    } else if (is_in_use(self, span)) {
        status = tm_simulated_violate(self, "unmapping an address that queued work uses", error);
    } else if ((self->capturing_devices >> device & 1) != 0 && span->users.count > 0) {
        status = tm_simulated_violate(self, "unmapping a used address during a capture", error);
    } else {
        remove_span(&self->backed, span);
        page->mapping_count--;
        drop_if_unused(self, page);
    }
    return tm_simulated_leave(self, status);
}

static tm_status
copy(tm_backend *backend, int device, uintptr_t to, uintptr_t from, size_t size_bytes,
     tm_error *error)
{
    tm_simulated *self = (tm_simulated *)backend;
    tm_status status = tm_simulated_enter(self, device, false, error);
    if (status != TM_OK)
        return tm_simulated_leave(self, status);
    const tm_simulated_span *source = exact_span(&self->backed, device, from, size_bytes);
    const tm_simulated_span *target = exact_span(&self->backed, device, to, size_bytes);
    page_record *page = target != NULL ? tm_map_find(&self->pages, target->page) : NULL;
    if (source == NULL || page == NULL || target->accessors == 0 || is_in_use(self, source))
        status = tm_simulated_violate(self, "copying what is not an idle mapping", error);
    else
        page->location = source->location;
    return tm_simulated_leave(self, status);
}

tm_simulated *
tm_simulated_new(const tm_simulated_options *options)
{
    tm_simulated *self = malloc(sizeof *self);
    if (self == NULL)
        return NULL;
    *self = (tm_simulated){
        .backend = {.open = open_device,
                    .free_bytes = free_bytes,
                    .plain_alloc = plain_alloc,
                    .plain_free = plain_free,
                    .reserve = reserve,
                    .unreserve = unreserve,
                    .create = create,
                    .create_on_host = create_on_host,
                    .copy = copy,
                    .release = release,
                    .map = map,
                    .grant = grant,
                    .unmap = unmap},
        .options = *options,
        .pages = TM_MAP_OF(page_record),
        .next_address = FIRST_ADDRESS,
        .next_location = FIRST_ADDRESS,
    };
    self->options.device_count = TM_MIN(options->device_count, TM_MAX_DEVICES);
    tm_simulated_init_work(self);
    return self;
}

void
tm_simulated_delete(tm_simulated *self)
{
    if (self == NULL)
        return;
    for (size_t index = 0; index < self->backed.count; index++)
        TM_VEC_FREE(&self->backed.items[index].users);
    TM_VEC_FREE(&self->backed);
    TM_VEC_FREE(&self->reservations);
    TM_VEC_FREE(&self->streams);
    tm_map_free(&self->pages);
    tm_map_free(&self->events);
    free(self);
}

tm_backend *
tm_simulated_backend(tm_simulated *self)
{
    return &self->backend;
}

uint64_t
tm_simulated_locate(tm_simulated *self, uintptr_t address, size_t *run_bytes)
{
    tm_lock_acquire(&self->lock);
    const tm_simulated_span *span = tm_simulated_span_at(&self->backed, address);
    uint64_t location = span != NULL ? span->location + (address - span->address) : 0;
    *run_bytes = span != NULL ? span->address + span->size_bytes - address : 0;
    tm_lock_release(&self->lock);
    return location;
}

void
tm_simulated_set_taken_bytes(tm_simulated *self, int device, size_t size_bytes)
{
    tm_lock_acquire(&self->lock);
    self->taken_bytes[device] = size_bytes;
    tm_lock_release(&self->lock);
}

void
tm_simulated_fail(tm_simulated *self, uint64_t skip, uint64_t count, bool as_out_of_memory)
{
    tm_lock_acquire(&self->lock);
    self->calls_to_skip = skip;
    self->calls_to_fail = count;
    self->fails_as_out_of_memory = as_out_of_memory;
    tm_lock_release(&self->lock);
}

tm_simulated_report
tm_simulated_inspect(tm_simulated *self)
{
    tm_lock_acquire(&self->lock);
    tm_simulated_report report = self->report;
    report.objects =
        self->reservations.count + self->backed.count + self->pages.count + self->events.count;
    tm_lock_release(&self->lock);
    return report;
}
