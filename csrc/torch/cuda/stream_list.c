/* Tells the core which streams torch can launch on, so that pages may move between them.
 *
 * Torch has the default stream and a fixed pool of 32 for each priority. It creates them all when
 * the program first asks for one, and never destroys them. */
#include "torch/cuda/internal.h"
#include "torch/linker.h"

/* A pool stream's id is its index, its priority from 1, and a set bit. */
enum {
    STREAMS_PER_PRIORITY = 32,
    MOST_PRIORITIES = 14,
    INDEX_SHIFT = 5,
};

_Atomic(uint64_t) tm_devices_with_listed_streams;

typedef struct {
    tm_torch_device device;
    size_t count;
    tm_stream handles[1 + MOST_PRIORITIES * STREAMS_PER_PRIORITY];
    bool has_more; /* a pool is larger than we think */
} stream_list;

static tm_stream
handle_of(const stream_list *list, int64_t priority, int64_t index)
{
    tm_torch_stream stream = {list->device, index << INDEX_SHIFT | priority << 1 | 1};
    return tm_torch.stream_handle(&stream);
}

/* Torch throws at the first priority that it lacks. */
static void
fill(void *argument)
{
    stream_list *list = argument;
    for (int priority = 1; priority <= MOST_PRIORITIES; priority++) {
        for (int index = 0; index < STREAMS_PER_PRIORITY; index++) {
            tm_stream handle = handle_of(list, priority, index);
            list->handles[list->count++] = handle;
        }
        list->has_more |=
            handle_of(list, priority, STREAMS_PER_PRIORITY) != handle_of(list, priority, 0);
    }
}

/* A torch that numbers or creates its streams in another way gives repeated or missing handles. */
static bool
is_plausible(const stream_list *list, tm_stream known)
{
    size_t matches = 0;
    for (size_t index = 0; index < list->count; index++) {
        matches += list->handles[index] == known;
        for (size_t earlier = 0; earlier < index; earlier++)
            if (list->handles[earlier] == list->handles[index])
                return false;
    }
    return matches == 1 && !list->has_more;
}

void
tm_list_streams(tm_torch_stream pool_stream)
{
    int8_t device = pool_stream.device.index;
    tm_allocator *core = tm_torch_core(device);
    tm_devices_with_listed_streams |= (uint64_t)1 << device;
    if (tm_seam_check_enabled("lending", NULL) != TM_OK)
        return;
    stream_list list = {.device = pool_stream.device, .count = 1};
    tm_cxx_exception *end = tm_cxx_try(fill, &list);
    if (end != NULL)
        tm_cxx_discard(end);
    if (is_plausible(&list, tm_torch.stream_handle(&pool_stream)))
        tm_allocator_list_streams(core, device, list.handles, list.count);
}
