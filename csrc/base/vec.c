#include "base/vec.h"

#include <string.h>

/* Each growth is a system call, and unused pages are free. */
enum {
    FEWEST_PAGED_ITEMS = 4096
};

static size_t
next_capacity(size_t capacity, size_t wanted)
{
    return TM_MAX(wanted, capacity + capacity / 2 + 8);
}

void *
tm_vec_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes)
{
    size_t new_capacity = next_capacity(*capacity, wanted);
    void *moved = reallocarray(items, new_capacity, item_bytes);
    if (moved == NULL)
        return items;
    *capacity = new_capacity;
    return moved;
}

void *
tm_paged_vec_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes)
{
    size_t new_capacity = next_capacity(*capacity, TM_MAX(wanted, FEWEST_PAGED_ITEMS));
    void *moved = new_capacity <= SIZE_MAX / item_bytes
                      ? tm_own_pages_grow(items, *capacity * item_bytes, new_capacity * item_bytes)
                      : NULL;
    if (moved == NULL)
        return items;
    *capacity = new_capacity;
    return moved;
}

void *
tm_vec_copy_items(const void *items, size_t size_bytes)
{
    void *copy = size_bytes != 0 ? malloc(size_bytes) : NULL;
    return copy != NULL ? memcpy(copy, items, size_bytes) : NULL;
}
