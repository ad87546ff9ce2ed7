/* Growable arrays. Zeroed memory is an empty one. Growth moves the items. */
#ifndef TM_BASE_VEC_H
#define TM_BASE_VEC_H

#include <stdlib.h>

#include "base/compiler.h"
#include "base/own_pages.h"

#define TM_VEC(type)                                                                               \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        size_t count, capacity;                                                                    \
    }

/* Returns the items, moved so that `wanted` fit. On failure they and *capacity stay as they are. */
void *tm_vec_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes);

#define TM_VEC_RESERVE_WITH(grow, vec, wanted)                                                     \
    (TM_LIKELY((wanted) <= (vec)->capacity) ||                                                     \
     ((vec)->items = grow((vec)->items, &(vec)->capacity, wanted, sizeof *(vec)->items),           \
      (wanted) <= (vec)->capacity))

/* False when memory runs out. These macros evaluate their arguments more than once. */
#define TM_VEC_RESERVE(vec, wanted) TM_VEC_RESERVE_WITH(tm_vec_grow, vec, wanted)

/* Appends the value, which may be a compound literal. False when memory runs out. */
#define TM_VEC_PUSH(vec, ...)                                                                      \
    (TM_VEC_RESERVE(vec, (vec)->count + 1) && ((vec)->items[(vec)->count++] = __VA_ARGS__, true))

/* NULL if there is nothing to copy, or memory runs out. */
void *tm_vec_copy_items(const void *items, size_t size_bytes);

/* Overwrites *to, without freeing it. When memory runs out it is false, and *to is empty. */
#define TM_VEC_COPY(to, from)                                                                      \
    ((to)->items = tm_vec_copy_items((from)->items, (from)->count * sizeof *(from)->items),        \
     (to)->count = (to)->capacity = (to)->items != NULL ? (from)->count : 0,                       \
     (to)->count == (from)->count)

#define TM_VEC_FREE(vec)                                                                           \
    (free((void *)(vec)->items), (vec)->items = NULL, (void)((vec)->count = (vec)->capacity = 0))

/* A paged array is kept outside malloc, for the reason that own_pages.h gives. Grow it and free it
 * only with the macros below. */
void *tm_paged_vec_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes);

#define TM_PAGED_VEC_RESERVE(vec, wanted) TM_VEC_RESERVE_WITH(tm_paged_vec_grow, vec, wanted)

#define TM_PAGED_VEC_FREE(vec)                                                                     \
    (tm_own_pages_free((vec)->items, (vec)->capacity * sizeof *(vec)->items), (vec)->items = NULL, \
     (void)((vec)->count = (vec)->capacity = 0))

#endif
