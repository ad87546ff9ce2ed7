/* A hash map from 64-bit keys, such as addresses, to values of one size.
 *
 * Open addressing with linear probing. Removal shifts later entries back, so there are no
 * tombstones and a map under constant churn never degrades. A slot is a key and then its value;
 * key 0 marks an empty slot, so the entry for key 0 itself lives in one spare slot at the end.
 * Pointers to values are valid until the next insertion or removal. */
#ifndef TM_BASE_MAP_H
#define TM_BASE_MAP_H

#include "base/compiler.h"

typedef struct {
    uint64_t *slots;
    size_t slot_words;
    size_t capacity; /* a power of two, or 0 */
    size_t count;
    bool has_zero_key, has_own_pages;
} tm_map;

#define TM_MAP_SLOT_WORDS(value_type) (1 + (sizeof(value_type) + 7) / 8)

/* An empty map. Values may need at most 8-byte alignment. */
#define TM_MAP_OF(value_type) {.slot_words = TM_MAP_SLOT_WORDS(value_type)}
/* The same, kept outside malloc for the reason that own_pages.h gives. */
#define TM_PAGED_MAP_OF(value_type)                                                                \
    {.slot_words = TM_MAP_SLOT_WORDS(value_type), .has_own_pages = true}

static inline size_t
tm_map_home(const tm_map *map, uint64_t key)
{
    __uint128_t product = (__uint128_t)key * 0x9E3779B97F4A7C15u;
    uint64_t mixed = ((uint64_t)product ^ (uint64_t)(product >> 64)) * 0xD6E8FEB86659FD93u;
    return (size_t)(mixed >> 32) & (map->capacity - 1);
}

/* The value for the key, or NULL. */
static inline void *
tm_map_find(const tm_map *map, uint64_t key)
{
    if (TM_UNLIKELY(map->slots == NULL))
        return NULL;
    if (TM_UNLIKELY(key == 0))
        return map->has_zero_key ? map->slots + map->capacity * map->slot_words + 1 : NULL;
    for (size_t index = tm_map_home(map, key);; index = (index + 1) & (map->capacity - 1)) {
        uint64_t *slot = map->slots + index * map->slot_words;
        if (*slot == key)
            return slot + 1;
        if (*slot == 0)
            return NULL;
    }
}

/* The value for the key, zeroed if it is new; NULL when memory runs out. `is_new` may be NULL. */
void *tm_map_insert(tm_map *map, uint64_t key, bool *is_new);

/* Removes the entry whose value tm_map_find or tm_map_insert returned. */
void tm_map_remove(tm_map *map, void *value);

/* Makes room, so that insertions cannot fail until there are `count` entries. */
bool tm_map_reserve(tm_map *map, size_t count);

/* Visits entries in no order, from *cursor = 0, and gives NULL at the end. `key` may be NULL. */
void *tm_map_next(const tm_map *map, size_t *cursor, uint64_t *key);

/* Leaves an empty, usable map. */
void tm_map_free(tm_map *map);

/* Adds a value to a hash, to make one key out of several numbers. */
static inline uint64_t
tm_mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ hash >> 29) * 0x9E3779B97F4A7C15u;
    hash = (hash ^ hash >> 32 ^ value) * 0xD6E8FEB86659FD93u;
    return hash ^ hash >> 32;
}

#endif
