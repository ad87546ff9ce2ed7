/* Replays a trace through whichever CUDA allocator torch has, by its virtual methods. */
#include <stddef.h>
#include <stdint.h>
#include <time.h>

typedef struct {
    void *const *vtable;
} allocator;

/* c10::DataPtr */
typedef struct {
    void *data;
    void (*deleter)(void *);
    void *context;
    int64_t device;
} data_ptr;

/* An event allocates `size` bytes as block `id`, or frees that block if `size` is 0. */
typedef struct {
    uint64_t size, id;
} event;

static double
now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

/* As tensors do. Returns nanoseconds. */
double
replay(allocator *torch, size_t slot, const event *events, size_t count, data_ptr *blocks)
{
    void (*allocate)(data_ptr *, allocator *, size_t) = torch->vtable[slot];
    double start_ns = now_ns();
    for (const event *next = events; next < events + count; next++) {
        data_ptr *block = &blocks[next->id];
        if (next->size != 0)
            allocate(block, torch, next->size);
        else
            block->deleter(block->context);
    }
    return now_ns() - start_ns;
}

/* Makes small requests until *is_done. Stores the longest one's nanoseconds, and how many took over
 * 100 us. */
void
slowest_requests(allocator *torch, size_t slot, const volatile int *is_done, double *out)
{
    static const event request[] = {{512, 0}, {0, 0}};
    data_ptr block;
    replay(torch, slot, request, 2, &block); /* The thread's first call sets up CUDA for it. */
    while (!*is_done) {
        double ns = replay(torch, slot, request, 2, &block);
        out[0] = ns > out[0] ? ns : out[0];
        out[1] += ns > 1e5;
    }
}
