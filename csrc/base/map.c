#include "base/map.h"

#include <stdlib.h>
#include <string.h>

#include "base/own_pages.h"

static uint64_t *
slot_at(const tm_map *map, size_t index)
{
    return map->slots + index * map->slot_words;
}

static uint64_t *
slot_for(const tm_map *map, uint64_t key)
{
    size_t index = tm_map_home(map, key);
    while (*slot_at(map, index) != key && *slot_at(map, index) != 0)
        index = (index + 1) & (map->capacity - 1);
    return slot_at(map, index);
}

static size_t
table_bytes(const tm_map *map)
{
    return (map->capacity + 1) * map->slot_words * sizeof(uint64_t);
}

static void
free_table(const tm_map *map)
{
    if (map->has_own_pages)
        tm_own_pages_free(map->slots, table_bytes(map));
    else
        free(map->slots);
}

bool
tm_map_reserve(tm_map *map, size_t count)
{
    if (map->slots != NULL && count <= map->capacity / 2)
        return true;
    if (count > (size_t)1 << 31)
        return false;
    tm_map grown = *map;
    for (grown.capacity = 16; grown.capacity / 2 < count;)
        grown.capacity *= 2;
    size_t slot_bytes = map->slot_words * sizeof(uint64_t);
    grown.slots = map->has_own_pages ? tm_own_pages_grow(NULL, 0, table_bytes(&grown))
                                     : calloc(grown.capacity + 1, slot_bytes);
    if (grown.slots == NULL)
        return false;
    if (map->slots != NULL) {
        for (size_t index = 0; index < map->capacity; index++)
            if (*slot_at(map, index) != 0)
                memcpy(slot_for(&grown, *slot_at(map, index)), slot_at(map, index), slot_bytes);
        memcpy(slot_at(&grown, grown.capacity), slot_at(map, map->capacity), slot_bytes);
        free_table(map);
    }
    *map = grown;
    return true;
}

void *
tm_map_insert(tm_map *map, uint64_t key, bool *is_new)
{
    if (TM_UNLIKELY(map->count >= map->capacity / 2) && tm_map_find(map, key) == NULL &&
        !tm_map_reserve(map, map->count + 1))
        return NULL;
    uint64_t *slot = key != 0 ? slot_for(map, key) : slot_at(map, map->capacity);
    bool absent = key != 0 ? *slot == 0 : !map->has_zero_key;
    if (absent) {
        slot[0] = key;
        memset(slot + 1, 0, (map->slot_words - 1) * sizeof(uint64_t));
        map->has_zero_key |= key == 0;
        map->count++;
    }
    if (is_new != NULL)
        *is_new = absent;
    return slot + 1;
}

void
tm_map_remove(tm_map *map, void *value)
{
    uint64_t *hole = (uint64_t *)value - 1;
    map->count--;
    if (*hole == 0) {
        map->has_zero_key = false;
        return;
    }
    size_t mask = map->capacity - 1;
    size_t hole_index = tm_map_home(map, *hole);
    while (slot_at(map, hole_index) != hole)
        hole_index = (hole_index + 1) & mask;
    for (size_t index = (hole_index + 1) & mask; *slot_at(map, index) != 0;
         index = (index + 1) & mask) {
        /* An entry may fill the hole only if the hole lies on its probe path. */
        size_t from_home = (index - tm_map_home(map, *slot_at(map, index))) & mask;
        if (from_home >= ((index - hole_index) & mask)) {
            memcpy(hole, slot_at(map, index), map->slot_words * sizeof(uint64_t));
            hole_index = index;
            hole = slot_at(map, index);
        }
    }
    *hole = 0;
}

void *
tm_map_next(const tm_map *map, size_t *cursor, uint64_t *key)
{
    while (map->count != 0 && *cursor <= map->capacity) {
        bool is_spare = *cursor == map->capacity;
        uint64_t *slot = slot_at(map, (*cursor)++);
        if (is_spare ? map->has_zero_key : *slot != 0) {
            if (key != NULL)
                *key = *slot;
            return slot + 1;
        }
    }
    return NULL;
}

void
tm_map_free(tm_map *map)
{
    free_table(map);
    *map = (tm_map){.slot_words = map->slot_words, .has_own_pages = map->has_own_pages};
}
